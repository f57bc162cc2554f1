"""What makes an actor look like one of torch's worker processes to the user's code."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import worker as torch_worker


@dataclass(frozen=True)
class Start:
    """Sets up `get_worker_info()` and the seeds, then calls `worker_init_fn`."""

    worker_init_fn: Callable[[int], None] | None
    num_workers: int
    base_seed: int

    def __call__(self, dataset: Any, number: int) -> None:
        seed = self.base_seed + number
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])  # the 1 keeps it unlike `random`'s
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=self.num_workers, seed=seed, dataset=dataset
        )
        if self.worker_init_fn is not None:
            self.worker_init_fn(number)


@dataclass(frozen=True)
class Collator:
    """Calls `collate_fn` as torch does: a class too, and with a lone sample unless `batched`."""

    collate_fn: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> Any:
        if not self.batched:
            return self.collate_fn(samples[0])
        info = torch_worker._worker_info
        if info is None or self.collate_fn is not default_collate:
            return self.collate_fn(samples)
        # In a worker it would stack into a new file in /dev/shm, which nobody here would map.
        torch_worker._worker_info = None
        try:
            return self.collate_fn(samples)
        finally:
            torch_worker._worker_info = info
