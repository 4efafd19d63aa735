"""Generalised estimating equations with an exchangeable correlation.

The inverse of that correlation matrix is the identity less a constant, so each cluster needs only
its totals, and the time is linear in its size.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError
from ratefit.families import Family
from ratefit.linalg.factorization import HessianFactorization
from ratefit.linalg.information import Information
from ratefit.model.likelihood import compute_likelihood_derivatives
from ratefit.model.log_density import Derivatives, LogDensity
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate, compute_response_scale
from ratefit.optimization.newton import ConvergenceError, build_step_norm, maximize_objective

_MAX_CORRELATION = 1 - 1e-9


class Exchange(NamedTuple):
    """What each cluster takes off its independent score (`columns * residuals`) and information."""

    correlation: float
    dispersion: float
    shares: Array
    columns: Array
    residuals: Array
    is_estimated: bool


@dataclass(frozen=True)
class GeeEstimate(Estimate):
    """Its information and scores are 1 − correlation times the usual ones, which cancels in a sandwich."""

    exchange: Exchange

    @property
    def model_covariance(self) -> Array:
        return self.factorization.covariance * (1 - self.exchange.correlation)


class _Totals(NamedTuple):
    columns: Array
    by_cluster: Array  # Pearson residuals, rows, weighted residuals, weights
    overall: Array  # squared Pearson residuals, squared weighted residuals, squared weights


def _sum_clusters(rows: EncodedPartition, family: Family, coefficients: Array) -> _Totals:
    _, score, weight = family.compute_mean_derivatives(rows.y, rows.compute_predictor(coefficients))
    copies, prior = np.ones(rows.row_count), rows.is_active * 1.0
    if rows.copies is None:
        prior = rows.apply_weights(prior)
    else:
        copies = rows.copies
    root = np.sqrt(prior * weight)
    pearson = np.divide(prior * score, root, out=np.zeros(rows.row_count), where=root > 0)
    weighted, cluster = pearson * np.sqrt(prior), rows.clusters[0]
    return _Totals(
        rows.design.sum_by_group(*cluster, copies * root),
        np.array(
            [cluster.sum_by_level(copies * vector) for vector in (pearson, rows.is_active, weighted, prior)]
        ),
        np.array([copies @ vector**2 for vector in (pearson, weighted, prior)]),
    )


def _estimate_correlation(totals: _Totals) -> float:
    """As in geepack, a pair of rows counts by the product of their weights."""
    (_, sizes, weighted, weights), (squares, own_weighted, own_weights) = totals.by_cluster, totals.overall
    if sizes.max() < 2:
        raise RatefitError("Every cluster has one row, so there is no correlation to estimate.")
    covariance = (weighted @ weighted - own_weighted) / (weights @ weights - own_weights)
    correlation = covariance / (squares / weights.sum())
    if not -1 / (sizes.max() - 1) < correlation < _MAX_CORRELATION:
        raise ConvergenceError(
            f"correlation={correlation:.3g} is impossible in clusters of {sizes.max():g} rows."
        )
    return float(correlation)


def fit_gee(independent: Estimate) -> GeeEstimate:
    """Any working correlation gives consistent estimates, so zero stands in for one that cannot be had.

    That is common when the true one is near zero: the largest cluster bounds how negative it can be.
    """
    try:
        return _solve_equations(independent, True)
    except ConvergenceError:
        return _solve_equations(independent, False)


def _solve_equations(independent: Estimate, is_correlated: bool) -> GeeEstimate:
    problem, family = independent.problem, independent.family

    layout = LogDensity.from_family(problem, family).layout

    def compute_derivatives(coefficients: Array, _: int) -> Derivatives[Exchange]:
        total, totals = problem.partitions.map_reduce(
            lambda part: (
                compute_likelihood_derivatives(part, family, coefficients, layout, 2),
                _sum_clusters(part, family, coefficients),
            )
        )
        columns, (residuals, sizes) = totals.columns, totals.by_cluster[:2]
        correlation = _estimate_correlation(totals) if is_correlated else 0.0
        shares = correlation / (1 + np.maximum(sizes - 1, 0) * correlation)
        assert total.information is not None
        factorization = HessianFactorization(
            Information(total.information.dense - (columns * shares) @ columns.T)
        )
        dispersion = totals.overall[0] / sizes.sum()
        exchange = Exchange(correlation, dispersion, shares, columns, residuals, is_correlated)
        return Derivatives(
            0.0, total.gradient - columns @ (shares * residuals), factorization, exchange
        )  # no likelihood

    scale = independent.identification.column_scales
    if not family.is_count:
        scale = compute_response_scale(independent.identification)
    optimum = maximize_objective(
        compute_derivatives, independent.parameters, build_step_norm(scale), tolerance=1e-8
    )
    return GeeEstimate(
        independent.identification,
        family,
        optimum.parameters,
        optimum.derivatives.factorization,
        optimum.convergence,
        independent.score_scale,
        optimum.derivatives.detail,
    )
