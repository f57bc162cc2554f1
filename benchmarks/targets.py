"""What rayloader aims at, judged on the medians of one run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.contenders import CONTENDERS, PARQUET
from benchmarks.results import Results, verdict
from benchmarks.workloads import WORKERS

LEVEL = 0.95
"""The least ratio that counts as level."""
_PARALLEL = ("torch", "torch-tuned", "ray-data", "grain", "grain-processes", "spdl")
_PEERS = (*_PARALLEL, "loop")
_TORCH = ("torch", "torch-tuned")
_RAY_DATA = ("ray-data",)

Row = tuple[str, str, str, str]
"""The case, the target, what was measured, and the verdict."""


def judge(results: Results) -> list[Row]:
    """The targets for which this run has all the figures."""
    return [row for row in _rows(results) if row is not None]


def _rows(results: Results) -> Iterator[Row | None]:
    def versus(
        case: str,
        target: str,
        least: float,
        peers: Sequence[str],
        figure: str = "warm",
        ours: str = "rayloader",
    ) -> Row | None:
        """How many times faster `ours` is than the best of `peers`. A case names its workload."""
        workload = case.partition(",")[0]
        ratios = {}
        for peer in (peer for peer in peers if workload in CONTENDERS[peer].workloads):
            own, other = (results.median(workload, name, figure) for name in (ours, peer))
            if own is None or other is None:
                return None
            ratios[peer] = own / other if figure == "warm" else other / own
        best = min(ratios, key=ratios.__getitem__)
        named = f" ({CONTENDERS[best].label})" if len(ratios) > 1 else ""
        goal = f"level with {target}" if least == LEVEL else f"{least:g}x {target}"
        return case, goal, f"{ratios[best]:.2f}x{named}", verdict(ratios[best] >= least)

    threaded = "the fastest peer with workers or threads"
    yield versus("tabular, warm", "the fastest peer", 2, _PEERS)
    yield versus("tabular, warm", "Ray Data", 9, _RAY_DATA)
    yield versus("tokens, warm", threaded, 1.5, _PARALLEL)
    yield versus("tokens, warm", "Ray Data", 6, _RAY_DATA)
    yield versus("arrays, warm", threaded, LEVEL, _PARALLEL)
    yield versus("arrays, warm", "Ray Data", 5, _RAY_DATA)
    yield versus("jpeg, warm", "the fastest peer", LEVEL, _PEERS)
    yield versus("jpeg, warm", "the one-core loop", 0.95 * WORKERS, ["loop"])
    yield versus("python, warm", "torch as usually written", 2, ["torch"])
    yield versus("python, warm", "torch tuned", 2, ["torch-tuned"])
    yield versus("stragglers, warm", "torch or better, in order", 1, _TORCH)
    yield versus("packed, warm", "Grain's packing", 5, ["grain", "grain-processes"])
    for name in PARQUET:
        yield versus(
            f"{name}, no workers", "the tuned loop", LEVEL, ["loop"], ours="rayloader-local"
        )
    for case, figure in ("with", "first_epoch"), ("after", "first_epoch_after_ray"):
        for name in PARQUET:
            least = 1.5 if name == "jpeg" else 3
            yield versus(
                f"{name}, first epoch {case} Ray's start", "Ray Data", least, _RAY_DATA, figure
            )
    for name in PARQUET:
        case = f"{name}, first batch with Ray's start"
        yield versus(case, "as soon as Ray Data", 2, _RAY_DATA, "first_batch")
    for name in PARQUET:
        if (delay := results.median(name, "rayloader", "later_first_batch")) is not None:
            case = f"{name}, a later epoch's first batch"
            yield case, "within 50 ms", f"{delay * 1000:.1f} ms", verdict(delay <= 0.05)
    for name in PARQUET:
        if (wait := results.median(name, "rayloader", "wait")) is not None:
            yield f"{name}, trainer's wait", "under 1%", f"{wait:.2%}", verdict(wait < 0.01)
