"""An epoch as one sequence of batches, for strategies other than a fixed size.

A stored format: saved states resume these very sequences.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rayloader.order import Indices, boundaries, grouped
from rayloader.order.permutation import key, permutation
from rayloader.order.rows import Order
from rayloader.order.strategies import BatchStrategy

_POOL_BATCHES = 256
"""Batches sorted together: enough for little padding, few enough to differ between epochs."""


@dataclass(frozen=True)
class Batches:
    bounds: Indices
    """Where each batch starts in the sequence, and where the last ends."""
    positions: Indices | None = None
    """For each place in the sequence, the position in the epoch's order. None: the same."""


def cut(strategy: BatchStrategy, size: int, lengths: Indices | None, drop_last: bool) -> Batches:
    """The order as it is, cut where `strategy` says."""
    sizes: list[int] = []
    left = size
    for count in strategy.batch_sizes(size, lengths) if size else ():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(
                f"{type(strategy).__name__}.batch_sizes gave {count!r} for batch {len(sizes):,}; "
                "each size must be an integer of at least 1"
            )
        if count <= left or not drop_last:
            sizes.append(min(int(count), left))
        left -= int(count)
        if left <= 0:
            break
    if left > 0:
        raise ValueError(
            f"{type(strategy).__name__}.batch_sizes covers {size - left:,} of {size:,} rows; "
            "it must cover them all"
        )
    return Batches(boundaries(sizes))


def by_length(order: Order, epoch: int, lengths: Indices, max_tokens: int, seed: int) -> Batches:
    """Batches of similar length in shuffled order, given the `lengths` in the epoch's order.

    A batch never spans two windows of a track, and batches take from the lanes in turn.
    """
    ticks = epoch * order.size + np.arange(order.size)
    keys = order.lane_keys(ticks)
    lanes = []
    for lane, positions in grouped(ticks % order.lanes if keys is None else keys):
        batches: list[Indices] = []
        for stretch in np.split(positions, _window_turns(order, ticks[positions])):
            pools = -(-int(lengths[stretch].sum()) // (_POOL_BATCHES * max_tokens))
            for pool in np.array_split(stretch, min(max(1, pools), len(stretch))):
                made = _fill(pool, lengths, max_tokens)
                drawn = permutation(len(made), key(seed, "batches", epoch, lane, len(batches)))
                batches += [made[i] for i in drawn.tolist()]
        lanes.append(batches)
    rounds = range(max(map(len, lanes), default=0))
    dealt = [batches[i] for i in rounds for batches in lanes if i < len(batches)]
    return Batches(boundaries([len(b) for b in dealt]), np.concatenate(dealt) if dealt else None)


def _window_turns(order: Order, ticks: Indices) -> Indices:
    """The places in `ticks` at which some track turns to its next window."""
    tracks, serials = order.windows(ticks)
    turns = [
        at[1:][np.diff(serials[at]) != 0] for track, at in grouped(tracks) if order.moves_on(track)
    ]
    return np.unique(np.concatenate([np.empty(0, np.int64), *turns]))


def _fill(pool: Indices, lengths: Indices, max_tokens: int) -> list[Indices]:
    pool = pool[np.argsort(-lengths[pool], kind="stable")]
    batches, start = [], 0
    while start < len(pool):
        stop = start + max_tokens // max(1, int(lengths[pool[start]]))
        batches.append(pool[start:stop])
        start = stop
    return batches
