"""Rank analysis: the columns that depend on earlier ones, and a well-conditioned basis for the others.

The normal equations cannot distinguish a raw cubic in the year from an exact dependency. A column with a
small pivot is therefore replaced by its residual, evaluated row by row, until the residual is either
rounding error or well conditioned.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions
from ratefit.errors import RatefitError
from ratefit.linalg.effects import add_effects
from ratefit.linalg.factorization import HessianFactorization
from ratefit.linalg.information import Information
from ratefit.model.partition import EncodedPartition
from ratefit.parallel import split_range

# A squared pivot relative to its column's sum of squares. Above it, solves keep about 10 of 16 digits.
_MIN_RELATIVE_PIVOT = 1e-6
# A residual norm relative to the uncentred columns: about 200 times the machine epsilon.
_RESIDUAL_TOLERANCE = 5e-14
_MAX_ITERATIONS = 30
_PANEL_COLUMNS = 128
MAX_PRODUCT_VALUES = 2_000_000  # entries of X B that are held at once

type WeightFunction = Callable[[EncodedPartition], Array]


class RankAnalysis(NamedTuple):
    """Each column of `basis` and `null` has one entry for each coefficient and each group effect."""

    basis: Array
    null: Array
    dependent: list[int]  # for each null vector, the index of the design column that it removes


def factorize_information(
    partitions: Partitions[EncodedPartition], level_counts: tuple[int, ...], get_weights: WeightFunction
) -> tuple[HessianFactorization, float]:
    """Return [X Z]'W[X Z] and the sum of the weights."""

    def sum_information(partition: EncodedPartition) -> tuple[Information, float]:
        weights = get_weights(partition)
        return partition.compute_information(weights), float(weights.sum())

    information, total_weight = partitions.map_reduce(sum_information)
    return HessianFactorization(information, level_counts), total_weight


def is_well_conditioned(factorization: HessianFactorization, centre: Array, total_weight: float) -> bool:
    squares = factorization.information.dense.diagonal()
    if not len(squares):
        return True
    # `factorization.factor` would repair each failed pivot, at the cost of one factorization each.
    factor, failed_pivot = lapack.dpotrf(factorization.schur_complement, lower=1)
    min_pivots = _MIN_RELATIVE_PIVOT * squares + _RESIDUAL_TOLERANCE**2 * total_weight * centre**2
    return not failed_pivot and bool((factor.diagonal() ** 2 > min_pivots).all())


def change_basis(partition: EncodedPartition, basis: Array) -> EncodedPartition:
    """Replace the design X by [X Z] `basis`."""
    start = partition.design.column_count
    if not start:
        return partition
    partition = partition.transform_columns(basis[:start])
    add_effects(partition.design.dense, partition.groups, basis[start:, partition.design.dense_indexes].T)
    return partition


def analyze_rank(
    partitions: Partitions[EncodedPartition],
    level_counts: tuple[int, ...],
    centre: Array,
    get_weights: WeightFunction,
) -> RankAnalysis:
    """Split the columns of X, in order, into a basis and null vectors of W^(1/2) [X Z]."""
    column_count = len(centre)
    columns, is_null = np.eye(column_count + sum(level_counts), column_count), np.zeros(column_count, bool)
    transformed, magnitudes = partitions, None
    for _ in range(_MAX_ITERATIONS):
        factorization, total_weight = factorize_information(transformed, level_counts, get_weights)
        squares, active = factorization.information.dense.diagonal(), np.flatnonzero(~is_null)
        if magnitudes is None:
            magnitudes = np.sqrt(squares) + np.abs(centre) * np.sqrt(total_weight)
            is_null = np.sqrt(squares) <= _RESIDUAL_TOLERANCE * magnitudes
        deficient, combinations = _find_small_pivots(factorization.schur_complement, squares, is_null[active])
        if deficient:
            residuals = combinations if transformed is partitions else columns[:, active] @ combinations
            residuals = np.pad(residuals, ((0, len(columns) - len(residuals)), (0, 0)))
            residuals[column_count:] -= factorization.elimination_coefficients.T @ combinations
            norms = np.sqrt(partitions.map_reduce(partial(_sum_squared_products, residuals, get_weights)))
            columns[:, active[deficient]] = residuals
            tolerances = _RESIDUAL_TOLERANCE * (magnitudes @ np.abs(residuals[:column_count]))
            is_null[active[deficient]] = norms <= tolerances
        basis = columns[:, ~is_null]
        if is_null[active[deficient]].all():
            return RankAnalysis(basis, columns[:, is_null], np.flatnonzero(is_null).tolist())
        transformed = partitions.map_partitions(partial(change_basis, basis=basis))
    raise RatefitError(
        f"The rank of the design is undetermined after {_MAX_ITERATIONS} iterations, because its columns are "
        "nearly collinear. Use poly() or ns(), or centre the columns."
    )


def _sum_squared_products(vectors: Array, get_weights: WeightFunction, partition: EncodedPartition) -> Array:
    """Compute the weighted sum of squares of each column of [X Z] `vectors`."""
    weights = get_weights(partition)
    spans = split_range(vectors.shape[1], MAX_PRODUCT_VALUES // (partition.row_count + 1) + 1)
    return np.concatenate(
        [partition.multiply_coefficients(vectors[:, span].T) ** 2 @ weights for span in spans]
    )


def _find_small_pivots(gram: Array, squares: Array, is_excluded: Array) -> tuple[list[int], Array]:
    """Run a left-looking blocked Cholesky factorization in column order, skipping small pivots.

    Returns the s skipped indexes, and the (column_count, s) coefficients of each one's residual on the
    retained columns before it.
    """
    included = np.flatnonzero(~is_excluded)
    factor = np.zeros((len(included), len(included)))  # upper triangular, one row for each retained column
    retained: list[int] = []
    skipped: list[int] = []
    for start in range(0, len(included), _PANEL_COLUMNS):
        indexes, first_row = included[start : start + _PANEL_COLUMNS], len(retained)
        panel = gram[np.ix_(indexes, included[start:])]
        panel -= factor[:first_row, start : start + len(indexes)].T @ factor[:first_row, start:]
        for j, index in enumerate(indexes.tolist(), start):
            previous = factor[first_row : len(retained), j:]
            row = panel[j - start, j - start :] - previous[:, 0] @ previous
            if row[0] > _MIN_RELATIVE_PIVOT * squares[index]:
                factor[len(retained), j:] = row / np.sqrt(row[0])
                retained.append(j)
            else:
                skipped.append(j)
    combinations = np.zeros((len(gram), len(skipped)))
    combinations[included[skipped], np.arange(len(skipped))] = 1
    if retained and skipped:
        factor = factor[: len(retained)]
        combinations[included[retained]] = -solve_triangular(factor[:, retained], factor[:, skipped])
    return included[skipped].tolist(), combinations
