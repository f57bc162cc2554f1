"""The files for Kubernetes and for Ray's launcher, against their published schemas."""

import shlex

import pytest
import yaml

from tests.support import ROOT

pytestmark = pytest.mark.cluster


def load(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def test_launcher_file_meets_rays_schema_with_authentication_on():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load("launcher.yaml"))
    validate_config(config)
    assert config["auth_mode"] == "token"


@pytest.mark.frameworks
def test_rayjob_pods_meet_the_kubernetes_schema_with_authentication_on():
    kubernetes = pytest.importorskip("kubernetes_validate")
    job = load("rayjob.yaml")["spec"]
    cluster = job["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes.validate(pod, "1.33", strict=True)
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
    assert cluster["authOptions"] == {"mode": "token"}
    script = shlex.split(job["entrypoint"])[1]
    assert (ROOT / script.removeprefix("/home/ray/rayloader/")).is_file()
