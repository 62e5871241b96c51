"""Indices of any shape, and samplers as datasets of torch's own `DataLoader`."""

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

import replaystore as rs
from replaystore._nesting import flatten
from tests.helpers import assert_same, counting, dataset_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*")
KINDS = {
    "transitions": (rs.Transitions, {"history": 2}),
    "windows": (rs.Windows, {"steps": 2}),
    "steps": (rs.Steps, {"offsets": {"actions": [0, 1]}}),
    "sequences": (rs.Sequences, {"steps": 3}),
}


@pytest.fixture(params=KINDS)
def sampler(request):
    episodes = [
        counting(4, 10 * k, note=list("abcd"), ticks=np.arange(4, dtype=np.uint64), metadata={"task": f"task {k}"})
        for k in range(2)
    ]
    data = dataset_of(episodes)
    kind, options = KINDS[request.param]
    return kind(data, fields=list(data.fields), metadata=["task"], **options)


def test_take_keeps_the_shape_of_its_indices(sampler):
    indices = np.array([[0, 5, 2], [3, 3, 1]])
    expected = {
        key: np.stack([flatten(sampler.take(row))[key] for row in indices]) for key in flatten(sampler.take([0]))
    }
    for given in (indices, indices.tolist(), torch.tensor(indices), indices.T.copy().T):
        assert_same(sampler.take(given), expected)
    assert_same(sampler.take(4), sampler.take([4]))

    prioritized = rs.Prioritized(sampler, alpha=1)
    batch = prioritized.take(indices)
    assert batch["weights"].shape == (2, 3)
    prioritized.update(batch, indices + 10)
    assert prioritized.state_dict()["priorities"][:6] == pytest.approx([10, 11, 12, 13, 1, 15], abs=1e-5)


def test_an_item_has_no_batch_axis(sampler):
    batch = flatten(sampler.take(range(len(sampler))))
    items = list(sampler)
    assert len(items) == len(sampler)
    for found in (items[-1], sampler[-1], sampler.__getitems__([0, -1])[1]):
        assert flatten(found).keys() == batch.keys()
        for key, value in flatten(found).items():
            assert np.asarray(value).tolist() == batch[key].tolist()[-1]
    assert sampler[1:6:2]["index"].tolist() == [1, 3, 5]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_collation(sampler, workers):
    batches = list(
        DataLoader(sampler, 4, shuffle=True, num_workers=workers, multiprocessing_context="fork" if workers else None)
    )
    assert sorted(torch.cat([batch["index"] for batch in batches]).tolist()) == list(range(len(sampler)))
    for batch in batches:
        expected = flatten(sampler.take(batch["index"]))
        for key, value in flatten(batch).items():
            if key in ("note", "metadata/task"):  # torch puts the batch axis of nested lists last
                assert np.array(value).T.tolist() == expected.pop(key).tolist()
            else:
                assert_same({key: value.numpy()}, {key: expected.pop(key)})
        assert not expected


def test_whole_batches_need_no_collation(sampler):
    batch = next(iter(DataLoader(sampler, None, sampler=BatchSampler(SequentialSampler(sampler), 3, False))))
    expected = sampler.take([0, 1, 2])
    assert torch.equal(batch["actions"], torch.from_numpy(expected["actions"]))
    assert batch["note"] == expected["note"].tolist()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_goals_differ_between_workers_and_epochs_and_follow_the_seeds(options):
    def goals():
        sampler = rs.Steps(dataset_of([counting(99)]), goals={"goal": rs.Goals("future")}, seed=0)
        context = {"multiprocessing_context": "fork"} if options else {}
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(sampler, 8, sampler=[0] * 16, generator=generator, **options, **context)
        return [tuple(batch["goal"].tolist()) for _ in range(2) for batch in loader]

    drawn = goals()
    assert len(set(drawn)) == 4
    assert goals() == drawn


def test_a_live_sampler_is_refused_in_a_worker():
    recorder = rs.Recorder(rs.create(None))
    sampler = rs.Steps(recorder.live())
    recorder.reset(5.0)
    recorder.step(0, 0.0, 6.0, False, False)
    assert next(iter(DataLoader(sampler)))["observations"].tolist() == [5]
    with pytest.raises(rs.ReplayStoreError, match="does not work with loader workers"):
        list(DataLoader(sampler, num_workers=1, multiprocessing_context="fork"))
