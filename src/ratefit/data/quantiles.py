"""Exact quantiles of partitioned values, in two passes and without collecting them."""

from collections.abc import Callable

import numpy as np

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions

_SKETCH_SIZE = 512  # order statistics per partition

type _Histogram = tuple[int, list[Array], list[Array]]  # count below the bracket, values, their counts


def compute_quantiles[T](
    partitions: Partitions[T],
    get_values: Callable[[T], Array],
    probabilities: Array,
    get_frequencies: Callable[[T], Array | None] = lambda _: None,
) -> Array:
    """Return R's default quantiles (type 7) of the values, each repeated by its whole-number frequency."""

    def sort_values(partition: T) -> tuple[Array, Array]:
        """Return the sorted values, and the count before each of them followed by the total."""
        values, frequencies = get_values(partition), get_frequencies(partition)
        if frequencies is None:
            return np.sort(values), np.arange(len(values) + 1)
        order = np.argsort(values)
        return values[order], np.cumulative_sum(frequencies[order], dtype=np.int64, include_initial=True)

    def build_sketch(partition: T) -> tuple[int, int, list[Array], list[Array]]:
        values, starts = sort_values(partition)
        count = int(starts[-1])
        step = count // _SKETCH_SIZE + 1
        ranks = np.unique(np.append(np.arange(0, count, step), count - 1)[:count])
        return (
            count,
            step - 1,
            [values[starts.searchsorted(ranks, "right") - 1]],
            [np.diff(ranks, prepend=-1)],
        )

    count, rank_error, sketch_values, sketch_counts = partitions.map_reduce(build_sketch)
    index = (count - 1) * np.asarray(probabilities, float)
    # 25 × 0.28 exceeds 7 by a rounding error, which would put a break just above the order statistic.
    index = np.where(np.abs(index - np.rint(index)) <= 1e-15 * index, np.rint(index), index)
    below = np.floor(index)
    ranks = np.concatenate([below, np.ceil(index)]).astype(np.int64)
    statistics = _select_ranks(sketch_values, sketch_counts, ranks)
    if rank_error:
        # No rank in the sketch is off by more than `rank_error`, so these brackets contain the exact values.
        lows = _select_ranks(sketch_values, sketch_counts, ranks - rank_error - 1)
        lows[ranks <= rank_error] = -np.inf
        brackets = list(zip(lows, statistics, strict=True))
        histograms = partitions.map_reduce(lambda partition: _count_within(*sort_values(partition), brackets))
        for i, (count_below, values, counts) in enumerate(histograms):
            statistics[i] = _select_ranks(values, counts, ranks[i : i + 1] - count_below)[0]
    low, high = np.split(statistics, 2)
    return np.where(low == high, low, (1 - (index - below)) * low + (index - below) * high)


def _select_ranks(values: list[Array], counts: list[Array], ranks: Array) -> Array:
    """Return the values at zero-based `ranks`, where each value occurs `count` times."""
    joined = np.concatenate(values)
    order = np.argsort(joined)
    return np.asarray(
        joined[order[np.searchsorted(np.cumsum(np.concatenate(counts)[order]), ranks, side="right")]]
    )


def _count_within(
    values: Array, starts: Array, brackets: list[tuple[float, float]]
) -> tuple[_Histogram, ...]:
    histograms = []
    for low, high in brackets:
        start, stop = values.searchsorted(low), values.searchsorted(high, "right")
        distinct, offsets = np.unique(values[start:stop], return_index=True)
        histograms.append(
            (int(starts[start]), [distinct], [np.diff(starts[np.append(start + offsets, stop)])])
        )
    return tuple(histograms)
