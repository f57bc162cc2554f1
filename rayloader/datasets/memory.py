"""Data that is already in this process's memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayloader.datasets.dataset import Dataset, check_columns
from rayloader.datasets.source import Source, digest
from rayloader.errors import DataError

_SAMPLED_ROWS = 64


def from_arrow(
    table: pa.Table | pa.RecordBatch,
    *,
    columns: Sequence[str] | None = None,
    fill_nulls: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dataset over a table, or anything that exports an Arrow stream (pandas, Polars, DuckDB).

    A table is not copied. Actors get only the rows that a loader uses, a block at a time.
    """
    if not isinstance(table, pa.Table):
        if not hasattr(table, "__arrow_c_stream__"):
            raise TypeError(
                f"from_arrow takes a pyarrow.Table, not {type(table).__name__}. For a dict of "
                "arrays use from_numpy; for files, read_parquet or read_arrow."
            )
        table = pa.table(table)
    names = table.column_names
    chosen = check_columns(names if columns is None else columns, names, "the table")
    return Dataset(TableSource(table, chosen), fill_nulls=fill_nulls)


def from_numpy(mapping: Mapping[str, Any]) -> Dataset:
    """A dataset over `{name: array}`, whose first axes count the rows.

    Contiguous arrays of numbers are not copied, so leave them unchanged while they are in use.
    """
    if not isinstance(mapping, Mapping):
        raise TypeError(
            f'from_numpy takes a mapping such as {{"x": array}}, not {type(mapping).__name__}'
        )
    return from_arrow(table_from_numpy(mapping))


def table_from_numpy(mapping: Mapping[str, Any]) -> pa.Table:
    columns = {name: _arrow_array(values, name) for name, values in mapping.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"all arrays must have the same number of rows, but they have {lengths}")
    return pa.table(columns)


def _arrow_array(values: Any, name: str) -> pa.Array:
    if isinstance(values, Mapping):
        return table_from_numpy(values).to_struct_array().combine_chunks()
    try:
        if isinstance(values, list | tuple):
            if values and isinstance(values[0], np.ndarray) and values[0].ndim > 1:
                return _arrow_array(np.stack(values), name)
            return pa.array(values)
        array = np.asanyarray(values)
        if array.ndim == 0:
            raise ValueError("it is a single value, with no axis of rows")
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        result = pa.array(array.reshape(-1))
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise DataError(f'column "{name}" cannot be held in Arrow: {error}') from None
    for axis in reversed(range(1, array.ndim)):
        kind, rows = pa.list_(result.type, array.shape[axis]), int(np.prod(array.shape[:axis]))
        result = pa.Array.from_buffers(kind, rows, [None], children=[result])
    return result


class TableSource(Source):
    """A table in memory. How it is chunked plays no part in the order."""

    seekable = True
    resident = True

    def __init__(self, table: pa.Table, columns: Sequence[str] | None = None) -> None:
        self._whole = table
        self._table = table if columns is None else table.select(list(columns))
        self.schema = self._table.schema
        self.groups = np.unique(np.array([0, len(table)], np.int64))

    def read(self, start: int, stop: int) -> pa.Table:
        return self._table.slice(start, stop - start)

    def project(self, columns: Sequence[str]) -> Source:
        return TableSource(self._whole, columns)

    def row_bytes(self) -> float:
        return max(1.0, float(self._table.nbytes) / max(1, len(self)))

    def fingerprint(self) -> str:
        rows = np.unique(np.arange(_SAMPLED_ROWS) * max(0, len(self) - 1) // (_SAMPLED_ROWS - 1))
        sample = [
            _content(column[row]) for row in rows[: len(self)].tolist() for column in self._whole
        ]
        return digest(len(self), *sample)


def _content(value: pa.Scalar) -> str:
    """A hash of the start of a value that does not depend on its layout in memory."""
    if not value.is_valid:
        return ""
    if isinstance(value, pa.ExtensionScalar | pa.DictionaryScalar | pa.RunEndEncodedScalar):
        return _content(value.value)
    if isinstance(value, pa.ListScalar):
        return digest(len(value), *map(_content, value.values[:16]))
    if isinstance(value, pa.StructScalar):
        return digest(*map(_content, value.values()))
    if isinstance(value, pa.BinaryScalar):
        return digest(value.as_buffer()[:4096].to_pybytes())
    if pa.types.is_temporal(value.type) and not pa.types.is_interval(value.type):
        return str(value.value)
    return str(value.as_py())
