"""Findings for coefficients that have no estimate: collinear ones, and those that diverge."""

import math
from collections.abc import Iterator

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import format_count, format_list
from ratefit.families import CountFamily
from ratefit.findings import Finding
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate
from ratefit.postestimation.fit_distribution import find_moved_coefficients
from ratefit.results.fit.normal import NormalApproximation
from ratefit.results.model import Model

_MOST_BOUNDED = 5
_KEPT_ROWS = 2_000  # of a partition's separated rows, for a bound


def check_collinearity(model: Model, estimate: Estimate) -> Iterator[Finding]:
    names = model.design_spec.names
    for column, null in estimate.identification.aliased.items():
        others = [
            names[j]
            for j in np.flatnonzero(find_moved_coefficients(model, estimate, null[:, None]))
            if j != column
        ]
        if np.abs(null[len(names) :]).max(initial=0) > 1:
            others.append("the absorbed effects")
        cause = f"is determined by {format_list(others)}" if others else "is zero in every row"
        if curve := next((curve for curve in model.curves if column in curve.columns), None):
            message = f"A straight line in {curve.name} {cause}, so it is left out of that term."
            yield Finding("collinear", message, "The fitted rates are the same, and its test is of the rest.")
            continue
        yield Finding(
            "collinear",
            f"{names[column]} {cause}, so it has no estimate.",
            "The other coefficients are those of the model without it. Drop it, or one that it depends on.",
        )


def check_separation(
    model: Model,
    estimate: Estimate,
    distribution: NormalApproximation,
    dispersion: float | None,
    level: float,
) -> Iterator[Finding]:
    """With dispersion=None, bounds assume the family's variance and read weights as frequencies."""
    identified, names = estimate.identification, model.design_spec.names
    if not identified.separated or identified.diverging is None:
        return
    moves = find_moved_coefficients(model, estimate, identified.diverging)
    affected = np.flatnonzero(moves.any(axis=1))
    terms = [term.typed for term in model.design_spec.terms if term.parts and moves[term.columns].any()]
    message = (
        f"{format_list(terms) or 'The absorbed effects'} can send the rate to zero in "
        f"{format_count(identified.separated, 'row')} without events (separation)"
    )
    message += (
        f", so there is no estimate for {format_list([names[j] for j in affected])}."
        if len(affected)
        else "."
    )
    if bounds := list(
        _iterate_bounds(model, estimate, distribution, moves.sum(axis=1) == 1, dispersion, level)
    ):
        message += f" One-sided {100 * level:g}% bounds: {format_list(bounds)}."
    yield Finding(
        "separation",
        message,
        "The other estimates are their limits. If the reference level is empty, choose another with "
        "factor(x, ref=); otherwise merge levels, or use bayes(), whose priors keep every ratio finite. "
        'For two groups, rate_ratios(interval="exact") gives exact limits.',
    )


def _iterate_bounds(
    model: Model,
    estimate: Estimate,
    distribution: NormalApproximation,
    boundable: Array,
    dispersion: float | None,
    level: float,
) -> Iterator[str]:
    """Yield a one-sided limit for each separating direction, from the probability of no events."""
    identified, family, width = estimate.identification, estimate.family, len(model.design_spec.names)
    directions, prepare, parameters = identified.directions, identified.prepare, estimate.parameters
    diverging = identified.diverging
    if directions is None or diverging is None or prepare is None or not isinstance(family, CountFamily):
        return
    shown = min(directions.shape[1], _MOST_BOUNDED)

    def sample_separated_rows(rows: EncodedPartition) -> tuple[tuple[list[Array], Array], ...]:
        working = prepare(rows)
        at = np.flatnonzero(~working.is_active)
        at, share = at[:: len(at) // _KEPT_ROWS + 1], len(at) // _KEPT_ROWS + 1.0
        slopes, working = rows.select_rows(at).multiply_coefficients(directions.T), working.select_rows(at)
        eta = working.multiply_coefficients(parameters) + working.log_exposure
        # Rows that another coefficient could also lower say nothing about this one.
        alone = (slopes < -1) & (
            (np.abs(rows.select_rows(at).multiply_coefficients(diverging.T)) > 1).sum(axis=0) == 1
        )
        counted = np.full(len(at), share)
        has_scale = dispersion is None or rows.weight_type in ("frequency", "precision")
        columns = np.array([eta, working.apply_weights(counted) if has_scale else counted])
        return tuple(
            (
                [np.vstack([columns[:, own], slope[own]])],
                working.design.multiply_transposed(own * np.exp(eta) * columns[1]),
            )
            for own, slope in zip(alone[:shown], slopes, strict=False)
        )

    written = model.as_written @ (
        distribution.mean if distribution.basis is None else distribution.basis @ distribution.mean
    )
    for direction, (pieces, gradient) in zip(
        directions.T,
        model.require_source("A bound").partitions.map_reduce(sample_separated_rows),
        strict=False,
    ):
        eta, weights, slopes = np.hstack(pieces)
        if not len(eta):
            continue
        # The expected count is itself uncertain. For two groups this gives the exact conditional bound.
        variance = max(gradient @ distribution.covariance @ gradient / (np.exp(eta) @ weights) ** 2, 1e-12)
        surprise = math.expm1(min(-math.log1p(-level) * (dispersion or 1) * variance, 50)) / variance
        low, high = -700 / -slopes.min(), 700 / -slopes.max()
        for _ in range(100):
            middle = (low + high) / 2
            with np.errstate(over="ignore"):
                is_surprising = (
                    -family.compute_log_zero_probability(np.exp(eta + middle * slopes)) @ weights > surprise
                )
            low, high = (middle, high) if is_surprising else (low, middle)
        steps = model.as_written @ direction[:width]
        for j in np.flatnonzero(
            find_moved_coefficients(model, estimate, direction[:, None])[:, 0] & boundable
        ):
            yield _format_bound(
                model, int(j), written[j] + low * steps[j], "below" if steps[j] < 0 else "above"
            )


def _format_bound(model: Model, column: int, coefficient: float, side: str) -> str:
    name = model.design_spec.names[column]
    if not 1e-2 < abs(coefficient) < 50:  # a ratio that would print as 1, or as 0
        return f"the coefficient {name} is {side} {coefficient:.3g}"
    what = f"the ratio for {name}" if model.spec.formula.intercept else f"the rate or ratio for {name}"
    if model.design_spec.has_intercept and column == 0:
        what = "the baseline rate"
    return f"{what} is {side} {math.exp(coefficient):.3g}"
