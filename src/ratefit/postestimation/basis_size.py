"""The finding that a smooth's k is too small: a score test against a step function with finer steps.

With Z the indicators of bins between the knots and r the rows' scores, Z'r has the covariance
phi (Z'WZ - Z'WX V X'WZ) if the curve is a draw from its prior, where V = (H + S)⁻¹.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.covariance.kinds import CovarianceEstimator
from ratefit.covariance.part_scores import PartScorer, build_scorer
from ratefit.covariance.scores import Scorer, scale_to_observation
from ratefit.findings import Finding
from ratefit.formula.chunk import Chunk
from ratefit.formula.design_spec import DesignSpec, compute_level_codes
from ratefit.formula.smooth_curves import Curve
from ratefit.linalg.design import Design
from ratefit.model.partition import EncodedPartition
from ratefit.results.model import Model
lazy from ratefit.covariance.smoothing import SmoothCovarianceEstimator
lazy from ratefit.formula.smooth_basis import evaluate_coordinates

BASIS_TEST_LEVEL = 0.001  # for each curve, so that a false finding is rare in a model with many
_BINS_PER_INTERVAL = {1: 3, 2: 2}  # by the number of margins
_MIN_UNFITTED_SHARE = 0.5  # of a direction's information, for it to count as outside the basis


def check_basis_sizes(model: Model, estimator: CovarianceEstimator) -> Iterator[Finding]:
    if not isinstance(estimator, SmoothCovarianceEstimator):
        return
    estimate, encoder, curves, is_linear = estimator.estimate, model.encoder, model.curves, model.is_linear
    scorer, prepare = build_scorer(estimate), estimate.identification.prepare
    first_curves = {curve.term: curve for curve in reversed(curves)}

    def sum_bins(chunk: Chunk) -> dict[str, Array]:
        rows = encoder.encode_rows(chunk, {}, is_linear)
        rows, sums = rows if prepare is None else prepare(rows), {}
        for term, curve in first_curves.items():
            codes, bin_count, multiplier = _assign_bins(encoder.design_spec, curve, chunk)
            residual, weight, design, factors = _differentiate_predictor(scorer, rows, term.predictor)
            residual = residual * multiplier
            terms = residual, scale_to_observation(rows, residual**2), weight * multiplier**2
            totals = [np.bincount(codes, values, bin_count) for values in terms]
            sums[term.name] = np.vstack(
                [*totals, design.sum_by_group(codes, bin_count, factors * multiplier)]
            )
        return sums

    sums = model.require_frame("A check").chunks.map_reduce(sum_bins)
    unit_df = min([estimate.residual_df, *(count - 1 for count in estimator.cluster_counts[:2])])
    for curve, dispersion in zip(curves, estimator.block_dispersions, strict=True):
        siblings = [other.name for other in curves if other.term == curve.term]
        totals = np.split(sums[curve.term.name], len(siblings), axis=1)[siblings.index(curve.name)]
        statistic, df = _compute_score_statistic(totals, scorer.bread, dispersion)
        if df and (p := special.fdtrc(df, unit_df, statistic / df)) < BASIS_TEST_LEVEL:
            knot_count = max(len(margin.knots) for margin in curve.basis.margins)
            yield Finding(
                "small_basis",
                f"The residuals follow a pattern that {curve.name} cannot fit with k={knot_count} "
                f"(p {'< 1e-10' if p < 1e-10 else f'= {p:.1g}'}), so its band may miss the true curve.",
                f"Refit with k={2 * knot_count}. If the pattern stays, look for a step or a missing term.",
            )


def _differentiate_predictor(
    scorer: Scorer, rows: EncodedPartition, index: int
) -> tuple[Array, Array, Design, Array]:
    """Return the rows' score and information in a predictor, and its cross information as scaled rows."""
    if not isinstance(scorer, PartScorer):
        scores = scorer(rows)
        return scores.residual, scores.weight, scores.design, scores.weight
    design, residuals, information, _ = scorer.differentiate_rows(rows)
    return (
        residuals[index],
        information[index, index],
        design.scale_rows(information[index]),
        np.ones(rows.row_count),
    )


def _assign_bins(design_spec: DesignSpec, curve: Curve, chunk: Chunk) -> tuple[Array, int, Array | float]:
    """Return each row's bin among those of all the term's curves, their number, and any numeric `by`."""
    variables, (own, *by) = design_spec.spec.formula.variables, curve.term.parts
    codes: Array = np.zeros(chunk.row_count, np.intp)
    multiplier: Array | float = 1.0
    bin_count, smooth = 1, variables[own.variable].smooth
    assert smooth is not None
    for part in by:
        variable, state = variables[part.variable], design_spec.transforms[part.variable]
        if state.levels is None:
            multiplier = chunk.evaluate_node(variable.argument)
        else:
            codes += compute_level_codes(variable, state.points, state.levels, chunk)
            bin_count = len(state.levels)
    steps = _BINS_PER_INTERVAL[len(curve.basis.margins)]
    for margin, x in zip(curve.basis.margins, evaluate_coordinates(smooth, chunk), strict=True):
        (intervals, positions), count = margin.locate_values(x), steps * (len(margin.knots) - 1)
        codes = codes * count + intervals * steps + (positions * steps).astype(np.intp).clip(0, steps - 1)
        bin_count *= count
    return codes, bin_count, multiplier


def _compute_score_statistic(totals: Array, bread: Array, dispersion: float) -> tuple[float, int]:
    """A bin's dispersion is the larger of the curve's and its own, since rows may vary unequally."""
    totals = totals[:, totals[2] > 0]
    (scores, squares, information), cross = totals[:3], totals[3:] / np.sqrt(totals[2])
    shares, vectors = np.linalg.eigh(np.eye(len(scores)) - cross.T @ bread @ cross)
    projections = (scores / np.sqrt(np.maximum(dispersion * information, squares))) @ vectors
    is_unfitted = shares > _MIN_UNFITTED_SHARE
    return float((projections[is_unfitted] ** 2 / shares[is_unfitted]).sum()), int(is_unfitted.sum())
