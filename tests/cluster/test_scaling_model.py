"""The formulas of docs/distributed.md, the simulation that checks them, and the real loader."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayloader as rl
from benchmarks.scaling_model import Job, cases, formula, loader_for, simulate, worst_rank
from tests.support import write_ids

MIB = 1 << 20


def job_on(ranks):
    """Eight windows a rank, of ten row groups each."""
    sizes = {"data": 8 * ranks * 64 * MIB, "row": MIB // 4, "group": 6 * MIB, "window": 64 * MIB}
    return Job(**sizes, batch_size=32, ranks=ranks, lanes=ranks)


@pytest.mark.parametrize("ranks", [8, 256])
@pytest.mark.parametrize("case", cases(job_on(8)))
def test_formulas_bound_the_simulation_and_are_close_to_it(case, ranks):
    job = cases(job_on(ranks))[case]
    cost, bound = worst_rank(job, tried=3)[0], formula(job)
    shares = np.divide(cost, bound)
    assert shares.max() <= 1
    assert shares.min() > {"mixture": 0.4, "shuffle=False": 0.5}.get(case, 0.85)


@pytest.mark.parametrize("case", ["shuffled", "4 lanes a rank", "4 ranks a lane", "shuffle=False"])
def test_simulation_counts_the_bytes_that_a_real_loader_reads(case, tmp_path):
    def noise(numbers):
        values = np.random.default_rng(0).integers(1 << 62, size=len(numbers) * 127)
        return pa.FixedSizeListArray.from_arrays(values, 127)

    sizes = {"data": 8_000 << 10, "row": 1 << 10, "group": 45 << 10, "window": 400 << 10}
    job = cases(Job(**sizes, batch_size=8, ranks=4, lanes=4))[case]
    folder = write_ids(tmp_path, [8_000], group=45, noise=noise)
    footer = pq.read_metadata(folder / "part-000.parquet").to_dict()
    stored = sum(c["total_compressed_size"] for g in footer["row_groups"] for c in g["columns"])
    dataset = rl.read_parquet(folder)
    assert dataset[0]["id"] == 0  # this reads the footer, which the model leaves out
    with loader_for(job, dataset, rank=1, num_workers=0) as loader:
        delivered = sum(batch["id"].nbytes + batch["noise"].nbytes for batch in loader)
        read = loader.stats().stored_bytes_read
    cost = simulate(job, rank=1)[0]
    assert delivered == cost.delivered
    assert read / stored == pytest.approx(cost.read / job.data, rel=0.01)
