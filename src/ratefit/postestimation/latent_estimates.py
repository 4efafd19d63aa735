"""Convert a mixed model's estimate to what its result keeps of the latent terms."""

from ratefit.arrays import Array
from ratefit.latent.base import LatentTerm, compute_jacobian
from ratefit.linalg.cross_tables import merge_entries
from ratefit.linalg.information import Precision
from ratefit.linalg.sparse_block import list_cross_entries
from ratefit.optimization.effect_variances import compute_effect_errors
from ratefit.optimization.mixed import MixedEstimate
from ratefit.results.fit.random_effects import RandomEffects, TermEstimate


def build_random_effects(estimate: MixedEstimate, dispersions: Array | float) -> RandomEffects:
    variances, covariances = compute_effect_errors(estimate, dispersions)
    point, spans = estimate.search_point, estimate.latent.parameter_slices
    terms = zip(
        estimate.space.split_point(point), spans, estimate.space.find_vanished_terms(point), strict=True
    )
    estimates = [
        _estimate_term(*arguments, estimate.search_covariance[span, span], is_zero, within)
        for (arguments, span, is_zero), within in zip(terms, covariances, strict=True)
    ]
    return RandomEffects(tuple(estimates), estimate.problem.level_counts, variances, _build_joint(estimate))


def _estimate_term(
    term: LatentTerm, point: Array, min_sd: float, covariance: Array, is_zero: bool, within: Array
) -> TermEstimate:
    """Apply the delta method to the search coordinates `point`, whose covariance is `covariance`."""

    def compute_level_covariance(shifted: Array) -> Array:
        return term.compute_level_covariance(term.from_search_point(shifted, min_sd)) * (not is_zero)

    reported = compute_jacobian(lambda x: term.constrain_parameters(term.from_search_point(x, min_sd)), point)
    entries = compute_jacobian(compute_level_covariance, point).reshape(len(point), -1)
    variances = (covariance @ reported * reported).sum(axis=0) * (not is_zero)
    if len(point) == 1:
        return TermEstimate.from_sd(
            float(term.report_search_point(point, min_sd)[0]), variances, len(term.levels)
        )
    return TermEstimate(variances, compute_level_covariance(point), entries.T @ covariance @ entries, within)


def _build_joint(estimate: MixedEstimate) -> Precision | None:
    """Build H, unless each level's effects are independent of all others."""
    (first, *others), block = estimate.latent.terms, estimate.factorization.block
    assert block is not None
    if not (others or first.couples_levels):
        return None
    cross = list_cross_entries(estimate.factorization.information, estimate.problem.level_counts)
    entries = merge_entries([estimate.precision.lower_entries, cross])[0]
    return Precision(block.diagonal, entries, estimate.precision.constraints)
