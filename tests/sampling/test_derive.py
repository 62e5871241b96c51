"""`derive=`: its batches and statistics beside ones made by hand from the episodes."""

import json
import pickle
import warnings
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.sampling import derived_statistics
from replaystore.storage.columns.encoded.column import EncodedColumn
from tests.helpers import assert_same, counting, dataset_of, random_episode
from tests.sampling.test_worked_values import goal_episode, sparse

DELTAS = rs.deltas("observations")
LEVELS = (0.01, 0.5, 0.99)


def episode(rng, steps, size=3, split="train", lacks_last=False, terminated=False):
    scale = 1 if split == "train" else 1000  # so that a leak shows
    return {
        "observations": scale * rng.normal(5, 2, (steps + 1 - lacks_last, size)).astype(np.float32),
        "actions": scale * rng.normal(1, 2, (steps, size)).astype(np.float32),
        "rewards": rng.normal(size=steps),
        "terminated": terminated,
        "split": split,
    }


@pytest.fixture(scope="module")
def data():
    make = partial(episode, np.random.default_rng(0))
    return dataset_of([make(6), make(5, split="val"), make(4, lacks_last=True, terminated=True), make(1), make(7)])


def everything(sampler):
    return sampler.take(range(len(sampler)))


def assert_describes(stats, rows):
    rows = np.array(rows, np.float64)
    assert_array_equal(stats.count, np.full(rows.shape[1:], len(rows)), strict=True)
    assert_allclose([stats.mean, stats.std, stats.min], [rows.mean(0), rows.std(0), rows.min(0)], atol=1e-5)
    assert_allclose([stats.quantile(q) for q in LEVELS], np.quantile(rows, LEVELS, axis=0), atol=1e-5)


# Each sampler, and the pairs of times, from t, whose differences an item holds.
SAMPLERS = {
    "transitions": (rs.Transitions, (0, 1)),
    "history": (partial(rs.Transitions, history=3), (0, 1)),
    "windows": (partial(rs.Windows, steps=3, pad=(1, 2)), [(0, 1), (1, 2), (2, 3)]),
    "frameskip": (partial(rs.Windows, steps=2, frameskip=2, pad=(0, 1)), [(0, 2), (2, 4)]),
    "positions": (partial(rs.Windows, steps=3, fields={"observations": [0, -1]}), [(0, 3)]),
    "steps": (partial(rs.Steps, offsets={"observations": [-1, 0, 1], "actions": [0, 1]}), [(-1, 0), (0, 1)]),
}
EVERY_KIND = {name: make for name, (make, _) in SAMPLERS.items()} | {
    "sequences": partial(rs.Sequences, steps=4),
    "n_step": partial(rs.Transitions, n_step=3, reward_transform=np.tanh, goals={"goal": rs.Goals("random")}),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_deltas_and_their_statistics(data, name):
    make, pairs = SAMPLERS[name]
    batch = everything(make(data, derive=DELTAS))
    expected, real = [], []
    for episode_id, t in zip(batch["episode_id"], batch["t"], strict=True):
        states = data[int(episode_id)]["observations"]
        for times in t + np.reshape(pairs, (-1, 2)):
            now, later = states[times.clip(0, len(states) - 1)]
            expected.append(later - now)
            if episode_id != 1 and times[0] >= 0 and times[1] < len(states):
                real.append(later - now)
    assert_same(batch, everything(make(data)) | {"deltas": np.reshape(expected, (-1, *np.shape(pairs)[:-1], 3))})
    for selection in (data, data.split("val"), data.bootstrap(0)):
        assert_describes(make(selection, derive=DELTAS).stats(quantiles=LEVELS)["deltas"], real)


def test_deltas_of_sequences_stay_within_episodes(data):
    train = data.split("train")
    rows = []  # the change from each row, and whether it is real
    for each in train:
        rows += [(change, True) for change in np.diff(each["observations"], axis=0)]
        rows += [(np.zeros(3, np.float32), False)] * (2 if each["terminated"] else 1)
    items = [rows[start : start + 3] for start in range(len(rows) - 3)]
    sampler = rs.Sequences(train, steps=4, derive=DELTAS)
    assert_array_equal(everything(sampler)["deltas"], [[change for change, _ in item] for item in items])
    real = [change for item in items for change, is_real in item if is_real]
    assert_describes(sampler.stats(quantiles=LEVELS)["deltas"], real)
    assert sampler.stats(quantiles=0.5) == sampler.stats(quantiles=[0.5])
    batch = everything(rs.Sequences(train, steps=4, derive=DELTAS, normalize=["deltas"]))
    assert not batch["deltas"][batch["is_last"][:, :-1]].any()


@pytest.mark.parametrize("name", ["history", "windows", "steps", "sequences"])
def test_a_concat_with_trimmed_episodes_acts_as_a_store_of_them(data, name):
    with rs.create(None) as writer:
        for each in data:
            writer.add_episode(**each)
        writer.trim([0, 4], 1, -2)
        writer.trim(2, 1)
        joined = rs.concat([data, writer.dataset()])
        found, expected = (EVERY_KIND[name](each, derive=DELTAS) for each in (joined, dataset_of(list(joined))))
        assert_array_equal(everything(found)["deltas"], everything(expected)["deltas"])
        assert found.stats()["deltas"] == expected.stats()["deltas"]


def test_deltas_of_a_group_are_floats_that_do_not_wrap():
    data = dataset_of([random_episode(np.random.default_rng(0), 3)])
    derive = [DELTAS, rs.deltas("observations/joints", name="motion")]
    batch = everything(rs.Transitions(data, derive=derive))
    assert batch["deltas"].keys() == batch["observations"].keys()
    expected = np.diff(data[0]["observations"]["camera"].astype(np.float32), axis=0)
    assert_array_equal(batch["deltas"]["camera"], expected, strict=True)
    assert_array_equal(batch["motion"], batch["deltas"]["joints"], strict=True)


@pytest.mark.parametrize("name", EVERY_KIND)
@pytest.mark.parametrize("clips", [{}, {"clip": 1, "clip_raw": 6}])
def test_other_keys_are_normalised_as_without_derive(data, name, clips):
    make = partial(EVERY_KIND[name], data, seed=0)
    normalizer = rs.Normalizer(make(derive=DELTAS).stats(), fields=[*data.fields, "deltas"], **clips)
    batch = everything(make(derive=DELTAS, normalize=normalizer))
    raw = everything(make(derive=DELTAS))["deltas"]
    is_kept = ~batch["is_last"][:, :-1] if name == "sequences" else ...
    assert_array_equal(batch.pop("deltas")[is_kept], normalizer(raw, field="deltas")[is_kept], strict=True)
    assert_same(batch, everything(make(normalize=normalizer)))


def centred(batch):
    return {"centred": batch["rewards"] - batch["rewards"].mean()}


@pytest.mark.parametrize("derive", [DELTAS, [DELTAS, centred]], ids=["built in", "function"])
def test_batches_do_not_depend_on_how_many_are_made_at_once(data, derive):
    def make():
        return rs.Transitions(data, derive=derive, normalize=["deltas", "rewards"], seed=0)

    sampler, alone = make(), make()
    iterators = [make().batches(4), iter(rs.torch.loader(make(), 4))]
    for _ in range(20):
        batch = sampler.sample(4)
        assert_same(batch, alone.take(batch["index"]))
        for iterator in iterators:
            assert_same({key: np.asarray(values) for key, values in next(iterator).items()}, batch)


def test_a_function_gets_raw_values_and_replaced_keys_have_their_own_statistics(data):
    def doubled(batch):
        return {key: 2 * batch[key] for key in ("observations", "rewards")} | {"effort": batch["actions"] ** 2}

    make = partial(rs.Windows, steps=3, pad=(1, 1))
    raw = everything(make(data.split("train")))
    sampler = make(data.split("train"), derive=doubled, normalize=["observations", "rewards", "effort"])
    stats, batch = sampler.stats(quantiles=LEVELS), everything(sampler)
    for key, values in doubled(raw).items():
        real = values[raw["valid_states" if key == "observations" else "valid"]]
        assert_describes(stats[key], real)
        counted = raw["valid"] if key == "rewards" else ...
        assert_allclose(batch[key][counted], ((values - real.mean(0)) / real.std(0))[counted], atol=1e-5)
    assert not batch["rewards"][~raw["valid"]].any()
    assert stats["actions"] == data.split("train").stats(quantiles=LEVELS)["actions"]


def test_features_are_not_taken_for_a_history_of_the_same_length(data):
    def newest(batch):
        return {key: batch[key][:, -1] for key in ("observations", "next_observations")} | {"x": batch["actions"]}

    stats = rs.Transitions(data, history=3, derive=newest).stats()
    assert stats["observations"].mean.shape == stats["x"].mean.shape == (3,)


def test_an_array_can_replace_a_group():
    def joined(batch, keys=("observations", "next_observations")):
        return {key: np.concatenate(list(batch[key].values()), axis=1) for key in keys}

    rng = np.random.default_rng(0)
    data = dataset_of([{"observations": {"a": rng.normal(size=(9, 2)), "b": rng.normal(size=(9, 1))}}])
    batch = everything(rs.Transitions(data, derive=joined, normalize=True))
    assert_allclose([batch["observations"].mean(0), batch["observations"].std(0)], [[0] * 3, [1] * 3], atol=1e-6)
    assert_array_equal(batch["observations"][1:], batch["next_observations"][:-1])
    with pytest.raises(ValueError, match="but not 'next_observations/a'"):
        rs.Transitions(data, derive=partial(joined, keys=["observations"]), normalize=True)
    with pytest.raises(ValueError, match="put 'observations' in its place, which would stay raw"):
        rs.Transitions(data, derive=joined, normalize=data.stats())


def test_a_function_sees_relabelled_goals_and_rewards():
    data = dataset_of([goal_episode(range(6))])
    make = partial(rs.Transitions, data, hindsight=rs.Hindsight(sparse), seed=0)
    ours = make(derive=lambda batch: {"seen": batch["observations"], "earned": batch["rewards"]})
    plain = make()
    for _ in range(8):
        batch = plain.sample(8)
        assert_same(ours.sample(8), batch | {"seen": batch["observations"], "earned": batch["rewards"]})


@pytest.mark.parametrize("dims", [None, range(2), [2, 0]])
@pytest.mark.parametrize("state_offsets", [{}, {"observations": [-1, 0, 1]}])
def test_relative_actions_and_back(data, dims, state_offsets):
    relative = rs.relative("actions", to="observations", dims=dims)
    make = partial(rs.Steps, data.split("train"), offsets={"actions": range(4)} | state_offsets)
    raw = everything(make())
    states = raw["observations"][:, 1] if state_offsets else raw["observations"]
    expected = raw["actions"].copy()
    for chunk, state in zip(expected, states, strict=True):
        for dim in dims or range(3):
            chunk[:, dim] -= state[dim]
    assert_same(everything(make(derive=relative)), raw | {"actions": expected})
    sampler = make(derive=relative, normalize=["actions"])
    assert_describes(sampler.stats(quantiles=LEVELS)["actions"], expected[raw["valid"]["actions"]])
    chunks = sampler.normalizer.inverse(everything(sampler)["actions"])
    assert_allclose(relative.inverse(chunks, states), raw["actions"], atol=1e-5)
    assert_allclose(relative.inverse(chunks[2], states[2]), raw["actions"][2], atol=1e-5)


def through_json(value):
    return type(value).from_dict(json.loads(json.dumps(value.to_dict())))


@pytest.mark.parametrize("keep", [through_json, lambda value: pickle.loads(pickle.dumps(value))])
def test_statistics_of_absolute_and_of_relative_actions_are_not_confused(data, keep):
    def normalizer(stats):
        return keep(rs.Normalizer(keep(stats), fields=["observations", "actions"]))

    absolute, relative = rs.Steps(data), rs.Steps(data, derive=[RELATIVE, PAD])
    for stats in (data.stats(), data.stored_stats(), absolute.stats()):
        with pytest.warns(UserWarning, match="rs.relative changes 'actions'"):
            rs.Steps(data, derive=RELATIVE, normalize=normalizer(stats))
    with pytest.warns(UserWarning, match="rs.relative changes 'actions'"):
        rs.Mix([relative], [1]).normalizer = normalizer(data.stats())
    own = rs.Steps(data, derive=RELATIVE).stats()
    with pytest.warns(UserWarning, match="'actions' are of relative values"):
        absolute.normalizer = normalizer(own + own)
    with warnings.catch_warnings(action="error"):
        relative.normalizer = normalizer(relative.stats())
        relative.normalizer = keep(rs.Normalizer.from_values({"actions": (0, 2)}))
        relative.normalizer = rs.Normalizer(data.stats())  # of the observations alone
        absolute.normalizer = relative.normalizer = normalizer(own + data.stats())  # as for robots of both kinds
        rs.Steps(data, fields=["observations"], normalize=normalizer(own))


def test_statistics_make_one_batch_to_find_the_derived_keys(data):
    sizes = []

    def spy(batch):
        sizes.append(len(batch["t"]))
        return {}

    sampler = rs.Transitions(data, derive=spy)
    sizes.clear()
    sampler.stats()
    assert sizes == [3]


def test_relative_is_inverted_for_tensors():
    torch = pytest.importorskip("torch")
    chunk = torch.ones(2, 3, requires_grad=True)
    result = rs.relative("actions", to="observations", dims=[2, 0]).inverse(chunk, np.array([10, 20, 30]))
    result.sum().backward()
    assert (result.tolist(), chunk.grad.tolist()) == ([[11, 1, 31]] * 2, [[1, 1, 1]] * 2)
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        chunk = torch.ones(1, dtype=dtype)
        assert (RELATIVE.inverse(chunk, [300.25]).item(), chunk.item()) == (301.25, 1)


def test_a_mix_refuses_deltas_on_different_scales(data):
    def mix(normalize):
        return rs.Mix([rs.Transitions(data, n_step=n, derive=DELTAS, normalize=normalize) for n in (1, 3)], [1, 1])

    assert mix(True).sample(4)["deltas"].shape == (4, 3)
    with pytest.raises(ValueError, match="unlike scales of one store"):
        mix(["deltas"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("features", [17, 70, 600])
def test_rows_of_any_width_are_normalised_to_the_bit(dtype, features):
    data = dataset_of([{"observations": np.random.default_rng(0).normal(size=(41, features)).astype(dtype)}])
    plain = everything(rs.Transitions(data, normalize=True))
    for derive in (DELTAS, lambda batch: {"deltas": batch["t"]}):
        batch = everything(rs.Transitions(data, derive=derive, normalize=True))
        assert_same(batch, plain | {"deltas": batch["deltas"]})


def test_mix_of_robots_of_different_sizes():
    rng = np.random.default_rng(0)
    robots = [dataset_of([episode(rng, 6, size) | {"unread": np.zeros((6, size))}]) for size in (2, 3)]
    pad = rs.pad_features({"observations": 4, "actions": 4})
    make = partial(rs.Transitions, fields=["observations", "actions"], goals={"goal": rs.Goals("final")})
    mix = rs.Mix([make(robot, derive=pad) for robot in robots], [1, 1], seed=0)
    small, large = (robot[0]["actions"] for robot in robots)
    columns = [np.append(small[:, 0], large[:, 0]), np.append(small[:, 1], large[:, 1]), large[:, 2]]
    stats = mix.stats()["actions"]
    assert stats.count.tolist() == [12, 12, 6, 0]
    assert_allclose(stats.mean, [*map(np.mean, columns), np.nan], atol=1e-6)
    mix.normalizer = normalizer = rs.Normalizer(mix.stats(), fields=["observations", "actions"])
    mix.refresh(renormalize=True)
    assert mix.normalizer == normalizer
    batch = mix.sample(16)
    for row, (source, index) in enumerate(zip(batch["source"], batch["index"], strict=True)):
        raw, mask = make(robots[source])[index], np.arange(4) < 2 + source
        assert_array_equal([each[row] for each in batch["feature_mask"].values()], [mask] * 4)
        for key in ("observations", "next_observations", "goal", "actions"):
            padded = np.pad(raw[key], (0, 2 - source))
            assert_array_equal(batch[key][row], normalizer(padded, field=key.replace("goal", "observations")) * mask)


@pytest.mark.parametrize(
    "make",
    [
        partial(rs.Transitions, goals={"goal": rs.Goals("final")}),
        partial(rs.Windows, steps=2, pad=(0, 1), goals={"goal": rs.Goals("final")}),
        partial(rs.Steps, offsets={"observations": [0, 1], "actions": range(3)}),
        partial(rs.Sequences, steps=3),
    ],
)
def test_statistics_of_a_batch_leave_padded_features_out(make):
    rng = np.random.default_rng(0)
    robots = [dataset_of([episode(rng, 6, size)]) for size in (2, 3)]
    pad = rs.pad_features({"observations": 4, "actions": 4})
    batch = rs.Mix([make(robot, derive=pad) for robot in robots], [1, 1], seed=0).sample(16)
    stats = rs.Stats.of(batch)
    assert set(stats) - {"next_observations", "goal"} == {"observations", "actions", "rewards"}
    small, large = (
        rs.Stats.of(make(robot).take(batch["index"][batch["source"] == k])) for k, robot in enumerate(robots)
    )
    for key in set(stats) - {"rewards"}:
        counts = np.array([np.pad(small[key].count, (0, 2)), np.pad(large[key].count, (0, 1))])
        means = np.array([np.pad(small[key].mean, (0, 1)), large[key].mean])
        assert_array_equal([stats[key].count, stats[key].nonfinite], [counts.sum(axis=0), np.zeros(4)])
        assert_allclose(stats[key].mean, [*np.average(means, axis=0, weights=counts[:, :3]), np.nan])


def test_deltas_of_a_padded_field_have_its_mask(data):
    padded = rs.Stats.of(everything(rs.Transitions(data, derive=[rs.pad_features({"observations": 4}), DELTAS])))
    plain = rs.Stats.of(everything(rs.Transitions(data, derive=DELTAS)))
    assert_allclose(padded["deltas"].mean, [*plain["deltas"].mean, np.nan])


def test_a_mix_warns_of_what_does_not_hold_for_all_its_robots():
    rng = np.random.default_rng(0)
    samplers = [rs.Transitions(dataset_of([episode(rng, 6)])) for _ in range(2)]
    for sampler in samplers:
        sampler.normalizer = rs.Normalizer(sampler.stats())
    mix = rs.Mix(samplers, [1, 1])
    with pytest.warns(UserWarning, match="different normalizers"):
        assert mix.normalizer == samplers[0].normalizer
    with pytest.warns(UserWarning, match="Quantiles of several stores"):
        assert mix.stats(quantiles=[0.5]) == mix.stats()
    with pytest.warns(UserWarning, match="renormalize gives them one"):
        mix.refresh(renormalize=True)
    assert samplers[0].normalizer == samplers[1].normalizer


def test_deltas_without_its_field_says_how_to_call_it(data):
    with pytest.raises(TypeError, match=r"not rs\.deltas\."):
        rs.Transitions(data, derive=rs.deltas)


def test_padding_takes_the_statistics_of_the_stored_field_too(data):
    make = partial(rs.Windows, data, steps=2, normalize=rs.Normalizer(data.stats(), fields=["actions"]))
    padded = everything(make(derive=rs.pad_features({"actions": 5})))["actions"]
    assert_array_equal(padded, np.pad(everything(make())["actions"], [(0, 0), (0, 0), (0, 2)]), strict=True)


def test_many_items_are_sampled(monkeypatch):
    monkeypatch.setattr(derived_statistics, "MAX_ITEMS", 500)
    data = dataset_of([{"observations": np.cumsum(np.arange(2001.0))}])
    stats, again = (rs.Transitions(data, derive=DELTAS, seed=seed).stats(quantiles=[0.5]) for seed in (0, 1))
    assert stats == again
    deltas = stats["deltas"]
    assert deltas.sampled and deltas.count == 2000 and not stats["observations"].sampled
    assert_allclose([deltas.mean, deltas.std, deltas.quantile(0.5)], [1000, 577, 1000], rtol=0.1)


def test_statistics_of_built_in_functions_decode_nothing(monkeypatch):
    observations = {"arm": np.arange(4.0), "top": np.zeros((4, 8, 8, 3), np.uint8)}
    data = dataset_of([{"observations": observations}], compression={"observations/top": "png"})
    sampler = rs.Transitions(data, derive=rs.deltas("observations/arm"))
    monkeypatch.setattr(EncodedColumn, "gather", None)
    assert derived_statistics.derived_statistics(sampler._builder, ["deltas"], ())["deltas"].mean == 1


def test_statistics_are_saved_and_refitted(tmp_path):
    with rs.create(tmp_path / "a", val_fraction=0, sync=False) as writer:
        writer.add_episode(observations=[0.0, 1, 4])
        sampler = rs.Transitions(writer.dataset(), derive=DELTAS, normalize=["deltas"])
        stats = sampler.stats(quantiles=LEVELS)
        writer.save_stats("v1", stats)
        writer.add_episode(observations=[0.0, 8])
    sampler.refresh(renormalize=True)
    assert sampler.normalizer.inverse(0) == 4
    sampler.data.save(tmp_path / "b")
    assert rs.open(tmp_path / "b").stored_stats("v1") == stats


def test_saved_states_and_pickles(data):
    make = partial(rs.Transitions, data, derive=[DELTAS, centred])
    sampler = make(normalize=["deltas"], seed=0)
    sampler.sample(4)
    state, copy, resumed = json.loads(json.dumps(sampler.state_dict())), pickle.loads(pickle.dumps(sampler)), make()
    assert state["arguments"].endswith("derive=[deltas('observations'), function])")
    resumed.load_state_dict(state)
    batch = sampler.sample(4)
    assert_same(resumed.sample(4), batch)
    assert_same(copy.sample(4), batch)
    with pytest.raises(ValueError, match="derive="):
        make(derive=DELTAS).load_state_dict(state)


def test_live_samplers():
    with rs.create(None, val_fraction=0) as writer, rs.Recorder(writer) as recorder:
        plain = rs.Transitions(recorder.live(), derive=DELTAS)
        sampler = rs.Transitions(recorder.live(), derive=[DELTAS, lambda batch: {"cut": batch["truncations"]}])
        recorder.reset(0.0)
        recorder.step(0, 0, 1.0)
        recorder.step(0, 0, 4.0, truncated=True)
        recorder.reset(0.0)
        recorder.step(0, 0, 8.0)
        plain.normalizer = rs.Normalizer(plain.stats(), fields=["deltas"])  # of the finished episode
        assert everything(sampler)["cut"].tolist() == [False, True, False]
        for each in (plain, rs.Prioritized(plain)):
            for _ in range(5):
                batch = each.sample(4)
                assert_array_equal(batch["deltas"], np.array([-1, 1, 6])[batch["index"]])


def test_fields_may_have_the_names_that_functions_add():
    data = dataset_of([counting(3, deltas=[7.0] * 3, feature_mask=[1] * 3, is_last=[0] * 3)])
    batch = everything(rs.Transitions(data, derive=lambda batch: {"is_last": batch["deltas"]}))
    assert flatten(batch).keys() >= set(data.fields) and batch["is_last"].tolist() == [7] * 3
    with pytest.raises(ValueError, match="already have 'deltas'"):
        rs.Transitions(data, derive=DELTAS)
    assert rs.Transitions(data, derive=DELTAS, fields=["observations"]).stats()["deltas"].mean == 1


def in_place(batch):
    batch["actions"] += 1
    return {}


def first_row(batch):
    return {"x": batch["rewards"][:1]}


RELATIVE = rs.relative("actions", to="observations")
PAD = rs.pad_features({"actions": 4})
REFUSED = [
    (rs.Transitions, first_row, r"first_row returned 'x' with shape \(1,\) for a batch of 3"),
    (rs.Transitions, lambda b: {"x": 1.0}, r"returned 'x' with shape \(\)"),
    (rs.Transitions, lambda b: {"x": [None] * 3}, "returned 'x', which must be an array"),
    (rs.Transitions, lambda b: {"t": b["t"]}, "<lambda> returned 't', which is reserved"),
    (rs.Transitions, lambda b: {"weights": b["t"]}, "'weights', which is reserved"),
    (EVERY_KIND["sequences"], lambda b: {"is_first": b["t"]}, "'is_first', which is reserved"),
    (EVERY_KIND["n_step"], lambda b: {"goal_offset": b["t"]}, "'goal_offset', which is reserved"),
    (rs.Transitions, lambda b: b["t"], "must return a dict"),
    (rs.Transitions, in_place, "read-only"),
    (rs.Transitions, "deltas", "derive must be a function"),
    (partial(rs.Transitions, normalize=True), lambda b: {"observations": b["actions"]}, "not 'next_observations'"),
    (partial(rs.Transitions, normalize=["delta"]), DELTAS, "no field 'delta'.*deltas"),
    (partial(rs.Transitions, normalize=rs.Normalizer.from_values({"deltas": ([0, 0], 1)})), DELTAS, r"shape \(2,\)"),
    (rs.Transitions, rs.deltas("state"), "needs numbers under 'state'"),
    (rs.Transitions, rs.deltas("actions"), "needs two rows of 'actions'"),
    (rs.Steps, DELTAS, "needs two rows of 'observations'"),
    (partial(rs.Steps, offsets={"observations": [-2, -1]}), RELATIVE, "needs 'observations' at t"),
    (EVERY_KIND["sequences"], RELATIVE, "needs 'observations' at t"),
    (rs.Transitions, rs.relative("observations", to="actions"), "'next_observations' in other units"),
    (rs.Steps, rs.relative("actions", to="observations", dims=[3]), "has 3 features"),
    (rs.Steps, [PAD, RELATIVE], "before pad_features"),
    (rs.Steps, [rs.relative("observations", to="observations"), RELATIVE], "absolute values of 'observations'"),
    (rs.Steps, [PAD, PAD], "Pad a field once"),
    (rs.Steps, rs.pad_features({"actions": 2}), "has 3 features"),
    (rs.Steps, rs.pad_features({"rewards": 2}), "needs a vector"),
]


@pytest.mark.parametrize(("make", "derive", "message"), REFUSED, ids=[message for *_, message in REFUSED])
def test_refused(data, make, derive, message):
    with pytest.raises((rs.ReplayStoreError, ValueError), match=message):
        make(data, derive=derive)
