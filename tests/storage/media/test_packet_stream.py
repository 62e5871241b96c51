from fractions import Fraction

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.storage.media import clips, encoding, packet_table
from replaystore.storage.media.packet_stream import PacketEncoder
from replaystore.storage.media.video_encoder import VideoEncoder
from tests.storage.media.videos import decode_from_start, frames, psnr

pytestmark = pytest.mark.filterwarnings("ignore:Encoding or the disk is slower")


@pytest.mark.parametrize("settings", [None, rs.Video(), rs.Video(keyframe_every=4), rs.Video("av1", keyframe_every=4)])
def test_each_frame_comes_back_at_once_as_the_packet_that_ffmpeg_would_store(settings):
    streaming = PacketEncoder(settings, 64, 80, Fraction(30))
    muxing = VideoEncoder(settings, 64, 80, Fraction(30), low_delay=True)
    found = []
    for frame in frames(9):
        [packet] = streaming.encode(frame)
        found.append(packet)
        muxing.add(frame)
    assert streaming.encode(None) == []
    with clips.open_stream(muxing.finish().data) as stream:
        assert found == [(bytes(packet), packet.is_keyframe) for packet in stream.container.demux() if packet.size]
    keyframes = [number for number, (_, is_key) in enumerate(found) if is_key]
    assert np.diff([*keyframes, 9]).max() == (settings or rs.Video()).keyframe_every


@pytest.mark.parametrize(("codec", "width", "limit", "count"), [("h264", 81, 1 << 20, 1), ("av1", 80, 1, 5)])
def test_a_take_is_made_of_playable_clips(monkeypatch, codec, width, limit, count):
    monkeypatch.setattr(encoding, "MAX_CLIP_BYTES", limit)
    pixels = frames(9, width=width)
    with rs.create(None, compression=rs.Video(codec)) as writer, rs.Recorder(writer, background=True) as recorder:
        recorder.reset(pixels[0])
        for frame in pixels[1:]:
            recorder.step(0, 0, frame)
    data = writer.dataset()
    rows = view_of(data).column("observations").read_encoded(0, 9)
    files = [part.file(0) for part in rows.by_file()]
    assert len(files) == count
    played = np.concatenate([decode_from_start(file) for file in files])
    assert np.array_equal(played, data[0]["observations"])
    assert psnr(played, pixels) > 30
    with clips.open_stream(files[-1]) as stream:  # raises unless the table agrees with the mp4
        box = files[-1][-int.from_bytes(files[-1][-4:]) :]
        clips.stored_packets(stream, packet_table.decode(box, len(files[-1])))
