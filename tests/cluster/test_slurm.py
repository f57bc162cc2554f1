"""cluster/slurm.sbatch under a real Slurm, on hosts of its own."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from cluster.hosts import Network
from cluster.local import OFFLINE_RAY, environment_with, offline_settings
from tests.cluster.support import needs_root
from tests.support import ROOT, wait_until

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.timeout(600),
    needs_root,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs slurm-wlm and munge"),
]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={own}/munge.socket
StateSaveLocation={own}/state
SlurmdSpoolDir={own}/spool
SlurmctldPidFile={own}/slurmctld.pid
SlurmdPidFile={own}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%h.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
# The job's `ray` is told its node's address, so that it does not look for a route out.
RAY = f"""#!/bin/sh
exec python {shlex.quote(str(OFFLINE_RAY))} "$@" --node-ip-address="$(hostname -i)"
"""


@pytest.fixture
def slurm():
    """Two Slurm nodes, and a function that runs a command on the first."""
    with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as name:
        folder = Path(name)
        network = Network(folder, isolated=True)
        own, key = network.private, folder / "munge.key"
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        (folder / "slurm.conf").write_text(CONFIGURATION.format(own=own, folder=folder))
        (folder / "ray").write_text(RAY)
        (folder / "ray").chmod(0o700)
        env = environment_with(offline_settings(folder / "home"))
        env |= {
            "PATH": os.pathsep.join([name, env["PATH"]]),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "RAY_TMPDIR": str(own),
        }
        try:
            hosts = [network.add("node1"), network.add("node2")]

            def run(*argv, host=hosts[0], check=True):
                command = host.command(argv, ROOT)
                return subprocess.run(
                    command, env=env, stdout=subprocess.PIPE, text=True, check=check
                )

            files = [f"--{kind}-file={own}/munge.{kind}" for kind in ("log", "pid", "seed")]
            for host in hosts:
                socket = f"--socket={own}/munge.socket"
                run("munged", "--force", f"--key-file={key}", socket, *files, host=host)
            run("slurmctld")
            for host in hosts:
                run("slurmd", host=host)
            wait_until(lambda: run("sinfo", "-h", "-o", "%D %T").stdout.strip() == "2 idle")
            yield run, hosts
        finally:
            network.close()


def test_batch_script_trains_on_two_nodes_and_leaves_no_ray_behind(slurm, tmp_path):
    run, hosts = slurm
    log, folder = tmp_path / "job.log", tmp_path / "my run"
    script = ["cluster/slurm.sbatch", folder, "--epochs", "1"]
    job = run("sbatch", "--wait", f"--output={log}", *script, check=False)

    assert job.returncode == 0, log.read_text()
    assert "saved epoch 1 step 0" in log.read_text()
    assert "Connecting to existing Ray cluster" in log.read_text()
    assert "external connectivity" not in log.read_text()
    wait_until(lambda: not any(runs_ray(host) for host in hosts))


def runs_ray(host):
    try:
        return any(process.name().startswith(("ray", "gcs")) for process in host.processes())
    except psutil.NoSuchProcess:  # they are still ending
        return True
