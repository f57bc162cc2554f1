"""The process that holds an embedded Ray. Run as a script, with the folder and the store's size.

It prints the cluster's address, and waits until its parent is gone or closes its standard input.
Then it ends what it started and removes the folder, so that even a killed trainer leaves nothing.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import shutil
import signal
import sys
import threading
from pathlib import Path


def main(folder: Path, store_bytes: int, cpus: int, parent: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the trainer may need batches to checkpoint
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    threading.Thread(target=_outlive, args=(parent, folder)).start()

    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # One host has no use for the autoscaler or the API server, and they take seconds to start.
    for name in ("start_monitor", "start_api_server"):
        setattr(Node, name, lambda *args, **kwargs: None)
    # Its agent would take port 52365 from the other ranks' Rays. None has the system pick one.
    RayParams.__init__ = functools.partialmethod(  # type: ignore[method-assign,assignment]
        RayParams.__init__, dashboard_agent_listen_port=None
    )
    context = ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=0,
        object_store_memory=store_bytes,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=str(folder),
        _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
    )
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(context.address_info["gcs_address"], file=answer, flush=True)
    threading.Event().wait()  # Ray's daemons die with the thread that started them


def _outlive(parent: int, folder: Path) -> None:
    # A child that the trainer forked keeps the pipe open, so look at the parent too.
    while os.getppid() == parent and threading.main_thread().is_alive():
        if select.select([sys.stdin], [], [], 0.2)[0]:
            break
    failed = not threading.main_thread().is_alive()
    with contextlib.suppress(ImportError):
        import ray  # noqa: F401 - brings its own psutil

        psutil = __import__("psutil")
        children = psutil.Process().children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        for child in children:
            with contextlib.suppress(psutil.Error):
                while child.status() != psutil.STATUS_ZOMBIE:
                    threading.Event().wait(0.005)
    if not failed or os.getppid() != parent:  # else the parent wants to read the log
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(int(failed))


if __name__ == "__main__":
    del sys.path[0]  # this file's folder, whose modules must not hide others
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
