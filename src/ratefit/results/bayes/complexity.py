"""The effective number of parameters of a posterior."""

import numpy as np

from ratefit.model.partition import EncodedPartition
from ratefit.results.bayes.draws import Draws
from ratefit.results.model import Model

_DRAW_COUNT = 200  # the relative error is then 10% for one parameter, and less for more


def count_effective_parameters(model: Model, draws: Draws) -> float:
    """An independent effect counts by the share of its prior variance that the data have removed.

    With correlated effects, the count is the sum over rows of information times Var(eta), which is the trace
    of the hat matrix.
    """
    coefficient_count = draws.coefficients.shape[1]
    if model.latent_prior is None or model.latent_prior.is_independent:
        prior_variances = np.repeat(np.exp(draws.theta).mean(axis=0), draws.level_counts)
        return float(coefficient_count + (1 - draws.effects.var(axis=0) / prior_variances).clip(0).sum())
    thinned, family, mean = draws.thin_draws(_DRAW_COUNT), draws.median_family, draws.mean_parameters

    def sum_leverages(part: EncodedPartition) -> float:
        total = 0.0
        for rows in map(part.select_rows, thinned.split_rows(part.row_count)):
            bound = rows.bind_family(family, mean)
            information = bound.compute_mean_derivatives(rows.y, rows.compute_predictor(mean))[2]
            total += rows.sum_weighted(
                information * rows.multiply_coefficients(thinned.linear_parameters).var(axis=0)
            )
        return total

    part_count = coefficient_count - model.design_spec.predictor_bounds[1]
    return float(part_count + model.require_source("A check").partitions.map_reduce(sum_leverages))
