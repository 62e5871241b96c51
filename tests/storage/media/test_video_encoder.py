import os
from fractions import Fraction

import numpy as np

import replaystore as rs
from replaystore.storage.media.video_encoder import VideoEncoder


def test_av1_leaves_no_thread_at_real_time_priority():
    """The encoder takes it only as root, which CI is."""
    encoder = VideoEncoder(rs.Video("av1"), 64, 64, Fraction(30))
    encoder.add(np.zeros((64, 64, 3), np.uint8))
    policies = {os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}
    assert len(encoder.finish().times) == 1
    assert os.SCHED_FIFO not in policies
