"""Clips that are cut by a file's sample tables, against those that PyAV cuts."""

import io
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from replaystore.storage.media import clips, mp4, packet_table, units
from tests.storage.media import videos

FPS = Fraction(30000, 1001)


def table_of(clip):
    return packet_table.decode(bytes(clip.data[-clip.table_bytes :]), len(clip.data))


def with_sound(data, options):
    """The same packets, between those of a sound track that comes first."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format="mp4", options=options) as target:
        sound = target.add_stream("aac", 8000, layout="mono")
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for number, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream = stream
            target.mux(packet)
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 400), np.float32), "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 400 * number
            target.mux(sound.encode(frame))
    return file.getvalue()


def test_a_profiler_that_keeps_frames_does_not_disturb_a_cut(tmp_path):
    """Each Dask worker runs one. The frames keep views of the clip alive."""
    (tmp_path / "a.mp4").write_bytes(videos.foreign_video("h264 with B-frames", videos.frames(8)))
    kept = []
    with (tmp_path / "a.mp4").open("rb") as file, av.open(tmp_path / "a.mp4") as container:
        track = mp4.read_track(file)
        arguments = file, track, clips.format_of(container.streams.video[0]), *track.times[[0, -1]].tolist(), FPS
        sys.setprofile(lambda frame, *_: kept.append(frame))
        try:
            profiled = mp4.cut(*arguments)
        finally:
            sys.setprofile(None)
        assert profiled.data == mp4.cut(*arguments).data


@pytest.mark.parametrize("kind", [*videos.FOREIGN, "with sound"])
def test_the_same_packets_as_pyav_cuts(tmp_path, kind):
    data = videos.foreign_video(kind if kind in videos.FOREIGN else "h264 with B-frames", videos.frames(30))
    data = with_sound(data, {}) if kind == "with sound" else data
    (tmp_path / "a.mp4").write_bytes(data)
    expected = videos.decode_from_start(data)
    declined = 0
    with (tmp_path / "a.mp4").open("rb") as file, av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        track = mp4.read_track(file)
        assert track.pts.tolist() == [packet.pts for packet in container.demux(stream) if packet.size]
        assert (Fraction(1, track.timescale), track.duration) == (stream.time_base, stream.duration)
        for first, last in [(0, 29), (0, 0), (3, 9), (12, 23), (19, 22), (29, 29)]:
            span = track.times[[first, last]].tolist()
            fast = mp4.cut(file, track, clips.format_of(stream), *span, FPS)
            if fast is None:
                declined += 1
                continue
            slow = clips.cut(stream, *span, FPS)
            table = table_of(fast)
            assert table.packets.tolist() == table_of(slow).packets.tolist()
            assert not len(units.split(fast.data, table.offsets, table.format).malformed)
            shown = expected[np.searchsorted(track.times, fast.times)]
            np.testing.assert_array_equal(videos.decode_from_start(fast.data), shown)
            with clips.open_stream(fast.data) as stored:
                assert stored.average_rate == FPS
                assert len(clips.stored_packets(stored, table)) == len(fast.times)
    assert bool(declined) == (kind in ("h264 with open GOPs", "hevc"))


def test_a_fragmented_file_is_left_to_pyav(tmp_path):
    data = videos.foreign_video("av1", videos.frames(6))
    (tmp_path / "a.mp4").write_bytes(with_sound(data, {"movflags": "frag_keyframe"}))
    with (tmp_path / "a.mp4").open("rb") as file:
        assert mp4.read_track(file) is None


def test_a_huge_description_is_not_copied_into_clips(tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_bytes(videos.foreign_video("av1", videos.frames(2)))
    with (tmp_path / "a.mp4").open("rb") as file:
        monkeypatch.setattr(mp4, "_MAX_DESCRIPTION_BYTES", len(mp4.read_track(file).description) - 1)
        assert mp4.read_track(file) is None


def test_damaged_tables_give_a_valid_clip_or_none_or_a_reason(tmp_path):
    data = videos.foreign_video("h264 with B-frames", videos.frames(14))
    with av.open(io.BytesIO(data)) as container:
        stream_format = clips.format_of(container.streams.video[0])
    random = np.random.default_rng(0)
    outcomes = set()
    for _ in range(600):
        damaged = bytearray(data)
        damaged[random.integers(data.index(b"moov"), len(data))] = random.choice([0, 1, 127, 255])
        (tmp_path / "a.mp4").write_bytes(damaged)
        with (tmp_path / "a.mp4").open("rb") as file:
            track = mp4.read_track(file)
            try:
                clip = track and mp4.cut(file, track, stream_format, int(track.times[1]), int(track.times[-1]), FPS)
                outcomes.add(clip and len(table_of(clip).packets) == len(clip.times))
            except ValueError as error:
                outcomes.add(str(error))
    errors = {"it ends before the packets that it lists", "it has a frame that is decoded before its keyframe"}
    assert outcomes - errors == {None, True}
