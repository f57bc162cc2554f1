import io

import pytest

import rayloader as rl
from tests.frameworks.support import numbers
from tests.support import ids

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:torch.distributed is")]

SOURCES = {name: numbers(50, start=100 * n) for n, name in enumerate(["a", "a.rows", "c/d"])}


def mixed(*names):
    data = rl.mix({n: SOURCES[n] for n in names}, dict.fromkeys(names, 1), num_rows=90)
    return rl.DataLoader(data, batch_size=6, shuffle=True, num_workers=0)


class Remixed:
    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state, remix=True)


def test_sources_can_be_added_removed_and_brought_back_through_dcp(tmp_path):
    saved, direct = mixed("a", "a.rows"), mixed("a", "a.rows")
    stages = [list(SOURCES), ["c/d", "a"], ["c/d", "a"], ["a", "a.rows"]]
    for stage, names in enumerate(stages):
        saved.skip(2)
        direct.skip(2)
        dcp.save({"loader": saved}, checkpoint_id=tmp_path / str(stage))
        state, saved, direct = direct.state_dict(), mixed(*names), mixed(*names)
        dcp.load({"loader": Remixed(saved)}, checkpoint_id=tmp_path / str(stage))
        direct.load_state_dict(state, remix=True)
        assert saved.state_dict() == direct.state_dict(), names
    assert ids(saved) == ids(direct)


def test_removed_source_is_named_without_remix(tmp_path):
    dcp.save({"loader": mixed(*SOURCES)}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"its sources are .*c/d"):
        dcp.load({"loader": mixed("a", "a.rows")}, checkpoint_id=tmp_path)


def test_async_save_keeps_the_place_at_which_it_was_called(tmp_path):
    loader, resumed = mixed(*SOURCES), mixed(*SOURCES)
    batches = iter(loader)
    next(batches)
    saving = dcp.async_save({"loader": loader}, checkpoint_id=tmp_path)
    rest = ids(batches)
    saving.result()
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert ids(resumed) == rest


def test_state_loads_with_weights_only():
    loader, resumed, file = mixed(*SOURCES), mixed(*SOURCES), io.BytesIO()
    loader.skip(3)
    torch.save(loader.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert ids(resumed) == ids(loader)
