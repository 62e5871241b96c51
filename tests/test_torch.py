import json
import multiprocessing
import os
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.errors import StaleSnapshotError
from replaystore.sampling.iteration import batch_sources
from tests.helpers import assert_same, counting, dataset_of, random_episode

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),  # more workers than cores
    pytest.mark.filterwarnings("ignore:.*fork.*"),
]
BLOCKS = {"shuffle": "blocks", "block_items": 4, "pool_blocks": 3}


@pytest.fixture(autouse=True)
def small_stretches(monkeypatch):
    """So that a short pass goes round all workers."""
    monkeypatch.setattr(batch_sources, "_GROUP_ROWS", 20)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng = np.random.default_rng(0)
    episodes = [random_episode(rng, steps, terminated=steps % 2) for steps in (30, 1, 17, 25, 30)]
    return dataset_of(episodes, tmp_path_factory.mktemp("torch") / "data.zarr")


def reached(achieved, goal, info):
    return (achieved == goal).all(-1) - info["effort"]


def assert_equal(tensors, arrays):
    tensors = [flatten(batch) for batch in tensors]
    assert tensors
    for found, expected in zip(tensors, arrays, strict=True):
        assert_same({key: tensor.numpy() for key, tensor in found.items()}, expected)


def forked(sampler, batch_size, workers, **options):
    return rs.torch.loader(sampler, batch_size, num_workers=workers, multiprocessing_context="fork", **options)


def run(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)


def results(*processes):
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


SAMPLERS = {
    "transitions": lambda data: rs.Transitions(data, n_step=3, history=2, normalize=True, seed=0),
    "hindsight": lambda data: rs.Transitions(data, hindsight=rs.Hindsight(reached), seed=0),
    "windows": lambda data: rs.Windows(data, steps=4, pad=(1, 2), seed=0),
    "assigned": lambda data: rs.Transitions(data.assign(extra=np.arange(data.num_steps)), seed=0),
}


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_batches_are_the_samplers_for_any_number_of_workers(data, kind, workers):
    ours, plain = SAMPLERS[kind](data), SAMPLERS[kind](data)
    assert_equal(islice(forked(ours, 8, workers), 12), islice(plain.batches(8), 12))
    assert_equal(forked(ours, 8, workers, epoch=True), plain.epoch(8))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True}, BLOCKS], ids=str)
def test_each_loop_is_the_next_epoch(data, options, workers):
    loader, plain = (
        forked(rs.Transitions(data, seed=0), 8, workers, epoch=True, **options),
        rs.Transitions(data, seed=0),
    )
    for _ in range(2):
        batches = list(loader)
        assert len(batches) == len(loader) == (12 if "drop_last" in options else 13)
        assert_equal(batches, plain.epoch(8, **options))


def test_spawned_workers_read_a_temporary_store(data):
    def sampler():
        goals = {"goals": rs.Goals("geometric")}
        return rs.Transitions(copy, normalize=True, reward_transform=np.sign, goals=goals, seed=0)

    copy = dataset_of(data)
    loader = rs.torch.loader(sampler(), 8, epoch=True, num_workers=1, multiprocessing_context="spawn", **BLOCKS)
    assert_equal(loader, sampler().epoch(8, **BLOCKS))
    assert_same(copy[0], data[0])  # a worker's end does not remove the store


def test_spawned_workers_refuse_a_function_that_cannot_be_sent(data):
    sampler = rs.Transitions(data, reward_transform=lambda rewards: rewards)
    with pytest.raises(rs.ReplayStoreError, match="top level of a module"):
        list(rs.torch.loader(sampler, 8, epoch=True, num_workers=1, multiprocessing_context="spawn"))


def test_workers_are_processes_that_take_turns_and_stop_when_dropped(data):
    sampler = rs.Transitions(data, reward_transform=lambda rewards: np.full_like(rewards, os.getpid()))
    before = set(multiprocessing.active_children())
    batches = iter(forked(sampler, 8, 2))
    makers = {int(batch["rewards"][0]) for batch in islice(batches, 9)}
    workers = set(multiprocessing.active_children()) - before
    assert len(workers) == 2
    assert makers == {os.getpid(), *(worker.pid for worker in workers)}
    del batches
    assert not any(worker.is_alive() for worker in workers)


def test_no_draw_is_repeated_by_a_worker_or_a_later_loop(data):
    loader = forked(rs.Transitions(data), 8, 2)
    draws = [tuple(batch["index"].tolist()) for _ in range(2) for batch in islice(loader, 20)]
    assert len(set(draws)) == 40


def test_torchs_global_generator_is_left_alone(data):
    state = torch.get_rng_state()
    list(forked(rs.Transitions(data), 8, 1, epoch=True))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("options", [{"epoch": True}, {"epoch": True, **BLOCKS}, {}, {"shuffle": False}], ids=str)
@pytest.mark.parametrize("stop", [4, 13])
def test_resumes_exactly_with_other_workers(data, options, stop):
    def sampler(seed):
        return rs.Transitions(data, hindsight=rs.Hindsight(reached), seed=seed)

    def stream(loader):
        while True:
            yield from loader

    expected = list(islice(stream(rs.torch.loader(sampler(0), 8, **options)), 18))
    first, second = forked(sampler(0), 8, 2, **options), forked(sampler(1), 8, 1, **options)
    running = stream(first)
    found = list(islice(running, stop))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    found += islice(stream(second), 18 - stop)
    assert_equal(found, [{key: value.numpy() for key, value in flatten(batch).items()} for batch in expected])


@pytest.mark.parametrize("error", [ZeroDivisionError, StaleSnapshotError])
def test_a_workers_error_reaches_the_caller_and_skips_no_batch(data, error):
    parent = os.getpid()

    def fails_in_workers(rewards):
        if os.getpid() != parent:
            raise error("gone")
        return rewards

    batches = iter(forked(rs.Transitions(data, reward_transform=fails_in_workers, seed=0), 8, 1))
    found = [next(batches)]
    if error is StaleSnapshotError:  # the parent still has the rows
        with pytest.warns(UserWarning, match="makes the same batches instead"):
            found.append(next(batches))
    else:
        with pytest.raises(error, match="gone"):
            next(batches)
    found.append(next(batches))
    assert_equal(found, islice(rs.Transitions(data, seed=0).batches(8), len(found)))


def test_tensors_on_the_cpu_are_the_samplers_own_arrays(data, monkeypatch):
    made, rows = [], batch_sources.ItemBatchSource.rows
    monkeypatch.setattr(
        batch_sources.ItemBatchSource, "rows", lambda *arguments: made.append(rows(*arguments)) or made[-1]
    )
    for batch in islice(rs.torch.loader(SAMPLERS["transitions"](data), 8, device="cpu", ahead_bytes=0), 2):
        for key, tensor in flatten(batch).items():
            assert tensor.data_ptr() == made[-1][key].ctypes.data, key
            assert tensor.is_contiguous(), key


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_can_be_changed_in_place(data, workers):
    loader, plain = forked(rs.Windows(data, steps=2, seed=0), 4, workers), rs.Windows(data, steps=2, seed=0)
    for batch in islice(loader, 10):
        assert_equal([batch], [plain.sample(4)])
        for tensor in flatten(batch).values():
            tensor.zero_()


@pytest.mark.parametrize("workers", [0, 2])
def test_follows_refresh_of_a_ring_and_a_new_normalizer(workers):
    with rs.create(None, keep_episodes=1) as writer:
        writer.add_episode(**counting(20))
        sampler = rs.Transitions(writer.dataset(), seed=0)
        batches = iter(forked(sampler, 8, workers))
        for episode in range(3):
            for batch in islice(batches, 4):
                assert (batch["episode_id"] == episode).all()
                assert (batch["observations"] == 100 * episode + batch["t"]).all()
            writer.add_episode(**counting(20, 100 * (episode + 1)))
            sampler.refresh()
        list(islice(batches, 2))
        sampler.normalizer = rs.Normalizer.from_values({"observations": (300, 0.5)})
        for batch in islice(batches, 4):
            assert (batch["observations"] == 2 * batch["t"]).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_outlives_the_eviction_of_its_episodes(workers):
    with rs.create(None, keep_episodes=1) as writer:
        writer.add_episode(**counting(100))
        sampler = rs.Transitions(writer.dataset())
        seen = []
        for batch in forked(sampler, 8, workers, epoch=True):
            seen += batch["observations"].tolist()
            writer.add_episode(**counting(100, 1000))
            sampler.refresh()
    assert sorted(seen) == list(range(100))


@pytest.mark.parametrize("workers", [0, 2])
def test_mix(data, workers):
    def mix():
        return rs.Mix([rs.Transitions(data[:2]), rs.Transitions(data[2:])], [1, 3], seed=0)

    assert_equal(islice(forked(mix(), 8, workers), 10), islice(mix().batches(8), 10))


def test_prioritized_follows_updates_given_as_tensors(data):
    sampler = rs.Prioritized(rs.Transitions(data, seed=0), alpha=1)
    batches = iter(rs.torch.loader(sampler, 8))
    batch = next(batches)
    assert batch["weights"].dtype == torch.float32
    favourite = batch["index"][0]
    for dtype in torch.float32, torch.bfloat16:
        sampler.update(batch, (1e9 * (batch["index"] == favourite)).to(dtype).requires_grad_())
        assert (next(batches)["index"] == favourite).all()


@pytest.mark.parametrize("workers", [0, 1])
def test_every_dtype_arrives_unchanged(workers):
    names = ["bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
    values = np.random.default_rng(0).integers(-60_000, 60_000, (21, 2))
    data = dataset_of([{"observations": {name: values.astype(name) for name in names}}])
    batches = list(forked(rs.Transitions(data, seed=0), 4, workers, epoch=True))
    assert_equal(batches, rs.Transitions(data, seed=0).epoch(4))
    assert {name: t.dtype for name, t in batches[-1]["observations"].items()} == {n: getattr(torch, n) for n in names}


@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_go_to_the_device(data, workers):
    expected = flatten(rs.Transitions(data).sample(8))
    for batch in islice(forked(rs.Transitions(data), 8, workers, device="meta", pin_memory=True), 3):
        found = {key: (tensor.device.type, tensor.shape) for key, tensor in flatten(batch).items()}
        assert found == {key: ("meta", values.shape) for key, values in expected.items()}


@pytest.mark.parametrize(
    ("wrap", "options", "message"),
    [
        (rs.Prioritized, {"num_workers": 1}, "Prioritized does not work with loader workers"),
        (rs.Prioritized, {"epoch": True}, "Prioritized does not work with epoch"),
        (rs.Prioritized, {"shuffle": "blocks"}, "Prioritized does not work with shuffle"),
        (lambda sampler: rs.Mix([sampler], [1]), {"epoch": True}, "Mix does not work with epoch"),
        (lambda sampler: sampler.data, {}, "takes a sampler"),
        (None, {"batch_size": 0}, "batch_size must be at least 1"),
        (None, {"num_workers": -1}, "num_workers must be at least 0"),
        (None, {"epoch": 10}, "epoch must be one bool"),
        (None, {"shuffle": "yes"}, "shuffle must be one of"),
        (None, {"block_items": 4}, 'for shuffle="blocks"'),
        (None, {"device": "gpu"}, "cannot use the device 'gpu'"),
        (None, {"device": "cuda:99"}, "cannot use the device 'cuda:99'"),
        (None, {"multiprocessing_context": "thread"}, "multiprocessing_context must be one of"),
    ],
)
def test_refuses_at_once(data, wrap, options, message):
    sampler = rs.Transitions(data)
    with pytest.raises(rs.ReplayStoreError, match=message):
        rs.torch.loader(wrap(sampler) if wrap else sampler, **{"batch_size": 8} | options)


RANK = """
import json, sys
from itertools import islice
import torch, replaystore as rs

path, meeting, rank = sys.argv[1:]
data = rs.open(path)
loader = rs.torch.loader(rs.Transitions(data, seed=0), 8, epoch=True, num_workers=int(rank))
torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=int(rank), world_size=2)

def indices(batches):
    found = []
    for batch in batches:
        torch.distributed.all_reduce(batch["rewards"])  # fails if the other rank has no batch of this size
        found.append(batch["index"].tolist())
    return found

seen = {"len": len(loader), "epochs": [indices(loader), indices(islice(loader, 2))]}
state = [loader.state_dict()]
torch.distributed.broadcast_object_list(state)  # rank 0's checkpoint serves both
loader = rs.torch.loader(rs.Transitions(data, seed=1), 8, epoch=True)
loader.load_state_dict(state[0])
seen["epochs"][1] += indices(loader)
seen["endless"] = indices(islice(rs.torch.loader(rs.Transitions(data, seed=0), 8), 5))
seen["endless"] += indices(islice(rs.torch.loader(rs.Prioritized(rs.Transitions(data, seed=0)), 8), 5))
try:
    rs.torch.loader(rs.Transitions(data), 8)
except rs.ReplayStoreError as error:
    seen["unseeded"] = str(error)
torch.distributed.destroy_process_group()
print(json.dumps(seen))
"""


def test_two_ranks_share_epochs_and_resume_from_one_checkpoint(data, tmp_path):
    data.save(path := tmp_path / "data.zarr")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = results(*(run(RANK, path, tmp_path / "meeting", rank, GLOO_SOCKET_IFNAME=loopback) for rank in (0, 1)))
    assert [seen["len"] for seen in ranks] == [6, 6]  # of 103 items, 96 make whole batches for both
    epochs = np.array([seen["epochs"] for seen in ranks])
    assert epochs.shape == (2, 2, 6, 8)
    assert len(np.unique(epochs[:, 0])) == len(np.unique(epochs[:, 1])) == 96
    assert not np.array_equal(epochs[:, 0], epochs[:, 1])
    assert len({tuple(batch) for seen in ranks for batch in seen["endless"]}) == 20
    assert all("same seed" in seen["unseeded"] for seen in ranks)


WITHOUT_TORCH = """
import json, sys
import numpy as np, replaystore as rs

sampler = rs.Prioritized(rs.Transitions(rs.open(sys.argv[1]), normalize=True, seed=0))
batch = sampler.sample(8)
sampler.update(batch, np.ones(8))
loader = rs.torch.loader
seen = {"imported": sorted({"torch", "jax"} & sys.modules.keys())}

import jax
traces = []

@jax.jit
def target(batch):
    traces.append(1)
    return batch["rewards"] + batch["discounts"] * batch["next_observations"]["joints"].sum(-1)

seen["errors"] = [float(abs(target(b) - target.__wrapped__(b)).max()) for b in (batch, sampler.sample(8))]
seen["traces"] = len(traces) - 2

sys.modules["torch"] = None
try:
    loader(sampler, 8)
except rs.ReplayStoreError as error:
    seen["missing"] = str(error)
print(json.dumps(seen))
"""


def test_sampling_needs_no_torch_and_batches_go_into_jax_as_they_are(data, tmp_path):
    data.save(path := tmp_path / "data.zarr")
    (seen,) = results(run(WITHOUT_TORCH, path, JAX_PLATFORMS="cpu"))
    assert seen["imported"] == []
    assert max(seen["errors"]) < 1e-5
    assert seen["traces"] == 1
    assert 'pip install ".[torch]"' in seen["missing"]


def test_spawned_workers_give_way_to_threads_on_a_ring_that_has_turned():
    writer = rs.create(None, keep_steps=500)
    writer.add_episodes(counting(50, observations=np.full((51, 64), float(value))) for value in range(10))
    sampler, twin = (rs.Transitions(rs.open(writer.path), seed=0) for _ in range(2))
    writer.add_episodes([counting(50, observations=np.zeros((51, 64)))] * 4)
    loader = rs.torch.loader(sampler, 50, epoch=True, num_workers=1, multiprocessing_context="spawn")
    with pytest.warns(UserWarning, match="ring buffer has freed"):
        assert_equal(loader, twin.epoch(50))


def test_running_workers_follow_a_new_gamma():
    sampler = rs.Transitions(dataset_of([counting(50)]), gamma=1)
    batches = iter(forked(sampler, 2, 1))
    assert [batch["discounts"].tolist() for batch in islice(batches, 3)] == [[1, 1]] * 3
    sampler.gamma = 0.5
    assert [batch["discounts"].tolist() for batch in islice(batches, 3)] == [[0.5, 0.5]] * 3


def test_a_device_without_float64_gets_float32(data):
    class LikeMps(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return result

    def dtypes():
        batch = flatten(next(iter(rs.torch.loader(rs.Transitions(data), 2, device="meta"))))
        return [batch[key].dtype for key in ("observations/achieved_goal", "hidden", "index")]

    assert dtypes() == [torch.float64, torch.float16, torch.int64]
    with LikeMps():
        assert dtypes() == [torch.float32, torch.float16, torch.int64]


@pytest.mark.parametrize("workers", [0, 2])
def test_text_comes_as_lists_beside_resized_video(workers):
    frames = np.random.default_rng(0).integers(256, size=(7, 16, 16, 3), dtype=np.uint8)
    episodes = [
        {
            "observations": frames,
            "note": [f"step {t} of episode {k}" for t in range(6)],
            "metadata": {"task": task, "k": k},
        }
        for k, task in enumerate(["push the block", "抓"])
    ]
    data = dataset_of(episodes, compression="video")
    options = {"steps": 2, "fields": ["observations", "note"], "metadata": ["task", "k"], "resize": (8, 8), "seed": 0}
    loader = rs.torch.loader(rs.Windows(data, **options), 3, epoch=True, num_workers=workers)
    for found, expected in zip(loader, rs.Windows(data, **options).epoch(3), strict=True):
        assert found.pop("note") == expected.pop("note").tolist()
        assert found["metadata"].pop("task") == expected["metadata"].pop("task").tolist()
        assert_equal([found], [expected])
