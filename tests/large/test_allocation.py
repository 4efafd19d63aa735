"""Arrays from slabs and from a spool hold their own values."""

import mmap

import numpy as np
import polars as pl

from ratefit.data.spool import Spool, SpooledPartitions
from ratefit.memory import copy_array, detach_array
from ratefit.parallel import map_in_threads


def test_arrays_of_one_slab_do_not_overlap():
    random = np.random.default_rng(0)
    dtypes = [np.int16, np.float64, np.intp, bool]
    expected = [random.integers(100, size=random.integers(400_000)).astype(dtypes[i % 4]) for i in range(80)]
    for actual, values in zip(list(map_in_threads(copy_array, expected)), expected, strict=True):
        assert actual.flags.aligned and actual.dtype == values.dtype and np.array_equal(actual, values)


def test_detached_column_is_unaffected_by_edits():
    values = np.arange(5.0)
    detached = detach_array(pl.Series(values).to_numpy())
    values[:] = 0
    assert detached.tolist() == [0, 1, 2, 3, 4]


def test_spool_restores_arrays_of_any_size_and_ignores_edits():
    parts = [[np.arange(size), np.ones(3, np.int16), np.empty(0)] for size in (0, 1, 2**16, 2**16 + 1)] + [[]]
    spool = Spool(parts)
    spool.load_partition(2)[0][:] = -1
    for index, expected in enumerate(parts):
        for actual, values in zip(spool.load_partition(index), expected, strict=True):
            assert actual.flags.aligned and np.array_equal(actual, values)


def test_results_are_persisted_only_if_they_are_small():
    rows = SpooledPartitions(Spool([np.ones(100), np.ones(200)]))
    for repeats, is_persisted in ((2, True), (3, False)):
        result = rows.map_partitions(lambda part, n=repeats: part.repeat(n)).persist_results()
        assert (result.spool is not rows.spool) == is_persisted
        assert result.map_reduce(np.sum) == 300 * repeats


def test_a_small_array_does_not_keep_its_partition_mapped():
    def find_owner(array):
        while isinstance(array, np.ndarray):
            array = array.base
        return getattr(array, "obj", array)

    table, rows = Spool([(np.eye(200), np.ones(100_000))]).load_partition(0)
    assert isinstance(find_owner(rows), mmap.mmap) and not isinstance(find_owner(table), mmap.mmap)
