"""Train a small ConvNet on JPEG files that are stored in Parquet.

    python examples/images.py runs/images

The first run draws the pictures. The actors decode and augment them, and send them on as uint8, a
quarter of the bytes of float32. Every crop and flip follows from the seed and the sample's place in
the order, so on a CPU a run gives the same losses with any number of workers.
"""

import argparse
import io
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import nn

import rayloader as rl

SHAPES = ("disc", "square", "triangle", "cross")
STORED, SIDE = 48, 24
"""Pixels along a stored picture, and along the network's input."""


def draw(shape: str, rng: np.random.Generator) -> bytes:
    """A JPEG of the shape in a light colour, at any size and angle, on dark noise."""
    image = Image.fromarray(rng.integers(0, 120, (STORED, STORED, 3), np.uint8))
    pen, colour = ImageDraw.Draw(image), tuple(rng.integers(130, 256, 3).tolist())
    x, y = (STORED / 2 + rng.uniform(-5, 5, 2)).tolist()
    radius, angle = rng.uniform(10, 17), rng.uniform(0, 2 * np.pi)
    turns = angle + np.linspace(0, 2 * np.pi, 3 if shape == "triangle" else 4, endpoint=False)
    corners = [(x + radius * np.cos(turn), y + radius * np.sin(turn)) for turn in turns]
    if shape == "disc":
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    elif shape == "cross":
        pen.line(corners[::2], colour, width=5)
        pen.line(corners[1::2], colour, width=5)
    else:
        pen.polygon(corners, colour)
    file = io.BytesIO()
    image.save(file, "JPEG")
    return file.getvalue()


def write_data(folder: Path, rows_per_shape: int) -> None:
    """One file for each class, as a folder of pictures would give. The loader mixes them."""
    rng = np.random.default_rng(0)
    unfinished = folder.with_suffix(".partial")
    unfinished.mkdir(parents=True, exist_ok=True)
    for label, shape in enumerate(SHAPES):
        jpegs = [draw(shape, rng) for _ in range(rows_per_shape)]
        table = pa.table({"jpeg": jpegs, "label": [label] * rows_per_shape})
        path = unfinished / f"{shape}.parquet"
        pq.write_table(table, path, row_group_size=128, compression="none")  # JPEG is compressed
    unfinished.rename(folder)


def decode(row: dict[str, Any]) -> dict[str, Any]:
    image = Image.open(io.BytesIO(row["jpeg"])).convert("RGB")
    return {"image": np.asarray(image.resize((SIDE, SIDE))), "label": row["label"]}


def augment(row: dict[str, Any]) -> dict[str, Any]:
    """A random crop and flip, which differ from epoch to epoch."""
    rng = rl.sample_rng()
    image = Image.open(io.BytesIO(row["jpeg"])).convert("RGB")
    size = rng.uniform(0.8, 1) * min(image.size)
    left, top = (rng.uniform(0, length - size) for length in image.size)
    image = image.resize((SIDE, SIDE), box=(left, top, left + size, top + size))
    if rng.random() < 0.5:
        image = ImageOps.mirror(image)
    return {"image": np.asarray(image), "label": row["label"]}


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in ((3, 8), (8, 16), (16, 32)):
            convolution = nn.Conv2d(before, after, 3, padding=1)
            layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
        head = [nn.Flatten(), nn.Linear(32 * (SIDE // 8) ** 2, len(SHAPES))]
        self.layers = nn.Sequential(*layers, *head)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """From uint8 `[B, H, W, 3]`, which becomes float on the device."""
        logits: torch.Tensor = self.layers(images.permute(0, 3, 1, 2) / 255)
        return logits


@torch.no_grad()
def accuracy(model: ConvNet, loader: rl.DataLoader) -> float:
    model.eval()
    right = sum(int((model(b["image"]).argmax(1) == b["label"]).sum()) for b in loader)
    return right / len(loader.dataset)


def train(folder: Path, epochs: int, workers: int, seed: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    model = ConvNet().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train_rows, held_out_rows = rl.read_parquet(folder).split([0.8, 0.2])
    with (
        rl.DataLoader(
            train_rows,
            batch_size=32,
            shuffle=True,
            seed=seed,
            num_workers=workers,
            transform=augment,
            device=device,
        ) as loader,
        rl.DataLoader(
            held_out_rows, batch_size=128, num_workers=workers, transform=decode, device=device
        ) as held_out,
    ):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
        for epoch in range(epochs):
            model.train()
            total = torch.zeros((), device=device)
            for batch in loader:
                loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                total += loss.detach()
            print(
                f"epoch {epoch}: loss {total.item() / len(loader):.6f}, "
                f"held-out accuracy {accuracy(model, held_out):.3f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the data")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--workers", type=int, default=2, help="0 decodes in this process")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data = options.folder / "data"
    if not data.exists():
        write_data(data, rows_per_shape=400)
    train(data, options.epochs, options.workers, options.seed)


if __name__ == "__main__":
    main()
