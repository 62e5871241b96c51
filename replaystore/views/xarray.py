"""A dataset as an xarray Dataset that reads nothing until it is computed."""

import copy
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.delayed import delayed
from xarray.backends import BackendArray
from xarray.core import indexing

from replaystore._arrays import Ints
from replaystore.schema import TEXT, array_name
from replaystore.storage.columns.base import Column
from replaystore.views.overview import column_names
from replaystore.views.spans import RowIndex
from replaystore.views.view import View

_CHUNK_BYTES = 64 << 20
_CHUNK_TEXTS = 1 << 16  # their size is not known until they are read


class _Coordinate(BackendArray):
    """Each span's value, plus the row's position in its span if `increments`. Not on dask, which groupby refuses."""

    def __init__(self, rows: RowIndex, values: Ints, increments: bool) -> None:
        self._rows, self._values, self._increments = rows, values, increments
        self.shape, self.dtype = (rows.total,), values.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Any:
        numbers = np.arange(*key[0].indices(self.shape[0])) if isinstance(key[0], slice) else np.asarray(key[0])
        spans = self._rows.spans_of(numbers)
        return np.asarray(self._values[spans] + (numbers - self._rows.offsets[spans]) * self._increments)


def to_xarray(view: View) -> xr.Dataset:
    rows = {kind: RowIndex(view.spans, kind) for kind in ("step", "state")}
    variables: dict[str, Any] = {}
    coordinates: dict[str, Any] = {}
    for path, field in view.fields.items():
        name = array_name(path)
        axes = [f"{name}:{axis + 1}" for axis in range(len(field.shape))]
        variables[name] = ([field.kind, *axes], _dask_array(view.column(path), rows[field.kind]), {"name": path})
        if len(axes) == 1 and (labels := column_names(view.attrs, field)):
            coordinates[axes[0]] = labels
    for kind, prefix in (("step", ""), ("state", "state_")):
        for name, values in (("episode_id", view.spans.ids), ("t", view.spans.first_t)):
            lazy = indexing.LazilyIndexedArray(_Coordinate(rows[kind], values, increments=name == "t"))
            label = prefix + name
            if label in variables:  # a field has this name
                label += "="
            coordinates[label] = xr.Variable([kind], lazy)
    return xr.Dataset(variables, coordinates, attrs=copy.deepcopy(view.attrs))


def _dask_array(column: Column, rows: RowIndex) -> Any:
    size = _CHUNK_TEXTS if column.dtype == TEXT else max(_CHUNK_BYTES // column.row_bytes, 1)
    chunks = []
    for start in range(0, max(rows.total, 1), size):
        stop = min(start + size, rows.total)
        task = delayed(partial(column.read_runs, *rows.runs(start, stop)), pure=False, traverse=False)()
        chunks.append(da.from_delayed(task, (stop - start, *column.shape), column.dtype))
    return da.concatenate(chunks)
