"""The joint covariance of the coefficients and absorbed effects, for predictions and adjusted rates.

The parameters are the coefficients b and u + Λ'b, where Λ are the elimination coefficients.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, lapack

from ratefit.arrays import Array
from ratefit.covariance.degrees_of_freedom import MomentDf
from ratefit.covariance.matrices import Covariance
from ratefit.covariance.scores import Scorer
from ratefit.linalg.design import Design
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate

MAX_JOINT_LEVELS = 300  # time and the size of a saved result grow with the square of this
_MIN_PIVOT = 1e-9  # of an indicator's information, for it not to be redundant


class JointCovariance(NamedTuple):
    """It covers the coefficients, then every level, or beyond `MAX_JOINT_LEVELS` the mean of the effects."""

    matrix: Array
    df: float | MomentDf
    overlap: float | None  # the part of the mean's variance that is also in the levels' own variances


def compute_joint_covariance(
    estimate: Estimate,
    scorer: Scorer,
    compute_covariance: Callable[[Scorer], Covariance],
    score_dispersion: float,
) -> JointCovariance:
    """`compute_covariance` is the fit's estimator, and `score_dispersion` the pooled variance ratio."""
    level_counts, column_count = estimate.problem.level_counts, estimate.problem.column_count
    if sum(level_counts) <= MAX_JOINT_LEVELS:
        return _compute_as_indicators(estimate, scorer, compute_covariance)
    assert estimate.factorization.block is not None
    variance = 1 / estimate.factorization.block.diagonal[: level_counts[0]].sum()
    # The eliminated columns are orthogonal to a constant, so the information is block diagonal.
    bread = block_diag(scorer.bread, variance)
    outer = np.insert(np.insert(scorer.outer_bread, column_count, 0, axis=1), column_count, 0, axis=0)
    outer[column_count, column_count] = variance
    build_design = partial(_append_constant, scorer.build_design)
    covariance = compute_covariance(
        replace(scorer, build_design=build_design, bread=bread, outer_bread=outer)
    )
    matrix, overlap = covariance.matrix, float(score_dispersion * variance)
    matrix[-1, -1] = max(matrix[-1, -1], overlap)  # effects nested in clusters leave the mean no score
    return JointCovariance(matrix, covariance.df, overlap)


def _compute_as_indicators(
    estimate: Estimate, scorer: Scorer, compute_covariance: Callable[[Scorer], Covariance]
) -> JointCovariance:
    column_count, parameter_count = scorer.outer_bread.shape
    transform_block = scorer.elimination_coefficients[:column_count].T
    scorer = replace(
        scorer,
        build_design=_append_indicators,
        elimination_coefficients=np.zeros_like(scorer.elimination_coefficients),
        effects=None,
    )

    def sum_information(rows: EncodedPartition) -> Array:
        scores = scorer(rows)
        return scores.design.compute_gram(scores.weight)

    information = estimate.problem.partitions.map_reduce(sum_information)
    if estimate.problem.penalty is not None:
        estimate.problem.penalty.add_information(information)
    levels = information[column_count:, column_count:]
    scale = 1 / np.sqrt(np.maximum(levels.diagonal(), 1e-300))
    _, order, rank, _ = lapack.dpstrf(levels * scale * scale[:, None], tol=_MIN_PIVOT, lower=1)
    kept = np.concatenate([np.arange(column_count), column_count + np.sort(order[:rank] - 1)])
    selection, bread = np.eye(len(information))[:, kept], np.linalg.inv(information[kept[:, None], kept])
    bread = (bread + bread.T) / 2
    outer, blocks = bread, estimate.factorization.information
    if parameter_count > column_count:
        assert blocks.off_diagonal_block is not None
        border = np.hstack(
            [blocks.dense[column_count:, :column_count], blocks.off_diagonal_block[column_count:]]
        )
        border, corner = border[:, kept], blocks.dense[column_count:, column_count:]
        bordered = np.block([[information[kept[:, None], kept], border.T], [border, corner]])
        outer = np.linalg.inv(bordered)[: len(kept)]
    build_design = partial(_select_indicators, selection)
    covariance = compute_covariance(
        replace(scorer, build_design=build_design, bread=bread, outer_bread=outer)
    )
    transform = selection.copy()
    transform[column_count:, :column_count] = transform_block
    df = (
        covariance.df.transform_parameters(transform)
        if isinstance(covariance.df, MomentDf)
        else covariance.df
    )
    return JointCovariance(transform @ covariance.matrix @ transform.T, df, None)


def _append_constant(build_design: Callable[[EncodedPartition], Design], rows: EncodedPartition) -> Design:
    return Design.from_dense(np.vstack([build_design(rows).to_dense(), np.ones(rows.row_count)]))


def _append_indicators(rows: EncodedPartition) -> Design:
    return rows.design.append_indicators((g.codes, g.level_count) for g in rows.groups)


def _select_indicators(selection: Array, rows: EncodedPartition) -> Design:
    return _append_indicators(rows).transform_columns(selection)
