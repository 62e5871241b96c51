"""The files of ROS bags, as streams of messages.

`ros1`, `mcap` and `sqlite` each have `is_cut(path)` and `records(path)`. They keep nothing for each message, and
a file that a crash cut off gives what it has before `records` raises.
"""
