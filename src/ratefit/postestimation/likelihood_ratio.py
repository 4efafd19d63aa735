"""Likelihood-ratio tests, given only where their reference distribution holds."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ratefit.errors import RatefitError, format_list
from ratefit.families import PARTS
from ratefit.families.compound import DISPERSION_PART
from ratefit.optimization.mixed import supports_quadrature
from ratefit.postestimation.log_densities import compute_log_likelihoods, parse_points
from ratefit.postestimation.nesting import PURPOSE, find_nesting
from ratefit.results.fit.contents import to_written
from ratefit.results.fit.result import FitResult

_WALD_REMEDY = "test() gives a Wald test with the fit's own errors."


class LikelihoodRatio(NamedTuple):
    statistic: float
    df: float
    p: float
    remark: str = ""


def compute_likelihood_ratio(first: FitResult, second: FitResult) -> LikelihoodRatio:
    """For fits of the same outcome on the same rows, in either order. Raises if there is no valid test."""
    small, large = sorted((first, second), key=_count_parameters)
    _reject_working_likelihood(small, large)
    bounded, changed_parts = find_nesting(small.model, large.model)
    df = _count_parameters(large) - _count_parameters(small) - len(bounded)
    if not (df or bounded):
        raise RatefitError("They are the same model.")
    if len(bounded) > 1:
        raise RatefitError(
            f"They differ by more than one parameter that can be 0: {format_list(bounded)}. "
            "Add them one at a time."
        )
    codes = {finding.code for finding in small.findings} if changed_parts else set()
    for part in (PARTS[name] for name in changed_parts):
        if part.boundary_code in codes and _count_columns(small, part.name) < _count_columns(
            large, part.name
        ):
            raise RatefitError(
                f"In the smaller model {part.quantity} is 0, where the terms of {part.option}= have no "
                "meaning. Use AIC."
            )
    # In a test of alpha alone, overdispersion of any form is the alternative.
    if (df or bounded != [DISPERSION_PART.quantity]) and is_overdispersed(large):
        raise RatefitError(f"The counts are overdispersed, so p would be too small. {_WALD_REMEDY}")
    node_count = max(fit.quadrature or 1 for fit in (small, large))
    statistic = 2 * (_compute_maximum(large, node_count) - _compute_maximum(small, node_count))
    statistic = statistic if statistic > 1e-8 else 0.0
    if large.model.is_linear:
        f = np.expm1(statistic / large.nobs) * large.residual_df / df
        return LikelihoodRatio(
            statistic, df, special.fdtrc(df, large.residual_df, f), "p is from the exact F test."
        )
    if not bounded:
        return LikelihoodRatio(statistic, df, _compute_tail_probability(df, statistic))
    remark = (
        f"As {bounded[0]} is on its boundary in the smaller model, p is from an equal mixture of χ² on {df} "
        f"and {df + 1} df."
    )
    return LikelihoodRatio(
        statistic,
        df + 1,
        (_compute_tail_probability(df, statistic) + _compute_tail_probability(df + 1, statistic)) / 2,
        remark,
    )


def _compute_maximum(fit: FitResult, node_count: int) -> float:
    """Integrate with `node_count` nodes, since the error of one integration rule cancels in a ratio."""
    model = fit.model
    if fit.quadrature in (None, node_count) or not supports_quadrature(model.build_problem()):
        return fit.loglik
    if fit.contents.separated_signatures.size or (
        model.spec.is_compound and not fit.contents.estimable.all()
    ):  # its maximum is at no finite coefficients
        raise RatefitError(f"They were integrated by different rules. Fit both with quadrature={node_count}.")
    scales = [
        *fit.contents.latent_values,
        *np.sqrt(fit.contents.auxiliary or np.zeros(model.layout.auxiliary_count)),
    ]
    coefficients = to_written(model, fit.contents.normal) @ fit.contents.normal.mean
    values = dict(zip([*model.design_spec.names, *model.scale_names], [*coefficients, *scales], strict=True))
    return float(compute_log_likelihoods(model, parse_points(model, values), node_count)[0])


def is_overdispersed(fit: FitResult) -> bool:
    return any(finding.code == "overdispersion" for finding in fit.findings)


def _compute_tail_probability(df: int, statistic: float) -> float:
    return float(special.chdtrc(df, statistic)) if df else float(statistic == 0)


def _count_parameters(fit: FitResult) -> int:
    """An infinite coefficient still counts, as in R: the smaller model holds it at zero."""
    return fit.model.layout.dense_count - len(fit.contents.aliased)


def _count_columns(fit: FitResult, part_name: str) -> int:
    """Count the coefficients of a part. A constant alpha is one."""
    names = [None, *(part.name for part in fit.model.spec.formula.parts)]
    return sum(len(t.columns) for t in fit.model.design_spec.terms if names[t.predictor] == part_name) or 1


def _reject_working_likelihood(small: FitResult, large: FitResult) -> None:
    """The ratio of working likelihoods has no known distribution."""
    for fit in (small, large):
        fit.model.require_source(PURPOSE)
        spec, kind = fit.model.spec, fit.options.errors.kind
        if fit.model.curves:
            reason = "The smoothness is estimated, so the ratio has no chi-squared distribution."
        elif spec.clusters or kind == "HAC" or (spec.time and kind == "auto" and not spec.formula.random):
            reason = "The likelihood takes the rows to be independent, and the errors do not."
        elif spec.is_survey or spec.weight_type == "sampling":
            reason = "The likelihood ignores the sampling design."
        elif fit.model.is_linear:
            reason = 'The likelihood assumes a constant variance, as only se="model" does.' * (
                kind != "model"
            )
        elif spec.weights is not None and spec.weight_type != "frequency":
            reason = "With weights that are not frequencies, the likelihood need not be that of the data."
        elif fit.model.totals.is_risk or not fit.get_fitted_values(PURPOSE).has_counts:
            reason = "The outcome is not a count, so the likelihood is not that of the data."
        else:
            reason = ""
        if reason:
            raise RatefitError(f"{reason} {_WALD_REMEDY}")
