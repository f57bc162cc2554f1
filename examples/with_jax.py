"""A JAX loop over all local devices. Run it again, and it goes on with the next row.

python examples/with_jax.py runs/jax --steps 30
python examples/with_jax.py runs/jax
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import rayloader as rl


def loss_of(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    return jnp.mean((batch["x"] @ weights - batch["y"]) ** 2)


@jax.jit
def update(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    return weights - 0.05 * jax.grad(loss_of)(weights, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--steps", type=int, default=75, help="stop at this step")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    x = rng.normal(size=(2_000, 8)).astype(np.float32)
    y = x.sum(1) + rng.normal(scale=0.1, size=len(x)).astype(np.float32)
    sharding = NamedSharding(Mesh(jax.local_devices(), ("data",)), PartitionSpec("data"))
    data = rl.from_numpy({"x": x, "y": y})
    loader = rl.DataLoader(data, batch_size=64, shuffle=True, device=sharding)

    weights, step = jnp.zeros(8), 0
    checkpoint = options.folder / "checkpoint.npz"
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            weights, step = jnp.asarray(saved["weights"]), int(saved["step"])
            loader.load_state_dict(json.loads(str(saved["loader"])))

    # A stream's batches all have one shape, so `update` is not compiled again at an epoch's end.
    with loader, loader.stream() as batches:
        while step < options.steps:
            weights, step = update(weights, next(batches)), step + 1

    options.folder.mkdir(parents=True, exist_ok=True)
    np.savez(checkpoint, weights=weights, step=step, loader=json.dumps(loader.state_dict()))
    print(f"step {step}: weights {weights.tolist()}")


if __name__ == "__main__":
    main()
