"""Profile-likelihood intervals of a fit, scaled to agree with its kind of standard error.

The threshold on the likelihood root is the Wald interval's half-width in model-based standard errors. That
divides the deviance by the parameter's design effect (Rao and Scott 1984, Ann. Statist. 12:46), which is the
dispersion for se="quasi" and 1 for se="model".
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.covariance.part_scores import build_scorer
from ratefit.errors import RatefitError, suggest_name
from ratefit.model.statistics import compute_statistics
from ratefit.optimization.maximum_likelihood import Estimate
from ratefit.optimization.mixed import MixedEstimate
from ratefit.optimization.newton import ConvergenceError
from ratefit.optimization.profile import ProfileLikelihood
from ratefit.parallel import limit_blas_threads
from ratefit.progress import track_progress
from ratefit.results.distribution import Interval
from ratefit.results.fit.contents import to_written
from ratefit.results.fit.result import FitResult
from ratefit.results.model import Model


def list_profile_terms(model: Model) -> list[str]:
    """List the coefficients, sds and variance parameters, in the order of `Model.layout`."""
    sds = model.scale_names[: model.layout.latent_count]
    return [*model.design_spec.names, *sds, *(spec.name for spec in model.family_type.auxiliary_specs)]


def _list_unprofiled_terms(model: Model) -> list[str]:
    return [
        spec.name
        for term in model.design_spec.latent_terms
        for index, spec in enumerate(term.hyperparameters)
        if term.isolate_parameter(index) is None
    ]


def find_term_indexes(model: Model, terms: Sequence[str] | None) -> list[int]:
    """The name of a term, such as a factor, stands for all its coefficients. None stands for all terms."""
    known, unprofiled = list_profile_terms(model), _list_unprofiled_terms(model)
    if terms is None:
        return [index for index, name in enumerate(known) if name not in unprofiled]
    columns = {term.typed: [known[j] for j in term.columns] for term in model.design_spec.terms}
    terms = [name for term in terms for name in ([term] if term in known else columns.get(term, [term]))]
    for term in terms:
        if term in unprofiled:
            raise RatefitError(f"{term} has no profile. bayes() gives an interval for it.")
        if term not in known:
            raise RatefitError(f"The model has no parameter {term!r}. {suggest_name(str(term), known)}")
    return [known.index(term) for term in terms]


@limit_blas_threads()
@np.errstate(all="ignore")
def compute_profile_limits(fit: FitResult, estimate: Estimate, indexes: Sequence[int]) -> Interval:
    """Profile the parameters at `indexes` of `list_profile_terms`. The other entries are NaN."""
    model, state, layout = fit.model, fit.contents, fit.model.layout
    if fit.options.is_exchangeable:
        raise RatefitError("GEE has no likelihood to profile. Use the default Wald intervals.")
    if model.is_linear:  # the deviance is quadratic
        return fit.coefficients
    rows, wald = to_written(model, state.normal), fit.coefficients
    # A scaled threshold already allows for the variances' uncertainty, and inflating them could reach it.
    # They are then held fixed, so the profile's curvature is that of the bread.
    is_scaled = fit.options.errors.kind != "model"
    covariance = build_scorer(estimate).bread if is_scaled else estimate.model_covariance
    model_variances = np.einsum("jk,jk->j", rows @ covariance, rows)
    thresholds = (wald.upper - wald.estimate) / np.sqrt(model_variances)
    quantile = float(special.ndtri((1 + fit.level) / 2))
    default_threshold = _compute_default_threshold(fit, estimate, quantile, thresholds)
    scales = np.sqrt(state.auxiliary or np.zeros(layout.auxiliary_count))
    estimates = layout.join_blocks(wald.estimate, state.latent_values, scales)

    point = estimate.search_point if isinstance(estimate, MixedEstimate) else scales
    # The bread of a compound family includes alpha.
    is_fixed = is_scaled and (not estimate.family.is_compound or bool(layout.latent_count))
    fixed_scales = dict(enumerate(point.tolist())) if is_fixed else {}
    profile = ProfileLikelihood(
        model.build_problem(state.smoothing), model.family_type, model.encoder.centre, estimate, fixed_scales
    )

    def find_limits(index: int) -> tuple[float, float, float]:
        if index >= layout.coefficient_count:
            if not layout.latent_count and layout.auxiliary_count > 1:
                raise RatefitError("Only a family with one variance parameter has a profile for it.")
            scale, threshold = float(estimates[index]), default_threshold
            if index < layout.latent.stop:
                position = index - layout.latent.start
                threshold = _compute_sd_threshold(estimate, position, quantile, threshold)
                return scale, *profile.find_latent_limits(position, scale, threshold)
            return scale, *profile.find_scale_limits(index - layout.coefficient_count, scale, threshold)
        contrast = model.as_written[index]
        if state.estimable[index]:
            # A smooth's coefficients mean nothing one by one, and a standard error may be zero or missing.
            if any(index in curve.columns for curve in model.curves) or not 0 < thresholds[index] < math.inf:
                return estimates[index], wald.lower[index], wald.upper[index]
            return estimates[index], *profile.find_coefficient_limits(contrast, index, thresholds[index])
        if index in state.aliased:
            return math.nan, math.nan, math.nan
        lower, upper = profile.find_separated_limits(contrast, index, default_threshold)
        return lower + upper, lower, upper  # the infinite limit, or NaN if both are

    columns = np.full((3, layout.dense_count), np.nan)
    for index in track_progress(indexes, "Profiling", len(indexes), " parameters"):
        try:
            columns[:, index] = find_limits(index)
        except ConvergenceError as error:
            raise RatefitError(f"The profile of {list_profile_terms(model)[index]} failed. {error}") from None
    columns[:, layout.auxiliary] **= 2
    return Interval(*columns)


def _compute_default_threshold(
    fit: FitResult, estimate: Estimate, quantile: float, thresholds: Array
) -> float:
    """Compute the threshold for a parameter that has no standard error."""
    kind, spec = fit.options.errors.kind, fit.model.spec
    if kind == "model":
        return quantile
    statistics = compute_statistics(estimate.problem.partitions, estimate.family, estimate.parameters)
    frame = fit.model.require_source("A profile").frame
    is_scale_free = spec.weight_type is None  # as the standard errors are
    weight_scale = frame.summary.weight / frame.summary.row_count if is_scale_free else frame.weight_scale
    threshold = quantile * math.sqrt(statistics.estimate_overdispersion(estimate.residual_df) * weight_scale)
    # The dispersion does not measure dependence between rows, so the coefficients' design effects are used.
    has_design_effect = (
        spec.clusters or spec.is_survey or (spec.time and kind == "auto") or kind in ("quasi", "HAC")
    )
    if (has_design_effect or (spec.weights and spec.weight_type is None)) and np.isfinite(thresholds).any():
        return max(threshold, float(np.median(thresholds[np.isfinite(thresholds)])))
    return threshold


def _compute_sd_threshold(estimate: Estimate, index: int, quantile: float, scaled: float) -> float:
    """Scale by the dispersion only the share of a group's variance that is sampling noise, Q / (W + Q)."""
    block, latent = estimate.factorization.block, estimate.problem.latent
    assert block is not None and block.precision is not None and latent is not None
    share = (latent.sum_by_term(block.precision.diagonal / block.diagonal) / latent.level_counts)[
        latent.find_term_index(index)
    ]
    return math.sqrt(quantile**2 + share * (scaled**2 - quantile**2))
