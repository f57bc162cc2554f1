"""The loop of distributed.py under Ray Train, on the cluster that RAY_ADDRESS names.

    python examples/ray_train.py runs/demo --ranks 2

Ray Train starts the ranks, and starts them again after a failure. Each start goes on from the
checkpoint in the folder, which every host must see.
"""

import os

import distributed
import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device


def main() -> None:
    parser = distributed.arguments(__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each rank a GPU")
    options = parser.parse_args()
    if "RAY_ADDRESS" not in os.environ:
        parser.error("RAY_ADDRESS is not set. `python -m cluster.local` makes a cluster to try.")
    folder, epochs = options.folder.resolve(), options.epochs

    # The loop travels with the job, so the other hosts need no copy of distributed.py.
    ray.cloudpickle.register_pickle_by_value(distributed)
    TorchTrainer(
        lambda: distributed.train(folder, epochs, get_device()),
        scaling_config=ScalingConfig(num_workers=options.ranks, use_gpu=options.gpu),
        run_config=RunConfig(
            storage_path=str(folder / "ray"), failure_config=FailureConfig(max_failures=3)
        ),
    ).fit()


if __name__ == "__main__":
    main()
