"""The global order of a mixture: which source each tick draws from, and which of its rows.

Sources are the leaves of a Huffman tree of their weights. Each fork deals the draws that reach it
to its two branches as evenly as a line is drawn on pixels, so every stretch of the order holds the
proportions, and any tick can be looked up without running through those before it.

A stored format: saved states resume these very orders.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rayloader.order import Indices, boundaries
from rayloader.order.rows import Order, SourceOrder, Window

_RESOLUTION = 1 << 30


def quantize(weights: Sequence[float]) -> list[int]:
    """Whole-number weights in the same proportions. A positive weight stays positive."""
    total = math.fsum(weights)
    return [max(round(weight / total * _RESOLUTION), int(weight > 0)) for weight in weights]


class _Node(NamedTuple):
    weight: int
    source: int  # for a fork, the lowest source below it, which settles ties
    branches: tuple[_Node, ...] = ()


class Blend:
    """The endless sequence of sources for whole-number `weights`."""

    def __init__(self, weights: Sequence[int]) -> None:
        self._count = len(weights)
        heap = [_Node(weight, source) for source, weight in enumerate(weights) if weight]
        heapq.heapify(heap)
        while len(heap) > 1:
            a, b = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, _Node(a.weight + b.weight, min(a.source, b.source), (a, b)))
        self._root = heap[0]

    def deal(self, turns: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """For each source: the places in `turns` that are its own, and its draws before each."""
        pending = [(self._root, np.arange(len(turns)), turns)]
        while pending:
            node, at, counts = pending.pop()
            if not len(at):
                continue
            if not node.branches:
                yield node.source, at, counts
                continue
            before = _share(counts, node)
            first = _share(counts + 1, node) > before
            pending.append((node.branches[0], at[first], before[first]))
            pending.append((node.branches[1], at[~first], (counts - before)[~first]))

    def counts(self, turn: int) -> list[int]:
        """How many of the first `turn` draws went to each source."""
        counts = [0] * self._count
        pending = [(self._root, turn)]
        while pending:
            node, count = pending.pop()
            if node.branches:
                first = int(_share(np.array([count]), node)[0])
                pending += zip(node.branches, (first, count - first), strict=True)
            else:
                counts[node.source] = count
        return counts


def _share(counts: Indices, fork: _Node) -> Indices:
    """How many of a fork's first `counts` draws go to its first branch, without overflow."""
    weight = fork.branches[0].weight
    whole = counts // fork.weight
    rest = counts - whole * fork.weight
    share: Indices = whole * weight + (rest * weight + fork.weight // 2) // fork.weight
    return share


class MixedOrder(Order):
    """Sources in proportion, each going on through its own passes whatever the epoch.

    At tick `origin` the sources have given `cursors` rows each. Slots number the sources' rows one
    source after another.
    """

    def __init__(
        self,
        sources: Sequence[SourceOrder],
        weights: Sequence[int],
        size: int,
        origin: int,
        cursors: Sequence[int],
    ) -> None:
        self.size = size
        self.lanes = max(source.lanes for source in sources)
        self._sources = sources
        self._blend = Blend(weights)
        self._origin = origin
        self._cursors = cursors
        self._offsets = boundaries([source.size for source in sources])
        # A step holds one row more of some lanes of a source than of the others. Walking the lanes
        # in golden-ratio strides spreads those evenly, so ranks stay close to their own lanes.
        near = round(self.lanes / 1.618)
        self._stride = next(n for n in range(near, 2 * near + 2) if math.gcd(n, self.lanes) == 1)

    def slots(self, ticks: Indices) -> Indices:
        slots = np.empty_like(ticks)
        for source, at, draws in self._draws(ticks):
            slots[at] = self._offsets[source] + self._sources[source].slots(draws)
        return slots

    def windows(self, ticks: Indices) -> tuple[Indices, Indices]:
        tracks, serials = np.empty_like(ticks), np.empty_like(ticks)
        for source, at, draws in self._draws(ticks):
            lanes, serials[at] = self._sources[source].windows(draws)
            tracks[at] = source * self.lanes + lanes
        return tracks, serials

    def spans(self, window: Window) -> tuple[Indices, Indices]:
        source, lane = divmod(window[0], self.lanes)
        starts, stops = self._sources[source].spans((lane, window[1]))
        return starts + self._offsets[source], stops + self._offsets[source]

    def ends_epoch(self, window: Window) -> bool:
        return False

    def moves_on(self, track: int) -> bool:
        source, lane = divmod(track, self.lanes)
        return self._sources[source].moves_on(lane)

    def lane_keys(self, ticks: Indices) -> Indices:
        keys = np.empty_like(ticks)
        for _, at, draws in self._draws(ticks):
            keys[at] = draws % self.lanes * self._stride % self.lanes
        return keys

    def _draws(self, ticks: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        for source, at, counts in self._blend.deal(ticks - self._origin):
            yield source, at, counts + self._cursors[source]
