"""ROS messages and the ROS 2 node. `messages.py` needs no ROS, so the bag reader uses it too."""
