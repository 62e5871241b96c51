"""Ring buffers keep the newest episodes, and give the disk back."""

import pickle

import numpy as np
import pytest

import replaystore as rs
from tests.helpers import counting, files_in


def wide(steps, value=0):
    noise = np.random.default_rng(value).random((steps + 1, 32))
    return counting(steps, start=value, observations=noise, metadata={"value": value})


def test_the_oldest_whole_episodes_go_and_never_the_newest():
    writer, kept = rs.create(None, keep_steps=10, keep_episodes=3), []
    for steps in (4, 6, 1, 1, 1, 25, 2):
        writer.add_episode(**counting(steps))
        kept.append(writer.dataset().ids.tolist())
    assert kept == [[0], [0, 1], [1, 2], [1, 2, 3], [2, 3, 4], [5], [6]]
    writer.add_episodes([counting(1)] * 100)
    assert writer.dataset().ids.tolist() == [104, 105, 106]


@pytest.mark.parametrize("compression", ["raw", "zstd"])
@pytest.mark.parametrize("ring", [{"keep_steps": 2000}, {"keep_episodes": 40}])
def test_a_ring_stays_within_twice_its_capacity(tmp_path, ring, compression):
    capacity, sizes = 2000 * (32 + 2) * 8, []
    with rs.create(tmp_path, sync=False, compression=compression, **ring) as writer:
        for value in range(400):
            writer.add_episode(**wide(50, value))
            if value % 5 == 4:
                writer.delete([value])
            if value % 7 == 0:
                sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()))
    assert max(sizes) <= 2 * capacity
    assert "_episodes/c.0.0" not in files_in(tmp_path)
    data = rs.open(tmp_path)
    assert data.ids.tolist() == [value for value in range(360, 400) if value % 5 != 4]
    for episode_id, episode in zip(data.ids.tolist(), data, strict=True):
        assert (episode["observations"] == wide(50, episode_id)["observations"]).all()
        assert episode["metadata"] == {"value": episode_id}


def test_an_old_snapshot_is_told_to_refresh_and_an_old_sampler_goes_on():
    writer = rs.create(None, keep_steps=500)
    writer.add_episodes(wide(50, value) for value in range(10))
    old, sampler = rs.open(writer.path), rs.Transitions(writer.dataset())
    writer.add_episodes(wide(50, value) for value in range(10, 100))
    for reach in (lambda: old[0], lambda: rs.Transitions(old), old.stats):
        with pytest.raises(rs.ReplayStoreError, match=r"refresh\(\)"):
            reach()
    assert (sampler.take(range(50))["observations"] == wide(50)["observations"][:50]).all()
    assert old.refresh().ids.tolist() == list(range(90, 100))


def test_a_samplers_state_can_be_saved_however_far_the_ring_has_turned():
    writer = rs.create(None, keep_steps=500)
    writer.add_episodes(wide(50, value) for value in range(10))
    expected, sampler = rs.open(writer.path).fingerprint, rs.Transitions(rs.open(writer.path))
    pickled = pickle.dumps(sampler)
    writer.add_episodes(wide(50, value) for value in range(10, 100))
    assert sampler.state_dict()["fingerprint"] == expected
    assert sampler.data.stats()["actions"].count == 500
    with pytest.raises(rs.ReplayStoreError, match=r"refresh\(\)"):
        pickle.loads(pickled)


@pytest.mark.parametrize("compression", ["raw", "zstd"])
def test_reading_a_samplers_episodes_after_the_ring_has_turned_costs_it_no_rows(compression):
    writer = rs.create(None, keep_steps=500, compression=compression)
    writer.add_episodes(wide(50, value) for value in range(10))
    sampler = rs.Transitions(rs.open(writer.path))
    writer.add_episodes(wide(50, value) for value in range(10, 100))
    for value, episode in enumerate(sampler.data):
        assert (episode["observations"] == wide(50, value)["observations"]).all()
        assert episode["metadata"] == {"value": value}
    expected = np.concatenate([wide(50, value)["observations"][:50] for value in range(10)])
    assert (sampler.take(range(500))["observations"] == expected).all()


def test_the_state_of_a_sampler_with_assigned_fields_can_be_saved_after_the_ring_has_turned():
    writer = rs.create(None, keep_steps=500)
    writer.add_episodes(wide(50, value) for value in range(10))
    expected = rs.open(writer.path).assign(x=np.zeros(500)).fingerprint
    sampler = rs.Transitions(rs.open(writer.path).assign(x=np.zeros(500)), fields=["x"])
    writer.add_episodes(wide(50, value) for value in range(10, 100))
    assert sampler.state_dict()["fingerprint"] == expected


def test_a_copy_is_no_ring_and_a_new_ring_takes_it_back(tmp_path):
    with rs.create(None, keep_episodes=2) as ring:
        ring.add_episodes(wide(3, value) | {"split": split} for value, split in enumerate(["train", "val", "test"]))
        ring.dataset().save(tmp_path / "copy")
    with rs.create(None, keep_episodes=2) as restored:
        restored.add_episodes(rs.open(tmp_path / "copy"))
        assert restored.dataset().fingerprint == ring.dataset().fingerprint
        restored.add_episode(**wide(3))
        assert len(restored.dataset()) == 2
    with rs.append(tmp_path / "copy") as copy:
        copy.add_episode(**wide(3))
        assert len(copy.dataset()) == 3
