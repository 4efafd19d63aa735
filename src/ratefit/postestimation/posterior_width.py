"""Comparison of a posterior's standard deviations with sandwich errors, which assume no family.

With c_ij = Cov(beta_j, eta_i) over the draws and r_i the score in eta_i at the posterior mean, the
sandwich variance of beta_j is S_j = sum_i c_ij² r_i². The posterior covariance is its bread, so it
allows for priors and random effects (the infinitesimal jackknife). If the mean depends on several
predictors, c_ij r_i is a sum over all of them.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.errors import format_list
from ratefit.families import Family, RowDistribution
from ratefit.findings import Finding
from ratefit.model.partition import EncodedPartition
from ratefit.parallel import split_range
from ratefit.postestimation.distribution_findings import has_fixed_dispersion
from ratefit.postestimation.unequal_dispersion import find_dispersion_terms
from ratefit.results.bayes.draws import Draws
from ratefit.results.model import Model

NARROW_POSTERIOR = "narrow_posterior"
_MAX_SD_RATIO = 1.5  # of the sandwich error to the posterior sd
# S_j is noisy if few rows dominate it, so it must also exceed its mean under the family at this level,
# divided by the number of coefficients.
_TEST_LEVEL = 0.001
_BLOCK_VALUES = 250_000  # coefficients × rows held at once


def check_posterior_width(model: Model, draws: Draws) -> Iterator[Finding]:
    if not model.totals.events:
        return
    family = draws.median_family
    compute_ratios = _compute_sd_ratios if family.has_log_linear_mean else _compute_compound_sd_ratios
    ratios = compute_ratios(model, draws, family)
    if not len(indexes := np.flatnonzero(ratios > _MAX_SD_RATIO)):
        return
    names = model.design_spec.names
    labels = [f"{names[j]} ({ratios[j]:.1f} times)" for j in indexes[np.argsort(-ratios[indexes])]]
    if has_fixed_dispersion(model):
        alternative = 'family="negbin", or '
    else:
        terms = find_dispersion_terms(model, family, draws.mean_parameters)
        alternative = f"{terms.argument}, or " if terms else ""
    yield Finding(
        NARROW_POSTERIOR,
        f"The sandwich standard error exceeds the posterior sd of {format_list(labels)}, so the "
        "intervals are too narrow.",
        f"Use {alternative}fit(), whose default errors do not rely on the variance of the family.",
    )


def _compute_sd_ratios(model: Model, draws: Draws, family: Family) -> Array:
    """Return sqrt(S_j / Var(beta_j)), of shape (column_count,), or 0 where it is not significant."""
    source, ratios = model.require_source("A check"), np.zeros(len(model.design_spec.names))
    if (stated := source.frame.stated_dispersion) is not None:
        return ratios + np.sqrt(stated) * family.is_equidispersed
    blocks, parameters = (draws.coefficients, draws.effects), draws.mean_parameters
    deviations = model.uncenter_coefficients((draws.coefficients - draws.coefficients.mean(axis=0)).T)
    covariance = np.hstack([deviations @ block for block in blocks]) / len(draws)
    variances, indexes = (
        np.square(deviations).mean(axis=1),
        np.arange(count_columns := model.design_spec.predictor_bounds[1]),
    )

    def sum_outer_products(partition: EncodedPartition) -> Array:
        return partition.designs[0].compute_gram(_compute_score_moments(partition, family, parameters)[0])

    if not draws.level_counts:  # one Gram matrix rules out most coefficients
        meat = source.partitions.map_reduce(sum_outer_products)
        bread = covariance[:count_columns, :count_columns]
        sandwich = np.einsum("jk,jk->j", bread @ meat, bread)
        if not len(indexes := np.flatnonzero(sandwich > _MAX_SD_RATIO**2 * variances[indexes])):
            return ratios
    covariance = covariance[indexes]

    def sum_moments(partition: EncodedPartition) -> Array:
        totals = np.zeros((3, len(covariance)))
        for block in split_range(partition.row_count, max(_BLOCK_VALUES // len(covariance), 8)):
            rows = partition.select_rows(block)
            squares, mean, variance = _compute_score_moments(rows, family, parameters)
            factors = np.square(rows.multiply_coefficients(covariance))
            totals += factors @ squares, factors @ mean, np.square(factors) @ variance
        return totals

    sandwich, null_mean, null_variance = source.partitions.map_reduce(sum_moments)
    df = 2 * null_mean**2 / null_variance  # the scaled chi-squared with these two moments
    ratios[indexes] = _test_sandwich(sandwich, null_mean, df, variances[indexes], len(ratios))
    return ratios


def _test_sandwich(sandwich: Array, null_mean: Array, df: Array, variances: Array, test_count: int) -> Array:
    is_significant = special.chdtrc(df, df * sandwich / null_mean) < _TEST_LEVEL / test_count
    # Monte Carlo error in c_ij inflates S_j and its null mean alike.
    return np.asarray(np.sqrt(is_significant * sandwich / np.maximum(variances, null_mean)))


def _compute_compound_sd_ratios(model: Model, draws: Draws, family: Family) -> Array:
    """As `_compute_sd_ratios`. The null mean is from simulated counts, and df from the terms of S_j."""
    parameters, count = draws.mean_parameters, len(model.design_spec.names)
    deviations = model.uncenter_coefficients((draws.coefficients - draws.coefficients.mean(axis=0)).T)
    deviations /= len(draws)
    linear, auxiliary = deviations @ draws.linear_parameters, deviations @ np.log(draws.auxiliary_scales**2)

    def sum_moments(partition: EncodedPartition) -> Array:
        totals, random = np.zeros((3, count)), np.random.default_rng(partition.row_count)
        for block in split_range(partition.row_count, max(_BLOCK_VALUES // count, 8)):
            rows = partition.select_rows(block)
            distribution = rows.build_distribution(family, parameters)
            # The offsets cancel, which leaves Cov(beta_j, eta_ik) for each predictor k.
            parts, offsets = (rows.bind_family(family, x).part_predictors for x in (linear, 0 * linear[0]))
            factors = [
                rows.multiply_coefficients(linear),
                *map(np.subtract, parts, offsets, strict=True),
                *auxiliary.T[:, :, None],
            ]
            observed, simulated = (
                _compute_squared_influences(distribution, y, factors)
                for y in (rows.y, distribution.draw_counts(random).astype(float))
            )
            totals += rows.apply_weights(np.array([observed, simulated, observed**2])).sum(axis=-1)
        return totals

    sandwich, simulated, squares = model.require_source("A check").partitions.map_reduce(sum_moments)
    variances = np.square(deviations).sum(axis=1) * len(draws)
    return _test_sandwich(
        sandwich, np.maximum(simulated, variances), 2 * sandwich**2 / squares, variances, count
    )


def _compute_squared_influences(rows: RowDistribution, y: Array, factors: list[Array]) -> Array:
    scores = rows.family.compute_derivatives(y, rows.eta, 1).score
    return np.square(sum(factor * score for factor, score in zip(factors, scores, strict=True)))


def _compute_score_moments(
    rows: EncodedPartition, family: Family, parameters: Array
) -> tuple[Array, Array, Array]:
    """Return each row's squared score, and its mean and variance under the family, summed over copies."""
    mu = np.maximum(family.compute_mean(rows.compute_predictor(parameters)), 1e-100)
    variance = rows.bind_family(family, parameters).compute_variance(mu)
    squares, information = np.square((rows.y - mu) * mu / variance), mu**2 / variance
    kurtosis = 1 / variance + 6 * (variance - mu) / mu**2  # excess; exact for Poisson and negative binomial
    if (precisions := rows.precisions) is not None:  # the row is a mean of that many counts
        squares, kurtosis = precisions * squares, kurtosis + 2 * (precisions - 1)
    noise = information**2 * (2 + kurtosis)
    return rows.apply_weights(squares), rows.apply_weights(information), rows.apply_weights(noise)
