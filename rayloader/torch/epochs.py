"""Which epoch comes next, under which seed, and the saved form of that."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch

from rayloader.config import whole_number
from rayloader.loader import DataLoader


def draw(generator: torch.Generator | None) -> int:
    """A seed, taken from the generator as torch's loader takes its own."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class Epochs:
    """The place in the order, which outlives the loaders that are made for single epochs."""

    def __init__(self, dataset: Any, shuffle: bool, generator: torch.Generator | None) -> None:
        self._dataset, self._shuffle, self._generator = dataset, shuffle, generator
        self._seed: int | None = None
        self._next = 0
        self._begun: dict[int, int] = {}  # the epoch that each draw began
        self._loaded: dict[str, Any] | None = None
        self._newest: DataLoader | None = None

    @property
    def seed(self) -> int:
        """The generator's next number at the time that it is first asked for."""
        if self._seed is None:
            source = self._generator or torch.default_generator
            self._seed = draw(torch.Generator(source.device).set_state(source.get_state()))
        return self._seed

    def begin(self, loader: DataLoader, drawn: int | None) -> int:
        """Put `loader` at the start of the coming epoch, or at a loaded state. Returns the epoch.

        A number that was `drawn` before shows that the generator was set back, which in torch
        gives the same epoch again.
        """
        if self._loaded is not None:
            loader.load_state_dict(self._loaded)
        else:
            loader.set_epoch(self._next if drawn is None else self._begun.get(drawn, self._next))
        epoch = loader.epoch
        if drawn is not None:
            self._begun[drawn] = epoch
        self._next, self._loaded, self._newest = epoch + 1, None, loader
        return epoch

    def state_dict(self) -> dict[str, Any]:
        """Where the newest iterator stands, as JSON data."""
        if self._loaded is not None:
            return dict(self._loaded)
        return (self._newest if self._newest is not None else self._idle(self.seed)).state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next iterator go on from a saved state, whose seed replaces the loader's."""
        try:
            seed = whole_number("seed", json.loads(state_dict["order"])["seed"], least=0)
        except (LookupError, TypeError, ValueError):
            seed = 0  # the loader says what is wrong with it
        loader = self._idle(seed)
        loader.load_state_dict(state_dict)  # refuses one that does not fit
        self._seed, self._loaded = seed, loader.state_dict()
        self._begun.clear()

    def _idle(self, seed: int) -> DataLoader:
        return DataLoader(self._dataset, shuffle=self._shuffle, seed=seed, distributed=False)
