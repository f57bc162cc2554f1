"""Batch strategies: where batches end."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rayloader.config import check_int
from rayloader.order import Indices


class BatchStrategy(ABC):
    """Cuts an epoch's order into batches before any row is read. Subclass it for your own rule.

    With several ranks the epoch is one sequence of such batches, and a step takes `world_size`
    of them.
    """

    column: str | None = None
    """The list or integer column whose lengths `batch_sizes` needs, if any."""

    @abstractmethod
    def batch_sizes(self, num_rows: int, lengths: Indices | None) -> Iterable[int]:
        """The sizes of consecutive batches: a pure function, since every rank calls it.

        `lengths` holds the length of each row in the epoch's order, if `column` is set. Sizes are
        drawn until they cover `num_rows`, so the iterable may be endless. The last is cut to fit.
        """


@dataclass(frozen=True)
class FixedBatchStrategy(BatchStrategy):
    """`batch_size` rows for each rank in each step."""

    batch_size: int

    def __post_init__(self) -> None:
        check_int(self, "batch_size", least=1)

    def batch_sizes(self, num_rows: int, lengths: Indices | None = None) -> Iterator[int]:
        full, rest = divmod(num_rows, self.batch_size)
        return itertools.chain(itertools.repeat(self.batch_size, full), [rest] if rest else [])


class TokenBudget(BatchStrategy):
    """Batches whose padded size, rows times the longest row, never exceeds `max_tokens`.

    With `shuffle=True`, rows of similar length are batched together and the batches are shuffled.
    Without it rows keep their order, at the price of more padding. `column` is a list column, or an
    integer column of lengths; the workers scan it once.
    """

    column: str

    def __init__(self, column: str, max_tokens: int) -> None:
        if not isinstance(column, str):
            raise TypeError(f"column must be a column's name, not {column!r}")
        self.column = column
        self.max_tokens = max_tokens
        check_int(self, "max_tokens", least=1)

    def __repr__(self) -> str:
        return f"TokenBudget({self.column!r}, {self.max_tokens})"

    def batch_sizes(self, num_rows: int, lengths: Indices | None) -> Iterator[int]:
        assert lengths is not None
        rows = longest = 0
        for length in lengths.clip(min=1).tolist():
            longest = max(longest, length)
            if rows and (rows + 1) * longest > self.max_tokens:
                yield rows
                rows, longest = 0, length
            rows += 1
        if rows:
            yield rows
