"""Helpers for tests that run a user's script on a host of the cluster."""

import contextlib
import json
import os
import subprocess
import textwrap

import psutil
import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")

PRELUDE = """
import json, os, sys, time, warnings
import numpy as np
import rayloader as rl

def say(**facts):
    print("said " + json.dumps(facts), flush=True)

def workers(loader):
    return [{"host": worker.host, "pid": worker.pid} for worker in loader.stats().workers]
"""


class Script:
    """A user's script on a host. It reports with `say(...)` and waits for the test in `input()`."""

    def __init__(self, cluster, host, folder, code, env):
        path = folder / "script.py"
        path.write_text(PRELUDE + textwrap.dedent(code))
        self.log = folder / "stderr.log"
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = cluster.popen(host, ["python", path], env, cwd=folder, **pipes)

    def hear(self):
        for line in self.process.stdout:
            if line.startswith("said "):
                return json.loads(line.removeprefix("said "))
        raise AssertionError(f"the script ended early:\n{self.log.read_text()}")

    def go_on(self):
        print(file=self.process.stdin, flush=True)

    def signal(self, number):
        (python,) = psutil.Process(self.process.pid).children()
        python.send_signal(number)

    def finish(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=45)
        assert self.process.returncode == 0, self.log.read_text()


def kill_family(process):
    """SIGKILL a process that we started, and all that it started."""
    if process.poll() is None:
        for member in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.kill()
    process.communicate()
