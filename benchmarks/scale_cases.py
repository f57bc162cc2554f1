"""The measurements of `benchmarks.scale`. Each runs in a process of its own."""

from __future__ import annotations

import argparse
import contextlib
import cProfile
import json
import pstats
import threading
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import psutil

import rayloader as rl
from benchmarks.checks import WrongRowsError
from benchmarks.workloads import WORKERS

BATCH_SIZE = 1024


def epochs(folder: str, files: int, window: int | None, seconds: float) -> dict[str, Any]:
    """Two epochs for memory, then more for time. Without a window, the data fits in memory."""
    dataset = rl.read_parquet(paths := sorted(Path(folder).glob("*.parquet"))[:files])
    settings: Any = {} if window is None else {"shuffle_window": window}
    with rl.DataLoader(
        dataset, batch_size=BATCH_SIZE, shuffle=True, num_workers=WORKERS, **settings
    ) as loader:
        with _peak_memory() as peak:
            _checked_epoch(loader)
            first_read = loader.stats().stored_bytes_read
            _checked_epoch(loader)
        times: list[float] = []
        while sum(times) < seconds:
            times.append(_checked_epoch(loader))
        later_read = (loader.stats().stored_bytes_read - first_read) / (1 + len(times))
    stored = sum(path.stat().st_size for path in paths)
    return peak | {
        "rows": len(dataset),
        "row_seconds": sum(times) / len(times) / len(dataset),
        "first_reads": first_read / stored,
        "later_reads": later_read / stored,
    }


@contextlib.contextmanager
def _peak_memory() -> Iterator[dict[str, Any]]:
    """The most PSS seen in this process and all below it. Looking is too costly for timed work."""
    peak, over, trainer = {"everything": 0, "working": 0}, threading.Event(), psutil.Process()

    def look() -> None:
        now = dict.fromkeys(peak, 0)
        for process in (trainer, *trainer.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                name, size = process.name(), process.memory_full_info().pss
                now["everything"] += size
                if process is trainer or name.startswith(("ray::", "raylet")):  # holds the store
                    now["working"] += size
        peak.update({name: max(peak[name], now[name]) for name in peak})

    def watch() -> None:
        while not over.wait(0.1):
            look()

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        over.set()
        thread.join()
    look()


def _checked_epoch(loader: rl.DataLoader) -> float:
    """Its seconds. The ids are only summed, since keeping them would take memory by the row."""
    count = total = squares = 0
    began = perf_counter()
    for batch in loader:
        ids = batch["id"]
        count, total, squares = count + len(ids), total + int(ids.sum()), squares + int(ids @ ids)
    seconds, n = perf_counter() - began, len(loader.dataset)
    if (count, total, squares) != (n, n * (n - 1) // 2, n * (n - 1) * (2 * n - 1) // 6):
        raise WrongRowsError(f"an epoch's {count:,} rows are not each of the {n:,} once")
    return seconds


def opening(folder: str) -> dict[str, Any]:
    """Opening the files; then making a shuffled loader, its `len`, and its first step's rows."""
    began = perf_counter()
    dataset = rl.read_parquet(folder)
    opened = perf_counter()
    with rl.DataLoader(dataset, batch_size=BATCH_SIZE, shuffle=True) as loader:
        steps, rows = len(loader), loader.rows_at(0, 0)
        planned = perf_counter()
    if steps != np.ceil(len(dataset) / BATCH_SIZE) or len({r.index for r in rows}) != BATCH_SIZE:
        raise WrongRowsError(f"{steps:,} steps, the first of {len(rows):,} rows, cannot be right")
    return {"rows": len(dataset), "open": opened - began, "plan": planned - opened}


def statistics(folder: str, files: int) -> dict[str, Any]:
    """The profiled time in the statistics' code and in clock reads, over an unprofiled epoch's.

    They cannot be switched off, and the difference would be lost in the noise. Without workers,
    one profile sees every stage. The profiler's own cost is in the figure, and outweighs the rest.
    """
    dataset = rl.read_parquet(sorted(Path(folder).glob("*.parquet"))[:files])
    with rl.DataLoader(dataset, batch_size=BATCH_SIZE, shuffle=True, num_workers=0) as loader:
        plain = min(_checked_epoch(loader) for _ in range(4))
        with cProfile.Profile() as profile:
            _checked_epoch(loader)
    own_file = rl.LoaderStats.to_dict.__code__.co_filename
    seconds = sum(
        own_time
        for (file, _, name), (_, _, own_time, *_) in pstats.Stats(profile).stats.items()
        if file == own_file or "perf_counter" in name
    )
    return {"share": seconds / plain}


def main() -> None:
    cases: dict[str, Any] = {case.__name__: case for case in (epochs, opening, statistics)}
    parser = argparse.ArgumentParser("python -m benchmarks.scale_cases", description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("arguments", type=json.loads, help="a JSON list")
    parser.add_argument("--json", type=Path, required=True, help="where the figures go")
    options = parser.parse_args()
    options.json.write_text(json.dumps(cases[options.case](*options.arguments)))


if __name__ == "__main__":
    main()
