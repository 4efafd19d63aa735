"""Findings on how well a fitted model describes its rows."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.covariance.matrices import Covariance, compute_sandwich
from ratefit.errors import format_count
from ratefit.findings import Finding
from ratefit.linalg.design import Design
from ratefit.model.statistics import Statistics
from ratefit.optimization.maximum_likelihood import Estimate
from ratefit.postestimation.distribution_findings import (
    check_zeros,
    estimate_overdispersion,
    has_fractional_counts,
    report_overdispersion,
)
from ratefit.postestimation.unequal_dispersion import check_equal_dispersion
from ratefit.results.fit.normal import NormalApproximation
from ratefit.results.model import Model
lazy from ratefit.optimization.gee import GeeEstimate
lazy from ratefit.optimization.mixed import MixedEstimate
lazy from ratefit.postestimation.latent_findings import check_latent_terms

_MAX_WIDTH_RATIO = 2.0  # of an aggregated table's intervals to the Poisson ones
_MIN_AGGREGATED_MEAN_COUNT = 5  # events per row, from which the rows may be totals of strata


def check_covariance_rank(estimate: Estimate, errors: Covariance, kind: str) -> Iterator[Finding]:
    """Uncorrected sandwich errors give zero variance to a direction in which every score is zero."""
    if kind in ("auto", "model", "quasi") or not len(errors.matrix):
        return
    whitening = np.linalg.inv(np.linalg.cholesky(estimate.model_covariance))
    ratios = np.linalg.eigvalsh(compute_sandwich(whitening, errors.matrix))
    if count := int((ratios <= 1e-10 * max(ratios[-1], estimate.score_scale)).sum()):
        yield Finding(
            "degenerate_errors",
            f"{kind} errors give a variance of zero to {format_count(count, 'combination')} of the "
            "coefficients, so some may be far too small. That happens when a term depends on one row or one "
            "cluster, or when clusters are few.",
            "Merge rare levels, or drop terms."
            if kind == "survey"
            else 'Use se="auto", which allows for it.',
        )


def compute_width_ratio(
    model: Model, estimate: Estimate, normal: NormalApproximation, to_written: Array, level: float
) -> float:
    """Return the largest ratio of a coefficient's interval width to the Poisson one.

    It is NaN unless the rows may be totals of strata whose Poisson limits would be exact.
    """
    spec, totals = model.spec, model.totals
    is_aggregated = spec.exposure_name and totals.events >= _MIN_AGGREGATED_MEAN_COUNT * totals.rows
    has_design = spec.weights or spec.clusters or spec.time or spec.is_survey or spec.formula.random
    rows = np.delete(to_written, [j for curve in model.curves for j in curve.columns], axis=0)
    rows = rows[rows.any(axis=1)]
    if not model.family_type.is_equidispersed or not is_aggregated or has_design or not len(rows):
        return math.nan
    if model.require_source("A check").frame.stated_dispersion is not None:
        return math.nan
    _, lower, upper = normal.compute_errors(Design.from_dense(rows.T), np.zeros(len(rows))).compute_limits(
        level
    )
    model_se = np.sqrt(np.einsum("jk,jk->j", rows @ estimate.model_covariance, rows))
    return float(np.max((upper - lower) / model_se) / (2 * special.ndtri((1 + level) / 2)))


def check_distribution(
    model: Model, estimate: Estimate, statistics: Statistics, errors: Covariance, width_ratio: float
) -> Iterator[Finding]:
    """`width_ratio` is from `compute_width_ratio`."""
    if model.is_linear:
        return
    width_message = f"The intervals are up to {width_ratio:,.1f} times as wide as Poisson ones, because "
    strata_remedy = (
        "If the rows are strata of one population, such as age bands, add the columns that define them to "
        'the formula, or use se="model".'
    )
    if (dispersion := estimate_overdispersion(model, statistics, estimate.residual_df)) > 1:
        if errors.assumes_family:
            factor = math.sqrt(dispersion)
            remedy = f'These intervals are thus about {factor:,.1f} times too narrow: use se="auto".'
        else:
            remedy = "The standard errors allow for that; the log-likelihood and AIC do not."
        if width_ratio > _MAX_WIDTH_RATIO:
            cause = "differences between rows that the formula omits count as noise"
            remedy += f" {width_message}{cause}. {strata_remedy}"
        yield report_overdispersion(model, dispersion, remedy)
    elif width_ratio > _MAX_WIDTH_RATIO:
        df_text = format_count(round(estimate.residual_df), "degree")
        message = (
            f"{width_message}the variance between rows is estimated from residuals ({df_text} of freedom)."
        )
        yield Finding("wide_intervals", message, strata_remedy)
    elif model.totals.is_risk and errors.assumes_family:
        yield Finding("binary_outcome", "Poisson errors are too wide for a 0/1 outcome.", 'Use se="auto".')
    if has_fractional_counts(model, statistics):
        yield Finding(
            "not_counts",
            f"{model.spec.formula.response.typed} has values that are not whole numbers.",
            "The ratios and robust errors hold for any outcome that is not negative. If it is a rate, "
            "model the events instead, with exposure=.",
        )
    yield from check_zeros(model, statistics)
    # The test reads the encoded columns, and takes the rows to be independent.
    if estimate.identification.basis is None and not (model.spec.clusterings or model.spec.time):
        yield from check_equal_dispersion(model, estimate.family, estimate.parameters)


def check_variance_components(model: Model, estimate: Estimate) -> Iterator[Finding]:
    if model.family_type.auxiliary_specs and not estimate.family.auxiliary:
        yield Finding(
            "alpha_zero",
            "The counts vary no more than a Poisson's, so alpha is 0 and this is the Poisson fit.",
        )
    if isinstance(estimate, GeeEstimate) and not estimate.exchange.is_estimated:
        yield Finding(
            "no_correlation",
            "The residuals give no correlation that clusters of these sizes could have, so 0 is used.",
            "The estimates are those of independence, and robust errors still allow for the clusters.",
        )
    if isinstance(estimate, MixedEstimate):
        yield from check_latent_terms(estimate)
    elif model.family_type.auxiliary_specs and estimate.effect_parameters > 0.1 * estimate.active_row_count:
        yield Finding(
            "many_effects",
            "With so few rows for each absorbed effect, alpha is underestimated.",
            "The Poisson family with the default errors has no such bias.",
        )
