"""Rows out of chunked Arrow data, without first joining the chunks as `Table.take` does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rayloader.order import Indices, boundaries, grouped, run_of


def take(table: pa.Table, rows: Indices) -> pa.Table:
    """A copy of these rows, in this order."""
    if not len(rows):
        return table.schema.empty_table()
    batches = table.to_batches()
    bounds = boundaries([len(batch) for batch in batches])
    which = run_of(bounds, rows)
    return take_across([(batches[i], rows[at] - bounds[i], at) for i, at in grouped(which)])


def take_across(parts: Sequence[tuple[pa.RecordBatch, Indices, Indices]]) -> pa.Table:
    """One table from `(batch, rows of it, their places in the result)` triples."""
    taken = [batch.take(rows) for batch, rows, _ in parts]
    if len(taken) == 1:
        return pa.Table.from_batches(taken)
    arrival = np.argsort(np.concatenate([places for _, _, places in parts]))
    try:
        return pa.Table.from_batches([pa.concat_batches(taken).take(arrival)])
    except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError):
        # No one array can hold them: over 2 GB of binary, or dictionaries that cannot be joined.
        bounds = boundaries([len(batch) for batch in taken])
        which = run_of(bounds, arrival)
        singles = zip(which.tolist(), (arrival - bounds[which]).tolist(), strict=True)
        return pa.Table.from_batches([taken[i].slice(row, 1) for i, row in singles])
