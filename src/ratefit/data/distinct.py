"""The distinct values of a partitioned column, or a uniform sample of them, in bounded memory."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions

# Beyond this many, a quantile of the sample has a standard error in rank of under 0.4%.
MAX_DISTINCT_VALUES = 2**15
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio


def sample_distinct_values[T](
    partitions: Partitions[T], get_values: Callable[[T], Array], value_count: int
) -> Array:
    """Return the sorted distinct values, or about `MAX_DISTINCT_VALUES` of them with both extremes.

    A value is sampled by its hash, so the result depends on neither the order of the rows nor their
    partitions. `value_count` is an upper bound on the number of distinct values.
    """

    def sample_partition(fraction: float, partition: T) -> tuple[list[Array], list[float]]:
        values = get_values(partition)
        extremes = [values.min(), values.max()] if len(values) else []
        if fraction < 1:
            hashes = (values + 0.0).view(np.uint64)  # the addition turns -0.0 into 0.0
            hashes ^= hashes >> 32
            hashes *= _HASH_MULTIPLIER
            values = values[hashes < int(fraction * 2**64)]
        return [np.unique(values)], extremes

    fraction = MAX_DISTINCT_VALUES / value_count
    while True:
        pieces, extremes = partitions.map_reduce(partial(sample_partition, fraction))
        sample = np.unique(np.concatenate([*pieces, [min(extremes), max(extremes)]]))
        if fraction >= 1 or 2 * len(sample) > MAX_DISTINCT_VALUES:
            return sample
        fraction *= MAX_DISTINCT_VALUES / len(sample)
