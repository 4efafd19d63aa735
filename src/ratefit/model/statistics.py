"""Goodness-of-fit sums over rows, under each type of weight."""

import math
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions
from ratefit.families import CountFamily, Family, RowDistribution
from ratefit.model.dispersion import DispersionSums, sum_dispersion_terms
from ratefit.model.partition import EncodedPartition

_WHOLE_COUNT_TOLERANCE = 1e-6  # a rate times its weight is a whole count up to rounding error


class ZeroCounts(NamedTuple):
    """Numbers of rows without events, each row counted by its frequency or sampling weight."""

    observed: float
    expected: float
    variance: float


class CountStatistics(NamedTuple):
    """Checks of a count distribution. Under precision weights w, the counts are w y."""

    dispersion: DispersionSums
    zeros: ZeroCounts
    fractional_row_count: int


class Statistics(NamedTuple):
    deviance: float
    saturated: float  # the log-likelihood of a perfect fit; for least squares, of the weights
    pearson: float
    observation_count: float
    counts: CountStatistics | None  # None for least squares

    def estimate_overdispersion(self, df: float) -> float:
        """Return the ratio of the variance to the family's, or 1 if it is not significantly larger."""
        return 1.0 if self.counts is None else self.counts.dispersion.estimate_overdispersion(df)

    def compute_log_likelihood(self, family: Family) -> float:
        if family.is_count:
            return self.saturated - self.deviance / 2
        variance = self.deviance / self.observation_count
        log_scale = math.log(2 * math.pi * variance) if variance > 0 else -math.inf
        return self.saturated - self.observation_count / 2 * (log_scale + 1)


def compute_squared_pearson(family: Family, y: Array, mu: Array) -> Array:
    return np.asarray((y - mu) ** 2 / np.maximum(family.compute_variance(mu), 1e-200))


def compute_statistics(
    partitions: Partitions[EncodedPartition], family: Family, parameters: Array
) -> Statistics:
    def sum_partition(partition: EncodedPartition) -> Statistics:
        rows = partition.build_distribution(family, parameters)
        deviance = partition.sum_weighted(rows.compute_deviance(partition.y))
        pearson = partition.sum_weighted(rows.compute_squared_pearson(partition.y))
        copies, weights = partition.copies, partition.weights
        observation_count = float(partition.row_count if copies is None else copies.sum())
        if not isinstance(family, CountFamily):
            saturated = 0.0 if weights is None or copies is not None else float(np.log(weights).sum() / 2)
            return Statistics(deviance, saturated, pearson, observation_count, None)
        if family.part_specs:  # a saturated row then depends on more than its count
            saturated = partition.sum_weighted(rows.compute_log_probability(partition.y)) + deviance / 2
        else:
            values, frequencies = partition.frequencies
            saturated = float(family.compute_saturated(values) @ frequencies)
        return Statistics(deviance, saturated, pearson, observation_count, _sum_counts(partition, rows))

    return partitions.map_reduce(sum_partition)


def _sum_counts(partition: EncodedPartition, rows: RowDistribution) -> CountStatistics:
    """Weights without a type are ignored, since each type would use them differently."""
    y, mu, variance, log_zero = partition.y, rows.mean, rows.variance, rows.compute_log_zero_probability()
    fractional_row_count = 0
    if (precisions := partition.precisions) is not None:  # y is the mean of w counts, and w y their sum
        y, mu, variance, log_zero = (precisions * values for values in (y, mu, variance, log_zero))
        fractional_row_count = int(np.count_nonzero(np.abs(y - np.rint(y)) > _WHOLE_COUNT_TOLERANCE * y))
    sizes, copies = partition.population_counts, partition.copies
    dispersion = sum_dispersion_terms(y, mu, variance, sizes)
    variance_weights = sizes
    if sizes is not None and copies is None:  # one sampled row, scaled by its weight
        variance_weights = sizes**2
        dispersion = dispersion._replace(
            excess_variance=sum_dispersion_terms(y, mu, variance, variance_weights).excess_variance,
            row_count=float(np.count_nonzero(variance)),
        )

    def sum_rows(values: Array, weights: Array | None) -> float:
        return float(values.sum() if weights is None else values @ weights)

    probability = np.exp(log_zero)
    zeros = ZeroCounts(
        sum_rows(y == 0, sizes),
        sum_rows(probability, sizes),
        sum_rows(probability * (1 - probability), variance_weights),
    )
    return CountStatistics(dispersion, zeros, fractional_row_count)
