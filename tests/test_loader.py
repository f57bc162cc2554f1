"""The loader's interface, in local mode unless actors matter."""

import dataclasses
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import rayloader as rl
from tests.support import flat, ids, run_script, write_ids

DATA = rl.from_numpy({"id": np.arange(25), "x": np.arange(50, dtype=np.float32).reshape(25, 2)})


def local(dataset=DATA, **settings):
    return rl.DataLoader(dataset, **{"batch_size": 10, "num_workers": 0, **settings})


def test_config_has_the_contracts_defaults_and_keywords_override_it():
    config = rl.DataLoaderConfig()
    assert dataclasses.astuple(config) == (32, 1, 2, False, False, 0)
    assert rl.DataLoader(DATA, config).config is config
    assert rl.DataLoader(DATA, config, seed=3).config == rl.DataLoaderConfig(seed=3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1


@pytest.mark.parametrize(
    "setting",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"num_workers": -1},
        {"num_workers": "many"},
        {"prefetch_factor": 0},
        {"shuffle": "yes"},
        {"seed": -1},
        {"transform": "decode"},
        {"batch_format": "pandas"},
        {"batch_strategy": 8},
        {"on_error": "skip"},
        {"timeout": 0},
        {"lanes": 0},
        {"shuffle_window": "a lot"},
        {"placement": {"num_cpus": 1}},
    ],
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        rl.DataLoader(DATA, **setting)


@pytest.mark.parametrize("dataset", ["data/train", iter([1]), 5])
def test_what_is_no_dataset_is_refused(dataset):
    with pytest.raises(TypeError):
        rl.DataLoader(dataset)


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [10, 10, 5]), (True, [10, 10])])
def test_len_num_items_and_progress_agree_with_the_batches(drop_last, sizes):
    loader = local(drop_last=drop_last)
    assert (len(loader), loader.num_items) == (len(sizes), sum(sizes))
    iterator = iter(loader)
    seen = [(len(batch["id"]), iterator.progress.items_processed) for batch in iterator]
    assert seen == list(zip(sizes, itertools.accumulate(sizes), strict=True))
    assert iterator.progress.items_total == sum(sizes)


def test_epoch_and_step_say_where_the_loader_stands():
    loader = local()
    assert [(loader.epoch, loader.step) for _ in loader] == [(0, 1), (0, 2), (1, 0)]


def test_after_a_break_the_next_epoch_starts():
    loader, fresh = local(shuffle=True), local(shuffle=True)
    next(iter(loader))
    fresh.set_epoch(1)
    assert ids(loader) == ids(fresh)


def test_an_iterator_that_was_never_asked_for_a_batch_costs_no_epoch():
    loader, fresh = (local(shuffle=True, batch_size=3, rank=0, world_size=2) for _ in range(2))
    next(iter(fresh))
    loader.load_state_dict(fresh.state_dict())
    iter(loader)
    loader.set_epoch(0)
    fresh.set_epoch(0)
    assert ids(loader) == ids(fresh)[1:]


def test_a_users_strategy_decides_where_batches_end():
    class Doubling(rl.BatchStrategy):
        def batch_sizes(self, num_rows, lengths):
            return (2**n for n in itertools.count())

    loader = local(batch_strategy=Doubling())
    assert len(loader) == 5
    assert [len(batch) for batch in ids(loader)] == [1, 2, 4, 8, 10]
    assert len(local(batch_strategy=rl.FixedBatchStrategy(5))) == 5


def test_slice_and_to_device_are_new_loaders_at_epoch_0():
    loader = local(shuffle=True)
    first = ids(loader)
    part, on_cpu = loader.slice(5, 17), loader.to_device("cpu")
    assert sorted(flat(ids(part))) == list(range(5, 17))
    assert isinstance(next(iter(on_cpu.slice(0, 3)))["x"], torch.Tensor)
    assert ids(on_cpu) == first
    assert loader.epoch == 1
    with pytest.raises(ValueError, match="25 rows"):
        loader.slice(5, 26)


@pytest.mark.parametrize("dataset", [DATA, [{"id": i} for i in range(25)]])
def test_split_dataloader_covers_the_data_with_contiguous_slices(dataset):
    parts = [flat(ids(part)) for part in rl.split_dataloader(local(dataset), ["cpu"] * 3)]
    assert flat(parts) == list(range(25))
    assert [len(part) for part in parts] == [9, 8, 8]


def test_the_stages_run_in_order_on_exactly_the_datasets_rows():
    def transform(row):
        expected = DATA[int(row["id"])]
        assert type(row["id"]) is type(expected["id"])
        assert np.array_equal(row["x"], expected["x"])
        return int(row["id"]) * 2

    loader = local(transform=transform, collate_fn=sum, batch_transform=lambda total: -total)
    assert list(loader) == [-90, -290, -220]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("name", "kind"), [("numpy", np.ndarray), ("torch", torch.Tensor), ("arrow", pa.ChunkedArray)]
)
def test_batches_and_batch_transforms_have_the_format(ray_session, workers, name, kind):
    def check(batch):
        assert type(batch["x"]) is kind
        return batch

    with local(num_workers=workers, batch_format=name, batch_transform=check) as loader:
        assert flat(ids(map(check, loader))) == list(range(25))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("width", [2, 4096])
def test_the_batch_is_the_users_to_change_and_to_keep(ray_session, workers, width):
    values = np.arange(300 * width).reshape(300, width)
    with local(rl.from_numpy({"x": values}), num_workers=workers) as loader:
        for batch in loader:
            assert batch["x"].min() >= 0
            batch["x"][:] = -1
        kept = [batch["x"] for batch in loader]
    assert np.array_equal(np.concatenate(kept), values)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_buffer_that_user_code_reuses_does_not_change_earlier_batches(ray_session, workers):
    class Reuse:
        def __init__(self):
            self.buffer = np.zeros(1, int)

        def __call__(self, batch):
            self.buffer[:] = batch
            return self.buffer

    with local(range(200), batch_size=1, num_workers=workers, batch_transform=Reuse) as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(200))


class Bulk:
    def __init__(self, answer=lambda indices: [-i for i in indices]):
        self.answer = answer

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        return self.answer(indices)


def test_batch_reading_is_used_where_the_dataset_has_it():
    assert next(iter(local(Bulk()))).tolist() == [0, -1, -2, -3]
    assert next(iter(local(Bulk(), batch_reading=False))).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="__getitems__"):
        local(range(4), batch_reading=True)


@pytest.mark.parametrize(
    ("answer", "message"), [([0, 1, 2], "3 items for 4"), ([0, None, 2, 3], "row 1.*None")]
)
def test_a_bulk_read_that_misses_an_item_is_an_error_with_no_second_read(answer, message):
    calls = []
    with pytest.raises(rl.DataError, match=message):
        list(local(Bulk(lambda indices: calls.append(indices) or answer)))
    assert calls == [[0, 1, 2, 3]]


def test_views_compose_and_name_the_files_own_rows(tmp_path):
    data = rl.read_parquet(write_ids(tmp_path, [30, 30], group=7, odd=lambda ids: ids % 2))
    view = data.slice(10, 50).filter(pc.field("odd") == 1).select([19, 0, 0, -2])
    view = view.select_columns(["id"])
    assert [view[i] for i in range(len(view))] == [{"id": i} for i in (49, 11, 11, 47)]
    assert ids(local(view)) == [[49, 11, 11, 47]]
    assert [ref.row for ref in local(view).rows_at(0, 0)] == [19, 11, 11, 17]
    with pytest.raises(rl.DataError, match="cannot filter"):
        data.filter(pc.field("missing") == 1)
    with pytest.raises(IndexError):
        data.select([60])


def test_split_gives_disjoint_parts_that_depend_on_the_seed_alone():
    def parts(seed):
        return [flat(ids(local(part))) for part in DATA.split([0.8, 0.2], seed=seed)]

    assert [len(part) for part in parts(0)] == [20, 5]
    assert sorted(flat(parts(0))) == list(range(25))
    assert parts(0) == parts(0) != parts(1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_null_integer_names_file_column_and_row_or_is_filled_exactly(
    tmp_path, ray_session, workers
):
    write_ids(tmp_path, [2], n=lambda _: pa.array([9007199254740993, None]))
    with local(rl.read_parquet(tmp_path), num_workers=workers) as loader:
        with pytest.raises(rl.DataError, match=r'part-000.parquet, row 1: column "n".*fill_nulls'):
            list(loader)
    (batch,) = local(rl.read_parquet(tmp_path, fill_nulls={"n": -1}))
    assert batch["n"].tolist() == [9007199254740993, -1]


def test_one_row_of_a_large_table_travels_alone(ray_session):
    data = rl.from_numpy({"x": np.zeros((1 << 17, 1 << 13), np.uint8)}).select([77_777])
    for name in ("numpy", "arrow"):
        with local(data, num_workers=1, batch_format=name) as loader:
            (batch,) = loader
            assert loader.stats().memory_bytes < 1 << 14
        assert batch["x"].nbytes < 1 << 14


def test_what_cannot_fit_memory_is_refused_at_once():
    wide = rl.from_numpy({"x": np.zeros((64, 1 << 16), np.uint8)})
    with pytest.raises(rl.DataError, match=r"batch of about .* memory_limit"):
        local(wide, memory_limit="100KB")
    with pytest.raises(rl.DataError, match="shuffled together"):
        local(wide, shuffle=True, memory_limit="1MB")


def test_local_mode_imports_neither_ray_nor_torch(tmp_path):
    code = """
        import sys, rayloader as rl
        data = rl.from_numpy({"id": range(9)})
        loader = rl.DataLoader(data, num_workers=0, shuffle=True, transform=dict)
        print(len(list(loader)), loader.stats().rows, {"ray", "torch", "jax"} & set(sys.modules))
    """
    assert run_script(tmp_path, code) == ("1 9 set()\n", "")


@pytest.mark.parametrize("name", ["numpy", "arrow"])
def test_tensor_columns_as_pyarrow_makes_them_load_and_filter(tmp_path, name):
    pixels = np.arange(9 * 24, dtype=np.uint8).reshape(9, 2, 3, 4)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(pixels)
    data = rl.read_parquet(write_ids(tmp_path, [9], pixels=lambda _: column))
    (batch,) = local(data.filter(pc.field("id") > 3), batch_format=name)
    got = batch["pixels"] if name == "numpy" else batch["pixels"].chunk(0).to_numpy_ndarray()
    assert np.array_equal(got, pixels[4:])
