"""Parquet files as a source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rayloader.datasets import meter
from rayloader.datasets.dataset import Dataset
from rayloader.datasets.discovery import Format, Paths
from rayloader.datasets.files import File, FileSource, Footer, Recent, changed, misfit
from rayloader.datasets.row_group import Cursor, RowGroup, open_reader
from rayloader.datasets.sizes import decoded_bytes
from rayloader.datasets.source import digest
from rayloader.datasets.storage import Stat
from rayloader.errors import DataError

PARQUET = Format("Parquet", ("parquet", "parq", "pq", "pqt"), (b"PAR1",))

_SAMPLE_ROWS = 256
_SAMPLE_BYTES = 1 << 20

_footers: Recent[pq.FileMetaData] = Recent(128)


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    filesystem: Any = None,
    fill_nulls: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dataset over Parquet files, which stay where they are. Opening reads only their footers.

    Args:
        paths: A file, folder, glob pattern or URI (`s3://`, `gs://`, `hf://`), or a list of them.
            A list keeps its order; the files of a folder or pattern are sorted by path. Folders
            such as `year=2024` become columns. On the Hub, name a revision (`OWNER/NAME@COMMIT`):
            a push during training is not detected there.
        columns: The columns to read, in this order. By default all but pandas' unnamed index.
        filesystem: A pyarrow or fsspec file system that holds `paths`.
        fill_nulls: The value that stands in for null, by column.

    Raises:
        DataError: A file is missing or is not Parquet, a column is missing, or the files' types
            differ in a way that would lose values.
    """
    return Dataset(ParquetSource(paths, columns, filesystem), None, fill_nulls)


class ParquetSource(FileSource):
    """Its groups are the row groups. One that is read in consecutive pieces is streamed once."""

    format = PARQUET

    def __init__(self, paths: Paths, columns: Sequence[str] | None, filesystem: Any) -> None:
        self._cursors: Recent[Cursor] = Recent(16)
        super().__init__(paths, columns, filesystem)

    def _read_footer(self, handle: pa.NativeFile, size: int, name: str) -> Footer:
        raw = _footer_bytes(handle, size)
        if raw is None:
            raise misfit(handle, name, PARQUET)
        try:
            reader = open_reader(pa.BufferReader(raw))
            metadata, schema = reader.metadata, reader.schema_arrow
        except (OSError, pa.ArrowException) as error:
            raise DataError(
                f"{name} has a damaged footer ({str(error).strip()}). Write or copy it again."
            ) from None
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        rows = [group.num_rows for group in groups]
        return Footer(schema, digest(raw), rows, [group.total_byte_size for group in groups])

    def _read_group(self, file: File, stat: Stat, group: int, start: int, stop: int) -> pa.Table:
        names = self.schema.names
        key = (file.path, stat, group, *names)
        cursor = self._cursors.pop(key)
        if cursor is None or cursor.position > start:
            stored = RowGroup(file, _metadata(file, stat), group, names)
            if not stored.leaves:  # only partition columns are wanted
                return pa.table({})
            cursor = Cursor(stored, stop - start)
        table = cursor.read(start, stop)
        if cursor.position < cursor.group.rows:
            self._cursors.put(key, cursor)
        return table

    def _sample(self, file: File, stat: Stat, group: int, names: list[str]) -> tuple[float, float]:
        stored = RowGroup(file, _metadata(file, stat), group, names)
        if not stored.leaves:
            return sum(4 + len(file.partition[name] or "") for name in names), 0
        encoded = max(1, stored.plain_bytes) / stored.rows
        # A few rows first: in a dictionary, rows of a megabyte each may be stored in a bit each.
        cursor = Cursor(stored, 1)
        decoded = 0.0
        while cursor.position < min(stored.rows, _SAMPLE_ROWS) and decoded < _SAMPLE_BYTES:
            table = cursor.read(cursor.position, min(stored.rows, 4 * cursor.position + 4))
            decoded += sum(map(decoded_bytes, table.columns))
        # The first rows may be unusually short; the footer then knows better.
        return max(decoded / cursor.position, encoded), stored.share


def _footer_bytes(handle: pa.NativeFile, size: int) -> bytes | None:
    """The end of the file from where its footer begins, or None if it has none."""
    if size < 12:
        return None
    tail: bytes = handle.read_at(8, size - 8)
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] != b"PAR1" or length > size - 12:
        return None
    meter.count(length + 8)
    return bytes(handle.read_at(length, size - 8 - length)) + tail


def _metadata(file: File, stat: Stat) -> pq.FileMetaData:
    def load() -> pq.FileMetaData:
        with file.store.open(file.path, file.size) as handle:
            raw = _footer_bytes(handle, file.size)
        if raw is None or digest(raw) != file.hash:
            raise changed(file, "its footer is another")
        return open_reader(pa.BufferReader(raw)).metadata

    return _footers.get((file.path, stat, file.hash), load)
