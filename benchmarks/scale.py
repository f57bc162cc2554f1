"""rayloader as the data grows: `python -m benchmarks.scale`. Linux only, for its memory figures.

A run at full size, of three rounds or more, writes the docs. It keeps 2 GB of files.
"""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import processes, workloads
from benchmarks.measure import WARM_SECONDS, add_size_options
from benchmarks.results import PAGE, describe_machine, publish, table, verdict
from benchmarks.scale_cases import BATCH_SIZE

ROUNDS = 3
WINDOW = 64 << 20
FILE_ROWS, GROUP_ROWS = 400_000, 25_000
"""A file decodes to about one window, of 16 row groups."""
SMALL_FILES = 4
MANY_FILES = 10_000

Figures = dict[str, dict[str, float]]


def prepare(root: Path, scale: float) -> dict[str, list[Any]]:
    """Write the files. For each figure's name: the case of `scale_cases`, and its arguments."""
    rows, group = (
        max(least, int(n * scale)) for n, least in ((FILE_ROWS, 4000), (GROUP_ROWS, 250))
    )
    count, window = max(10, int(MANY_FILES * scale)), WINDOW * rows // FILE_ROWS
    data, many, huge = (
        root / "data" / n for n in (f"grow-{rows}", f"many-{count}", f"huge-{count}")
    )
    workloads.write_files(data, workloads.tabular, 10 * SMALL_FILES, rows, group)
    small = pa.table(workloads.tabular(np.random.default_rng(0), 128))
    workloads.make_once(many, lambda draft: _repeat(draft, small, count, shutil.copy))
    large = pa.table({"value": np.zeros(1_000_000, np.int64)})
    workloads.make_once(huge, lambda draft: _repeat(draft, large, count, _link))
    return {
        "1x": ["epochs", str(data), SMALL_FILES, window],
        "10x": ["epochs", str(data), 10 * SMALL_FILES, window],
        "fits": ["epochs", str(data), SMALL_FILES, None],
        "many": ["opening", str(many)],
        "huge": ["opening", str(huge)],
        "statistics": ["statistics", str(data), SMALL_FILES],
    }


def _repeat(folder: Path, rows: pa.Table, count: int, copy: Callable[[Path, Path], Any]) -> None:
    pq.write_table(rows, first := folder / "part-00000.parquet", row_group_size=125_000)
    for number in range(1, count):
        copy(first, folder / f"part-{number:05}.parquet")


def _link(existing: Path, new: Path) -> None:
    new.hardlink_to(existing)


def run_round(cases: dict[str, list[Any]], seconds: float) -> Figures:
    figures = {}
    for name, (case, *arguments) in cases.items():
        began = time.monotonic()
        if case == "epochs":
            arguments.append(seconds)
        figures[name] = processes.run("benchmarks.scale_cases", [case, json.dumps(arguments)])
        shown = ", ".join(f"{key} {value:.3g}" for key, value in figures[name].items())
        print(f"{name:<11}{time.monotonic() - began:5.1f} s  {shown}", flush=True)
    return figures


def markdown(rounds: list[Figures], machine: str, window: int, files: int) -> str:
    def median(name: str, figure: str) -> float:
        return statistics.median(figures[name][figure] for figures in rounds)

    def growth(label: str, figure: str, unit: str, size: float, judged: bool = True) -> list[str]:
        small, large = median("1x", figure), median("10x", figure)
        measured = f"{small / size:,.0f} to {large / size:,.0f} {unit}: {large / small - 1:+.0%}"
        target = ["+20% at most", verdict(large <= 1.2 * small)] if judged else ["", ""]
        return [label, measured, *target]

    def at_most(label: str, value: float, shown: str, limit: float, target: str) -> list[str]:
        return [label, shown.format(value), target, verdict(value <= limit)]

    reads = "{:.2f}x"
    first, later = (max(median(n, f"{e}_reads") for n in ("1x", "10x")) for e in ("first", "later"))
    huge = f"`len` and the first step's rows, of {median('huge', 'rows'):,.0f}"
    rows = [
        growth("Peak memory of trainer, actors and store, 1x to 10x", "working", "MiB", 2**20),
        growth("The same with Ray's other processes", "everything", "MiB", 2**20, judged=False),
        growth("Time a row in later epochs, 1x to 10x", "row_seconds", "ns", 1e-9),
        at_most("Stored bytes read in the first epoch", first, reads, 1.1, "1.1x at most"),
        at_most("Stored bytes read in a later epoch", later, reads, 1.1, "1.1x at most"),
        at_most("The same for data that fits", median("fits", "later_reads"), reads, 0, "none"),
        at_most(f"Opening {files:,} files", median("many", "open"), "{:.2f} s", 5, "under 5 s"),
        at_most(huge, median("huge", "plan"), "{:.2f} s", 1, "under 1 s"),
        at_most("Statistics", median("statistics", "share"), "{:.2%}", 0.01, "under 1%"),
    ]
    method = (
        f"Medians of {len(rounds)} rounds on {machine}. The data is `tabular`: "
        f"{median('1x', 'rows'):,.0f} rows (1x, about {SMALL_FILES} windows) and ten times that, "
        f"with a `shuffle_window` of {window / 2**20:.3g} MiB, {workloads.WORKERS} workers and "
        f"batches of {BATCH_SIZE:,}. Memory is PSS, which counts shared pages once, sampled "
        "through two epochs; the time is that of further epochs. The opened files have 40 columns "
        "and are in the page cache. The "
        f"largest dataset is {files:,} links to one file, timed once it is open. The statistics' "
        "cost is an estimate: the profiled time in their code and in clock reads, as a share of an "
        "unprofiled epoch without workers."
    )
    return (
        f"{table(['What', 'Measured', 'Target', 'Result'], rows)}\n\n{textwrap.fill(method, 100)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    add_size_options(parser)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    processes.exit_on_sigterm()
    cases = prepare(root := options.folder.resolve(), options.scale)
    try:
        rounds = [run_round(cases, options.seconds) for _ in range(options.rounds)]
    except processes.MeasurementError as error:
        sys.exit(f"FAILED: {error}")
    machine = describe_machine(["numpy", "pyarrow", "ray"])
    raw = {"machine": machine, "scale": options.scale, "rounds": rounds}
    (root / time.strftime("scale-%Y%m%d-%H%M%S.json")).write_text(json.dumps(raw, indent=1))
    files = len(list(Path(cases["many"][1]).iterdir()))
    print(f"\n{(text := markdown(rounds, machine, cases['1x'][-1], files))}\n")
    if options.scale == 1 and options.rounds >= ROUNDS and options.seconds >= WARM_SECONDS:
        publish(PAGE, "scale", text)


if __name__ == "__main__":
    main()
