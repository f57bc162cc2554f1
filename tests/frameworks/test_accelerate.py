import pytest

import rayloader as rl
from tests.frameworks.support import numbers, run_on_ranks
from tests.support import flat, ids

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")

pytestmark = pytest.mark.frameworks


def loader_of(rows=38, **settings):
    return rl.DataLoader(numbers(rows), batch_size=4, shuffle=True, num_workers=0, **settings)


def train(folder, resume=None):
    """Three epochs of five batches, two batches a step. Its batches and its weight."""
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
    loader = loader_of(distributed=True, device=accelerator.device)
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    model, optimizer, prepared = accelerator.prepare(model, optimizer, loader)
    assert prepared is loader
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(folder / str(resume))
    seen = []
    while loader.epoch < 3:
        for batch in loader:
            seen.append(batch["id"].tolist())
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["id"][:, None] / 38).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and not resume:
                accelerator.save_state(folder / str(len(seen)))
    accelerator.wait_for_everyone()
    return seen, accelerator.unwrap_model(model).weight.item()


def on_two_ranks(folder):
    whole = train(folder)
    resumed = {batches: train(folder, batches) for batches in (2, 6, 10)}
    accelerator, gathered = accelerate.Accelerator(), []
    for batch in loader_of(19, distributed=True):
        gathered += accelerator.gather_for_metrics(batch["id"].tolist(), use_gather_object=True)
    return {"whole": whole, "resumed": resumed, "gathered": gathered}


def test_two_ranks_split_the_rows_once_resume_and_gather_each_row_once(tmp_path):
    for rank, found in enumerate(run_on_ranks(2, on_two_ranks, tmp_path)):
        (seen, weight), loader = found["whole"], loader_of(rank=rank, world_size=2)
        assert seen == flat(ids(loader) for _ in range(3))
        assert found["resumed"] == {str(n): [seen[n:], weight] for n in (2, 6, 10)}
        assert sorted(found["gathered"]) == list(range(19))
