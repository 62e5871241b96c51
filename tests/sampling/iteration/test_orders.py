"""Seeds, epochs, ranks, blocks, reading ahead and resuming."""

import gc
import itertools
import json
import pickle
import random
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import replaystore as rs
from replaystore.sampling.iteration import orders
from replaystore.sampling.iteration.batch_sources import ItemBatchSource
from replaystore.storage.columns.raw import RawColumn
from tests.helpers import assert_same, counting, dataset_of, random_episode
from tests.sampling.test_against_reference import reward_fn

SHUFFLES = [True, False, "blocks"]


@pytest.fixture(scope="module")
def episodes():
    rng = np.random.default_rng(0)
    return [random_episode(rng, int(steps), terminated=steps % 2 == 0) for steps in rng.integers(1, 12, 12)]


@pytest.fixture(scope="module")
def data(episodes):
    return dataset_of(episodes, val_fraction=0.2)


def busy(data, seed=0):
    return rs.Transitions(data, n_step=2, hindsight=rs.Hindsight(reward_fn), normalize=True, seed=seed)


def indices(batches):
    return np.concatenate([batch["index"] for batch in batches]).tolist()


def small_blocks(shuffle):
    return {"shuffle": shuffle} | ({"block_items": 4, "pool_blocks": 3} if shuffle == "blocks" else {})


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_seed_gives_the_same_batches_however_the_store_is_laid_out(episodes, data, shuffle):
    other = dataset_of(episodes, val_fraction=0.2, compression="zstd", keep_steps=200)
    ours, theirs = busy(data).batches(8, shuffle=shuffle), busy(other).batches(8, shuffle=shuffle, ahead_bytes=0)
    for a, b in itertools.islice(zip(ours, theirs, strict=True), 30):
        assert_same(a, b)


def test_sample_and_batches_are_one_stream_of_draws(data):
    whole, mixed = rs.Transitions(data, seed=3).sample(600)["index"], rs.Transitions(data, seed=3)
    stream = mixed.batches(7)
    drawn = indices(next(stream) if k % 5 > 2 else mixed.sample(3 + k // 40) for k in range(100))
    assert drawn == whole[: len(drawn)].tolist()


def test_neighbouring_seeds_share_nothing_and_no_global_generator_moves():
    data, before = dataset_of([counting(100_000)]), (random.getstate(), np.random.get_state()[1:3])
    a, b, c, d = (set(rs.Transitions(data, seed=seed).sample(100)["index"]) for seed in (0, 1, None, None))
    assert len(a | b | c | d) > 390
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before)


def test_batches_are_fresh_and_writable(data):
    sampler, twin = rs.Transitions(data, seed=0), rs.Transitions(data, seed=0)
    for _ in range(20):
        batch = sampler.sample(4)
        assert_same(batch, twin.sample(4))
        for values in rs._nesting.flatten(batch).values():
            assert values.flags.c_contiguous
            values[...] = 1


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_an_epoch_gives_each_item_once(data, shuffle):
    sampler = rs.Transitions(data, seed=0)
    first, second = (sampler.epoch(8, **small_blocks(shuffle)) for _ in range(2))
    batches = list(first)
    assert len(first) == len(batches) == -(-len(sampler) // 8)
    assert sorted(indices(batches)) == list(range(len(sampler)))
    assert (indices(batches) == indices(second)) == (not shuffle)
    assert [len(b["t"]) for b in sampler.epoch(8, shuffle=shuffle, drop_last=True)] == [8] * (len(sampler) // 8)


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_ranks_share_an_epoch_equally(data, shuffle):
    shares = [
        indices(rs.Transitions(data, seed=0).epoch(4, **small_blocks(shuffle), rank=rank, world_size=3))
        for rank in range(3)
    ]
    assert {len(share) for share in shares} == {data.num_steps // 12 * 4}
    assert len(set().union(*shares)) == data.num_steps // 12 * 12


def test_ranks_draw_differently_and_in_order_goes_round(data):
    a, b = (next(rs.Transitions(data, seed=0).batches(20, rank=rank, world_size=2)) for rank in range(2))
    assert indices([a]) != indices([b])
    sampler = rs.Transitions(data)
    for _ in range(2):
        assert indices(itertools.islice(sampler.batches(50, shuffle=False), 4)) == [
            k % len(sampler) for k in range(200)
        ]


@given(items=st.integers(1, 300), block=st.integers(1, 40), pool=st.integers(1, 9), lap=st.integers(0, 2))
def test_blocks_cover_each_lap_and_each_pool_is_what_is_read_for_it(items, block, pool, lap):
    order, position, seen = orders.Blocks(7, items, 0, 1, block, pool), lap * items, []
    while position < (lap + 1) * items:
        *which, stop = order.pool_at(position)
        drawn = order(position, stop - position)[0].tolist()
        assert sorted(drawn) == [item for run in order.runs(*which) for item in range(*run)]
        assert len(drawn) <= block * pool
        seen, position = seen + drawn, stop
    assert sorted(seen) == list(range(items))
    assert order(0, 3 * items)[0][lap * items :][:items].tolist() == seen


@pytest.mark.parametrize("kind", ["transitions", "windows"])
def test_blocks_request_every_row_before_it_is_taken(data, monkeypatch, kind):
    requested, column = set(), data._view.column("observations/joints")
    gather = column.gather

    def checked(rows, affine):
        assert set(rows[rows >= 0].tolist()) <= requested
        checked.calls += 1
        return gather(rows, affine)

    checked.calls = 0
    monkeypatch.setattr("replaystore.sampling.iteration.block_reader._GAP_BYTES", 0)
    monkeypatch.setattr(column, "prefetch_runs", lambda a, b: requested.update(*map(range, a, b)))
    monkeypatch.setattr(column, "gather", checked)
    monkeypatch.setattr(column, "page_table", lambda: None)  # so that every row goes through `gather`
    train = data.split("train")
    sampler = (
        rs.Windows(train, steps=3, pad=(1, 1)) if kind == "windows" else rs.Transitions(train, n_step=3, history=2)
    )
    list(sampler.epoch(5, **small_blocks("blocks")))
    assert checked.calls


def test_rows_are_requested_ahead_only_while_the_disk_is_being_read(data, monkeypatch):
    requests, usage = [], type("Usage", (), {"ru_majflt": 0, "ru_inblock": 0})
    monkeypatch.setattr("resource.getrusage", lambda who: usage)
    monkeypatch.setattr(RawColumn, "prefetch", lambda self, rows: requests.append(rows))
    monkeypatch.setattr("replaystore.sampling.batch.gather.monotonic", lambda: usage.now)
    sampler, cold = rs.Transitions(data, fields=["actions"]), []
    for faults, now in [(0, 0), (0, 0), (25, 0.0005), (50, 0.002), (100, 0.002), (100, 0.002), (150, -9)]:
        usage.ru_majflt, usage.now = faults, now
        requests.clear()
        sampler.take(range(50))
        cold.append(bool(requests))
    assert cold == [True, False, False, True, True, False, True]  # while warm, it looks once a millisecond


PASSES = {
    "sample": lambda sampler: (sampler.sample(8) for _ in itertools.count()),
    **{f"batches {way}": lambda sampler, way=way: sampler.batches(8, **small_blocks(way)) for way in SHUFFLES},
    **{f"epoch {way}": lambda sampler, way=way: sampler.epoch(8, **small_blocks(way)) for way in SHUFFLES},
}


@pytest.mark.parametrize("name", PASSES)
def test_a_state_saved_at_any_batch_resumes_exactly(data, name):
    sampler, batches, states = busy(data, seed=None), [], []
    list(sampler.epoch(50))
    for batch in itertools.islice(PASSES[name](sampler), 12):
        batches.append(batch)
        states.append(json.dumps(sampler.state_dict(), allow_nan=False))
    following = indices(sampler.epoch(50))
    for done, state in enumerate(states, 1):
        restored = rs.Transitions(data, n_step=2, hindsight=rs.Hindsight(reward_fn))
        restored.load_state_dict(json.loads(state))
        for found, expected in zip(itertools.islice(PASSES[name](restored), 12 - done), batches[done:], strict=True):
            assert_same(found, expected)
        assert indices(restored.epoch(50)) == following


def test_a_state_saved_between_epochs_starts_the_next(data):
    sampler, restored = busy(data), busy(data, seed=9)
    list(sampler.epoch(8))
    restored.load_state_dict(sampler.state_dict())
    assert indices(restored.epoch(8)) == indices(sampler.epoch(8))


@pytest.mark.parametrize("wrap", [lambda s: s, rs.Prioritized, lambda s: rs.Mix([s, s], [1, 2])])
def test_a_pickled_or_restored_sampler_goes_on_alike(data, wrap):
    sampler, restored = wrap(busy(data)), wrap(busy(data, seed=5))
    batch = sampler.sample(30)
    if hasattr(sampler, "update"):
        sampler.update(batch, np.arange(30))
    restored.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    copy, expected = pickle.loads(pickle.dumps(sampler)), sampler.sample(30)
    assert_same(copy.sample(30), expected)
    assert_same(restored.sample(30), expected)


def test_a_new_normalizer_takes_effect_although_batches_were_made_ahead():
    sampler = rs.Transitions(dataset_of([counting(5000)]), seed=0)
    for draw in (lambda: sampler.sample(4), sampler.batches(4).__next__, sampler.epoch(4).__next__):
        for shift in (0, 10):
            sampler.normalizer = rs.Normalizer.from_values({"observations": (shift, 1)})
            for _ in range(10):
                batch = draw()
                assert (batch["observations"] == batch["t"] - shift).all()


def reading_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("replaystore-ahead")]


@pytest.mark.parametrize("allowed", [0, 3, 40])
def test_reading_ahead_is_bounded_in_bytes_and_stops_with_its_iterator(data, monkeypatch, allowed):
    made, items, others = [], ItemBatchSource._items, set(reading_threads())
    size = sum(values.nbytes for values in rs._nesting.flatten(rs.Transitions(data).sample(8)).values())
    monkeypatch.setattr(
        ItemBatchSource, "_items", lambda self, start, count: made.append(count) or items(self, start, count)
    )
    stream = rs.Transitions(data).batches(8, ahead_bytes=allowed * size)
    for taken in range(1, 60):
        next(stream)
        assert sum(made) <= 8 * (taken + allowed)
    threads = set(reading_threads()) - others
    assert bool(threads) == bool(allowed)
    gc.disable()
    del stream
    for thread in threads:
        thread.join(60)
    gc.enable()
    assert not any(thread.is_alive() for thread in threads)


def test_an_error_in_the_background_reaches_the_caller_and_loses_no_batch():
    broken = True

    def transform(rewards):
        if broken and 30 in rewards:
            raise ZeroDivisionError("the user's own")
        return rewards

    epoch, seen = rs.Transitions(dataset_of([counting(50)]), reward_transform=transform).epoch(5, shuffle=False), []
    with pytest.raises(ZeroDivisionError, match="the user's own"):
        seen.extend(epoch)
    broken = False
    assert indices([*seen, *epoch]) == list(range(50))
