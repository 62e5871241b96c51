"""Batches as torch tensors, from worker processes and for distributed training."""

import multiprocessing
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore._attributes import Guarded
from replaystore._extras import require
from replaystore.errors import InvalidTypeError, InvalidValueError, StaleSnapshotError
from replaystore.sampling import Mix, Prioritized
from replaystore.sampling.base import MAX_BATCH, Shuffle
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.iteration.batch_sources import Batch, BatchSource, IterationSpec
from replaystore.sampling.iteration.iterators import Runner
from replaystore.sampling.iteration.read_ahead import DEFAULT_BYTES, thread_runner
from replaystore.sampling.sampler import Sampler

__all__ = ["loader"]


def loader(
    sampler: Sampler | Mix | Prioritized,
    batch_size: int,
    *,
    epoch: bool = False,
    device: Any = None,
    num_workers: int = 0,
    shuffle: Shuffle = True,
    drop_last: bool = False,
    block_items: int | None = None,
    pool_blocks: int | None = None,
    ahead_bytes: int = DEFAULT_BYTES,
    pin_memory: bool | None = None,
    multiprocessing_context: str | BaseContext | None = None,
) -> "_Loader":
    """An iterable of the sampler's batches as tensors: its `batches`, or with `epoch=True` a new epoch for each loop.

    The batches are the same for any `num_workers`, and the position is the sampler's own, so `sampler.state_dict()`
    resumes exactly. Under `torch.distributed` each rank gets its own share. Text comes as lists of strings.
    Fields keep their dtype. torch has few operations for uint16, uint32 and uint64, so cast such a tensor first.

    Args:
        device: where the tensors go. On the CPU they share memory with the batch, and nothing is copied. On a device
            without float64, such as "mps", float64 fields arrive as float32.
        num_workers: processes that make batches; with 0, threads do. Workers start anew for each loop, and after each
            `refresh` that finds a new version, so leave them out of online loops. Spawned workers need the sampler's
            functions at the top level of a module. If a ring buffer has freed rows that they need, the loader warns,
            and makes the same batches in threads.
        shuffle, drop_last, block_items, pool_blocks: as for `sampler.epoch`.
        ahead_bytes: the memory limit for threads. Each worker is two batches ahead, or a few MiB of small batches.
        pin_memory: page-lock batches, and send them without waiting. By default for a CUDA device; never without CUDA.
        multiprocessing_context: how workers start, as for torch's `DataLoader`.
    """
    if not isinstance(sampler, Sampler | Mix | Prioritized):
        raise InvalidTypeError(f"loader takes a sampler, such as rs.Transitions(data), not {sampler!r:.80}.")
    size = check.integer("batch_size", batch_size, 1, MAX_BATCH)
    workers = check.integer("num_workers", num_workers, 0)
    epoch, drop_last = check.flag("epoch", epoch), check.flag("drop_last", drop_last)
    if epoch and not isinstance(sampler, Sampler):
        raise refusal("Mix" if isinstance(sampler, Mix) else "Prioritized", "epoch")
    if isinstance(sampler, Prioritized) and (workers or shuffle is not True):
        raise refusal("Prioritized", "loader workers" if workers else "shuffle")
    if not isinstance(multiprocessing_context, BaseContext | None):
        check.one_of("multiprocessing_context", multiprocessing_context, multiprocessing.get_all_start_methods())
    inner = sampler._sampler if isinstance(sampler, Prioritized) else sampler
    if inner._is_live and (epoch or workers):
        raise refusal("A live sampler", "epoch" if epoch else "loader workers")
    make_spec = partial(inner._iteration_spec, shuffle, block_items, pool_blocks)
    make_spec(*_ranks())  # refuses bad arguments at once
    to_tensors = _ToTensors(device, pin_memory)
    run = thread_runner(ahead_bytes)
    if workers:
        options = {"num_workers": workers, "multiprocessing_context": multiprocessing_context}
        run = partial(_run_in_workers, options | {"pin_memory": to_tensors.pins}, run)
    return (_EpochLoader if epoch else _Loader)(sampler, size, drop_last, make_spec, run, to_tensors)


def _ranks() -> tuple[int, int]:
    """The rank and the world size. They are looked up at each loop, so a loader may predate the process group."""
    distributed = require("torch", "torch").distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


class _ToTensors:
    """Turns a batch into tensors on the device."""

    def __init__(self, device: Any, pin: bool | None) -> None:
        torch = require("torch", "torch")
        try:
            self._device = torch.empty(0, device="cpu" if device is None else device).device
        except (RuntimeError, TypeError, AssertionError, ImportError) as error:
            raise InvalidValueError(f"torch cannot use the device {device!r}: {error}") from error
        self._from_numpy = torch.from_numpy
        self._copies_to_device = self._device.type != "cpu"
        self._unsupported_dtype = None
        try:
            torch.zeros(1, dtype=torch.float64, device="cpu").to(self._device)
        except TypeError:  # how Apple's "mps" refuses float64
            self._unsupported_dtype = torch.float64
        self.pins = self._device.type == "cuda" if pin is None else check.flag("pin_memory", pin)
        self.pins = self.pins and torch.cuda.is_available()

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, np.ndarray) and value.dtype.kind in "TO":  # text, from a thread or from a worker
            return value.tolist()
        tensor = self._from_numpy(value) if isinstance(value, np.ndarray) else value
        if tensor.dtype is self._unsupported_dtype:
            tensor = tensor.float()
        tensor = tensor.pin_memory() if self.pins else tensor
        return tensor.to(self._device, non_blocking=self.pins) if self._copies_to_device else tensor


@dataclass(eq=False)
class _Loader(Guarded):
    _sampler: Sampler | Mix | Prioritized
    _batch_size: int
    _drop_last: bool
    _make_spec: Callable[..., IterationSpec]  # from the rank, the world size and perhaps the epoch
    _run: Runner
    _to_tensors: _ToTensors

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._to_tensors, self._start(*_ranks()))

    def _start(self, rank: int, world_size: int) -> Iterator[Batch]:
        if isinstance(self._sampler, Prioritized):
            return self._sampler.batches(self._batch_size, rank=rank, world_size=world_size)
        return self._sampler._batches(self._batch_size, self._make_spec(rank, world_size), self._run)

    def state_dict(self) -> dict[str, Any]:
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        self._sampler.load_state_dict(state, strict)

    def __repr__(self) -> str:
        return f"<torch loader of batches of {self._batch_size} from {self._sampler!r}>"


class _EpochLoader(_Loader):
    _sampler: Sampler

    def _start(self, rank: int, world_size: int) -> Iterator[Batch]:
        spec = self._make_spec(rank, world_size, self._sampler._epochs)
        return self._sampler._epoch(self._batch_size, spec, self._drop_last, self._run)

    def __len__(self) -> int:
        """The number of batches in a full epoch, for this rank."""
        _, world_size = _ranks()
        stop = self._sampler._epoch_stop(len(self._sampler), self._batch_size, self._drop_last, world_size)
        return len(range(0, stop, self._batch_size))


class _BatchGroups:
    """A `BatchSource` as a torch dataset, whose item `start` is the rows of `step` positions from there on.

    Each worker message has a fixed cost, so one carries several batches.
    """

    def __init__(self, source: BatchSource | bytes, size: int, step: int, stop: int) -> None:
        self._source, self._size, self._step, self._stop = source, size, step, stop

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker unpickles the source at its first item, where torch passes an error on to the parent."""
        return _BatchGroups, (bytes(ForkingPickler.dumps(self._source)), self._size, self._step, self._stop)

    def __getitem__(self, start: int) -> Batch:
        source: BatchSource = pickle.loads(self._source) if isinstance(self._source, bytes) else self._source
        self._source = source
        group: Batch = _text_as_objects(source.concatenated(start, min(start + self._step, self._stop), self._size))
        return group


def _text_as_objects(value: Any) -> Any:
    """A worker turns every array into a tensor in shared memory, but pickles an array of objects."""
    if isinstance(value, dict):
        return {key: _text_as_objects(item) for key, item in value.items()}
    return value.astype(object) if value.dtype.kind == "T" else value


def _run_in_workers(
    options: dict[str, Any], threads: Runner, source: BatchSource, start: int, stop: int, size: int
) -> Iterator[Batch]:
    """A `Runner`, once `options` and `threads` are bound. It makes batches in the workers of a torch `DataLoader`."""
    torch = require("torch", "torch")
    yield from source.batches(start, min(start + size, stop), size)  # here, so that workers inherit loaded kernels
    step = source.group_size(size) * size
    groups = _BatchGroups(source, size, step, stop)
    starts = range(start + size, stop, step)
    generator = torch.Generator()  # or the loader would draw a seed from torch's global one
    workers = torch.utils.data.DataLoader(groups, None, sampler=starts, generator=generator, **options)
    try:
        results = iter(workers)
    except (pickle.PicklingError, AttributeError) as error:  # pickle raises either for a local function
        raise InvalidValueError(
            f"Workers that are not forked get a pickled copy of the sampler, and that failed: {error}. "
            "Define the sampler's functions at the top level of a module, or use num_workers=0."
        ) from error
    start += size
    try:
        for rows in results:
            yield from (_slice_batch(rows, slice(at, at + size)) for at in range(0, len(rows["index"]), size))
            start += step
    except StaleSnapshotError:  # this process still has the rows mapped
        warnings.warn(
            "The loader's workers cannot read the sampler's snapshot: a ring buffer has freed some of its rows, "
            "or the store was moved or replaced. This process makes the same batches instead, in threads. "
            "Use num_workers=0 for a store that changes during training.",
            stacklevel=3,
        )
    else:
        return
    del results  # stops the workers
    yield from threads(source, start, stop, size)


def _slice_batch(tree: Batch, part: slice) -> Batch:
    return {key: _slice_batch(value, part) if isinstance(value, dict) else value[part] for key, value in tree.items()}
