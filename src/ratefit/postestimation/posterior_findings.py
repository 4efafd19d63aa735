"""Findings on the sampler, on the priors, and on how well the family describes the rows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ratefit.arrays import Array
from ratefit.data.labels import format_label
from ratefit.errors import format_list
from ratefit.findings import Finding
from ratefit.formula.chunk import Chunk
from ratefit.model.dispersion import MIN_REPORTED_DISPERSION
from ratefit.model.statistics import compute_statistics
from ratefit.postestimation.distribution_findings import (
    check_zeros,
    estimate_overdispersion,
    has_fixed_dispersion,
    report_overdispersion,
)
from ratefit.postestimation.unequal_dispersion import check_equal_dispersion
from ratefit.results.bayes.draws import Draws
from ratefit.results.bayes.inspection import compute_conflict_probability
from ratefit.results.bayes.resolution import ResolvedPriors
from ratefit.results.bayes.smoothness import list_penalized_names
from ratefit.results.model import Model
from ratefit.sampling.diagnostics import MAX_PARETO_K
from ratefit.sampling.dispatch import MAX_DIVERGENT_FRACTION, Sample

UNRELIABLE_CODES = ("not_converged", "divergences", "poor_approximation", "several_peaks")  # these also warn
_CONFLICT_LEVEL = 0.003  # three standard deviations of a normal
_MIN_NEGBIN_OVERDISPERSION = 1.5  # the check fixes cv at its median, whereas the posterior averages over it
_MAX_POSTERIOR_TO_PRIOR_SD = 0.4  # the posterior's sd, over that of a default prior
_MIN_APPROXIMATION_EFFICIENCY = 0.8  # efficiency of its importance weights


def check_sampling(sample: Sample, requested_sampler: str, names: Sequence[str]) -> Iterator[Finding]:
    chains, diagnostics = sample.chains, sample.diagnostics
    if diagnostics is not None and not diagnostics.converged:
        yield Finding(
            "not_converged",
            f"The chains have not converged: {diagnostics.describe_worst(names)}.",
            'Do not rely on these draws. Ask for more, or use sampler="auto".',
        )
    if chains.diverging is not None and chains.diverging.mean() > (
        MAX_DIVERGENT_FRACTION if requested_sampler == "auto" else 0
    ):
        yield Finding(
            "divergences",
            f"{chains.diverging.sum():,} of {chains.diverging.size:,} trajectories diverged, so a part "
            "of the posterior may be under-sampled.",
            "Narrower priors usually cure this."
            + ' sampler="auto" takes smaller steps.' * (requested_sampler != "auto"),
        )
    if sample.mode_count > 1 and requested_sampler != "auto":
        yield Finding(
            "several_peaks",
            f"The posterior has {sample.mode_count} peaks, and this sampler may not weight them correctly.",
            'sampler="auto" does.',
        )
    if chains.sampler == "laplace":
        assert chains.efficiency is not None
        is_good = chains.efficiency > _MIN_APPROXIMATION_EFFICIENCY and (chains.pareto_k or 0) <= MAX_PARETO_K
        tail = "" if chains.pareto_k is None else f", with Pareto k {chains.pareto_k:.2f}"
        yield Finding(
            "approximate" if is_good else "poor_approximation",
            f"This is a normal approximation, and a {'close' if is_good else 'poor'} one: importance weights "
            f"against the exact posterior keep {chains.efficiency:.0%} of the draws{tail}.",
            'sampler="auto" is exact.',
        )


def check_priors(
    model: Model, resolved: ResolvedPriors, likelihoods: Array, draws: Draws
) -> Iterator[Finding]:
    names, marginals = model.design_spec.names, resolved.get_marginals()
    penalized = set(list_penalized_names(model))  # their prior adapts to the data
    # A Bonferroni correction, beyond 10 priors.
    level = min(_CONFLICT_LEVEL, 10 * _CONFLICT_LEVEL / len(names))
    conflicts = [
        f"{name} (prior {marginals[name].mean:.3g} ± {marginals[name].scale:.2g}, data {mean:.3g} ± {sd:.2g})"
        for name, mean, sd in zip(names, *likelihoods.tolist(), strict=True)
        if name not in penalized and compute_conflict_probability(marginals[name], mean, sd) < level
    ]
    bounded = resolved.get_bounded_priors(model)
    scale_draws = [
        *resolved.compute_prior_scale_values(model, draws.theta).values(),
        *draws.auxiliary_scales.T,
    ]
    for name, values in zip(model.scale_names, scale_draws, strict=True):
        if name in bounded:
            mean, tail = bounded[name][0].moments[0], bounded[name][0].compute_tail_probability(values.mean())
        else:
            mean = resolved.get_scale_priors()[name][0]
            tail = math.exp(-values.mean() / mean)
        if tail < _CONFLICT_LEVEL and not (name in bounded and bounded[name][1].is_default):
            conflicts.append(f"{name} (prior mean {mean:.3g}, posterior mean {values.mean():.3g})")
    if conflicts:
        yield Finding(
            "prior_conflict",
            f"The data conflict with the prior for {format_list(conflicts)}.",
            "Coefficients are on the log scale: check the prior's scale and units, and try a wider one.",
        )
    centred_terms = resolved.list_centred_terms(model)
    for index, term in enumerate(model.design_spec.latent_terms):
        if term.has_distant_origin and index not in centred_terms:
            yield Finding(
                "prior_origin",
                f"The priors of ({term.key}) apply where its columns are 0, which is far from the data. "
                "They therefore shrink the sds of the slopes toward zero.",
                "Centre the columns, or keep the default priors for the intercept's sd and the correlations.",
            )
    sds = (draws.coefficients @ resolved.build_prior_basis(model).T).std(axis=0)
    dominated = [
        name
        for name, sd in zip(names, sds, strict=True)
        if name not in penalized
        and marginals[name].source.is_default
        and sd > _MAX_POSTERIOR_TO_PRIOR_SD * marginals[name].scale
    ]
    if not model.totals.events:
        yield Finding(
            "no_events",
            "There are no events, so the data only bound the rate from above and say little about any ratio.",
            "Everything else comes from the priors: state your own.",
        )
    elif empty := _list_levels_without_events(model):
        yield Finding(
            "empty_level",
            f"There are no events in {format_list(empty)}, so the data only bound the rate there from above.",
            "The prior sets the other limit: state one that you can defend, or merge levels.",
        )
    if dominated and model.totals.events:
        yield Finding(
            "prior_driven",
            f"The data say little about {format_list(dominated)}, so the default prior shapes the result.",
            "Too few events, or collinear columns, do that. State a prior that you can defend.",
        )


def _list_levels_without_events(model: Model) -> list[str]:
    design_spec, formula = model.design_spec, model.spec.formula
    factors = {i: state.levels for i, state in enumerate(design_spec.transforms) if state.levels is not None}

    def sum_events(chunk: Chunk) -> dict[int, Array]:
        values, y = design_spec.evaluate_variables(chunk), chunk.evaluate_node(formula.response)
        return {i: np.bincount(values[i], y, len(levels)) for i, levels in factors.items()}

    totals = model.require_frame("A check").chunks.map_reduce(sum_events) if factors else {}
    return [
        f"{formula.variables[i].name}[{format_label(level)}]"
        for i, levels in factors.items()
        for level in levels.filter(totals[i] == 0)
    ]


def check_distribution(model: Model, draws: Draws, effective_parameter_count: float) -> Iterator[Finding]:
    family, parameters, totals = draws.median_family, draws.mean_parameters, model.totals
    statistics = compute_statistics(model.require_source("A check").partitions, family, parameters)
    dispersion = estimate_overdispersion(
        model, statistics, totals.observation_count - effective_parameter_count
    )
    if dispersion > (1 if has_fixed_dispersion(model) else _MIN_NEGBIN_OVERDISPERSION):
        remedy = (
            'use family="negbin"'
            if has_fixed_dispersion(model)
            else "look for outliers, and compare with fit()"
        )
        yield report_overdispersion(
            model,
            dispersion,
            f"These intervals are thus about {math.sqrt(dispersion):,.1f} times too narrow: {remedy}.",
        )
    # A risk p has 1 - p times the Poisson variance.
    if totals.is_risk and (1 - totals.events / totals.exposure) * MIN_REPORTED_DISPERSION < 1:
        yield Finding(
            "binary_outcome",
            "A count family makes the intervals too wide for a common 0/1 outcome.",
            "Use fit(), whose default errors allow for that.",
        )
    yield from check_zeros(model, statistics)
    yield from check_equal_dispersion(model, family, parameters)
