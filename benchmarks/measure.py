"""One contender on one workload, in this process: the thing to put a profiler on.

python -m benchmarks.measure rayloader tokens --seconds 20
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import checks, processes
from benchmarks.contenders import CONTENDERS, Contender, Loader
from benchmarks.user_code import Batch
from benchmarks.workloads import FOLDER, WORKERS, WORKLOADS, Job

WARM_SECONDS = 1.5
STEP_SECONDS = 0.010
_LEAD_BATCHES = 2 * WORKERS
"""After these, every worker is up."""
_WITH_STEP = ("tabular", "tokens")
_KEY_FACTORS = 50_000 ** np.arange(4)
"""A packed row has no id, but its first four tokens tell it from the others."""


@dataclass
class Pass:
    """An epoch, or the start of one. The times are those of `perf_counter`."""

    began: float
    first_at: float
    steady_at: float
    """When `_LEAD_BATCHES` had come."""
    ended: float
    ids: np.ndarray
    whole: bool
    first_batch: Batch


def run_pass(loader: Loader, job: Job, limit: float = np.inf) -> Pass:
    """An epoch, ended `limit` seconds after its first few batches. The loop only notes the ids."""
    packed = job.name == "packed"
    ids = np.full((2 * job.rows, 4) if packed else 2 * job.rows, 0, np.int64)
    count, first_at, steady_at, first_batch, whole = 0, 0.0, np.inf, {}, True
    began = perf_counter()
    batches = loader.epoch()
    for number, batch in enumerate(batches, 1):
        if number == 1:
            first_at, first_batch = perf_counter(), batch
        elif number == _LEAD_BATCHES:
            steady_at = perf_counter()
        some = batch["input_ids"][:, :4] if packed else np.asarray(batch["id"])
        ids[count : count + len(some)] = some
        count += len(some)
        if perf_counter() - steady_at > limit:
            whole = False
            break
    ended = perf_counter()
    _abandon(batches)
    ids = ids[:count] @ _KEY_FACTORS if packed else ids[:count]
    if packed:
        checks.check_distinct(ids)
    else:
        checks.check_ids(ids, job.rows, whole)
    return Pass(began, first_at, steady_at, ended, ids, whole, first_batch)


def measure(contender: Contender, job: Job, seconds: float = WARM_SECONDS) -> dict[str, Any]:
    """Rates in rows/s and times in seconds; or `WrongRowsError`."""
    began = perf_counter()
    with contender.open(job) as loader:
        first = run_pass(loader, job, np.inf if contender.whole_first_epoch else seconds / 2)
        figures: dict[str, Any] = {"first_batch": first.first_at - began}
        if contender.whole_first_epoch:
            figures["first_epoch"] = first.ended - began
        if loader.ray_ready_at is not None:
            figures["first_epoch_after_ray"] = first.ended - loader.ray_ready_at
        loader.after_first_epoch()
        if not first.whole:
            time.sleep(seconds / 2)  # workers finish what they had been asked for
        limit = seconds if job.name in contender.slow_on else np.inf
        figures |= _warm(loader, job, first, seconds, limit)
        if loader.stats is not None:
            figures["stats"] = str(loader.stats())
        if contender.name == "rayloader" and job.name in _WITH_STEP:
            figures["wait"] = _wait(loader, seconds * 1.5)
        if job.name == "packed" and not figures["partial"]:
            checks.check_tokens(job, loader.epoch())
    return figures


def _warm(loader: Loader, job: Job, last: Pass, seconds: float, limit: float) -> dict[str, Any]:
    """Whole epochs with their starts, until `seconds` are timed; or one that reaches `limit`."""
    rows, timed, starts = 0, 0.0, []
    while timed < seconds:
        earlier, last = last.ids, run_pass(loader, job, limit)
        checks.check_reshuffled(earlier, last.ids)
        starts.append(last.first_at - last.began)
        if last.whole:
            rows, timed = rows + len(last.ids), timed + last.ended - last.began
        else:  # part of an epoch must not bear the whole cost of starting one
            rows, timed = (
                len(last.ids) - _LEAD_BATCHES * job.batch_size,
                last.ended - last.steady_at,
            )
    check = checks.check_packed_batch if job.name == "packed" else checks.check_values
    check(job, last.first_batch)
    later = statistics.median(starts)
    return {"warm": rows / timed, "partial": not last.whole, "later_first_batch": later}


def _wait(loader: Loader, seconds: float) -> float:
    """The share of a training loop's time that goes to `next`, each epoch's first batch aside."""
    waited = stepped = 0.0
    while stepped < seconds:
        batches = loader.epoch()
        batch = next(batches)
        while batch is not None and stepped < seconds:
            began = perf_counter()
            while perf_counter() - began < STEP_SECONDS / 2:  # holds the GIL
                pass
            time.sleep(STEP_SECONDS / 2)
            asked = perf_counter()
            batch = next(batches, None)
            waited, stepped = waited + perf_counter() - asked, stepped + asked - began
        _abandon(batches)
    return waited / (waited + stepped)


def _abandon(batches: Iterator[Batch]) -> None:
    if hasattr(batches, "close"):
        batches.close()


def add_size_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", type=positive, default=1.0, help="share of the full data")
    parser.add_argument(
        "--seconds", type=positive, default=WARM_SECONDS, help="least time for warm epochs"
    )
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for data and raw results")


def positive(text: str) -> float:
    if not 0 < float(text) < np.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, not {text}")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.measure", description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--json", type=Path, help="write the figures here instead of printing them")
    add_size_options(parser)
    options = parser.parse_args()
    contender = CONTENDERS[options.contender]
    if options.workload not in contender.workloads:
        parser.error(f"{contender.name} runs only {', '.join(contender.workloads)}")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(processes.SETTINGS)
    job = Job(WORKLOADS[options.workload], options.scale, options.folder.resolve())
    job.prepare()
    figures = measure(contender, job, options.seconds)
    if options.json:
        options.json.write_text(json.dumps(figures))
    else:
        print(figures.pop("stats", ""), json.dumps(figures, indent=2), sep="\n")


if __name__ == "__main__":
    main()
