import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.frameworks]


def test_short_soak_loses_no_row_and_leaks_nothing():
    pytest.importorskip("grpc")
    argv = [sys.executable, "-m", "cluster.soak", "--epochs=15", "--kills=3", "--breaks=5"]
    soak = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert re.search(r"whole epochs +15\n", soak.stdout)
    assert re.search(r"errors raised +[1-3]\n", soak.stdout)
