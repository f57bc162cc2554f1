"""Each example, through real actors: stopped within an epoch, and run again."""

import json
import re
import runpy
import sys

import numpy as np
import pytest

from tests.frameworks.support import run_example
from tests.support import ROOT

pytestmark = pytest.mark.frameworks


@pytest.fixture
def run_here(ray_session, monkeypatch, capsys):
    """Like `run_example`, without the seconds that a new process and its Ray take."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def accuracy(output):
    return float(re.findall(r"accuracy (\d\.\d+)", output)[-1])


def weights(output):
    return json.loads(re.search(r"step 75: weights (.*)", output)[1])


def test_lightning_example_resumes_on_two_ranks_that_lightning_starts(tmp_path, run_here):
    pytest.importorskip("lightning")
    assert "at epoch 1 step 5," in run_here("with_lightning.py", tmp_path, "--steps", 30)
    output = run_example("with_lightning.py", tmp_path, "--devices", 2)
    assert "Restored all states" in output
    assert "at epoch 3 step 0," in output
    assert accuracy(output) > 0.95


def test_accelerate_example_resumes_on_fewer_ranks(tmp_path):
    pytest.importorskip("accelerate")
    assert "on 401 rows" in run_example(
        "with_accelerate.py", tmp_path / "a", "--steps", 30, ranks=2
    )
    output = run_example("with_accelerate.py", tmp_path / "a")
    assert "resumed at epoch 1 step 5" in output
    assert accuracy(output) > 0.95


def test_trainer_example_resumes(tmp_path, run_here):
    pytest.importorskip("transformers")
    assert "at epoch 1 step 5," in run_here("with_trainer.py", tmp_path, "--steps", 30)
    output = run_here("with_trainer.py", tmp_path)
    assert "trained on 1,440 rows" in output  # 45 steps
    assert "at epoch 3 step 0," in output
    assert accuracy(output) > 0.9


def test_dcp_example_saved_on_two_ranks_ends_on_one_as_if_never_stopped(tmp_path):
    pytest.importorskip("torch")
    run_example("with_dcp.py", tmp_path / "stopped", "--steps", 30, ranks=2)
    resumed = run_example("with_dcp.py", tmp_path / "stopped", ranks=1)
    whole = run_example("with_dcp.py", tmp_path / "whole", ranks=1)
    np.testing.assert_allclose(weights(resumed), weights(whole), atol=1e-5)


def test_jax_example_resumes_as_if_never_stopped(tmp_path, run_here):
    pytest.importorskip("jax")
    run_here("with_jax.py", tmp_path / "stopped", "--steps", 40)
    resumed = weights(run_here("with_jax.py", tmp_path / "stopped"))
    assert resumed == weights(run_here("with_jax.py", tmp_path / "whole"))
    np.testing.assert_allclose(resumed, 1, atol=0.05)
