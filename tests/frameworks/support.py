"""Data and launchers that the framework tests share."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

import rayloader as rl
from tests.support import ROOT, wait_until


def numbers(rows, start=0, uneven=False):
    """Rows with an `id`, and the tokens and label of a classifier."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 12, rows) if uneven else [4] * rows
    columns = {
        "id": np.arange(start, start + rows),
        "input_ids": [rng.integers(1, 30, length).tolist() for length in lengths],
        "labels": rng.integers(0, 2, rows),
    }
    return rl.from_arrow(pa.table(columns))


def launch(ranks, *arguments):
    """Run Python to a successful end, as torchrun would if given `ranks`. Each rank's output."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
    env["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback interface
    if ranks:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        env |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GROUP_RANK": "0"}
    with ExitStack() as stack:
        started = []
        for rank in range(ranks or 1):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks else {}
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, env=env | own, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append((process, log))

        def over():  # the others would wait long for a rank that failed
            codes = [process.poll() for process, _ in started]
            return any(codes) or None not in codes

        wait_until(over, seconds=280)
        outputs = []
        for _, log in started:
            log.seek(0)
            outputs.append(log.read())
        assert all(process.returncode == 0 for process, _ in started), "\n".join(outputs)
    return outputs


def run_on_ranks(ranks, function, folder):
    """What `function(folder)`, of a test module, returns on each rank."""
    launch(ranks, "-m", __name__, function.__module__, function.__name__, folder)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def run_example(name, *arguments, ranks=None):
    return launch(ranks, ROOT / "examples" / name, *arguments)[0]


if __name__ == "__main__":
    module, name, folder = sys.argv[1:]
    result = getattr(importlib.import_module(module), name)(Path(folder))
    Path(folder, f"rank-{os.environ['RANK']}.json").write_text(json.dumps(result))
