"""What a builder is told, and what it answers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rayloader.order import Indices


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How rows become batches, for the life of a loader. It holds all of the user's code."""

    datasets: tuple[Any, ...] = ()
    """The Python datasets, one for each source. Empty when the rows come from blocks."""
    batch_reading: bool | None = None
    transform: Any = None
    collate: Any = None
    """None with `arrow`: the rows stay in Arrow."""
    batch_transform: Any = None
    arrow: bool = False
    """Whether batches are Arrow tables."""
    to_format: Callable[[Any], Any]
    """Makes what `batch_transform` is given."""
    to_numpy: Callable[[Any], Any]
    keep_tensors: bool = False
    """Whether tensors that the user's batch functions return must stay tensors in transit."""
    seed: int = 0
    max_skips: int | None = None
    source_column: str | None = None
    source_names: tuple[str, ...] = ()
    on_start: Callable[[Any, int], None] | None = None
    """Called once in each actor, with the Python dataset and the actor's number."""


@dataclass(frozen=True)
class Work:
    """Consecutive batches of one rank: one message's worth."""

    run: int
    stored: Indices
    """The rows: stored rows of the blocks, or indices into Python datasets."""
    bounds: list[int]
    """Where each batch starts in `stored`, and where the last ends."""
    ticks: Indices | None
    """Each row's place in the order, if user code may want random numbers."""
    sources: Indices | None
    """Each row's source, where that is needed."""


@dataclass
class Fault:
    """An exception, and the rows of the work that it concerns."""

    stage: str
    places: list[int]
    error: BaseException
    from_user: bool = True
    batch: int = 0


@dataclass
class Built:
    """The first `count` batches of a work. The rest were never begun, but for a failed one."""

    count: int = 0
    batches: list[Any] = field(default_factory=list)
    whole: Any = None
    """Instead of `batches`: all their rows collated together, for the receiver to slice."""
    skipped: list[Fault] = field(default_factory=list)
    fault: Fault | None = None
    """Why batch `count` failed."""
    emptied: bool = False
    """Whether batch `count` had all its rows skipped."""
    nbytes: int = 0
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @classmethod
    def failed(cls, work: Work, error: BaseException) -> Built:
        """The answer when the work's first batch cannot be had, through no fault of user code."""
        return cls(fault=Fault("transfer", list(range(work.bounds[1])), error, from_user=False))
