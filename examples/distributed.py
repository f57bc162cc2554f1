"""Data-parallel training that can be killed, and resumed on another number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py runs/demo    # kill it
    torchrun --standalone --nproc-per-node 3 examples/distributed.py runs/demo    # it goes on

The global batch stays the same, so every step trains on the same rows and the run ends with the
weights of one that was never stopped. Every host must see the folder. With RAY_ADDRESS set the
loader's workers join that cluster; otherwise each rank starts a small Ray of its own.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import nn

import rayloader as rl

GLOBAL_BATCH = 96
FEATURES = 16
CHECKPOINT_EVERY = 50


def write_data(folder: Path) -> None:
    """Four Parquet files of a noisy regression problem."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=FEATURES)
    unfinished = folder.with_suffix(".partial")
    unfinished.mkdir(parents=True, exist_ok=True)
    for part in range(4):
        x = rng.normal(size=(10_000, FEATURES)).astype(np.float32)
        y = (np.tanh(x @ truth) + rng.normal(scale=0.3, size=len(x))).astype(np.float32)
        table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES), "y": y})
        pq.write_table(table, unfinished / f"part-{part}.parquet", row_group_size=1_000)
    unfinished.rename(folder)


def train(folder: Path, epochs: int, device: torch.device) -> None:
    """One rank's loop. The process group must be up."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if GLOBAL_BATCH % world_size:
        raise ValueError(f"{world_size} ranks cannot share a global batch of {GLOBAL_BATCH}.")
    if rank == 0 and not (folder / "data").exists():
        write_data(folder / "data")
    dist.barrier()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loader = rl.DataLoader(
        rl.read_parquet(folder / "data"),
        batch_size=GLOBAL_BATCH // world_size,
        shuffle=True,
        drop_last=True,  # DDP averages the ranks' means, which is exact for equal batches only
        distributed=True,
        device=device,
    )

    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        if rank == 0:
            print(f"resumed at epoch {loader.epoch} step {loader.step} on {world_size} ranks")

    def save(loss: torch.Tensor) -> None:
        """The loader's state is the same on every rank, so one rank saves it."""
        state = {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "loader": loader.state_dict(),
        }
        torch.save(state, folder / "checkpoint.partial")
        os.replace(folder / "checkpoint.partial", checkpoint)
        print(f"saved epoch {loader.epoch} step {loader.step}, loss {loss.item():.4f}", flush=True)

    parallel = nn.parallel.DistributedDataParallel(model)
    with loader:
        while loader.epoch < epochs:
            for batch in loader:
                loss = nn.functional.mse_loss(parallel(batch["x"]).squeeze(1), batch["y"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if rank == 0 and loader.step % CHECKPOINT_EVERY == 0:
                    save(loss)


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the data and the checkpoint")
    parser.add_argument("--epochs", type=int, default=2)
    return parser


def main() -> None:
    options = arguments(__doc__).parse_args()
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(options.folder.resolve(), options.epochs, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
