"""Estimate a model with smooth terms: choose their smoothness under the fit's own kind of errors."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ratefit.arrays import Array
from ratefit.covariance.kinds import CovarianceOptions
from ratefit.model.identification import identify_parameters
from ratefit.model.problem import Problem
from ratefit.optimization.maximum_likelihood import Estimate
from ratefit.optimization.newton import ConvergenceError
from ratefit.results.model import Model
lazy from ratefit.covariance.smoothing import SmoothCovarianceEstimator
lazy from ratefit.latent.penalty import Penalty
lazy from ratefit.optimization.smoothness import (
    QuadraticModel,
    approach_smoothness,
    can_continue,
    continue_fit,
    select_smoothness,
)
lazy from ratefit.results.curves import CurveEstimate

_MIN_APPROACHED_ROWS = 100_000


def estimate_smooth_model(
    model: Model,
    estimate_problem: Callable[[Problem], Estimate],
    errors: CovarianceOptions,
    smoothing: tuple[Array, ...] = (),
) -> Estimate:
    """`estimate_problem` fits at a fixed penalty. `smoothing` fixes the smoothing parameters, if given."""
    frame = model.require_source("Fitting").frame
    # Resampling at every iteration would be slow, and the default errors estimate the same variance.
    errors = CovarianceOptions() if errors.kind == "bootstrap" else errors

    def refit_estimate(estimate: Estimate, penalty: Penalty) -> Estimate:
        if can_continue(estimate, model.family_type):
            return continue_fit(estimate, penalty)
        return estimate_problem(model.build_problem(penalty.smoothing))

    def compute_dispersions(estimate: Estimate) -> Array:
        return SmoothCovarianceEstimator(estimate, errors, frame, model.totals.is_risk).block_dispersions

    if smoothing:
        return estimate_problem(model.build_problem(smoothing))
    # The start is flexible, so that the first dispersion does not count a curve's shape as noise.
    smoothing = tuple(np.full(len(curve.basis.margins), frame.weight_scale) for curve in model.curves)
    problem = model.build_problem(smoothing)
    initial = None
    is_plain = not (model.is_linear or model.family_type.is_compound or problem.level_counts)
    if is_plain and problem.row_count >= _MIN_APPROACHED_ROWS:
        with suppress(ConvergenceError):
            if approached := _approximate_estimate(model, problem, estimate_problem, errors):
                assert approached.problem.penalty is not None
                initial = refit_estimate(approached, approached.problem.penalty)
    cluster_counts = [len(frame.levels[clustering.name]) for clustering in frame.spec.clusterings]
    unit_count = min(cluster_counts, default=frame.observation_count)
    return select_smoothness(
        initial or estimate_problem(problem), refit_estimate, compute_dispersions, unit_count, bool(initial)
    )


def _approximate_estimate(
    model: Model, problem: Problem, estimate_problem: Callable[[Problem], Estimate], errors: CovarianceOptions
) -> Estimate | None:
    """Return None unless a subsample determines every coefficient."""
    identified = identify_parameters(problem, model.encoder.centre)
    if identified.subsample is None:
        return None
    subsample = estimate_problem(identified.subsample)
    if subsample.identification.basis is not None:
        return None
    return approach_smoothness(
        identified, subsample, 1.0 if errors.kind == "model" else subsample.score_scale
    )


def summarize_curves(model: Model, estimate: Estimate) -> tuple[CurveEstimate, ...]:
    if (penalty := estimate.problem.penalty) is None:
        return ()
    count = penalty.column_count
    covariance = QuadraticModel.from_estimate(estimate).compute_covariance(penalty)[:count, :count]
    if (basis := estimate.identification.basis) is not None:
        basis = basis[: model.layout.coefficient_count]
        covariance = basis @ covariance @ basis.T
    pairs = zip(model.curves, penalty.smoothing, strict=True)
    return tuple(CurveEstimate.from_covariance(curve, smoothing, covariance) for curve, smoothing in pairs)
