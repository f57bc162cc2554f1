"""Host to GPU: rayloader beside torch's DataLoader, the card's link and the host's memory.

    python benchmarks/gpu.py [--workers 4] [--seconds 3] [--json FILE]

Both loaders shuffle the same in-memory columns, in whole warm epochs, each epoch's start included.
Torch's gathers a batch with one NumPy call a column, keeps its workers, pins its batches, and the
loop moves them with `.to(non_blocking=True)`.

Rate: the loop only takes batches. Wait: the loop runs a 20 ms kernel that depends on the batch and
then synchronizes, as `loss.item()` does. Whatever that takes beyond the same loop on a batch that
is already on the GPU counts as waiting. Each is the median of three runs. A further run gives the
mean wait without each epoch's first step.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import rayloader as rl

STEP_SECONDS = 0.020
RUNS = 3


def images(rng):
    rows = 6144
    pixels = rng.integers(0, 256, (rows, 3, 224, 224), dtype=np.uint8)
    return {"image": pixels, "label": np.arange(rows)}, 256


def tabular(rng):
    rows = 1 << 16
    features = {f"f{index}": rng.random(rows, np.float32) for index in range(40)}
    return {**features, "label": np.arange(rows)}, 1024


class Columns(torch.utils.data.Dataset):
    def __init__(self, columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns["label"])

    def __getitems__(self, indices):
        rows = np.asarray(indices)
        return {name: column[rows] for name, column in self.columns.items()}


class TorchOnGpu:
    def __init__(self, columns, batch_size, workers):
        self.loader = torch.utils.data.DataLoader(
            Columns(columns),
            batch_size,
            shuffle=True,
            num_workers=workers,
            collate_fn=torch.utils.data.default_convert,
            pin_memory=True,
            persistent_workers=True,
        )

    def __iter__(self):
        for batch in self.loader:
            yield {name: tensor.to("cuda", non_blocking=True) for name, tensor in batch.items()}


def seconds_a_call(function, seconds):
    """The median over runs of the time for each unit of work; `function` returns its count."""
    runs = []
    for _ in range(RUNS):
        torch.cuda.synchronize()
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds / RUNS:
            count += function()
        torch.cuda.synchronize()
        runs.append((time.perf_counter() - start) / count)
    return statistics.median(runs)


def seconds_a_batch(batches, seconds, step=lambda batch: None):
    def epoch():
        return len([step(batch) for batch in batches])

    return seconds_a_call(epoch, seconds)


def seconds_a_step_within_epochs(batches, seconds, step):
    """Like `seconds_a_batch`, less each epoch's first step."""
    gaps = []
    while sum(gaps) < seconds:
        ends = []
        for batch in batches:
            step(batch)
            ends.append(time.perf_counter())
        gaps.extend(np.diff(ends))
    return statistics.mean(gaps)


def make_step():
    """A training step's stand-in, and the seconds that it takes with no loader."""
    cycles = 10_000_000

    def step(batch):
        torch.cuda._sleep(cycles)
        batch["label"][0].item()

    resident = [{"label": torch.zeros(1, device="cuda")}]
    seconds_a_batch(resident, 0.5, step)  # the clock rises under load
    cycles = round(cycles * STEP_SECONDS / seconds_a_batch(resident, 0.5, step))
    return step, seconds_a_batch(resident, 1, step)


def copy_rates(pixels, batch_size):
    """GB/s from pinned memory to the GPU, and on one core from the data to pinned memory."""
    pieces = np.split(pixels, len(pixels) // batch_size)
    pinned = torch.from_numpy(pieces[0]).pin_memory()
    on_gpu = pinned.cuda()

    def upload():
        for _ in pieces:
            on_gpu.copy_(pinned, non_blocking=True)
        torch.cuda.synchronize()
        return len(pieces)

    def host_copy():
        for piece in pieces:
            np.copyto(pinned.numpy(), piece)
        return len(pieces)

    return [pinned.nbytes / seconds_a_call(copy, 1) / 1e9 for copy in (upload, host_copy)]


def loaders(columns, batch_size, workers):
    yield f"torch, {workers} workers", TorchOnGpu(columns, batch_size, workers)
    for count in (workers, 0):
        with rl.DataLoader(
            rl.from_numpy(columns),
            batch_size=batch_size,
            shuffle=True,
            num_workers=count,
            device="cuda",
        ) as loader:
            yield f"rayloader, {count} workers", loader


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=3, help="for each figure, at least")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU, and torch sees none")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

    rng = np.random.default_rng(0)
    workloads = {make.__name__: make(rng) for make in (images, tabular)}
    columns, batch_size = workloads["images"]
    link, host = copy_rates(columns["image"], batch_size)
    step, bare = make_step()
    machine = f"{torch.cuda.get_device_name()}, {os.cpu_count()} CPUs, torch {torch.__version__}"
    print(f"{machine}\npinned to GPU {link:.1f} GB/s, host copy on one core {host:.1f} GB/s")
    print(f"step {bare * 1e3:.2f} ms; targets: {0.8 * min(link, host):.1f} GB/s for images, 1%\n")
    print("| Workload | Loader | GB/s | Rows/s | Wait | Within an epoch |\n" + "|---" * 6 + "|")

    results = []
    for workload, (columns, batch_size) in workloads.items():
        batch_bytes = sum(column[:batch_size].nbytes for column in columns.values())
        for name, loader in loaders(columns, batch_size, options.workers):
            labels = torch.cat([batch["label"].clone() for batch in loader]).sort().values
            assert np.array_equal(labels.cpu(), columns["label"]), f"{name} lost rows"
            alone = seconds_a_batch(loader, options.seconds)
            wait = 1 - bare / seconds_a_batch(loader, options.seconds, step)
            within = 1 - bare / seconds_a_step_within_epochs(loader, options.seconds, step)
            rate, rows = batch_bytes / alone / 1e9, batch_size / alone
            figures = {"gb_s": rate, "rows_s": rows, "wait": wait, "wait_within_epoch": within}
            results.append({"workload": workload, "loader": name, **figures})
            print(f"| {workload} | {name} | {rate:.2f} | {rows:,.0f} | {wait:.1%} | {within:.1%} |")
    if options.json:
        report = {"machine": machine, "link_gb_s": link, "host_gb_s": host, "results": results}
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
