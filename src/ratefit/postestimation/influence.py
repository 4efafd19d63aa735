"""Each fitted row's leverage and influence. Under frequency weights, those of one of its copies."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.covariance.kinds import MIN_RESIDUAL_DF
from ratefit.covariance.part_scores import build_scorer
from ratefit.covariance.scores import UNIT_LEVERAGE_THRESHOLD, Scorer, Scores, scale_to_observation
from ratefit.errors import format_list
from ratefit.findings import Finding
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate
from ratefit.results.model import Model

# Above this residual df, a shift of `_LARGE_SAMPLE_THRESHOLD` standard errors is reported instead of 1.
_LARGE_SAMPLE_DF, _LARGE_SAMPLE_THRESHOLD = 30, 0.8
_MAX_PEARSON_SHARE = 0.75  # limits the correction for an outlier's own effect on the dispersion
_MAX_CANDIDATE_ROWS = 500  # in each partition


class _Deletion(NamedTuple):
    """Deleting a row moves the coefficients by about -B x r / (1 - h) (Pregibon 1981, Ann Stat 9:705)."""

    scores: Scores
    predictor_variances: Array  # x'Bx
    leverage: Array  # h
    residual: Array  # r / (1 - h), or NaN where h = 1


def _compute_deletion(scorer: Scorer, partition: EncodedPartition) -> _Deletion:
    scores = scorer(partition)
    variances = scores.design.compute_quadratic_forms(scorer.bread)
    leverage = scorer.compute_leverage(partition, scores, variances)
    complement = np.where(leverage < UNIT_LEVERAGE_THRESHOLD, 1 - leverage, np.nan)
    return _Deletion(
        scores, variances, leverage, scale_to_observation(partition, scores.residual) / complement
    )


def build_influence_table(model: Model, estimate: Estimate, dispersion: float) -> pl.DataFrame:
    scorer, source = build_scorer(estimate, leverage="rough"), model.require_source("Influence")
    scale = dispersion * source.frame.weight_scale * max(estimate.coefficient_df, 1)

    def tabulate_partition(partition: EncodedPartition) -> pl.DataFrame:
        scores, variances, leverage, residual = _compute_deletion(scorer, partition)
        assert partition.origin is not None
        columns = {
            "row": partition.origin.get_row_indexes(np.arange(partition.row_count)) + 1,
            "observed": partition.y,
            "fitted": partition.bind_family(estimate.family, estimate.parameters).compute_mean(scores.eta),
            "leverage": leverage,
            "cooks_distance": residual**2 * variances / (scale or np.nan),
        }
        return pl.DataFrame(columns)

    partitions = estimate.problem.partitions.require_in_memory("A table of influence")
    return pl.concat([tabulate_partition(partition) for partition in partitions])


def check_influence(
    model: Model, estimate: Estimate, to_written: Array, se: Array, dispersion: float
) -> Iterator[Finding]:
    """Report rows whose deletion would move a coefficient by about its standard error, or more."""
    family, df = estimate.family, estimate.residual_df
    if df < MIN_RESIDUAL_DF:
        return
    scorer, is_large = build_scorer(estimate, leverage="rough"), df > _LARGE_SAMPLE_DF
    bread, first_index = to_written @ scorer.bread, model.design_spec.has_intercept and len(se) > 1
    model_se = np.sqrt(np.einsum("jk,jk->j", bread, to_written))
    thresholds = np.maximum(se, math.sqrt(dispersion) * model_se) * (
        _LARGE_SAMPLE_THRESHOLD if is_large else 1
    )
    tested = np.flatnonzero((se > 1e-5 * thresholds) & (np.arange(len(se)) >= first_index))
    if not len(tested):
        return
    scaled_bread = bread[tested] / thresholds[tested, None]
    min_distance = (thresholds / model_se.clip(1e-300))[tested].min() ** 2
    pearson_total = dispersion * df if is_large and dispersion else math.inf

    def list_influential_rows(partition: EncodedPartition) -> list[tuple[float, int, str]]:
        scores, variances, _, residual = _compute_deletion(scorer, partition)
        # A gross outlier inflates the dispersion that it is measured against.
        distribution = partition.bind_family(family, scorer.parameters).build_distribution(scores.eta)
        pearson = distribution.compute_squared_pearson(partition.y)
        shares = scale_to_observation(partition, partition.apply_weights(pearson)) / pearson_total
        corrections = (1 - np.minimum(shares, _MAX_PEARSON_SHARE)) ** -0.5
        distances = residual**2 * variances
        indexes = np.flatnonzero(distances * corrections**2 > min_distance)
        indexes = indexes[np.argsort(-distances[indexes])[:_MAX_CANDIDATE_ROWS]]
        design = scores.design.select_rows(indexes)
        shifts = np.abs(design.multiply_coefficients(scaled_bread) * residual[indexes])
        assert partition.origin is not None
        row_numbers = partition.origin.get_row_indexes(indexes) + 1
        return [
            (shift, column, f"row {row_number}{partition.origin.location}")
            for shift, column, row_number, correction in zip(
                shifts.max(axis=0), shifts.argmax(axis=0), row_numbers, corrections[indexes], strict=True
            )
            if shift * correction > 1
        ]

    if rows := sorted(estimate.problem.partitions.map_reduce(list_influential_rows), reverse=True):
        (shift, column, label), *others = rows
        index = tested[column]
        yield Finding(
            "influential_row",
            f"Leaving out {label} would move {model.design_spec.names[index]} by about "
            f"{shift * thresholds[index] / se[index]:.1f} standard errors."
            + (f" Also influential: {format_list([name for *_, name in others])}." if others else ""),
            "Check the data there, and report the result with and without.",
        )
