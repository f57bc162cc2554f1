"""Apache's parquet-testing files, from the folder named by RAYLOADER_PARQUET_TESTING."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayloader.datasets.parquet import read_parquet
from tests.files_support import source_of

FOLDER = os.environ.get("RAYLOADER_PARQUET_TESTING")
FILES = sorted(Path(FOLDER).glob("*.parquet")) if FOLDER else []

pytestmark = [
    pytest.mark.skipif(not FILES, reason="RAYLOADER_PARQUET_TESTING names no folder of files"),
    pytest.mark.parametrize("path", FILES or [None], ids=lambda path: path and path.stem),
]


def assert_same(table, expected):
    assert table.schema == expected.schema
    # NaN is not equal to itself, but its repr is.
    assert table.equals(expected) or repr(table.to_pydict()) == repr(expected.to_pydict())


def test_file_equals_pyarrows_reading_whole_and_in_pieces(path):
    source, expected = source_of(read_parquet(path)), pq.read_table(path)
    rows = len(source)
    assert source.row_bytes() >= 1
    for step in (rows + 1, rows // 3 + 1):
        pieces = [source.read(start, min(rows, start + step)) for start in range(0, rows, step)]
        assert_same(pa.concat_tables([source.schema.empty_table(), *pieces]), expected)
