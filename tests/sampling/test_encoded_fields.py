"""Video, pictures and text in batches, and `resize=`."""

import math
import pickle
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import replaystore as rs
from replaystore import errors
from replaystore._nesting import flatten, nest
from replaystore.sampling.iteration import block_reader
from replaystore.schema import TEXT
from replaystore.storage.columns import base, raw
from replaystore.storage.media import decoding, video_decoder
from tests import reference
from tests.helpers import assert_same, dataset_of
from tests.servers.fixtures import isolated  # noqa: F401
from tests.servers.static import StaticServer
from tests.storage.media import videos

COMPRESSION = {"observations/top": "video", "observations/wrist": "jpeg", "observations/depth": "png"}
CAMERAS = ["observations/depth", "observations/top", "observations/wrist"]
ALL = ["observations", "observations/words", "actions", "rewards", "subtask"]
SHAPES = [(6, False, False, False), (1, True, False, False), (5, True, True, True), (7, False, True, True)]


def episode(number, steps, terminated=False, resumed=False, lacks_last=False):
    states = steps + (not lacks_last)
    frames = videos.frames(states, 32, 48, start=9 * number)
    return {
        "observations": {
            "top": frames,
            "wrist": frames[:, ::-1],
            "depth": frames[..., :1].astype(np.uint16) * (number + 2),
            "joints": np.arange(states, dtype=np.float32) + 10 * number,
            "words": [f"the state {t} of the episode {number}: 抓" for t in range(states)],
        },
        "actions": np.arange(steps) + 10 * number,
        "rewards": np.ones(steps),
        "subtask": [["reach", "", "grasp the red block slowly"][(t + number) % 3] for t in range(steps)],
        "terminated": terminated,
        "resumed": resumed,
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    episodes = [episode(number, *shape) for number, shape in enumerate(SHAPES)]
    return dataset_of(episodes, tmp_path_factory.mktemp("encoded") / "a.zarr", compression=COMPRESSION)


@pytest.fixture
def decoded(monkeypatch):
    """The frames that were asked of a video decoder."""
    frames = []

    def counting(owner, table, read, wanted, size):
        frames.extend((id(table), frame) for frame in wanted)
        return video_decoder.decode_frames(owner, table, read, wanted, size)

    monkeypatch.setattr(decoding, "decode_frames", counting)
    return frames


def resized(frames, size):
    if frames.dtype == np.uint16:
        return np.stack([Image.fromarray(f[..., 0]).resize(size[::-1], Image.NEAREST) for f in frames])[..., None]
    return np.stack([Image.fromarray(frame).resize(size[::-1], Image.BILINEAR) for frame in frames])


def model(data, size=None):
    episodes = []
    for number, stored in enumerate(data):
        flat = flatten(stored)
        flat |= {name: resized(flat[name], size) for name in CAMERAS if size}
        episodes.append(reference.Episode(nest(flat), number))
    return episodes


def expected_batch(rows):
    """The model's rows hold text as `str`, which NumPy stacks to a fixed width."""
    batch = {key: v.astype(TEXT) if v.dtype.kind == "U" else v for key, v in reference.stack(rows).items()}
    return batch | {"index": np.arange(len(rows))}


def assert_close(found, expected):
    """Resized video is within the stated tolerance, and all else is exact."""
    found, expected = flatten(found), flatten(expected)
    for key in [key for key in expected if key.endswith("/top")]:
        frames, wanted = found.pop(key), expected.pop(key)
        assert (frames.shape, frames.dtype) == (wanted.shape, wanted.dtype)
        assert np.abs(frames.astype(int) - wanted).mean(axis=(-3, -2, -1)).max() < 4
    assert_same(found, expected, exact=False)


@pytest.mark.parametrize("size", [None, (16, 20)])
@pytest.mark.parametrize("options", [{}, {"n_step": 3, "history": 3}])
def test_transitions(data, size, options):
    starts = reference.transition_starts(model(data, size), options.get("history", 1))
    batch = rs.Transitions(data, fields=ALL, resize=size, **options).take(range(len(starts)))
    expected = expected_batch([reference.transition(*start, **options) for start in starts])
    assert_close(batch, expected) if size else assert_same(batch, expected, exact=False)
    if options:
        assert batch["observations"]["words"][0].tolist() == ["", "", "the state 0 of the episode 0: 抓"]


@pytest.mark.parametrize("size", [None, (40, 56)])
@pytest.mark.parametrize("options", [{"steps": 3}, {"steps": 3, "pad": (1, 2), "frameskip": 2}])
def test_windows(data, size, options):
    starts = reference.window_starts(model(data, size), **options)
    batch = rs.Windows(data, fields=ALL, resize=size, **options).take(range(len(starts)))
    expected = expected_batch([reference.window(*start, **options) for start in starts])
    assert_close(batch, expected) if size else assert_same(batch, expected)


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
def test_every_way_of_drawing_gives_the_items_that_it_names(data, shuffle):
    options = {"fields": ALL, "resize": {"observations": (8, 8), "observations/top": (16, 24)}, "history": 2, "seed": 0}
    sampler = rs.Transitions(data, **options)
    copy = pickle.loads(pickle.dumps(sampler))
    drawn = [copy.sample(2) for _ in range(4)] + list(islice(sampler.batches(2, shuffle=shuffle), 4))
    drawn += [*sampler.epoch(4, shuffle=shuffle), rs.Prioritized(sampler).sample(3)]
    drawn += islice(rs.Mix([sampler, copy], [1, 1]).batches(3, shuffle=shuffle), 4)
    for batch in drawn:
        assert batch["observations"]["top"].shape[1:] == (2, 16, 24, 3)
        assert batch["next_observations"]["depth"].shape[1:] == (2, 8, 8, 1)
        assert_same({k: v for k, v in batch.items() if k not in ("weights", "source")}, sampler.take(batch["index"]))


def test_text_is_read_only_if_its_own_field_is_named(data):
    def texts(sampler):
        return {key for key, values in flatten(sampler.sample(2)).items() if values.dtype == TEXT}

    goals = {"goal": rs.Goals("final")}
    assert texts(rs.Transitions(data, goals=goals)) == texts(rs.Transitions(data, fields=["observations"])) == set()
    words = {"observations/words", "next_observations/words", "goal/words"}
    assert texts(rs.Transitions(data, fields=["next_observations/words"], goals=goals)) == words
    assert texts(rs.Transitions(data, goals={"goal": rs.Goals("final", field="observations/words")})) == {"goal"}
    batch = rs.Windows(data, steps=2, fields={"observations": [0], "observations/words": [1, 2]}).take([0])
    assert batch["observations"]["words"].tolist() == [[f"the state {t} of the episode 0: 抓" for t in (1, 2)]]
    assert batch["observations"]["top"].shape == (1, 1, 32, 48, 3)


def test_a_store_whose_only_observations_are_text_says_how_to_read_them():
    data = dataset_of([{"observations": {"room": ["a", "b"]}, "actions": [0]}])
    with pytest.warns(UserWarning, match=r"no observations.*'observations/room'"):
        assert "observations" not in rs.Transitions(data).sample(1)
    with pytest.raises(errors.InvalidValueError, match=r"only text.*'observations/room'"):
        rs.Transitions(data, fields=["observations"])
    with pytest.raises(errors.InvalidValueError, match="only text"):
        rs.Transitions(data, fields=["actions"], goals={"goal": rs.Goals("final")})
    assert rs.Transitions(data, fields=["observations/room"]).sample(1)["next_observations"]["room"].tolist() == ["b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"summed": ["subtask"]}, "cannot be summed"),
        ({"normalize": ["subtask"]}, "is text"),
        ({"normalize": rs.Normalizer.from_values({"subtask": (0, 1)})}, "is text"),
        ({"hindsight": rs.Hindsight(np.add, achieved="observations/words", desired="observations/joints")}, "must fit"),
        ({"resize": 16}, r"\(height, width\)"),
        ({"resize": (0, 4)}, "side"),
        ({"resize": {"actions": (8, 8)}}, "applies to pictures"),
        ({"resize": {"camera": (8, 8)}}, "no field 'camera'"),
        ({"resize": (8, 8), "fields": ["actions"]}, "does not read"),
    ],
)
def test_bad_arguments(data, options, message):
    with pytest.raises(rs.ReplayStoreError, match=message):
        rs.Transitions(data, **options)


def test_goals_are_resized_and_a_frame_is_decoded_once_a_batch(data, decoded):
    goals = {"now": rs.Goals("current"), "end": rs.Goals("final")}
    sampler = rs.Transitions(data, goals=goals, resize=(16, 24), normalize=["observations/joints"])
    batch = sampler.take([0, 0, 1, 5])
    assert sorted(frame for _, frame in decoded) == [0, 1, 2, 5, 6]
    assert batch["now"]["top"].shape == (4, 16, 24, 3)
    assert_same(batch["now"], batch["observations"])
    assert_same(batch["end"], {name: rows[[3, 3, 3, 3]] for name, rows in batch["next_observations"].items()})
    batch["now"]["top"][:] = 0
    assert batch["observations"]["top"].any()


@pytest.mark.parametrize("kind", ["video", "raw", "text"])
def test_hindsight_on_pictures_and_text(kind):
    goals = np.array([f"a long name of the goal {k}" for k in range(8)]) if kind == "text" else videos.frames(8, 32, 48)
    given = {"observations": {"achieved_goal": goals[:4], "desired_goal": goals[4:]}, "rewards": np.zeros(3)}
    data = dataset_of([given], compression="auto" if kind == "text" else kind)
    stored = data[0]["observations"]["achieved_goal"]

    def reward_fn(achieved, goal, info):
        assert_same({"goal": goal[:1]}, {"goal": stored[-1:]})  # at the stored size
        return (achieved == goal).reshape(len(goal), -1).all(axis=1)

    hindsight = rs.Hindsight(reward_fn, strategy="final", k=math.inf)
    resize = None if kind == "text" else (16, 24)
    batch = rs.Transitions(data, fields=list(data.fields), history=2, hindsight=hindsight, resize=resize).take([0, 2])
    desired, final = batch["observations"]["desired_goal"], batch["next_observations"]["achieved_goal"][1, 1]
    assert batch["rewards"].tolist() == [0, 1]
    assert (desired[1] == final).all()
    assert np.all(desired[0, 1] == final)
    assert np.all(desired[0, 0] == ("" if kind == "text" else 0))


def test_resized_pictures_are_normalised_by_channel(data):
    plain, scaled = (rs.Transitions(data, resize=(8, 12), normalize=n, seed=0) for n in (False, ["observations"]))
    batch = scaled.sample(4)
    assert batch["observations"]["top"].dtype == np.float32
    assert_same(batch, scaled.normalizer(plain.sample(4)))


def test_resize_is_in_a_state_only_if_it_is_given(data):
    state = rs.Transitions(data, resize=[8, 8], fields=["observations/top"]).state_dict()
    rs.Transitions(data, resize={"observations/top": (8, 8)}, fields=["observations/top"]).load_state_dict(state)
    plain = rs.Transitions(data, fields=["observations/top"])
    assert (
        plain.state_dict()["arguments"] == "Transitions(n_step=1, gamma=0.99, history=1, fields=['observations/top'])"
    )
    with pytest.raises(errors.InvalidValueError, match="resize"):
        plain.load_state_dict(state)


def test_normalising_states_decodes_nothing(data, monkeypatch):
    fresh = pickle.loads(pickle.dumps(data))  # with no statistics in memory
    mix = rs.Mix([rs.Transitions(fresh, normalize=True)], [1])
    monkeypatch.setattr(decoding.Decoding, "run", lambda self: pytest.fail("something was decoded"))
    hindsight = rs.Hindsight(np.add, achieved="observations/top", desired="observations/wrist")
    sampler = rs.Transitions(fresh, normalize=True, hindsight=hindsight)
    sampler.refresh(renormalize=True)
    mix.refresh(renormalize=True)
    assert list(sampler.normalizer.to_dict()["fields"]) == ["observations/joints"]
    assert mix.normalizer == sampler.normalizer
    cameras_only = dataset_of([{"observations": videos.frames(2, 16, 16)}], compression="video")
    with pytest.warns(UserWarning, match="Nothing is normalised"):
        rs.Transitions(cameras_only, normalize=True)


def test_little_is_made_ahead_of_small_batches_that_are_dear(monkeypatch):
    """Frames count at their stored size, and text by its characters."""
    given = {"observations": np.zeros((30, 512, 512), np.uint8), "note": ["x" * 400_000] * 29}
    data = dataset_of([given], compression={"observations": "raw"})
    taken = []
    gather = raw.RawColumn.take
    monkeypatch.setattr(raw.RawColumn, "take", lambda self, rows: taken.append(rows.size) or gather(self, rows))
    monkeypatch.setattr(base, "BLOCK_BYTES", 1)
    monkeypatch.setattr(base, "core_count", lambda: 2)
    for options, largest in [({"fields": ["note"]}, 2), ({"fields": ["observations"], "resize": (8, 8)}, 4)]:
        sampler = rs.Transitions(data, **options)
        taken.clear()
        for _ in range(8):
            sampler.sample(4)
        assert sampler._prefetched.group_size == largest
    assert max(taken) == 2  # frames at full size at a time


def test_blocks_fetch_a_pool_of_video_in_few_requests_and_decode_only_batches(tmp_path, decoded):
    noise = np.random.default_rng(0).integers(256, size=(3, 41, 64, 64, 3), dtype=np.uint8)
    local = dataset_of(
        [{"observations": frames} for frames in noise], tmp_path / "a.zarr", compression=rs.Video(crf=10)
    )
    with StaticServer(tmp_path) as server:
        sampler = rs.Transitions(rs.open(f"{server.url}/a.zarr"), seed=0)
        epoch = sampler.epoch(2, shuffle="blocks", ahead_bytes=0)
        batches = [next(epoch)]
        assert len(decoded) <= 4
        assert server.sent("bytes") > 400_000
        server.reset()
        batches += epoch
        assert not server.sent("bytes")
    for found, expected in zip(batches, rs.Transitions(local, seed=0).epoch(2, shuffle="blocks"), strict=True):
        assert_same(found, expected)
    assert block_reader.default_sizes(sampler._builder, None, None)[0] == 32 * 2**20 // (64 * 64 * 3)


def test_a_ring_is_sampled_after_it_evicts(tmp_path):
    with rs.create(tmp_path / "a.zarr", compression=COMPRESSION, keep_episodes=2, val_fraction=0, sync=False) as writer:
        writer.add_episode(**episode(0, 3))
        sampler = rs.Transitions(writer.dataset(), fields=ALL, resize=(16, 24))
        before = sampler.take(range(3))
        writer.add_episodes(episode(number, 3) for number in range(1, 5))
        assert_same(sampler.take(range(3)), before)
        sampler.refresh()
    newest = dataset_of([episode(3, 3), episode(4, 3)], compression=COMPRESSION)
    expected = rs.Transitions(newest, fields=ALL, resize=(16, 24)).take(range(6))
    assert_same(sampler.take(range(6)), expected | {"episode_id": expected["episode_id"] + 3})
    assert sampler.stats() == newest.stats()


def test_pieces_and_assigned_text(data, tmp_path):
    late = data[:1].partition({"early": 0.5, "late": 0.5}, along="time")["late"]
    notes = ["a note that is not short", "", "抓"]
    noted = pickle.loads(pickle.dumps(late.assign(note=notes)))
    batch = rs.Transitions(noted, fields=[*ALL, "note"]).take(range(3))
    assert batch.pop("note").tolist() == notes
    assert_same(batch, rs.Transitions(data, fields=ALL).take(range(3, 6)) | {"index": np.arange(3)})
    noted.save(tmp_path / "a.zarr")
    saved = rs.open(tmp_path / "a.zarr")
    assert_same(saved[0], noted[0])
    assert saved.fields["note"] == noted.fields["note"]
    assert saved.fingerprint == noted.fingerprint != late.assign(note=notes[::-1]).fingerprint
    with pytest.raises(errors.InvalidValueError, match="not text"):
        dataset_of([{"observations": [0, 1]}]).assign(rewards=["1.5"])


def test_xarray_and_returns(data):
    arrays = data[:2].to_xarray()
    for name, path in [("observations.top", "observations/top"), ("subtask", "subtask")]:
        expected = np.concatenate([flatten(stored)[path] for stored in data[:2]])
        np.testing.assert_array_equal(arrays[name].values, expected, strict=True)
    assert data[:0].to_xarray()["subtask"].values.shape == (0,)
    assert "subtask" in repr(arrays)

    def critic(seen):
        return np.strings.str_len(seen["words"]) + seen["top"][:, 0, 0, 2]

    found = rs.lambda_returns(data[:1], gamma=1, lam=0, values=critic)
    np.testing.assert_array_equal(found, 1 + critic(data[0]["observations"])[1:])
    with pytest.raises(errors.InvalidValueError, match="'subtask' is text"):
        rs.returns_to_go(data, rewards="subtask")


def test_text_at_one_offset_survives_a_mix():
    """NumPy before 2.3.2 loses long strings when it indexes an array of shape [n, 1]."""
    notes = [f"a note that is too long to be stored inline, {t}" for t in range(5)]
    data = dataset_of([{"observations": np.arange(6.0), "note": notes}])
    parts = [rs.Steps(data, offsets={"note": [0]}, fields=["note"], seed=seed) for seed in (0, 1)]
    batch = rs.Mix(parts, [1, 1], seed=0).sample(8)
    assert batch["note"][np.arange(8)].tolist() == [[notes[t]] for t in batch["t"]]
