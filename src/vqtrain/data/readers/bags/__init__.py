"""ROS 1 and ROS 2 bags, one for each episode. Only `finding.py` works without the `ros` extra.

`scanning.py` reads a bag's topics, `roles.py` decides what each is for, and `resampling.py` puts them on one clock.
"""
