"""The priors in force, as a table and against the data."""

import math

import numpy as np
import polars as pl
from scipy import special

from ratefit.arrays import Array
from ratefit.model.prior import compute_t_information, compute_t_score
from ratefit.results.bayes.defaults import find_baseline_columns, list_predictor_columns
from ratefit.results.bayes.hyperpriors import BoundedMarginal
from ratefit.results.bayes.resolution import Marginal, ResolvedPriors
from ratefit.results.bayes.smoothness import list_penalized_names
from ratefit.results.model import Model

_GRID = 400
_MIN_INFORMATION = 1e-3  # of the prior's, below which the data are taken to say nothing


def build_prior_table(model: Model, priors: ResolvedPriors, level: float) -> pl.DataFrame:
    probabilities = np.array([0.5, (1 - level) / 2, (1 + level) / 2])
    marginals, scales, rates, rows = (
        priors.get_marginals(),
        priors.get_scale_priors(),
        find_baseline_columns(model.design_spec),
        [],
    )
    intercepts = {j for _, baselines in list_predictor_columns(model.design_spec) for j in baselines}
    penalized = set(list_penalized_names(model))
    for j, name in enumerate(model.design_spec.names):
        if name in penalized:
            continue
        mean, scale, df, centered, source = marginals[name]
        logs = mean + scale * special.stdtrit(min(df, 1e12), probabilities)
        measure = "rate" if j in rates else "exp(intercept)" if j in intercepts else "ratio"
        measure += " at the means" * (centered and j in intercepts)
        with np.errstate(over="ignore"):
            rows.append((name, str(source.prior), source.is_default, mean, scale, measure, *np.exp(logs)))
    bounded, centred_names = priors.get_bounded_priors(model), priors.list_centred_scale_names(model)
    for name in model.posterior_scale_names:
        if name in bounded:
            distribution, source = bounded[name]
            moments, limits = distribution.moments, distribution.compute_quantiles(probabilities)
        else:
            mean, source = scales[name]
            moments, limits = (mean, mean), -mean * np.log1p(-probabilities)
        measure = name.partition("(")[0] + " at the means" * (name in centred_names)
        rows.append((name, str(source.prior), source.is_default, *moments, measure, *limits))
    columns = ["term", "prior", "default", "mean", "scale", "measure", "median", "lower", "upper"]
    return pl.DataFrame(rows, columns, orient="row")


def approximate_likelihoods(marginals: list[Marginal], mode: Array, variances: Array) -> Array:
    """Means and sds: each prior divided out of the normal approximation. NaN where the data say nothing."""
    means, scales, dfs = np.array([marginal[:3] for marginal in marginals]).T
    standard = (mode - means) / scales
    information = scales**2 / variances - compute_t_information(standard, dfs)
    information[~(information > _MIN_INFORMATION)] = np.nan
    return np.array(
        [mode + scales * compute_t_score(standard, dfs) / information, scales / np.sqrt(information)]
    )


def compute_conflict_probability(marginal: Marginal, mean: float, sd: float) -> float:
    """The prior predictive probability of an estimate at least so far from the prior's centre."""
    distance = abs(mean - marginal.mean) / math.hypot(marginal.scale, sd)
    return float(2 * special.stdtr(min(marginal.df, 1e12), -distance))


def compute_coefficient_densities(marginal: Marginal, mean: float, sd: float, draws: Array) -> pl.DataFrame:
    """The grid is fine where the posterior is, and reaches over the prior and the likelihood."""
    reaches = [(marginal.mean, marginal.scale), (draws.mean(), 1.3 * draws.std())]
    reaches += [] if math.isnan(sd) else [(mean, sd)]
    grid = np.unique([middle + width * np.linspace(-3.5, 3.5, _GRID // 2) for middle, width in reaches])
    prior = _compute_t_density((grid - marginal.mean) / marginal.scale, marginal.df) / marginal.scale
    likelihood = _compute_t_density((grid - mean) / sd, math.inf) / sd
    return _build_density_table(grid, prior, likelihood, estimate_density(draws, grid))


def compute_scale_densities(prior_mean: float, draws: Array) -> pl.DataFrame:
    """The likelihood is the posterior over the prior, as far as the draws reach."""
    grid = np.unique([np.linspace(0, end, _GRID) for end in (3 * prior_mean, 1.2 * draws.max())])
    prior = np.exp(-grid / prior_mean) / prior_mean
    posterior = estimate_density(draws, grid) + estimate_density(draws, -grid)  # reflected at zero
    likelihood = posterior * np.exp((np.minimum(grid, draws.max()) - draws.max()) / prior_mean)
    return _build_density_table(grid, prior, likelihood / np.trapezoid(likelihood, grid), posterior)


def compute_bounded_densities(marginal: BoundedMarginal, draws: Array) -> pl.DataFrame:
    """The likelihood is the posterior over the prior, as far as the draws reach."""
    grid = np.linspace(marginal.low, 1, 2 * _GRID + 1)[1::2]
    posterior = np.sum(
        [estimate_density(draws, x) for x in (grid, 2 * marginal.low - grid, 2 - grid)], axis=0
    )
    likelihood = posterior / np.maximum(marginal.compute_density(grid.clip(draws.min(), draws.max())), 1e-300)
    return _build_density_table(
        grid, marginal.compute_density(grid), likelihood / np.trapezoid(likelihood, grid), posterior
    )


def _build_density_table(*columns: Array) -> pl.DataFrame:
    return pl.DataFrame(dict(zip(("value", "prior", "likelihood", "posterior"), columns, strict=True)))


def _compute_t_density(x: Array, df: float) -> Array:
    if math.isinf(df):
        return np.asarray(np.exp(-x * x / 2) / math.sqrt(2 * math.pi))
    return np.asarray(
        np.exp(-(df + 1) / 2 * np.log1p(x * x / df) - special.betaln(df / 2, 0.5)) / math.sqrt(df)
    )


def estimate_density(draws: Array, grid: Array) -> Array:
    """A normal kernel with Silverman's bandwidth, on binned draws."""
    low, high = np.quantile(draws, [0.25, 0.75])
    width = min(draws.std(), (high - low) / 1.34 or np.inf) * len(draws) ** -0.2 or 1e-12
    counts, edges = np.histogram(draws, 1024)
    kernels = _compute_t_density((grid[:, None] - (edges[1:] + edges[:-1]) / 2) / width, math.inf)
    return np.asarray(kernels @ counts / (len(draws) * width))
