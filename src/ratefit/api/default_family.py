"""The default family of `bayes`: a negative binomial, whose dispersion follows the data.

It is Poisson if they cannot identify a dispersion, and has a formula for alpha if they show that it varies.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ratefit.api.fitting import compute_estimate
from ratefit.covariance.kinds import CovarianceOptions
from ratefit.errors import RatefitError
from ratefit.findings import Finding
from ratefit.formula.parts import add_parts, get_part_texts
from ratefit.lazy import replace_fields
from ratefit.model.dispersion import MIN_REPORTED_DISPERSION
from ratefit.model.identification import identify_parameters
from ratefit.model.statistics import compute_statistics
from ratefit.postestimation.distribution_findings import estimate_overdispersion, find_row_level_grouping
from ratefit.postestimation.unequal_dispersion import find_dispersion_terms
from ratefit.results.bayes.draws import Draws
from ratefit.results.fit.options import Options
from ratefit.results.model import Model

DISPERSION_PARAMETER = "cv"
# A larger level raises coverage where the dispersions differ moderately, and changes more correct models.
_DISPERSION_TEST_LEVEL = 0.05


def has_dispersion_prior(priors: Mapping[Any, object]) -> bool:
    return any(DISPERSION_PARAMETER in (key if isinstance(key, tuple) else (key,)) for key in priors)


def find_poisson_default(model: Model, priors: Mapping[Any, object]) -> Finding | None:
    """Return a finding that says why the family is Poisson, or None to keep the negative binomial.

    The posterior of an unidentified cv is its default prior, which would then set the intervals' width.
    """
    if has_dispersion_prior(priors) or model.spec.is_compound:
        return None
    if not (reason := _describe_unidentified_dispersion(model)):
        return None
    return Finding(
        "poisson_default",
        f"The family is Poisson, because {reason}.",
        f'To allow for overdispersion known from other data, give a prior for "{DISPERSION_PARAMETER}".',
    )


def find_dispersion_default(model: Model, draws: Draws) -> tuple[Model, Finding] | None:
    """Return the model with a formula for alpha, and a finding that says why, or None to keep one alpha.

    `draws` are from the posterior with one alpha.
    """
    terms = find_dispersion_terms(model, draws.median_family, draws.mean_parameters, _DISPERSION_TEST_LEVEL)
    if terms is None:
        return None
    formula, frame = model.spec.formula, model.require_frame("Sampling")
    texts = get_part_texts(formula) | {"dispersion": f"~ {terms.text}"}
    frame = replace(frame, spec=replace(model.spec, formula=add_parts(formula, texts)))
    extended = Model.from_frame(frame, model.family, model.require_source("Sampling").data)
    p = "< 0.001" if terms.p < 0.001 else f"= {terms.p:.3f}"
    finding = Finding(
        "dispersion_default",
        f"The dispersion depends on {terms.text} (score test, p {p}), so the model has {terms.argument} in "
        f"place of one {DISPERSION_PARAMETER}.",
        'family="negbin" keeps one dispersion for all rows.',
    )
    return replace_fields(extended, display=model.display, input_paths=model.input_paths), finding


def _describe_unidentified_dispersion(model: Model) -> str:
    frame = model.require_source("Sampling").frame
    if (dispersion := frame.stated_dispersion) is not None:
        if dispersion >= MIN_REPORTED_DISPERSION:
            raise RatefitError(
                f"The column {model.spec.variance_column} states {dispersion:.2g} times the Poisson "
                "variance, which no likelihood of the table's cells describes. Use fit(), or bayes() on the "
                "people's rows. To ignore that column, set family=."
            )
        return f"the column {model.spec.variance_column} states that the counts have Poisson variance"
    if not frame.summary.parts_not_binary:
        return "no row has more than one event, so the data cannot identify a dispersion"
    if grouping := find_row_level_grouping(model):
        return f"each row has its own intercept in {grouping}, whose sd is the dispersion"
    if _is_saturated(model):
        return "the coefficients fit every row exactly, so the data cannot identify a dispersion"
    if model.spec.weight_type == "precision" and frame.summary.non_unit_weight_count:
        _reject_overdispersion(replace_fields(model, family="poisson"))
        return "precision weights do not identify a dispersion, and the counts show none"
    return ""


def _reject_overdispersion(model: Model) -> None:
    """A weighted negative binomial likelihood treats a mean of w counts as one count, and understates cv."""
    estimate = compute_estimate(model, Options(CovarianceOptions("model")))
    statistics = compute_statistics(estimate.problem.partitions, estimate.family, estimate.parameters)
    if (dispersion := estimate_overdispersion(model, statistics, estimate.residual_df)) > 1:
        raise RatefitError(
            f'The counts have {dispersion:,.1f} times the Poisson variance, so with weight_type="precision" '
            f"a posterior would be too narrow. Model the outcome times {model.spec.weights!r}, with "
            f"exposure={model.spec.weights!r} in place of weights=, or use fit(). To accept a weighted "
            "likelihood, set family=."
        )


@np.errstate(all="ignore")
def _is_saturated(model: Model) -> bool:
    """Test for zero residual degrees of freedom, after collinear columns and separated rows."""
    problem = model.build_problem(tuple(np.ones(len(curve.basis.margins)) for curve in model.curves))
    penalized_count = sum(curve.is_penalized.sum() for curve in model.curves)  # these fit no row exactly
    event_rows = problem.partitions.map_reduce(lambda rows: rows.count_observations(rows.y > 0))
    if event_rows > problem.column_count - penalized_count:
        return False
    problem = identify_parameters(problem, model.encoder.centre, absorbed=False).problem
    return (
        problem.partitions.map_reduce(lambda rows: rows.count_observations(rows.is_active))
        <= problem.column_count - penalized_count
    )
