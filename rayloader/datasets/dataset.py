"""The Arrow-backed dataset: a source, and the rows of it that a view shows."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayloader.datasets.columns import check_fills, to_columns, to_samples
from rayloader.datasets.source import PIECE_BYTES, Source, digest
from rayloader.datasets.take import no_rows, take
from rayloader.errors import BadValueError, DataError, RowRef
from rayloader.order import Indices, run_of
from rayloader.order.permutation import key, permute

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from rayloader.datasets.mixture import Mixture


class Dataset:
    """Rows with an Arrow schema. Made by `read_parquet`, `read_arrow`, `from_arrow` and the like.

    `ds[i]` is a dict of NumPy scalars, arrays and Python values: what a `transform` receives.
    The methods return views, and none of them copies the data.
    """

    def __init__(
        self,
        source: Source,
        rows: range | Indices | None = None,
        fill_nulls: Mapping[str, Any] | None = None,
    ) -> None:
        self._source = source
        self._rows = range(len(source)) if rows is None else rows
        self._fills = dict(fill_nulls or {})
        check_fills(source.schema, self._fills)
        self._recent: tuple[int, pa.Table] | None = None

    @property
    def schema(self) -> pa.Schema:
        return self._source.schema

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} rows, columns={self.schema.names})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recent": None}

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index:,} is outside a dataset of {len(self):,} rows")
        row = int(self._rows[index])
        start, piece = self._piece_around(row)
        try:
            return to_samples(to_columns(take(piece, np.array([row - start])), self._fills))[0]
        except BadValueError as error:
            raise error.at(self._refs(np.array([index % len(self)]))[0]) from None

    def slice(self, start: int, end: int) -> Dataset:
        """Rows `start` up to `end`."""
        check_slice(start, end, len(self))
        return self._view(self._rows[start:end])

    def select(self, indices: ArrayLike) -> Dataset:
        """These rows, in this order. Repeats are allowed."""
        chosen = np.asarray(indices)
        if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "iu"):
            raise TypeError(
                f"select takes a flat sequence of integers, not {chosen.dtype} of shape "
                f"{chosen.shape}. For a boolean mask, pass np.flatnonzero(mask)."
            )
        outside = chosen[(chosen < -len(self)) | (chosen >= len(self))]
        if len(outside):
            raise IndexError(f"index {outside[0]:,} is outside a dataset of {len(self):,} rows")
        chosen = chosen.astype(np.int64)
        return self._view(self._stored(np.where(chosen < 0, chosen + len(self), chosen)))

    def select_columns(self, columns: Sequence[str]) -> Dataset:
        """The same rows with only these columns, such as after a `filter` on another."""
        names = check_columns(columns, self.schema.names, "the dataset")
        fills = {
            path: value
            for path, value in self._fills.items()
            if any(path == name or path.startswith(f"{name}.") for name in names)
        }
        return Dataset(self._source.project(names), self._rows, fills)

    def filter(self, expression: pc.Expression) -> Dataset:
        """The rows for which `expression`, such as `pc.field("label") >= 0`, is true.

        Reads the columns that the expression names, once, now. It sees nulls before `fill_nulls`.
        """
        if not isinstance(expression, pc.Expression):
            raise TypeError(
                'filter takes a pyarrow expression such as pyarrow.compute.field("label") >= 0, '
                f"not {type(expression).__name__}"
            )
        names = _columns_named(expression, self.schema)
        number = "#" + "#".join(names)  # longer than any of them, so it clashes with none
        kept = [np.empty(0, np.int64)]
        for indices, table in self.select_columns(names or self.schema.names[:1])._scan():
            numbered = table.append_column(number, pa.array(indices))
            kept.append(numbered.filter(expression)[number].to_numpy())
        return self._view(self._stored(np.sort(np.concatenate(kept))))

    def split(self, fractions: Sequence[float], seed: int = 0) -> list[Dataset]:
        """Disjoint random parts of these sizes that cover the dataset, each in dataset order."""
        shares = np.asarray(fractions, np.float64)
        if shares.ndim != 1 or (shares < 0).any() or not np.isclose(shares.sum(), 1):
            raise ValueError(f"fractions must be at least 0 and add up to 1, not {fractions!r}")
        shuffled = permute(np.arange(len(self)), len(self), key("split", seed))
        cuts = np.round(np.cumsum(shares[:-1]) * len(self)).astype(np.int64)
        return [self._view(self._stored(np.sort(part))) for part in np.split(shuffled, cuts)]

    def resample(
        self, by: str, weights: Mapping[Any, float] | None = None, num_rows: int | None = None
    ) -> Mixture:
        """A mixture of the classes in column `by`: equally often, or by `{class: weight}`."""
        from rayloader.datasets.mixture import resample  # a mixture is made of datasets

        return resample(self, by, weights, num_rows)

    # The rest is for the loader.

    def _view(self, rows: range | Indices) -> Dataset:
        return Dataset(self._source, rows, self._fills)

    def _stored(self, indices: Indices) -> Indices:
        """The source's row numbers for these indices."""
        if isinstance(self._rows, range):
            return indices + self._rows.start
        return self._rows[indices]

    def _refs(self, indices: Indices) -> list[RowRef]:
        places = self._source.locate(self._stored(indices))
        return [RowRef(i, *place) for i, place in zip(indices.tolist(), places, strict=True)]

    def _fingerprint(self) -> str:
        rows = self._rows
        shown = (rows.start, len(rows)) if isinstance(rows, range) else (rows,)
        return digest(self._source.fingerprint(), *shown)

    def _in_storage_order(self) -> tuple[Dataset, Indices | None]:
        """These rows as they are stored, and the index that each has here (None: the same)."""
        if isinstance(self._rows, range) or (self._rows[1:] >= self._rows[:-1]).all():
            return self, None
        indices = np.argsort(self._rows, kind="stable")
        return self._view(self._rows[indices]), indices

    def _groups(self) -> Indices:
        """The source's group boundaries, as indices. The view must be in storage order."""
        if isinstance(self._rows, range):
            return np.unique(np.clip(self._source.groups - self._rows.start, 0, len(self)))
        return np.unique(self._rows.searchsorted(self._source.groups))

    def _read(self, start: int, stop: int) -> pa.Table:
        rows = self._rows[start:stop]
        if isinstance(rows, range):
            return self._source.read(rows.start, rows.stop)
        return self._source.take(rows)

    def _scan(self) -> Iterator[tuple[Indices, pa.Table]]:
        """Every row once, in pieces of bounded size, each with the indices of its rows."""
        view, indices = self._in_storage_order()
        piece_rows = max(1, int(PIECE_BYTES / self._source.row_bytes()))
        for first, end in pairwise(view._groups().tolist()):
            for start in range(first, end, piece_rows):
                stop = min(end, start + piece_rows)
                here = np.arange(start, stop) if indices is None else indices[start:stop]
                yield here, view._read(start, stop)

    def _piece_around(self, row: int) -> tuple[int, pa.Table]:
        """A decoded piece that holds `row`, kept so that a loop over `ds[i]` decodes it once."""
        recent = self._recent
        if recent is None or not recent[0] <= row < recent[0] + len(recent[1]):
            source = self._source
            if source.seekable:
                return row, source.read(row, row + 1)
            group = int(run_of(source.groups, np.array([row]))[0])
            first, end = source.groups[group : group + 2].tolist()
            piece_rows = max(1, int(PIECE_BYTES / source.row_bytes()))
            start = row - (row - first) % piece_rows
            recent = self._recent = start, source.read(start, min(end, start + piece_rows))
        return recent


def check_slice(start: int, end: int, length: int) -> None:
    if not 0 <= operator.index(start) <= operator.index(end) <= length:
        raise ValueError(
            f"slice({start}, {end}) does not lie within {length:,} rows: "
            f"it needs 0 <= start <= end <= {length}"
        )


def check_columns(columns: Sequence[str], present: Sequence[str], where: str) -> list[str]:
    """`columns` as a list, once it is sure that they are distinct and all `present` in `where`."""
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}]")
    names = list(columns)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"columns must name at least one column, and each once, not {names}")
    for name in names:
        if name not in present:
            close = difflib.get_close_matches(str(name), present, n=1)
            hint = f'Did you mean "{close[0]}"? ' if close else ""
            raise DataError(f'{where} has no column "{name}". {hint}Its columns: {list(present)}')
    return names


def _columns_named(expression: pc.Expression, schema: pa.Schema) -> list[str]:
    """The columns without which `expression` cannot be evaluated: pyarrow does not list them."""
    empty = no_rows(schema)
    try:
        empty.filter(expression)
    except pa.ArrowException as error:
        raise DataError(
            f"cannot filter by {expression}: {str(error).splitlines()[0]}. "
            f"The dataset's columns: {schema.names}"
        ) from None
    named = []
    for name in schema.names:
        try:
            empty.drop_columns([name]).filter(expression)
        except pa.ArrowInvalid:
            named.append(name)
    return named
