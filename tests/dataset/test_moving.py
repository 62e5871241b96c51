"""`add_episodes` with video and pictures that are already encoded."""

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import view_of
from tests.storage.media import stored, videos
from tests.storage.media.stored import TOP, WRIST


@pytest.mark.parametrize("lacks_last", [False, True])
def test_adding_a_dataset_moves_its_bytes_in_one_commit(tmp_path, lacks_last):
    data = stored.store(tmp_path / "old", lacks_last=lacks_last)
    with stored.decoded_frames() as shapes, rs.create(tmp_path / "new", sync=False) as writer:
        before = writer.dataset().version
        assert writer.add_episodes(data) == [0, 1, 2]
        new = writer.dataset()
    assert not shapes
    assert new.version == before + 1
    assert new.fields == data.fields
    assert new.fingerprint == data.fingerprint


def test_a_field_takes_files_only_of_the_kind_that_it_was_asked_to_hold(tmp_path):
    data = stored.store(tmp_path / "old")
    with rs.create(None, compression="video") as writer:
        writer.add_episodes(data)
        assert stored.files(writer.dataset(), TOP) == stored.files(data, TOP)
        assert all(file[4:8] == b"ftyp" for file in stored.files(writer.dataset(), WRIST))
    with rs.create(None, compression="zstd") as writer:
        writer.add_episodes(data)
        np.testing.assert_equal(list(writer.dataset()), list(data))


@pytest.mark.parametrize("lacks_last", [False, True])
def test_the_episodes_before_a_damaged_one_are_added(tmp_path, lacks_last):
    data = stored.store(tmp_path / "old", lacks_last=lacks_last)
    stored.damage(tmp_path / "old", data, TOP)
    with rs.create(None) as writer:
        with pytest.raises(rs.errors.DamagedStoreError, match="episode 1"):
            writer.add_episodes(rs.open(tmp_path / "old"))
        assert len(writer.dataset()) == 1


def test_a_clip_has_no_frame_for_a_last_observation_that_was_never_seen(tmp_path):
    data = stored.store(tmp_path / "old", lacks_last=True)
    assert len(videos.decode_from_start(stored.files(data, TOP)[0])) == 8
    frames = view_of(data).column(TOP).read(7, 9)
    np.testing.assert_array_equal(frames[0], frames[1])
