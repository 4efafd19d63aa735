"""The log-likelihood and related statistics of a fit, and of the null model with one common rate."""

import math
from dataclasses import replace

import numpy as np

from ratefit.covariance.working_variance import WorkingVariance
from ratefit.families import Family
from ratefit.linalg.design import Design
from ratefit.model.partition import EncodedPartition
from ratefit.model.problem import Problem
from ratefit.model.statistics import Statistics, compute_statistics
from ratefit.optimization.estimate import estimate_model
from ratefit.optimization.maximum_likelihood import Estimate, maximize_likelihood
from ratefit.results.fit.contents import Measures, NullMeasures
from ratefit.results.model import Model
lazy from ratefit.optimization.gee import GeeEstimate
lazy from ratefit.optimization.mixed import MixedEstimate


def compute_measures(
    model: Model, estimate: Estimate, statistics: Statistics, variance: WorkingVariance
) -> Measures:
    family_type = model.family_type
    log_likelihood = statistics.compute_log_likelihood(estimate.family)
    parameter_count: float = estimate.coefficient_df + len(family_type.auxiliary_specs) + model.is_linear
    if isinstance(estimate, MixedEstimate):
        log_likelihood += estimate.adjustment
        parameter_count += len(estimate.theta)
    else:
        parameter_count += estimate.effect_parameters
    df, weight_scale = estimate.residual_df, model.require_source("A fit").frame.weight_scale
    return Measures(
        math.nan if isinstance(estimate, GeeEstimate) else float(log_likelihood),
        max(float(statistics.deviance), 0.0),
        float(statistics.pearson / weight_scale / df) if df > 0 else math.nan,
        parameter_count,
        df,
        max(variance.dispersion if estimate.family.auxiliary else variance.intercept, 1.0),
        0.0 if estimate.family.auxiliary else variance.slope,  # the family's variance already grows with mu²
        math.nan if statistics.counts is None else statistics.counts.dispersion.estimate_dispersion(df),
    )


def _build_null_partition(partition: EncodedPartition) -> EncodedPartition:
    count, parts = len(partition.designs), partition.parts
    return EncodedPartition(
        partition.y,
        Design.from_dense(np.ones((count, partition.row_count))),
        partition.log_exposure,
        partition.log_exposure,
        partition.weights,
        weight_type=partition.weight_type,
        parts=parts and replace(parts, bounds=tuple(range(count + 1))),
    )


def compute_null_measures(model: Model, family: Family) -> NullMeasures:
    """As in R, the negative binomial's null deviance keeps the fit's alpha; its likelihood has its own."""
    partitions = model.require_source("The null model").partitions.map_partitions(_build_null_partition)
    rate = model.totals.events / model.totals.exposure
    if not family.is_count or model.spec.rate_offsets:
        events, exposure = partitions.map_reduce(
            lambda part: (part.sum_weighted(part.y), part.sum_weighted(np.exp(part.offset)))
        )
        rate = events / exposure
    if family.is_compound:  # every part is constant
        count = len(family.part_specs) + 1
        problem = Problem(partitions, model.totals.rows, count, (), has_intercept=True)
        scales = dict(enumerate(np.sqrt(family.auxiliary).tolist()))
        free = estimate_model(problem, model.family_type, np.zeros(count), rate)
        fixed = estimate_model(problem, type(family), np.zeros(count), rate, fixed_scales=scales)
        deviance = compute_statistics(fixed.problem.partitions, fixed.family, fixed.parameters).deviance
        return NullMeasures(free.compute_log_likelihood(), float(deviance))
    start = np.array([math.log(rate) if family.is_count else rate])
    problem = Problem(partitions, model.totals.rows, 1, (), has_intercept=True)
    if family.auxiliary:
        start = maximize_likelihood(problem, family, start, np.ones(1)).parameters
    statistics = compute_statistics(partitions, family, start)
    deviance = float(statistics.deviance)
    if model.family_type.auxiliary_specs:
        null_estimate = estimate_model(problem, model.family, np.zeros(1), rate)
        family = null_estimate.family
        statistics = compute_statistics(partitions, family, null_estimate.parameters)
    return NullMeasures(float(statistics.compute_log_likelihood(family)), deviance)
