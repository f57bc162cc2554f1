"""Train a classifier on scikit-learn's handwritten digits, fed from Parquet by two Ray actors.

The file is sorted by class, so a model learns from it only if the loader really shuffles.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from tqdm import tqdm

import rayloader as rl

EPOCHS = 10


def write_digits(path: Path) -> None:
    digits = load_digits()
    pixels = pa.FixedShapeTensorArray.from_numpy_ndarray(digits.images.astype(np.uint8))
    table = pa.table({"pixels": pixels, "label": digits.target})
    pq.write_table(table.sort_by("label"), path, row_group_size=200)


def scale(batch: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Runs in the actors."""
    return batch["pixels"].reshape(-1, 64) / np.float32(16), batch["label"]


def main() -> None:
    model = MLPClassifier((64,), learning_rate_init=0.01, random_state=0)
    with tempfile.TemporaryDirectory() as folder:
        write_digits(Path(folder) / "digits.parquet")
        train, held_out = rl.read_parquet(folder).split([0.8, 0.2])

        loader = rl.DataLoader(train, shuffle=True, num_workers=2, batch_transform=scale)
        with loader, tqdm(total=EPOCHS * len(loader), unit="batch") as bar:
            for _ in range(EPOCHS):
                for pixels, labels in loader:
                    model.partial_fit(pixels, labels, classes=np.arange(10))
                    bar.update()
            stats = loader.stats()

        with rl.DataLoader(held_out, num_workers=0, batch_transform=scale) as loader:
            right = sum((model.predict(pixels) == labels).sum() for pixels, labels in loader)

    print(f"held-out accuracy: {right / len(held_out):.3f}")
    print(f"{stats.rows_per_second:,.0f} rows/s from {len(stats.workers)} actors, with training")


if __name__ == "__main__":
    main()
