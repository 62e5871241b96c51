"""A concat gives what one store with the same episodes gives."""

import html
import json
import os
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.errors import DamagedStoreError, InvalidTypeError, InvalidValueError, OutOfRangeError
from replaystore.storage.sources.base import ByteSource
from tests.helpers import assert_same, counting, dataset_of, random_episode
from tests.servers.fixtures import isolated  # noqa: F401
from tests.servers.static import StaticServer
from tests.storage.media.videos import frames


def episodes(seed, count, split="train"):
    rng = np.random.default_rng(seed)
    for k in range(count):
        episode = random_episode(rng, int(rng.integers(9, 15)), *map(bool, rng.integers(0, 2, 3)))
        yield episode | {"split": ["train", "val", "train", split][k % 4], "metadata": {"task": f"{seed}.{k}"}}


def one_store(parts, state_fields=("hidden",)):
    return dataset_of((episode for part in parts for episode in part), state_fields=state_fields)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A plain store, an empty one, a ring with evictions and a deletion, and a zip with other encodings."""
    folder = tmp_path_factory.mktemp("parts")
    plain = dataset_of(episodes(0, 5, "test"), folder / "plain", state_fields=["hidden"])
    with rs.create(folder / "ring", keep_steps=70, state_fields=["hidden"], sync=False) as writer:
        writer.add_episodes(episodes(1, 14, "other"))
        writer.delete([11])
    zipped = dataset_of(episodes(2, 4, "test"), state_fields=["hidden"])
    zipped.save(folder / "last.zip", compression={"observations/camera": "raw", "costs": "zstd"})
    return [plain, dataset_of([], folder / "empty"), rs.open(folder / "ring"), rs.open(folder / "last.zip")]


@pytest.fixture(scope="module")
def joined(parts):
    return rs.concat(parts)


@pytest.fixture(scope="module")
def whole(parts):
    return one_store(parts)


def assert_same_batch(found, expected, data, model):
    """Apart from the ids, which must name the same episodes."""
    renamed = dict(zip(model.ids.tolist(), data.ids.tolist(), strict=True))
    ids = np.vectorize(renamed.__getitem__)(expected["episode_id"])
    assert_same(found, expected | {"episode_id": ids})


def reward(achieved, goal, info):
    return (achieved == goal).all(-1) - info["effort"]


SAMPLERS = {
    "transitions": lambda data, stats: rs.Transitions(data, n_step=3, history=2, normalize=stats, seed=0),
    "windows": lambda data, stats: rs.Windows(data, steps=8, pad=(2, 2), metadata=["task"], resize=(8, 8), seed=0),
    "hindsight": lambda data, stats: rs.Transitions(data, hindsight=rs.Hindsight(reward, strategy="random"), seed=0),
    "sequences": lambda data, stats: rs.Sequences(data, steps=20, seed=0),
    "prioritized": lambda data, stats: rs.Prioritized(rs.Transitions(data, seed=0)),
    "mix": lambda data, stats: rs.Mix([rs.Transitions(data.split(s), seed=0) for s in ("train", "test")], [1, 1]),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_give_the_batches_of_one_store(joined, whole, name):
    ours, theirs = (SAMPLERS[name](data, whole.stats()) for data in (joined, whole))
    assert_same_batch(ours.sample(300), theirs.sample(300), joined, whole)
    state = json.loads(json.dumps(ours.state_dict()))
    restored = SAMPLERS[name](pickle.loads(pickle.dumps(joined)), whole.stats())
    restored.load_state_dict(state)
    assert_same(restored.sample(50), ours.sample(50))


def test_blocks_and_loader_workers(joined, whole):
    blocks = {"shuffle": "blocks", "block_items": 20, "pool_blocks": 2}
    ours, theirs = (rs.Transitions(data, seed=0) for data in (joined, whole))
    for found, expected in zip(ours.epoch(64, **blocks), theirs.epoch(64, **blocks), strict=True):
        assert_same_batch(found, expected, joined, whole)
    found = next(iter(rs.torch.loader(ours, 64, num_workers=1)))
    np.testing.assert_array_equal(found["actions"], theirs.take(found["index"].numpy())["actions"])


SELECTIONS = {
    "all": lambda data: data,
    "split": lambda data: data.split("test"),
    "shuffled": lambda data: data[np.random.default_rng(0).permutation(len(data))],
    "pieces": lambda data: data.partition({"early": 0.5, "late": 0.5}, along="time")["late"],
    "by task": lambda data: data.partition({"a": 0.5, "b": 0.5}, by="task")["a"],
    "assigned": lambda data: data.assign(extra=np.arange(data.num_steps))[::-2],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_read_as_in_one_store(joined, whole, name):
    data, model = (SELECTIONS[name](each) for each in (joined, whole))
    for found in (data, pickle.loads(pickle.dumps(data))):
        np.testing.assert_equal(list(found), list(model))
        assert found.fingerprint == model.fingerprint
    assert data.stats(quantiles=[0.5]) == model.stats(quantiles=[0.5])
    assert data.table().drop(columns=["id", "store", "id_in_store"]).equals(model.table().drop(columns="id"))


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_and_concats_can_be_concatenated(parts, name):
    inputs = [SELECTIONS[name](data) for data in (parts[3], rs.concat(parts[:3]))]
    data = rs.concat(inputs)
    np.testing.assert_equal(list(data), [episode for part in inputs for episode in part])
    items = [rs.Transitions(each, fields=["actions"]) for each in (data, *inputs)]
    found, *expected = (sampler.take(range(len(sampler)))["actions"] for sampler in items)
    np.testing.assert_array_equal(found, np.concatenate(expected))


def test_ids_lead_back_to_the_stores(joined, parts):
    assert joined.ids.tolist() == [4 * number + k for k, part in enumerate(parts) for number in part.ids]
    for row in joined.table().itertuples():
        np.testing.assert_equal(rs.open(row.store).select([row.id_in_store])[0], joined.select([row.id])[0])


def test_train_statistics_are_pooled(joined, whole):
    for name, expected in whole.stored_stats().items():
        found = joined[:1].stored_stats()[name]
        for part in ("count", "min", "max", "mean", "std"):
            np.testing.assert_allclose(getattr(found, part), getattr(expected, part), rtol=1e-12, atol=1e-14)


def test_copies_and_xarray(joined, whole, tmp_path):
    joined.save(tmp_path / "saved")
    for copy in (rs.open(tmp_path / "saved"), rs.transform(joined, dict, tmp_path / "transformed")):
        assert (copy.fingerprint, copy.ids.tolist()) == (whole.fingerprint, joined.ids.tolist())
    assert rs.append(tmp_path / "saved").add_episode(**whole[0]) > joined.ids.max()
    merged = rs.merge([joined], tmp_path / "merged")
    np.testing.assert_equal([one | {"metadata": 0} for one in merged], [one | {"metadata": 0} for one in whole])
    for name in ("actions", "observations.camera"):
        np.testing.assert_array_equal(joined.to_xarray()[name], whole.to_xarray()[name])


def test_a_url_is_a_part(parts, whole):
    folder = Path(view_of(parts[0]).location)
    with StaticServer(folder.parent) as server:
        data = rs.concat([f"{server.url}/plain", *parts[1:]])
        assert_same_batch(*(rs.Transitions(each, seed=0).sample(200) for each in (data, whole)), data, whole)
        assert data.refresh() is data


def test_refresh_follows_each_store_and_keeps_priorities(tmp_path):
    writers = [rs.create(None, val_fraction=0, **options) for options in ({}, {"keep_episodes": 2}, {})]
    fixed = dataset_of([counting(3, 0, metadata={"k": 0})])[:1]
    data = rs.concat([writers[0].dataset(), writers[1].dataset(), writers[2].dataset().latest(episodes=3), fixed])
    sampler = rs.Prioritized(rs.Transitions(data.split("train"), metadata=["k"], seed=0), alpha=1)
    rng = np.random.default_rng(0)
    priorities = {}
    for k in range(1, 20):
        writer = writers[rng.integers(3)]
        split = str(rng.choice(["train", f"new{k}"], p=[0.8, 0.2]))
        number = writer.add_episode(**counting(int(rng.integers(1, 5)), 10 * k, metadata={"k": k}, split=split))
        if k % 7 == 0:
            writer.delete([number])
        sampler.refresh()
        expected = [*writers[0].dataset(), *writers[1].dataset(), *writers[2].dataset().latest(episodes=3), *fixed]
        batch = sampler.take(range(len(sampler)))
        assert batch["actions"].tolist() == [a for one in expected if one["split"] == "train" for a in one["actions"]]
        np.testing.assert_array_equal(batch["metadata"]["k"], batch["actions"] // 10)
        state = sampler.state_dict()
        names = list(zip(batch["episode_id"].tolist(), batch["actions"].tolist(), strict=True))
        np.testing.assert_allclose(state["raw_priorities"], [priorities.get(n, state["raw_largest"]) for n in names])
        new = rng.random(len(names))
        sampler.update(batch, new)
        priorities = dict(zip(names, new + 1e-6, strict=True))
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(data)).refresh()), expected)


def test_empty_stores_are_checked_once_they_have_fields():
    first, second = rs.create(None), rs.create(None, attrs={"fps": 5})
    data = rs.concat([rs.create(None).dataset(), first.dataset()])
    assert (len(data), data.fields, len(data.table()), list(data)) == (0, {}, 0, [])
    first.add_episode(**counting(2))
    data = rs.concat([data.refresh(), second.dataset()])
    second.add_episode(observations=np.zeros((3, 2)))
    with pytest.raises(InvalidValueError, match=r"'actions' is a step field of float64\[\] in .* but missing"):
        data.refresh()


def test_attrs_that_differ_are_left_out_with_one_warning():
    first = dataset_of([counting(2)], attrs={"fps": 5, "robot": "arm"})
    writer = rs.create(None, attrs={"fps": 10, "robot": "arm"})
    data = rs.concat([first, writer.dataset()])
    writer.add_episode(**counting(2))
    with pytest.warns(UserWarning, match="The concat mixes frame rates.* 5 in .* 10 in"):
        data = data.refresh()
    writer.add_episode(**counting(2))
    with warnings.catch_warnings(action="error"):
        assert data.refresh().attrs == {"robot": "arm"}


def test_a_task_index_with_two_meanings_is_warned_of():
    stores = [
        dataset_of([counting(2, task_index=[0, 0], metadata={"task": task})]) for task in ("wipe", "wipe", "pour")
    ]
    with warnings.catch_warnings(action="error"):
        rs.concat(stores[:2])
    with pytest.warns(UserWarning, match="task_index 0 is 'wipe' in .* but 'pour'"):
        rs.concat(stores)


def test_what_has_no_meaning_is_refused(parts, joined, tmp_path):
    shutil.copytree(view_of(parts[0]).location, tmp_path / "copy")
    halves = parts[0].partition({"a": 0.5, "b": 0.5})
    overlapping = rs.Mix([rs.Transitions(joined), rs.Transitions(parts[0])], [1, 1])
    refused = {
        "is given twice": lambda: rs.concat([joined, parts[0][:1]]),
        "is a copy of the files of": lambda: rs.concat([parts[0], tmp_path / "copy"]),
        "at least one": lambda: rs.concat([]),
        "'extra' is missing": lambda: rs.concat([parts[0], SELECTIONS["assigned"](parts[2])]),
        "no common order in time": lambda: joined.latest(steps=10),
        "No dataset of this concat": rs.concat([parts[0][:2], parts[3]]).refresh,
        "cannot carry a selection by position": joined[:2].refresh,
        "would leak": lambda: rs.Transitions(rs.concat([halves["a"], parts[2]]), normalize=True),
        "count twice": overlapping.stats,
    }
    for message, call in refused.items():
        with pytest.raises(InvalidValueError, match=message):
            call()
    with pytest.raises(InvalidTypeError, match="takes a list"):
        rs.concat(joined)


@pytest.mark.parametrize("name", ["actions", "costs"])
def test_no_row_outside_the_stores_is_read(joined, name):
    view = view_of(joined)
    ends = view.spans.starts("step") + view.spans.steps
    for row in (ends[4], ends[-1], view.spans.starts("step")[5] - 1, 2**61, -2):
        with pytest.raises(OutOfRangeError):
            view.column(name).take(np.array([0, row]))


def test_damage_is_named_by_its_own_store_and_id(tmp_path):
    stores = [dataset_of([counting(3), counting(3, 70)], tmp_path / name) for name in "ab"]
    shard = tmp_path / "b" / "actions" / "c.0"
    shard.write_bytes(shard.read_bytes().replace(np.float64(71).tobytes(), bytes(8)))
    with pytest.raises(DamagedStoreError, match=r"/b\b.*episode 1\b"):
        rs.concat(stores).save(tmp_path / "copy")


def test_windows_cross_the_pages_of_each_store():
    rows = np.arange(2 * 65 * 128.0).reshape(2, 65, 128)
    stores = [dataset_of([{"observations": own}], keep_steps=keep) for own, keep in zip(rows, (64, 128), strict=True)]
    ours, theirs = (
        rs.Windows(data, steps=9, pad=(3, 3)) for data in (rs.concat(stores), one_store(stores, state_fields=[]))
    )
    np.testing.assert_array_equal(*(each.take(range(len(theirs)))["observations"] for each in (ours, theirs)))


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="counts mappings in /proc")
def test_descriptors_and_mappings_are_bounded(tmp_path, monkeypatch):
    for k in range(8):
        rows = np.repeat(np.arange(65.0) + 100 * k, 512).reshape(65, 512)
        dataset_of([{"observations": rows}], tmp_path / str(k), keep_steps=64)  # in shards of 8 rows
    monkeypatch.setattr(ByteSource, "max_views", 45)  # one store may map all its 9 shards, but eight may not
    descriptors = len(os.listdir("/dev/fd"))
    data = rs.concat([tmp_path / str(k) for k in range(8)])
    sampler = rs.Transitions(data)
    for index in np.random.default_rng(0).permutation(512)[:200].tolist():
        assert sampler.take([index])["observations"][0, 0] == index // 64 * 100 + index % 64
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert 8 <= Path("/proc/self/maps").read_text().count(str(tmp_path)) <= 45 + 8  # and each store's history


@pytest.fixture(scope="module")
def cameras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cameras")
    for k, compression in enumerate(["zstd", "video", "png"]):
        made = [
            {"observations": {"top": frames(5, start=9 * k + n), "x": np.ones((5, 1), np.float32) * k}}
            | {"actions": np.full((4, 1), n, np.float32), "say": [f"{k} é{n}"] * 4, "metadata": {"task": "push"}}
            for n in range(2)
        ]
        dataset_of(made, folder / compression, compression={"observations/top": compression}, attrs={"fps": 10})
    return [str(folder / name) for name in ("zstd", "video", "png")]


def test_each_store_may_encode_a_field_its_own_way(cameras, tmp_path):
    data = rs.concat(cameras)
    expected = [episode for path in cameras for episode in rs.open(path)]
    model = dataset_of(expected)
    ours, theirs = (rs.Windows(d, steps=2, pad=(1, 0), fields=["observations", "say"], seed=0) for d in (data, model))
    assert_same_batch(ours.sample(40), theirs.sample(40), data, model)
    np.testing.assert_allclose(*(d.stored_stats()["observations/top"].mean for d in (data, model)))
    data.save(tmp_path / "saved")
    for copy in (data, rs.open(tmp_path / "saved"), rs.transform(data, dict, tmp_path / "transformed")):
        np.testing.assert_equal(list(copy), expected)  # so nothing was coded with loss
        assert copy.select(data.ids[2:4]).fingerprint == rs.open(cameras[1]).fingerprint
    rs.export(data, tmp_path / "lerobot", format="lerobot")
    back = rs.convert(tmp_path / "lerobot", tmp_path / "back")
    [camera] = (name for name, field in back.fields.items() if len(field.shape) == 3)
    for found, episode in zip(back, expected, strict=True):
        assert np.abs(flatten(found)[camera][:4] - episode["observations"]["top"][:4].astype(int)).mean() < 4


def test_commands_that_read_take_several_stores(cameras, tmp_path):
    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    facts = json.loads(run("info", *cameras, "--json"))
    alone = [json.loads(run("info", path, "--json")) for path in cameras]
    assert (facts["episodes"], facts["bytes_on_disk"]) == (6, sum(one["bytes_on_disk"] for one in alone))
    for name, field in facts["fields"].items():
        for size in ("bytes_on_disk", "bytes_decoded"):
            assert field[size] == sum(one["fields"][name][size] for one in alone)
    assert json.loads(run("stats", *cameras, "--json"))["fields"]["observations/x"]["mean"] == [1]
    assert [one["ok"] for one in json.loads(run("verify", *cameras, "--json"))] == [True] * 3
    run("report", *cameras, "-o", tmp_path / "page.html", "--episodes", "0,4,5")
    page = html.unescape((tmp_path / "page.html").read_text())
    assert "rs.concat(['zstd', 'video', 'png'])" in page and os.path.dirname(cameras[0]) not in page
    run("view", *cameras, "--episode", 4, "--save", tmp_path / "4.rrd")
    run("export", *cameras, tmp_path / "all.npz")
    assert len(np.load(tmp_path / "all.npz")["actions"]) == 24
    run("copy", *cameras, tmp_path / "all.zip")
    assert rs.open(tmp_path / "all.zip").ids.tolist() == [0, 3, 1, 4, 2, 5]
    assert "one store" in run("stats", *cameras, "--save", "v1", code=2)
    assert "one store" in run("info", *cameras, "--card", code=2)
    assert "one store" in run("copy", "--skip-damaged", *cameras, tmp_path / "rescued", code=2)
