"""ROS 1 bags, ROS 2 bags and MCAP files. A bag is an episode.

`bags` finds and reads them. `members` and `images` take a value from a message, and `tracks` keeps the values on disk.
`clocks` chooses each one's time, `ticks` makes rows of them, and `survey` suggests what to convert.

If an arm and a gripper publish their joints on one topic, each joint takes its own latest value. A whole message or
member gives its numbers, without headers and text. `compressedDepth` of `32FC1` is decoded to metres.

In the summary, each message counts as a row. MCAP's metadata records go to the episode's metadata. Memory holds a byte
for each message, and an index of each row's pictures and text.
"""

from replaystore.formats.builtin.ros.bags import detect
from replaystore.formats.builtin.ros.reader import read

__all__ = ["detect", "read"]
