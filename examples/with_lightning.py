"""Lightning: run it again, and it goes on with the next row.

python examples/with_lightning.py runs/lightning --steps 30
python examples/with_lightning.py runs/lightning --devices 2
"""

import argparse
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import rayloader as rl
from rayloader.lightning import prepare

GLOBAL_BATCH = 64


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Linear(8, 2)

    def setup(self, stage: str) -> None:
        """The ranks are up by now, so `distributed=True` finds them."""
        x = np.random.default_rng(0).normal(size=(2_000, 8)).astype(np.float32)
        data = rl.from_numpy({"x": x, "y": (x.sum(1) > 0).astype(np.int64)})
        train, val = data.split([0.8, 0.2])
        settings = {
            "batch_size": GLOBAL_BATCH // self.trainer.world_size,
            "distributed": True,
            "device": self.trainer.strategy.root_device,
        }
        self.train_loader = rl.DataLoader(train, shuffle=True, **settings)
        self.val_loader = rl.DataLoader(val, **settings)

    def teardown(self, stage: str) -> None:
        self.train_loader.close()
        self.val_loader.close()

    def train_dataloader(self) -> Any:
        return prepare(self.train_loader, self.trainer)

    def val_dataloader(self) -> Any:
        return prepare(self.val_loader, self.trainer)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch["x"]), batch["y"])

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        right = self.net(batch["x"]).argmax(1) == batch["y"]
        self.log("accuracy", right.float().mean(), batch_size=len(right), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=75, help="stop at this step")
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()

    lightning.seed_everything(0)
    saver = ModelCheckpoint(options.folder, every_n_train_steps=10, save_last=True)
    trainer = lightning.Trainer(
        max_steps=options.steps, devices=options.devices, callbacks=[saver], logger=False
    )
    last = options.folder / "last.ckpt"
    model = Classifier()
    trainer.fit(model, ckpt_path=last if last.exists() else None)
    loader, accuracy = model.train_loader, trainer.callback_metrics.get("accuracy", float("nan"))
    trainer.print(f"at epoch {loader.epoch} step {loader.step}, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
