import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.support import needs_root
from tests.support import ROOT, wait_until

pytestmark = pytest.mark.cluster

LIST_NODES = """
import json, ray
ray.init()
print(json.dumps({node["NodeName"]: node["NodeManagerHostname"] for node in ray.nodes()}))
"""


@pytest.fixture
def script(tmp_path):
    """Runs the command line in a folder of its own. `script.up` starts and awaits a cluster."""
    argv = [sys.executable, "-m", "cluster.local"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    owners = []

    def run(*words):
        return subprocess.run([*argv, *words], capture_output=True, timeout=100, **options)

    def up(*words):
        owner = subprocess.Popen([*argv, "up", *words], stdout=subprocess.PIPE, **options)
        owners.append(owner)
        last = next(line for line in owner.stdout if line.startswith("Ray is up"))
        return owner, Path(last.split()[-1].rstrip("."))

    run.up = up
    yield run
    for owner in owners:
        owner.terminate()
        owner.communicate()


def running(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@needs_root
def test_hosts_are_apart_have_no_route_out_and_go_with_down(script):
    network = subprocess.check_output(["ip", "-brief", "address"])
    owner, folder = script.up("--workers", "1")
    started = psutil.Process(owner.pid).children(recursive=True)
    assert subprocess.check_output(["ip", "-brief", "address"]) == network

    nodes = script("run", "worker1", "--", "python", "-c", LIST_NODES).stdout
    assert json.loads(nodes) == {"head": "head", "worker1": "worker1"}
    routes = json.loads(script("run", "head", "--", "ip", "-json", "route").stdout)
    assert [route["dst"] for route in routes] == ["10.213.0.0/24"]
    logs = [path for path in folder.rglob("*") if path.suffix in (".log", ".err", ".out")]
    assert logs
    assert not [log for log in logs if b"external connectivity" in log.read_bytes()]

    note = str(folder / "private" / "it's mine")
    assert script("run", "head", "--", "touch", note).returncode == 0
    assert script("run", "head", "--", "test", "-e", note).returncode == 0
    assert script("run", "worker1", "--", "test", "-e", note).returncode == 1

    dial = ["python", "-c", "import socket; socket.create_connection(('head', 6379), 1)"]
    script("cut", "worker1")
    assert "timed out" in script("run", "worker1", "--", *dial).stderr
    script("mend", "worker1")
    assert script("run", "worker1", "--", *dial).returncode == 0

    script("kill", "worker1")
    assert "worker1 is down" in script("run", "worker1", "--", "true").stderr
    assert script("run", "head", "--", "true").returncode == 0
    assert "Run `down` first" in script("up").stderr

    assert script("down").returncode == 0
    assert not running(started)
    assert not folder.exists()
    assert "Run `up` first" in script("down").stderr


def test_loopback_nodes_listen_on_loopback_and_die_with_their_maker(script):
    owner, folder = script.up("--workers", "1", "--loopback")
    nodes = script("run", "head", "--", "python", "-c", LIST_NODES).stdout
    assert sorted(json.loads(nodes)) == ["head", "worker1"]
    assert "has no link" in script("cut", "worker1").stderr

    started = psutil.Process(owner.pid).children(recursive=True)
    pids = {process.pid for process in started}
    sockets = [c for c in psutil.net_connections("tcp") if c.pid in pids and c.status == "LISTEN"]
    assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets} == {"127.0.0.1"}

    owner.send_signal(signal.SIGKILL)
    wait_until(lambda: not running(started))
    shutil.rmtree(folder)
