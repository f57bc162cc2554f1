"""Accelerate: run it again, and it goes on with the next row.

python examples/with_accelerate.py runs/accelerate --steps 30
accelerate launch --num_processes 2 examples/with_accelerate.py runs/accelerate
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

import rayloader as rl

GLOBAL_BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--steps", type=int, default=75, help="stop at this step")
    options = parser.parse_args()

    accelerator = Accelerator()
    x = np.random.default_rng(0).normal(size=(2_001, 8)).astype(np.float32)
    data = rl.from_numpy({"x": x, "y": (x.sum(1) > 0).astype(np.int64)})
    settings = {
        "batch_size": GLOBAL_BATCH // accelerator.num_processes,
        "rank": accelerator.process_index,
        "world_size": accelerator.num_processes,
        "device": accelerator.device,
    }
    train = rl.DataLoader(data.slice(0, 1_600), shuffle=True, **settings)
    val = rl.DataLoader(data.slice(1_600, 2_001), **settings)

    torch.manual_seed(0)
    model = nn.Linear(8, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
    accelerator.register_for_checkpointing(train)  # prepare() would leave it as it is
    if options.folder.exists():
        accelerator.load_state(options.folder)
        accelerator.print(f"resumed at epoch {train.epoch} step {train.step}")

    with train, val:
        done = train.epoch * len(train) + train.step
        epochs = itertools.chain.from_iterable(itertools.repeat(train))
        for step, batch in zip(range(done + 1, options.steps + 1), epochs, strict=False):
            accelerator.backward(nn.functional.cross_entropy(model(batch["x"]), batch["y"]))
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 or step == options.steps:
                accelerator.save_state(options.folder)

        right = []
        with torch.no_grad():
            for batch in val:
                # As lists, because the ranks' last batches may differ in length.
                mine = (model(batch["x"]).argmax(1) == batch["y"]).tolist()
                right += accelerator.gather_for_metrics(mine, use_gather_object=True)
    accelerator.print(f"accuracy {np.mean(right):.3f} on {len(right)} rows")
    accelerator.end_training()


if __name__ == "__main__":
    main()
