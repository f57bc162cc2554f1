"""What users have stored opens in every later release. Never write tests/stored/ again."""

import json
import os
import shutil

import pytest
from pyarrow import fs

import rayloader as rl
from tests.harness import KINDS, STORED, make_jobs, run
from tests.support import flat, ids


@pytest.mark.filterwarnings("ignore::rayloader.RayLoaderWarning")
def test_states_of_format_1_resume_the_rows_that_followed_them():
    saved = json.loads((STORED / "states-1.json").read_text())
    jobs = make_jobs()
    assert list(saved) == KINDS
    for kind, entry in saved.items():
        assert run(jobs[kind].loaders(2, state=entry["state"]), 2) == entry["next"], kind


def cached_loader(folder):
    """Over a file whose name and time are the same wherever the test runs."""
    shutil.copytree(STORED / "classes", folder / "data")
    os.utime(folder / "data/part-000.parquet", (1, 1))
    files = fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem())
    data = rl.read_parquet("data", filesystem=files).slice(0, 60)
    return rl.DataLoader(data, num_workers=0, cache_dir=folder / "cache")


def test_a_cache_folder_of_format_1_is_used(tmp_path):
    shutil.copytree(STORED / "cache", tmp_path / "cache")
    loader = cached_loader(tmp_path)
    assert flat(ids(loader)) == list(range(60))
    assert (loader.stats().disk_cache_hits, loader.stats().stored_bytes_read) == (3, 0)
