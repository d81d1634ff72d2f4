"""Recordings: a running policy's episodes, saved as a LeRobot v3.0 dataset.

- `listener.py` takes each control step from the robot's thread, and hands it to a thread of its own.
- `rows.py` turns them into rows, and decides where an episode ends.
- `episode.py` collects one episode's rows and images. `layout.py` lists the columns.
- `folder.py` adds a finished episode to the dataset, and `reading.py` reads one back.
- `feed.py` is a log of the running episode, which `vqtrain view --follow` reads.
"""
