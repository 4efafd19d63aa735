"""Counts simulated from the posterior, and their comparison with the observed ones."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions
from ratefit.families import CountFamily, RowDistribution
from ratefit.families.poisson import Poisson
from ratefit.model.partition import EncodedPartition
from ratefit.results.bayes.draws import Draws, summarize_draws

STATISTICS = ("mean", "variance", "zeros")
_TARGET_SIMULATED_COUNT = 10_000_000  # over all the replicates
_MIN_REPLICATES, _MAX_REPLICATES = 40, 1000
# A row with more copies than this times (1 + mean) has its frequencies drawn, instead of each copy.
_MAX_COPIES_PER_COUNT = 20
_MIN_TAIL_PROBABILITY = 1e-12  # a smaller one is lost in rounding error
_MAX_ETA = 230.0  # the variance at this log mean is finite


class Replicates(NamedTuple):
    """`STATISTICS` of the observed counts, shape (3,), and of simulated data, shape (3, replicate_count)."""

    observed: Array
    simulated: Array

    def table(self, level: float) -> pl.DataFrame:
        observed = self.observed[:, None]
        p = (self.simulated > observed).mean(axis=1) + (self.simulated == observed).mean(axis=1) / 2
        summary = summarize_draws(self.simulated, level)._asdict()
        return pl.DataFrame({"statistic": STATISTICS, "observed": self.observed, **summary, "p": p})


def _build_finite_distribution(draws: Draws, rows: EncodedPartition) -> RowDistribution:
    distribution = draws.build_distribution(rows)
    return replace(distribution, eta=np.clip(distribution.eta, -_MAX_ETA, _MAX_ETA))


def simulate_counts(draws: Draws, partition: EncodedPartition, seed: int) -> Iterator[Array]:
    """Yield one outcome for each draw and row, in blocks of rows."""
    random = _make_generator(partition, seed)
    for block in draws.split_rows(partition.row_count):
        yield _draw_outcomes(draws, partition.select_rows(block), random)


def _make_generator(partition: EncodedPartition, seed: int) -> np.random.Generator:
    """Each partition has its own stream, so the order of evaluation has no effect."""
    location = (partition.origin.first_row, partition.origin.location) if partition.origin else ()
    return np.random.default_rng([seed, zlib.crc32(repr(location).encode())])


@np.errstate(all="ignore")
def _draw_outcomes(draws: Draws, rows: EncodedPartition, random: np.random.Generator) -> Array:
    distribution = _build_finite_distribution(draws, rows)
    if (weights := rows.precisions) is None:
        return distribution.draw_counts(random)
    assert isinstance(distribution.family, CountFamily)
    total_family = distribution.family.count_family.sum_copies(weights)
    return np.asarray(
        total_family.draw_counts(weights * distribution.mu, random) / weights
    )  # a mean of w counts


def _compute_terms(y: Array, centre: float) -> Array:
    """Stack the summands of the statistics. Squares are about `centre`, to avoid cancellation."""
    return np.array([y - centre, np.square(y - centre), y == 0])


def _simulate_totals(draws: Draws, partition: EncodedPartition, centre: float, seed: int) -> Array:
    """Sum `_compute_terms` over every observation of the partition. Return shape (3, draw_count)."""
    random, totals = _make_generator(partition, seed), np.zeros((3, len(draws)))
    for block in draws.split_rows(partition.row_count):
        rows = partition.select_rows(block)
        if (copies := rows.copies) is None:
            totals += _compute_terms(_draw_outcomes(draws, rows, random), centre).sum(axis=-1)
            continue
        means = np.maximum((distribution := draws.build_distribution(rows)).mu, distribution.mean)
        is_frequent = copies > _MAX_COPIES_PER_COUNT * (1 + means.max(axis=0))
        totals += _draw_frequency_totals(draws, rows.select_rows(np.flatnonzero(is_frequent)), centre, random)
        ends = np.cumsum(copies * ~is_frequent)
        for span in draws.split_rows(int(ends[-1])):
            indexes = np.searchsorted(ends, np.arange(*span.indices(int(ends[-1]))), side="right")
            totals += _compute_terms(_draw_outcomes(draws, rows.select_rows(indexes), random), centre).sum(
                axis=-1
            )
    return totals


def _draw_frequency_totals(
    draws: Draws, rows: EncodedPartition, centre: float, random: np.random.Generator
) -> Array:
    """Draw the multinomial frequencies of y = 0, 1, ... as binomials given Y >= y, whatever the copies."""
    assert rows.copies is not None
    totals, remaining = np.zeros((3, len(draws))), np.tile(rows.copies.astype(np.int64), (len(draws), 1))
    tail, count = np.ones(remaining.shape), 0
    while len(active := np.flatnonzero(remaining.any(axis=0))):
        rows, remaining, tail = rows.select_rows(active), remaining[:, active], tail[:, active]
        counts = np.full(len(active), float(count))
        probability = np.exp(draws.build_distribution(rows).compute_log_probability(counts))
        is_last = tail < probability + _MIN_TAIL_PROBABILITY
        frequencies = random.binomial(
            remaining, np.divide(probability, tail, out=np.ones_like(tail), where=~is_last)
        )
        totals += np.outer(_compute_terms(np.array(count), centre), frequencies.sum(axis=1))
        remaining, tail, count = remaining - frequencies, tail - probability, count + 1
    return totals


def simulate_replicates(
    draws: Draws, partitions: Partitions[EncodedPartition], observation_count: int, centre: float, seed: int
) -> Replicates:
    """`centre` is any value near the mean outcome."""
    count = np.clip(_TARGET_SIMULATED_COUNT // observation_count, _MIN_REPLICATES, _MAX_REPLICATES)
    thinned = draws.thin_draws(int(count))

    def sum_partition(partition: EncodedPartition) -> tuple[Array, Array]:
        terms = _compute_terms(partition.y, centre)
        observed = terms.sum(axis=-1) if partition.copies is None else terms @ partition.copies
        return observed, _simulate_totals(thinned, partition, centre, seed)

    def compute_statistics(totals: Array) -> Array:
        variance = (totals[1] - totals[0] ** 2 / observation_count) / max(observation_count - 1, 1)
        return np.array([centre + totals[0] / observation_count, variance, totals[2]])

    return Replicates(*map(compute_statistics, partitions.map_reduce(sum_partition)))


def simulate_mean_counts(draws: Draws, partitions: Partitions[EncodedPartition], seed: int) -> Array:
    """Simulate the mean outcome of one replicate for every draw, without drawing each row.

    The total is a gamma mixture of Poissons with the exact mean and variance, which is exact for Poisson
    rows. It is gamma if it varies less than a Poisson, or if precision weights make the outcomes means.
    """

    def sum_moments(partition: EncodedPartition) -> tuple[Array, float, bool]:
        totals, ones = np.zeros((2, len(draws))), np.ones(partition.row_count)
        copies = ones if partition.copies is None else partition.copies
        factors = copies if partition.precisions is None else 1 / partition.precisions
        for block in draws.split_rows(partition.row_count):
            rows = _build_finite_distribution(draws, partition.select_rows(block))
            totals += [rows.mean @ copies[block], rows.variance @ factors[block]]
        return totals, copies.sum(), partition.precisions is not None

    totals, observation_count, has_precisions = partitions.map_reduce(sum_moments)
    (mean, variance), random = np.maximum(totals, 1e-100), np.random.default_rng([seed, 2])
    is_mixture = (variance >= mean * (1 - 1e-9)) & (not has_precisions)
    scale = np.maximum(variance / mean - is_mixture, 1e-100)
    rates = random.gamma(mean / scale, scale)
    return np.asarray(np.where(is_mixture, Poisson().draw_counts(rates, random), rates) / observation_count)
