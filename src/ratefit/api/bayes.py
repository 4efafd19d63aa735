"""Bayesian rate regression."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ratefit.api.default_family import find_dispersion_default, find_poisson_default, has_dispersion_prior
from ratefit.api.presented import Presented
from ratefit.api.sampling import build_posterior_state
from ratefit.api.serial_terms import add_serial_terms
from ratefit.arguments import check_column, check_probability
from ratefit.errors import RatefitError, RatefitWarning
from ratefit.formula.weights import has_untyped_weights, make_weight_type_error, with_sampling_design
from ratefit.lazy import replace_fields
from ratefit.parallel import limit_blas_threads
from ratefit.postestimation.posterior_findings import UNRELIABLE_CODES
from ratefit.postestimation.posterior_width import NARROW_POSTERIOR
from ratefit.results.bayes.kinds import Prior
from ratefit.results.bayes.options import (
    Options,
    build_options,
    check_coefficient_count,
    check_counts,
    check_family,
    check_model_spec,
)
from ratefit.results.bayes.resolution import assign_priors, check_priors, restrict_priors
from ratefit.results.bayes.result import PosteriorResult
from ratefit.results.bayes.state import PosteriorState, build_draws
from ratefit.results.display import build_display_options
from ratefit.results.model import Model
from ratefit.results.requests import (
    add_neighbors,
    attach_data,
    build_fitted_frame,
    build_model_spec,
    restrict_model,
)
from ratefit.validation.misspecification import reject_misspecification


class Posterior(Presented, PosteriorResult):
    """A sampled posterior, as `bayes` returns it. It is immutable, and prints as its summary."""

    def with_data(self, data: Any) -> Posterior:
        """The same result with the fitted rows attached, in any order. Other rows are refused.

        Args:
            data: A frame, a dict of columns, or a path or glob.

        Returns:
            A new result, whose methods can use the rows.

        Raises:
            RatefitError: If `data` differs from the fitted rows.
        """
        return replace(self, model=attach_data(self.model, data))

    def with_terms(self, terms: str) -> Posterior:
        """The same analysis of the same rows, with some of the formula's terms as its right-hand side.

        Args:
            terms: The new right-hand side, such as "age + sex".

        Returns:
            A new result, refitted.

        Raises:
            RatefitError: If the fitted rows are not attached.
        """
        model = restrict_model(self.model, terms)
        priors = list(restrict_priors(self.contents.priors.assigned, model))
        state = build_posterior_state(model, priors, self.options)
        _warn_findings(state, UNRELIABLE_CODES)
        return Posterior(model, self.level, self.options, state)


def bayes(
    formula: str,
    data: Any,
    *,
    exposure: str | None = None,
    family: str = "auto",
    zero_inflation: str | None = None,
    hurdle: str | None = None,
    truncated: bool = False,
    dispersion: str | None = None,
    priors: Mapping[Any, Prior] | None = None,
    sampler: str = "auto",
    chains: int = 4,
    draws: int = 1000,
    warmup: int | None = None,
    seed: int | None = None,
    neighbors: Any = None,
    time: str | None = None,
    level: float = 0.95,
    focus: str | None = None,
    per: float | None = None,
    weights: str | None = None,
    weight_type: str | None = None,
) -> Posterior:
    """Sample the posterior of a rate model.

    Args:
        formula: As for `fit`, with random effects such as "(1 + dose | clinic)", "ar1(year)" and
            "bym2(county)".
        data: A polars, pandas, Arrow or Dask frame, a dict of columns, or a path or glob.
        exposure: The column of time or size at risk.
        family: "negbin", "negbin1", or "poisson", whose intervals are too narrow if the counts are
            overdispersed. "auto" is "negbin", with a dispersion that depends on those terms for which a test
            shows that it must, or "poisson" if the data cannot identify a dispersion. A prior for "cv" makes
            it "negbin" with one dispersion.
        zero_inflation: A formula, such as "~ age", for the logit of a structural zero's probability.
        hurdle: A formula for whether a row has any event. The positive counts are zero-truncated.
        truncated: Whether rows without events cannot be observed.
        dispersion: A formula for log alpha.
        priors: From `ratefit.priors`, keyed by coefficient, term, "cv" or "sd(clinic)". Parameters
            that are left out get weakly informative ones; see `prior_summary()`.
        sampler: "auto" is exact, and draws more than asked if it must to converge. "hmc" and "metropolis"
            warn if they have not. "laplace" is a normal approximation.
        chains: From 1 to 64.
        draws: For each chain, from 10 to 1,000,000.
        warmup: Iterations discarded first: by default 250 for HMC and 1,000 for Metropolis.
        seed: If none is given, one is drawn and kept as the result's `seed`.
        neighbors: For bym2(area): a two-column table or file of adjacent areas, a mapping from each area to
            its neighbours, a GAL file, or a GeoJSON file or object whose polygons touch.
        time: The column of numbers or dates that orders the rows. It adds ar1(time) to the formula, unless
            that has an AR(1) term on it.
        level: The level of every interval.
        focus: The predictor of interest. It leads the summary and the report, by subgroup in an interaction.
        per: The unit of exposure for the rates of the summary, the report and `paper_table`, such as 1000.
        weights: The column by which each row's log-likelihood is multiplied.
        weight_type: "frequency" if a row stands for that many identical rows, or "precision" if the
            variance of a row is divided by its weight. Sampling weights need `fit`.

    Returns:
        The draws with their diagnostics and findings.

    Raises:
        RatefitError: If the formula, data or priors are invalid, the model has absorbed effects, sampling
            weights or the linear family, or `sampler="auto"` does not converge.
    """
    is_default_family = isinstance(family, str) and family.casefold() == "auto"
    family = "negbin" if is_default_family else check_family(family)
    level, given = check_probability("level", level), check_priors(priors)
    spec = with_sampling_design(
        build_model_spec(
            formula,
            exposure,
            weights,
            truncated=truncated,
            zero_inflation=zero_inflation,
            hurdle=hurdle,
            dispersion=dispersion,
        ),
        weight_type,
        None,
        None,
        "model",
    )
    if spec.weight_type == "sampling":
        raise RatefitError(
            'bayes() does not take weight_type="sampling": a weighted likelihood does not describe the '
            "sampling error. Use fit(), with strata= and cluster= for a survey design."
        )
    spec = replace(add_neighbors(spec, neighbors), time=None if time is None else check_column("time", time))
    options = build_options(sampler, chains, draws, warmup, seed)
    check_model_spec(spec, options)
    display = build_display_options(spec, focus, per)
    with limit_blas_threads():
        frame = build_fitted_frame(spec, data, family)
        if (extended := add_serial_terms(frame)) is not frame.spec:
            check_model_spec(spec := extended, options)
            frame = build_fitted_frame(spec, data, family)
        check_counts(frame, options)
        reject_misspecification(frame, family)
        if has_untyped_weights(frame):
            raise make_weight_type_error(spec, "The width of a posterior depends on the scale of the weights")
        model = replace_fields(Model.from_frame(frame, family, data), display=display)
        check_coefficient_count(model, options)
        notes = []
        if is_default_family and (finding := find_poisson_default(model, given)):
            model, notes = replace_fields(model, family="poisson"), [finding]
        state = build_posterior_state(model, assign_priors(model, given), options, notes)
        if is_default_family and not has_dispersion_prior(given):
            model, state = _apply_dispersion_default(model, state, given, options)
    _warn_findings(state, (*UNRELIABLE_CODES, NARROW_POSTERIOR))
    return Posterior(model, level, options, state)


def _apply_dispersion_default(
    model: Model, state: PosteriorState, priors: Mapping[Any, Prior], options: Options
) -> tuple[Model, PosteriorState]:
    if not (default := find_dispersion_default(model, build_draws(model, state.chains))):
        return model, state
    extended, finding = default
    try:
        return extended, build_posterior_state(extended, assign_priors(extended, priors), options, [finding])
    except RatefitError as error:
        raise RatefitError(f"{finding.message} {error} {finding.remedy}") from None


def _warn_findings(state: PosteriorState, codes: Collection[str]) -> None:
    for finding in state.sampling_findings:
        if finding.code in codes:
            warnings.warn(RatefitWarning(finding), stacklevel=3)
