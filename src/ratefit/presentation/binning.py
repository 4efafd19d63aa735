"""Aggregation of rows into bins, so that a plot discloses no single row."""

from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.formula.chunk import Chunk
from ratefit.formula.design_spec import compute_level_codes
from ratefit.formula.variables import Variable
from ratefit.postestimation.observed import Axis, get_amounts, sample_rows
from ratefit.postestimation.row_sampling import compute_bin_edges
from ratefit.results.model import Model

MIN_BIN_SIZE = 5  # the customary small-cell threshold of statistical disclosure control
MAX_BIN_COUNT = 20
_MAX_DISCRETE_VALUES = 10


class BinnedRates(NamedTuple):
    """The exposure-weighted mean of x and the crude rate, each of shape (bin_count,)."""

    x: Array
    rate: Array


def find_bin_starts(sizes: Array) -> Array:
    """Return start indexes, for `np.add.reduceat`, of consecutive runs of at least `MIN_BIN_SIZE` in total.

    A short remainder joins the last run. The result is empty if `sizes` sum to less than `MIN_BIN_SIZE`.
    """
    boundaries, total = [0], 0
    for index, size in enumerate(sizes, 1):
        total += size
        if total >= MIN_BIN_SIZE:
            boundaries.append(index)
            total = 0
    return np.array(boundaries[:-1], np.intp)


def _choose_edges(
    values: Array, max_bin_count: int, max_discrete_values: int = _MAX_DISCRETE_VALUES
) -> Array:
    """Return inner edges. Unless `values` are discrete, a bin spans several: a subject's rows repeat one."""
    distinct = np.unique(values)
    if len(distinct) <= max_discrete_values:
        return np.asarray(distinct[1:])
    return compute_bin_edges(values, min(max_bin_count, len(distinct) // MIN_BIN_SIZE))


def compute_bin_means(key: Array, *columns: Array, max_bin_count: int = MAX_BIN_COUNT) -> Array:
    """Bin rows by `key`. Return shape (2 + len(columns), bin_count): sizes, then means of key and columns."""
    indexes = np.searchsorted(_choose_edges(key, max_bin_count), key, "right")
    sums = np.array([np.bincount(indexes, column) for column in (None, key, *columns)], float)
    sums = np.add.reduceat(sums, find_bin_starts(sums[0]), axis=1)
    sums[1:] /= sums[0]
    return sums


def compute_binned_rates(model: Model, x: Axis, by: Axis | None = None) -> list[BinnedRates]:
    """Return crude rates along `x` for each level of `by`, over all fitted rows.

    Small bins of a numeric `x` are merged with their neighbours. Small levels of a factor are omitted.
    """
    frame, spec = model.require_frame("A plot of the data"), model.spec
    group_count = 1 if by is None or by.levels is None else len(by.levels)
    if x.levels is None:
        # With few subjects, each distinct value of x may belong to one of them.
        subject_counts = [len(frame.levels[name]) for name in (*spec.grouping_columns, *spec.clusters)]
        max_discrete_values = min(
            _MAX_DISCRETE_VALUES, max(subject_counts, default=model.totals.rows) // MIN_BIN_SIZE
        )
        values = sample_rows(frame, x, None).x
        edges = _choose_edges(values, MAX_BIN_COUNT // min(group_count, 2), max_discrete_values)
    else:
        edges = np.arange(1.0, len(x.levels))
    bin_count = len(edges) + 1

    def sum_bins(chunk: Chunk) -> Array:
        if not chunk.row_count:
            return np.zeros((4, group_count * bin_count))
        values, (events, exposure, weight) = x.get_values(chunk), get_amounts(spec, chunk)
        indexes = np.searchsorted(edges, values, "right")
        if by is not None:
            indexes += by.get_values(chunk).astype(np.intp) * bin_count
        columns = (None, weight * events, weight * exposure, weight * exposure * values)
        return np.array([np.bincount(indexes, column, group_count * bin_count) for column in columns], float)

    curves = []
    for sums in frame.chunks.map_reduce(sum_bins).reshape(4, group_count, bin_count).transpose(1, 0, 2):
        if x.levels is None:
            _, events, exposure, moment = np.add.reduceat(sums, find_bin_starts(sums[0]), axis=1)
        else:
            _, events, exposure, moment = sums[:, sums[0] >= MIN_BIN_SIZE]
        curves.append(BinnedRates(moment / exposure, events / exposure))
    return curves


def count_level_rows(model: Model, variable: Variable) -> Array:
    """Return the number of fitted rows at each level of a factor, or at 0 and 1 of an indicator."""
    transform = model.design_spec.transforms[model.spec.formula.variables.index(variable)]
    levels, points = transform.levels, transform.points
    level_count = 2 if levels is None else len(levels)

    def count_rows(chunk: Chunk) -> Array:
        if not chunk.row_count:
            return np.zeros(level_count, np.intp)
        if levels is None:
            return np.bincount(chunk.evaluate_node(variable.argument).astype(np.intp), minlength=level_count)
        return np.bincount(compute_level_codes(variable, points, levels, chunk), minlength=level_count)

    return model.require_frame("A table by level").chunks.map_reduce(count_rows)
