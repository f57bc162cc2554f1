"""A Ray cluster of several hosts on this machine, for trying what crosses a network.

    python -m cluster.local up --workers 2        # stays in the foreground; Ctrl-C ends it
    python -m cluster.local run worker1 -- python train.py
    python -m cluster.local cut worker2           # also: mend, kill
    python -m cluster.local down

As root the hosts are network namespaces; otherwise they are Ray nodes on loopback.
"""

from __future__ import annotations

import argparse
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cluster.hosts import Host, Network, ProcessId

HEAD = "head"
STORE_BYTES = 256 << 20
START_SECONDS = 120
OFFLINE_RAY = Path(__file__).with_name("offline_ray.py")


def environment_with(settings: Mapping[str, str]) -> dict[str, str]:
    """This process's environment with `settings` in place of what it says about Ray."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    return kept | dict(settings)


def offline_settings(home: Path) -> dict[str, str]:
    """The variables under which Ray calls no one outside and keeps its files in `home`."""
    home.mkdir(exist_ok=True)
    # Without this file Ray's head asks the clouds' metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # see offline_ray.py
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class LocalCluster:
    """A head and `workers` worker hosts, named head, worker1, worker2 and so on.

    The first `gpu_hosts` workers each tell Ray that they have a GPU. `folder` holds the token and
    each host's logs, and goes with the cluster. Keep its name short: Ray puts sockets in it.
    """

    def __init__(
        self,
        workers: int = 2,
        *,
        gpu_hosts: int = 0,
        cpus: int = 8,
        store_bytes: int = STORE_BYTES,
        isolated: bool | None = None,
    ) -> None:
        if not 0 <= gpu_hosts <= workers:
            raise ValueError(f"gpu_hosts is {gpu_hosts}; it must be from 0 to workers ({workers}).")
        self.isolated = os.geteuid() == 0 if isolated is None else isolated
        self.folder = Path(tempfile.mkdtemp(prefix="rl", dir="/tmp"))
        self.hosts: dict[str, Host] = {}
        self._cpus, self._store_bytes = cpus, store_bytes
        names = [f"worker{number + 1}" for number in range(workers)]
        self._gpu_hosts = names[:gpu_hosts]
        self._network: Network | None = None
        self._daemons: list[subprocess.Popen[bytes]] = []
        try:
            self._network = Network(self.folder, isolated=self.isolated)
            (self.folder / "token").write_text(secrets.token_hex(32))
            self._port = 6379 if self.isolated else _free_port()
            self.start(HEAD)
            self.start(*names)
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        return f"{self.hosts[HEAD].address}:{self._port}"

    @property
    def private(self) -> Path:
        """A folder of which each isolated host has its own."""
        return self.folder / "private"

    def settings(self, name: str) -> dict[str, str]:
        """The variables by which a process on that host joins the cluster."""
        return self._node_settings(name) | {"RAY_ADDRESS": self.address}

    def start(self, *names: str) -> None:
        """Add hosts, or replace them with fresh ones, and wait until they have joined."""
        assert self._network is not None
        for name in names:
            if name in self.hosts:
                self.hosts[name].kill()
            env, argv = environment_with(self._node_settings(name)), self._ray_start(name)
            self._log(name).write_text("")
            if self.isolated:
                host = self._network.add(name)
                argv = host.command([*argv, f"--node-ip-address={host.address}"], self.folder)
                self._daemons.append(
                    subprocess.Popen(
                        argv, env=env, stdin=subprocess.DEVNULL, start_new_session=True
                    )
                )
            else:
                host = self._network.add(name, [*argv, "--node-ip-address=127.0.0.1"], env)
            self.hosts[name] = host
        for name in names:
            self._await_node(name)

    def restart(self) -> None:
        """Replace every host. Ray's nodes do not outlive their head."""
        for host in self.hosts.values():
            host.kill()
        self.start(HEAD)
        self.start(*(name for name in self.hosts if name != HEAD))

    def popen(
        self,
        name: str,
        argv: Sequence[str | Path],
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> subprocess.Popen[str]:
        """Start a command on a host. `env` adds to the host's environment."""
        return subprocess.Popen(
            self.hosts[name].command(argv, Path(options.get("cwd", Path.cwd()))),
            env=environment_with(self.settings(name) | dict(env or {})),
            text=True,
            **options,
        )

    def close(self) -> None:
        if self._network is not None:
            self._network.close()
        while self._daemons:
            self._daemons.pop().wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> LocalCluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _node_settings(self, name: str) -> dict[str, str]:
        return offline_settings(self.folder / name) | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
            "PYTHONUNBUFFERED": "1",
        }

    def _ray_start(self, name: str) -> list[str]:
        role = (
            ["--head", f"--port={self._port}", "--include-dashboard=false", "--disable-usage-stats"]
            if name == HEAD
            else [f"--address={self.address}"]
        )
        return [
            *("sh", "-c", '"$@" >"$0" 2>&1; echo "ray start ended" >>"$0"', str(self._log(name))),
            *(sys.executable, str(OFFLINE_RAY), "start", "--block", *role),
            f"--node-name={name}",
            f"--labels=host={name}",
            f"--temp-dir={self.folder / name / 'ray'}",
            f"--num-cpus={self._cpus}",
            f"--num-gpus={int(name in self._gpu_hosts)}",
            f"--object-store-memory={self._store_bytes}",
            # Nodes on loopback share their ports, so the system picks them.
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        ]

    def _log(self, name: str) -> Path:
        return self.folder / name / "ray-start.log"

    def _await_node(self, name: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while "Ray runtime started" not in (log := self._log(name).read_text()):
            if "ray start ended" in log or time.monotonic() > deadline:
                raise RuntimeError(f"Ray did not start on {name}:\n{log}")
            time.sleep(0.1)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _up(options: argparse.Namespace) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    owner = {"owner": asdict(ProcessId.of(os.getpid()))}
    options.state.write_text(json.dumps(owner))
    try:
        isolated = False if options.loopback else None
        with LocalCluster(options.workers, gpu_hosts=options.gpu_hosts, isolated=isolated) as up:
            envs = {name: up.settings(name) for name in up.hosts}
            hosts = {name: asdict(host) for name, host in up.hosts.items()}
            options.state.write_text(json.dumps(owner | {"hosts": hosts, "envs": envs}))
            for host in up.hosts.values():
                print(f"{host.name:10}{host.address}")
            print(f"Ray is up at {up.address}. Logs are in {up.folder}.", flush=True)
            while True:
                signal.pause()
    finally:
        options.state.unlink()


def _act(options: argparse.Namespace, state: dict[str, Any]) -> None:
    if options.action == "down":
        ProcessId(**state["owner"]).end()
        return
    if "hosts" not in state:
        raise RuntimeError("the cluster is still starting. Wait until `up` prints its address.")
    if options.host not in state["hosts"]:
        raise RuntimeError(f"no host is named {options.host!r}. Use {', '.join(state['hosts'])}.")
    saved = state["hosts"][options.host]
    switch = saved["switch"] and ProcessId(**saved["switch"])
    host = Host(saved["name"], saved["address"], ProcessId(**saved["first"]), switch)
    if options.action == "run":
        argv = host.command(options.command, Path.cwd())
        os.execvpe(argv[0], argv, environment_with(state["envs"][host.name]))
    {"kill": host.kill, "cut": host.cut, "mend": host.mend}[options.action]()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--state",
        type=Path,
        default=Path(".cluster.json"),
        help="the file by which the other commands find the cluster (default: %(default)s)",
    )
    actions = parser.add_subparsers(dest="action", required=True)
    up = actions.add_parser("up", help="bring up a cluster and hold it")
    up.add_argument("--workers", type=int, default=2, help="hosts besides the head")
    up.add_argument("--gpu-hosts", type=int, default=0, help="workers that claim to have a GPU")
    up.add_argument("--loopback", action="store_true", help="no namespaces, even as root")
    run = actions.add_parser("run", help="run a command on a host, with RAY_ADDRESS and the token")
    run.add_argument("host")
    run.add_argument("command", nargs="+")
    actions.add_parser("kill", help="end all of a host's processes").add_argument("host")
    actions.add_parser("cut", help="drop all of a host's packets").add_argument("host")
    actions.add_parser("mend", help="undo a cut").add_argument("host")
    actions.add_parser("down", help="end what `up` started")
    options = parser.parse_args()

    state = json.loads(options.state.read_text()) if options.state.exists() else None
    live = state is not None and ProcessId(**state["owner"]).alive()
    try:
        if options.action == "up":
            if live:
                raise RuntimeError(f"{options.state} names a live cluster. Run `down` first.")
            _up(options)
        elif state is not None and live:
            _act(options, state)
        else:
            raise RuntimeError(f"{options.state} names no live cluster. Run `up` first.")
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
