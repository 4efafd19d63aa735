"""Findings on the count distribution, which `fit` and `bayes` share."""

import math
from collections.abc import Iterator

from ratefit.families import FAMILIES
from ratefit.findings import Finding
from ratefit.model.dispersion import MIN_REPORTED_DISPERSION
from ratefit.model.statistics import Statistics
from ratefit.results.model import Model

# Excess zeros must pass all three limits.
_MIN_ZERO_Z_SCORE, _MIN_ZERO_EXCESS_FRACTION, _MIN_EXCESS_ZERO_COUNT = 3, 0.1, 2


def find_row_level_grouping(model: Model) -> str | None:
    """Find a grouping with an independent effect for each row. Its sd absorbs any overdispersion."""
    levels = model.require_source("A check").frame.levels
    for grouping, term in zip(model.spec.formula.random, model.design_spec.latent_terms, strict=True):
        is_independent = term.has_independent_part and not (term.spec.columns or term.spec.predictor)
        if is_independent and len(levels[grouping.name]) == model.totals.observation_count:
            return grouping.name
    return None


def estimate_overdispersion(model: Model, statistics: Statistics, residual_df: float) -> float:
    """Return the ratio of the counts' variance to the family's, or 1 if it is not significantly larger.

    The cells of a table that states their variance differ by omitted covariates, which is no dispersion.
    """
    stated_dispersion = model.require_source("A check").frame.stated_dispersion
    if stated_dispersion is None:
        return 1.0 if find_row_level_grouping(model) else statistics.estimate_overdispersion(residual_df)
    is_reported = model.family_type.is_equidispersed and stated_dispersion >= MIN_REPORTED_DISPERSION
    return stated_dispersion if is_reported else 1.0


def report_overdispersion(model: Model, dispersion: float, remedy: str) -> Finding:
    if model.spec.weights is not None and model.spec.weight_type is None:
        remedy += " This check ignores weights without a weight_type=."
    message = f"The counts vary {dispersion:,.1f} times as much as a {model.family_type.label} model implies."
    return Finding("overdispersion", message, remedy)


def has_fractional_counts(model: Model, statistics: Statistics) -> bool:
    if model.spec.weight_type == "precision" and statistics.counts is not None:
        return statistics.counts.fractional_row_count > 0
    return model.require_source("A check").frame.summary.parts_not_whole > 0


def check_zeros(model: Model, statistics: Statistics) -> Iterator[Finding]:
    if statistics.counts is None or has_fractional_counts(model, statistics):
        return
    scale = model.require_source("A check").frame.weight_scale
    zeros = statistics.counts.zeros
    observed, expected, sd = zeros.observed / scale, zeros.expected / scale, math.sqrt(zeros.variance) / scale
    if observed - expected > max(
        _MIN_ZERO_Z_SCORE * sd, _MIN_ZERO_EXCESS_FRACTION * expected, _MIN_EXCESS_ZERO_COUNT
    ):
        weighted = " (weighted)" * (model.spec.weight_type == "sampling")
        yield Finding(
            "excess_zeros",
            f"{observed:,.0f} rows{weighted} have no events, where the model expects {expected:,.0f}.",
            _suggest_zero_model(model),
        )


def has_fixed_dispersion(model: Model) -> bool:
    """Whether the count part has no variance parameter, whatever the model of the zeros."""
    return FAMILIES[model.family].is_equidispersed


def _suggest_zero_model(model: Model) -> str:
    text = 'Overdispersion also causes that: try family="negbin". ' * has_fixed_dispersion(model)
    if not model.family_type.has_log_linear_mean:
        return f"{text}The formula for the zeros may lack a term."
    absorbed = ", with factor() in place of the absorbed effects" * bool(model.spec.formula.absorbed)
    return (
        f'{text}If some rows were never at risk, try zero_inflation="~ 1"; if the first event differs from '
        f'later ones, hurdle="~ 1"{absorbed}. compare() ranks the results.'
    )
