import pytest

from cluster.local import LocalCluster
from tests.cluster.support import Script, kill_family
from tests.support import ROOT


@pytest.fixture(scope="package", autouse=True)
def importable_everywhere():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        yield


@pytest.fixture(scope="package")
def shared_cluster(importable_everywhere):
    with LocalCluster(2, gpu_hosts=1, isolated=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """A head, worker1 with a GPU and worker2 without; all new if a test killed one of them."""
    if not all(host.first.alive() for host in shared_cluster.hosts.values()):
        shared_cluster.restart()
    return shared_cluster


@pytest.fixture
def start(cluster, tmp_path):
    """`start(host, code)` starts a script in `tmp_path`."""
    scripts = []

    def start(host, code, **env):
        scripts.append(Script(cluster, host, tmp_path, code, env))
        return scripts[-1]

    yield start
    for script in scripts:
        if script.process.poll() is None:
            kill_family(script.process)
