"""Residuals of the fitted rows."""

from collections.abc import Callable

import numpy as np
from scipy import special

from ratefit.arguments import check_choice
from ratefit.arrays import Array
from ratefit.errors import RatefitError
from ratefit.families import CountFamily, Family, RowDistribution
from ratefit.model.partition import EncodedPartition
from ratefit.parallel import split_range

KINDS = ("response", "pearson", "deviance", "quantile")
DEFAULT_SIMULATIONS, MIN_SIMULATIONS, MAX_SIMULATIONS = 250, 10, 100_000
_BLOCK_VALUES = 250_000  # simulations × rows held at once


@np.errstate(all="ignore")
def compute_residuals(
    partitions: list[EncodedPartition], family: Family, parameters: Array, kind: str, seed: int
) -> Array:
    """Return one residual for each row. Frequency and sampling weights do not scale it."""
    kind, random = check_choice("kind", kind, KINDS), np.random.default_rng(seed)

    def compute_partition(partition: EncodedPartition) -> Array:
        y, rows = partition.y, partition.build_distribution(family, parameters)
        if kind == "response":
            return np.asarray(y - rows.mean)
        if kind == "quantile":
            _require_counts(family, partition)
            return _compute_quantile_residuals(rows, y, random)
        squares = rows.compute_squared_pearson(y) if kind == "pearson" else rows.compute_deviance(y)
        if partition.population_counts is None:
            squares = partition.apply_weights(squares)
        return _compute_signed_root(squares, y - rows.mean)

    return np.concatenate([compute_partition(partition) for partition in partitions])


def _require_counts(family: Family, partition: EncodedPartition) -> None:
    if not isinstance(family, CountFamily) or (partition.y != np.rint(partition.y)).any():
        raise RatefitError("Quantile residuals need whole counts, and a count family.")
    if partition.precisions is not None:
        raise RatefitError('Quantile residuals are undefined under weight_type="precision".')


@np.errstate(all="ignore")
def simulate_residuals(
    partitions: list[EncodedPartition],
    family: Family,
    draw_parameters: Callable[[int, np.random.Generator], Array],
    simulation_count: int,
    batch_size: int,
    seed: int,
) -> Array:
    """Compute the normal quantile of each count's randomised rank among S simulated counts.

    With b simulations below the count and t equal to it, (b + U (t + 1)) / (S + 1) is uniform for a uniform
    U, whatever S. `draw_parameters(count, random)` has shape (count, parameter_count).
    """
    for partition in partitions:
        _require_counts(family, partition)
    random = np.random.default_rng(seed)
    tallies = [np.zeros((2, partition.row_count)) for partition in partitions]
    for batch in split_range(simulation_count, batch_size):
        parameters = draw_parameters(batch.stop - batch.start, random)
        for partition, tally in zip(partitions, tallies, strict=True):
            for block in split_range(partition.row_count, _BLOCK_VALUES // len(parameters)):
                rows = partition.select_rows(block)
                counts = rows.build_distribution(family, parameters).draw_counts(random)
                tally[:, block] += (counts < rows.y).sum(axis=0), (counts == rows.y).sum(axis=0)
    below, ties = np.hstack(tallies)
    return np.asarray(special.ndtri((below + random.random(len(ties)) * (ties + 1)) / (simulation_count + 1)))


def _compute_signed_root(squares: Array, residuals: Array) -> Array:
    return np.asarray(np.sign(residuals) * np.sqrt(np.maximum(squares, 0)))


def _compute_quantile_residuals(rows: RowDistribution, y: Array, random: np.random.Generator) -> Array:
    """Compute the normal quantile of u ~ U(F(y - 1), F(y)) (Dunn and Smyth 1996, JCGS 5:236)."""
    lower = rows.compute_cdf(y - 1)
    probability = lower + random.random(len(y)) * (rows.compute_cdf(y) - lower)
    # Far in a tail the probability rounds to 0 or 1, and the deviance residual approximates the quantile.
    is_representable = (probability > 1e-290) & (probability < 1 - 1e-13)
    deviance_residuals = _compute_signed_root(rows.compute_deviance(y), y - rows.mean)
    return np.asarray(np.where(is_representable, special.ndtri(probability), deviance_residuals))
