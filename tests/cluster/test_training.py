"""The examples, under torchrun and Ray Train."""

import json
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from cluster.local import environment_with, offline_settings
from tests.cluster.support import PRELUDE, kill_family, needs_root
from tests.support import ROOT, flat, write_ids

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

EXAMPLE = ROOT / "examples" / "distributed.py"
RAYS_FIXED_PORTS = {6379, 8265, 10001, 44217, 44227, 52365}
OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


def torchrun(cluster, hosts, folder):
    """Start the example with one rank on each host."""
    common = [f"--nnodes={len(hosts)}", f"--master-addr={hosts[0]}"]
    return [
        cluster.popen(host, ["torchrun", *common, f"--node-rank={rank}", EXAMPLE, folder], **OUTPUT)
        for rank, host in enumerate(hosts)
    ]


def finish(processes):
    """Wait for all to end well, and return what the first printed."""
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                kill_family(process)
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs[0]


def assert_same_weights(folder, expected):
    weights = torch.load(folder / "checkpoint.pt")["model"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.fixture
def uninterrupted(references, cluster, tmp_path):
    """The weights after a run on two ranks that nothing disturbs."""
    if not references:
        finish(torchrun(cluster, ["worker1", "worker2"], tmp_path / "whole"))
        references.update(torch.load(tmp_path / "whole" / "checkpoint.pt")["model"])
    return references


@needs_root
def test_two_ranks_killed_in_mid_epoch_resume_on_three_to_the_same_weights(
    cluster, uninterrupted, tmp_path
):
    ranks = torchrun(cluster, ["worker1", "worker2"], tmp_path / "run")
    try:
        assert any(line.startswith("saved epoch 0 step 100") for line in ranks[0].stdout)
    finally:
        for rank in ranks:
            kill_family(rank)

    output = finish(torchrun(cluster, ["head", "worker1", "worker2"], tmp_path / "run"))
    assert re.search(r"resumed at epoch [01] step [1-9]\d* on 3 ranks", output)
    assert_same_weights(tmp_path / "run", uninterrupted)


@needs_root
@pytest.mark.frameworks
def test_ray_train_runs_the_same_loop_to_the_same_weights(cluster, uninterrupted, tmp_path):
    pytest.importorskip("ray.train.torch")
    argv = ["python", ROOT / "examples" / "ray_train.py", tmp_path / "run", "--ranks=2"]
    finish([cluster.popen("head", argv, **OUTPUT)])
    assert_same_weights(tmp_path / "run", uninterrupted)


ALONE = """
import psutil

rank = int(os.environ["RANK"])
seen = []
with rl.DataLoader(
    rl.read_parquet("data"), batch_size=10, shuffle=True, distributed=True,
    batch_transform=lambda batch: batch, max_batches_per_message=1,
) as loader:
    for batch in loader:
        seen += batch["id"].tolist()
        open(f"started-{rank}", "w").close()
        # Rank 0 ends after all have started. The others go on only when it is gone.
        while not all(os.path.exists(f"started-{other}") for other in range(3)):
            time.sleep(0.05)
        while rank > 0 and len(psutil.Process().parent().children()) == 3 and len(seen) == 10:
            time.sleep(0.05)
    family = {process.pid for process in psutil.Process().children(recursive=True)}
    sockets = [c for c in psutil.net_connections("tcp") if c.pid in family]
    listening = [c.laddr for c in sockets if c.status == "LISTEN"]
with open(f"seen-{rank}.json", "w") as file:
    json.dump({"rows": seen, "listening": listening}, file)
"""


def test_ranks_without_a_cluster_start_together_and_outlive_each_other(tmp_path):
    write_ids(tmp_path / "data", [1_500] * 2, group=100)
    (tmp_path / "script.py").write_text(PRELUDE + ALONE)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    argv = ["torchrun", "--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as home:
        env = environment_with(offline_settings(Path(home)))
        finish([subprocess.Popen([*argv, "script.py"], cwd=tmp_path, env=env, text=True, **OUTPUT)])

    seen = [json.loads((tmp_path / f"seen-{rank}.json").read_text()) for rank in range(3)]
    assert sorted(flat(rank["rows"] for rank in seen)) == list(range(3_000))
    addresses, ports = zip(*flat(rank["listening"] for rank in seen), strict=True)
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert not RAYS_FIXED_PORTS & set(ports)
