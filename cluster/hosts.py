"""Several hosts on one Linux machine. Nothing here knows about Ray.

Each host has one first process, which holds the other end of a pipe from its maker. When the pipe
closes, however the maker ended, the host ends with all that runs on it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

SUBNET = "10.213.0"
PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class ProcessId:
    """A process, told apart from any later one that gets the same number."""

    pid: int
    started: int

    @classmethod
    def of(cls, pid: int) -> ProcessId:
        return cls(pid, int(_stat(pid)[19]))

    def alive(self) -> bool:
        try:
            state, *_ = fields = _stat(self.pid)
        except (FileNotFoundError, ProcessLookupError):
            return False
        return state != "Z" and int(fields[19]) == self.started

    def end(self) -> None:
        """Send SIGTERM and wait until the process is gone."""
        if self.alive():
            os.kill(self.pid, signal.SIGTERM)
        while self.alive():
            time.sleep(0.02)


def _stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the command's name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    first: ProcessId
    switch: ProcessId | None
    """What holds the bridge that the host is plugged into; None for a host on loopback."""

    def command(self, argv: Sequence[str | Path], cwd: Path) -> list[str]:
        """The command line that runs `argv` on this host."""
        if not self.first.alive():
            raise RuntimeError(f"host {self.name} is down. Start it again first.")
        words = [str(word) for word in argv]
        if self.switch is None:
            return words
        spaces = ["--net", "--uts", "--mount", "--pid"]
        return ["nsenter", f"--target={self.first.pid}", *spaces, f"--wd={cwd}", "--", *words]

    def kill(self) -> None:
        """End all its processes at once. Its peers see their connections close."""
        self.first.end()

    def cut(self) -> None:
        """Drop all its packets. Its peers see only silence."""
        self._ip("link", "set", _port(self.address), "nomaster")

    def mend(self) -> None:
        self._ip("link", "set", _port(self.address), "master", "bridge0")

    def bytes_received(self) -> int:
        """What has reached this host from the others, headers included."""
        self._need_link()
        lines = Path(f"/proc/{self.first.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "eth0:")

    def processes(self) -> list[psutil.Process]:
        if self.switch is None:
            return psutil.Process(self.first.pid).children(recursive=True)
        space, found = os.readlink(f"/proc/{self.first.pid}/ns/pid"), []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if os.readlink(f"/proc/{pid}/ns/pid") == space:
                    found.append(psutil.Process(pid))
        return found

    def view(self, path: Path) -> Path:
        """The name, from outside, of the file that this host knows as `path`."""
        return Path(f"/proc/{self.first.pid}/root") / path.relative_to("/")

    def _ip(self, *words: str) -> None:
        _ip(self._need_link(), *words)

    def _need_link(self) -> ProcessId:
        if self.switch is None:
            raise RuntimeError(
                f"host {self.name} is on loopback and has no link of its own. "
                "Bring the cluster up as root."
            )
        return self.switch


def _port(address: str) -> str:
    return "port" + address.rpartition(".")[2]


def _ip(process: ProcessId, *words: str) -> None:
    """Run `ip` in the network namespace of `process`, never in the machine's own."""
    if not process.alive():
        raise RuntimeError("the cluster is down. Bring it up again first.")
    subprocess.run(["nsenter", f"--target={process.pid}", "--net", "ip", *words], check=True)


class Network:
    """Makes hosts, and ends them on `close`.

    With `isolated` (for root) a host has its own name, address, process table and `private`
    folder, and the hosts share a bridge with no route out. The namespaces have no names and the
    bridge lies in one of them, so the machine's own network never changes. Otherwise a host is a
    family of processes on 127.0.0.1.
    """

    def __init__(self, folder: Path, *, isolated: bool) -> None:
        self.private = folder / "private"
        self.private.mkdir()
        self._names = folder / "hosts"
        self._names.write_text("127.0.0.1 localhost\n")
        self._holders: list[tuple[subprocess.Popen[bytes], ProcessId]] = []
        self._switch = None
        if isolated:
            self._switch = self._hold(["unshare", "--net"], [])
            _ip(self._switch, "link", "add", "bridge0", "up", "type", "bridge")

    def add(
        self, name: str, daemon: Sequence[str | Path] = (), env: dict[str, str] | None = None
    ) -> Host:
        """A new host. On loopback only `daemon`, with all that it starts, belongs to it."""
        if self._switch is None:
            return Host(name, "127.0.0.1", self._hold([], daemon, env), None)
        address = f"{SUBNET}.{len(self._holders)}"
        kept = [line for line in self._names.read_text().splitlines() if line.split()[1] != name]
        self._names.write_text("\n".join([*kept, f"{address} {name}\n"]))
        spaces = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
        host = Host(name, address, self._hold(spaces, []), self._switch)
        peer = ["peer", "name", "eth0", "netns", str(host.first.pid)]
        _ip(self._switch, "link", "add", _port(address), "up", "type", "veth", *peer)
        host.mend()
        setup: list[list[str | Path]] = [
            ["hostname", name],
            ["mount", "--bind", self._names, "/etc/hosts"],
            ["mount", "-t", "tmpfs", "private", self.private],
            ["ip", "address", "add", f"{address}/24", "dev", "eth0"],
            ["ip", "link", "set", "eth0", "up"],
            ["ip", "link", "set", "lo", "up"],
        ]
        for argv in setup:
            subprocess.run(host.command(argv, Path("/")), check=True)
        return host

    def close(self) -> None:
        while self._holders:
            holder, first = self._holders.pop()
            first.end()
            holder.communicate()

    def _hold(
        self, prefix: list[str], daemon: Sequence[str | Path], env: dict[str, str] | None = None
    ) -> ProcessId:
        holder = subprocess.Popen(
            [*prefix, sys.executable, __file__, *map(str, daemon)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=env,
            start_new_session=True,
        )
        assert holder.stdout is not None
        if not holder.stdout.readline():
            holder.communicate()
            raise RuntimeError(
                f"`{' '.join(prefix)}` failed. Namespaces need root with CAP_SYS_ADMIN and "
                "CAP_NET_ADMIN; without them, put the hosts on loopback."
            )
        forked = "--fork" in prefix
        first = ProcessId.of(psutil.Process(holder.pid).children()[0].pid if forked else holder.pid)
        self._holders.append((holder, first))
        return first


def _be_first_process(daemon: list[str]) -> None:
    """Adopt every orphan of the host, and kill them all on SIGTERM or at the end of stdin."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGCHLD, _reap)
    try:
        if daemon:
            subprocess.Popen(daemon, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        print("ready", flush=True)
        # Python would not see a signal that came just before an endless wait.
        while not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # When process 1 of a namespace ends, the kernel kills the others.
        while os.getpid() != 1 and (children := psutil.Process().children(recursive=True)):
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()


def _reap(*_: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    _be_first_process(sys.argv[1:])
