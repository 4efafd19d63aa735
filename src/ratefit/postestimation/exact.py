"""Exact conditional limits for the ratio of two Poisson rates."""

from collections.abc import Sequence

import numpy as np

from ratefit.arrays import Array
from ratefit.epidemiology.poisson_limits import compute_ratio_limits
from ratefit.errors import RatefitError
from ratefit.findings import Finding
from ratefit.model.family_choice import list_compound_options
from ratefit.postestimation.prediction_checks import warn_caller
from ratefit.results.distribution import Interval
from ratefit.results.model import Model

_ROUNDING_TOLERANCE = 1e-12  # relative to all the events


def compute_exact_coefficients(model: Model, findings: Sequence[Finding], level: float) -> Interval:
    """Compare each level with the reference, on the log scale. The intercept's entries are NaN.

    Given their sum, the events of one group are binomial with odds ratio * exposure / reference_exposure.
    The limits are Clopper and Pearson's for that binomial, as in R's `poisson.test`.
    """
    _check_model(model)
    events, exposure = _sum_by_level(model)
    if any(finding.code == "overdispersion" for finding in findings):
        finding = Finding(
            "exact_overdispersion",
            'The counts are overdispersed, and interval="exact" assumes that they are Poisson.',
            "Its limits are too narrow unless the rows are strata of one population.",
        )
        warn_caller(finding)
    sums = np.array([events / exposure, events / exposure**2, 1 / exposure])
    with np.errstate(divide="ignore"):
        columns = np.log(compute_ratio_limits(sums, sums[:, :1], level))
    columns[:, 0] = np.nan
    return Interval(*columns)


def _check_model(model: Model) -> None:
    spec, design_spec = model.spec, model.design_spec
    if options := list_compound_options(spec):
        raise RatefitError(
            f'interval="exact" is for Poisson counts, and cannot be combined with {options[0]}.'
        )
    if not model.family_type.is_equidispersed:
        raise RatefitError(f'interval="exact" needs family="poisson", not {model.family!r}.')
    if spec.clusters or spec.time or spec.is_survey or spec.formula.groupings:
        raise RatefitError(
            'interval="exact" assumes independent counts, so it takes no clusters, survey design, groups '
            "or time=."
        )
    if spec.weights is not None and spec.weight_type not in ("frequency", "precision"):
        raise RatefitError('interval="exact" takes weights only with weight_type="frequency" or "precision".')
    variables = spec.formula.variables
    is_one_factor = len(variables) == len(spec.formula.terms) == 1 and design_spec.has_intercept
    if is_one_factor and design_spec.transforms[0].levels is None:
        column = variables[0].column
        is_one_factor = bool(
            column and not variables[0].function and model.predictor_summaries[column].levels
        )
    if not is_one_factor:
        raise RatefitError(
            'interval="exact" compares groups without adjustment. It needs an intercept and one factor or '
            f'0/1 column, as in "cases ~ factor(arm)", not {spec.formula.text!r}.'
        )


def _sum_by_level(model: Model) -> tuple[Array, Array]:
    """Return events and exposure, reference first. X'y and X't are stored in the fingerprint."""
    totals = model.fingerprint.column_sums.values
    totals = totals + np.outer(totals[:, 0], model.encoder.centre)
    totals[:, 0] -= totals[:, 1:].sum(axis=1)
    events, exposure = totals
    if (np.abs(events - events.round()) > _ROUNDING_TOLERANCE * (1 + events.sum())).any():
        raise RatefitError('interval="exact" needs a whole number of events in each group.')
    if (exposure <= _ROUNDING_TOLERANCE * exposure.sum()).any():
        raise RatefitError('interval="exact" needs two groups with exposure, and there is only one.')
    return np.abs(events.round()), exposure
