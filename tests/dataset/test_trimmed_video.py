"""A copy of a trimmed episode has only the frames that its rows need."""

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.errors import DamagedStoreError
from replaystore.jobs.merging import MergeWarning
from replaystore.transfer.rescue import rescue
from tests.storage.media import stored, videos
from tests.storage.media.stored import TOP


def frames_in_files(data, name=TOP):
    """For each episode, how many frames its clips play."""
    blocks = (next(iter(episode.blocks[name])) for episode, _, _ in view_of(data).stored_episodes())
    return [sum(len(videos.decode_from_start(run.file(0))) for run in rows.by_file()) for rows in blocks]


@pytest.fixture(scope="module")
def trimmed(tmp_path_factory):
    """At least every second frame is a keyframe. Episode 1 loses one frame, and 2 lacks its last observation."""
    path = tmp_path_factory.mktemp("trimmed") / "store"
    with rs.create(path, compression=stored.LOSSY, attrs={"fps": 12}, sync=False, val_fraction=0) as writer:
        writer.add_episodes(stored.episode(k, 20, lacks_last=k == 2) for k in range(4))
        with stored.decoded_frames() as decoded:
            writer.trim(0, 9, 12)
            writer.trim(1, 0, -1)
            writer.trim(2, 16)
        assert not decoded
    return rs.open(path)


def add_to_new_store(data, path):
    with rs.create(path, sync=False) as writer:
        writer.add_episodes(data)


COPIES = {
    "save": lambda data, path: data.save(path, attrs={"fps": 50}),
    "merge": lambda data, path: rs.merge([data], path),
    "transform": lambda data, path: rs.transform(data, lambda episode: episode, path),
    "add_episodes": add_to_new_store,
    "rescue": lambda data, path: rescue(view_of(data).location, path),
    "concat": lambda data, path: rs.concat([data]).save(path),
    "assigned": lambda data, path: data.assign(extra=np.zeros(data.num_steps)).save(path),
}


@pytest.mark.parametrize("name", COPIES)
def test_every_copy_cuts_the_clips(name, trimmed, tmp_path):
    COPIES[name](trimmed, tmp_path / "copy")
    copy = rs.open(tmp_path / "copy")
    assert frames_in_files(trimmed) == [21, 21, 20, 21]
    assert set(np.subtract(frames_in_files(copy), [4, 20, 4, 21])) == {0, 1} and frames_in_files(copy)[1] == 20
    np.testing.assert_equal([each["observations"] for each in copy], [each["observations"] for each in trimmed])
    assert list(map(stored.rate_of, stored.files(copy, TOP))) == [12] * 4
    assert rs.verify(tmp_path / "copy").ok
    if name not in ("merge", "assigned"):
        assert copy.fingerprint == trimmed.fingerprint


def test_a_copy_decodes_nothing_and_repeats_its_source(trimmed, tmp_path):
    with stored.decoded_frames() as decoded, pytest.warns(MergeWarning, match="4 episodes repeat"):
        trimmed.save(tmp_path / "copy")
        rs.merge([trimmed, tmp_path / "copy"], tmp_path / "merged")
    assert not decoded


def test_an_export_cuts_the_clips(trimmed, tmp_path):
    rs.export(trimmed[:1], tmp_path / "out", format="lerobot")
    [file] = [path for path in (tmp_path / "out").rglob("*.mp4") if "top" in str(path)]
    assert len(videos.decode_from_start(file.read_bytes())) <= 5


def test_an_episode_of_several_clips_and_an_added_field_are_cut(tmp_path, monkeypatch):
    writer = rs.create(tmp_path / "store", compression=stored.LOSSY, sync=False)
    with monkeypatch.context() as patch:
        patch.setattr("replaystore.storage.media.encoding.MAX_CLIP_BYTES", 1500)
        writer.add_episode(**stored.episode(0, 30))
    assert len(list(view_of(writer.dataset()).column(TOP).read_encoded(2, 28).by_file())) > 1
    writer.trim(0, 1)
    writer.add_field("observations/copy", lambda found: found["observations"]["top"], compression=rs.Video())
    for name, counts in (("first", [30]), ("second", [25])):
        data = writer.dataset()
        data.save(tmp_path / name)
        copy = rs.open(tmp_path / name)
        assert copy.fingerprint == data.fingerprint
        np.testing.assert_equal(list(copy), list(data))
        assert frames_in_files(copy, "observations/copy") == counts
        assert counts[0] <= frames_in_files(copy)[0] <= counts[0] + 1
        writer.trim(0, 2, -3)


def test_a_damaged_clip_is_not_copied(tmp_path):
    data = stored.store(tmp_path / "store", sync=False)
    rs.append(tmp_path / "store", sync=False).trim(1, 4)
    file = stored.files(data, TOP)[1]
    [shard] = (tmp_path / "store/observations.top=bytes").glob("c.*")
    content = bytearray(shard.read_bytes())
    content[content.index(file) + file.index(b"moov") - 8] ^= 1  # in the last packet
    shard.write_bytes(content)
    with pytest.raises(DamagedStoreError):
        rs.open(tmp_path / "store").save(tmp_path / "copy")
