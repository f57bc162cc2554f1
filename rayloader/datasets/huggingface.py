"""A Hugging Face `datasets.Dataset` as a source, without importing `datasets`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayloader.datasets.dataset import Dataset, check_columns
from rayloader.datasets.ipc import IpcSource
from rayloader.datasets.memory import TableSource
from rayloader.datasets.promotion import conform, plain
from rayloader.datasets.source import Source
from rayloader.order import Indices, boundaries


class _Part(NamedTuple):
    """What one block of a Hugging Face table shows of its cache file."""

    path: str
    origins: dict[str, str]
    """The name in the file of each column."""
    start: int
    rows: int


def from_huggingface(
    dataset: Any,
    *,
    columns: Sequence[str] | None = None,
    fill_nulls: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of a `datasets.Dataset`, after any `select`, `shuffle` or `filter` on it.

    Its cache files are memory-mapped where they lie. Columns come as stored: `Image` and `Audio`
    as `{"bytes": ..., "path": ...}` for a `transform` to decode, and `ClassLabel` as integers.

    Args:
        dataset: One split, not streaming.
        columns: The columns to read, in this order. By default those that its format shows.
        fill_nulls: The value that stands in for null, by column.
    """
    _check(dataset)
    shown = dataset.format
    if columns is None:
        columns = [
            name
            for name in dataset.column_names
            if shown["output_all_columns"] or name in shown["columns"]
        ]
    names = check_columns(columns, dataset.column_names, "the Hugging Face dataset")
    table = dataset.data.table.select(names)
    schema = pa.schema(map(plain, table.schema))
    source: Source
    rows: range | Indices
    if in_place := _in_place(dataset.data, schema):
        source, rows = in_place
    else:
        arrays = [conform(table[field.name], field.type) for field in schema]
        source, rows = TableSource(pa.Table.from_arrays(arrays, schema=schema)), range(len(table))
    if dataset._indices is not None:
        chosen = dataset._indices.column(0).to_numpy().astype(np.int64)
        rows = chosen + rows.start if isinstance(rows, range) else rows[chosen]
    return Dataset(source, rows, fill_nulls)


def _check(dataset: Any) -> None:
    kinds = {
        kind.__name__ for kind in type(dataset).__mro__ if kind.__module__.startswith("datasets.")
    }
    if kinds & {"IterableDataset", "IterableDatasetDict"}:
        raise TypeError(
            "from_huggingface needs rows that can be numbered, and a streaming dataset has none. "
            'Load it without streaming=True, or use read_parquet("hf://datasets/OWNER/NAME/...").'
        )
    if "DatasetDict" in kinds:
        raise TypeError(
            f"from_huggingface takes one split, not a DatasetDict of {list(dataset)}. "
            f"Pass dataset[{next(iter(dataset), 'train')!r}]."
        )
    if "Dataset" not in kinds:
        raise TypeError(f"from_huggingface takes a datasets.Dataset, not {type(dataset).__name__}")
    if dataset.format["type"] == "custom":
        raise ValueError(
            "from_huggingface reads the stored rows, so the function given to with_transform or "
            "set_transform would never run. Pass dataset.with_format(None), and give the function "
            "to the DataLoader as transform or batch_transform."
        )


def _in_place(data: Any, schema: pa.Schema) -> tuple[IpcSource, range | Indices] | None:
    """The cache files and the rows of them that `data` shows, if it is no more than that."""
    parts: list[_Part] = []
    for side_by_side in getattr(data, "blocks", [[data]]):
        holders = [b for b in side_by_side if set(b.column_names) & set(schema.names)]
        part = _trace(holders[0], schema) if len(holders) == 1 else None
        if part is None or (parts and part.origins != parts[0].origins):
            return None
        parts.append(part)
    origins = parts[0].origins
    paths = {path: i for i, path in enumerate(dict.fromkeys(part.path for part in parts))}
    source = IpcSource(list(paths), list(origins.values()), None).renamed(origins)
    if source.schema.types != schema.types:
        return None
    firsts = boundaries([file.rows for file in source.files]).tolist()
    starts = [firsts[paths[part.path]] + part.start for part in parts]
    runs = [range(s, s + part.rows) for s, part in zip(starts, parts, strict=True) if part.rows]
    if not runs:
        return source, range(0)
    if all(a.stop == b.start for a, b in pairwise(runs)):
        return source, range(runs[0].start, runs[-1].stop)
    return source, np.concatenate([np.arange(run.start, run.stop) for run in runs])


def _trace(block: Any, schema: pa.Schema) -> _Part | None:
    """Follow the edits that `datasets` replays on a mapped file. None if one changes values."""
    path = getattr(block, "path", None)
    if path is None or not os.path.isfile(path):
        return None
    with pa.memory_map(path) as handle:
        stored = pa.ipc.open_stream(handle).schema
    columns = [(name, name) for name in stored.names]  # (present name, name in the file)
    start = 0
    for edit, args, options in block.replays:
        given = [*args, *options.values()]
        if edit == "slice":
            start += args[0] if args else options.get("offset", 0)
        elif edit == "drop":
            dropped = [given[0]] if isinstance(given[0], str) else given[0]
            columns = [pair for pair in columns if pair[0] not in dropped]
        elif edit == "select" and all(isinstance(name, str) for name in given[0]):
            columns = [(name, dict(columns)[name]) for name in given[0]]
        elif edit == "rename_columns" and isinstance(given[0], list):
            columns = [(new, origin) for new, (_, origin) in zip(given[0], columns, strict=True)]
        elif edit == "cast":
            before = [plain(stored.field(origin)).type for _, origin in columns]
            if before != [plain(field).type for field in given[0]]:
                return None
        elif edit != "replace_schema_metadata":
            return None
    origins = dict(columns)
    if not origins.keys() >= set(schema.names):
        return None
    return _Part(path, {name: origins[name] for name in schema.names}, start, block.num_rows)
