"""Watches the hosts of a pool and the cluster's head, apart from the actors.

Ray takes a minute to notice a cut link, and a ping cannot tell a lost actor from one that holds
the GIL. So each remote host runs a sentinel with nothing else to do, and its silence is the signal.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SILENCE_SECONDS = 9.0
_BEAT_SECONDS = 0.5


@ray.remote(num_cpus=0, max_restarts=0, enable_task_events=False)
class Sentinel:
    def ping(self) -> None: ...


class Watch:
    """Calls `lost(node_id, why)` once for a silent host, or `lost(None, why)` for the head."""

    def __init__(self, nodes: Iterable[str], lost: Callable[[str | None, str], None]) -> None:
        self._lost = lost
        self._stop = threading.Event()
        self._sentinels: dict[str, Any] = {
            node: Sentinel.options(  # type: ignore[attr-defined]
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote()
            for node in nodes
        }
        self._pings: dict[str, Future[Any]] = {}
        self._threads = [
            threading.Thread(target=target, name="rayloader-watch", daemon=True)
            for target in (self._watch_hosts, self._watch_head)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(_SILENCE_SECONDS)
        for sentinel in self._sentinels.values():
            ray.kill(sentinel)

    def _watch_hosts(self) -> None:
        # Beats are counted rather than timed, so that a stalled trainer does not blame the hosts.
        silent = dict.fromkeys(self._sentinels, -20)  # a sentinel takes a while to start
        while silent and not self._stop.is_set():
            for node in list(silent):
                ping = self._pings.get(node)
                if ping is None or (ping.done() and not ping.exception()):
                    self._pings[node] = self._sentinels[node].ping.remote().future()
                    silent[node] = silent[node] if ping is None else 0
                    continue
                silent[node] += 1
                if ping.done() or silent[node] * _BEAT_SECONDS >= _SILENCE_SECONDS:
                    del silent[node]
                    self._lost(node, "its host is gone, or the link to it is cut")
            self._stop.wait(_BEAT_SECONDS)

    def _watch_head(self) -> None:
        gcs, failures = ray._private.worker.global_worker.gcs_client, 0
        while not self._stop.is_set():
            began = time.monotonic()
            try:
                gcs.internal_kv_exists(b"rayloader", None, timeout=1)
                failures = 0
            except ray.exceptions.RayError:
                failures += 1
            if failures >= _SILENCE_SECONDS:
                self._lost(None, "the Ray cluster's head does not answer")
                return
            self._stop.wait(max(0.0, began + 1 - time.monotonic()))
