"""The test of whether an offset is an exposure that lacks its logarithm.

Two Poisson models with all the covariates are fitted: one with the offset v as written, one with log v.
With h the second linear predictor less the first, twice their log-likelihood ratio D is linear in the
counts. If the first model holds, D is approximately -d^2 + 2 d z sqrt(phi) for a distance d between the
models, a standard normal z and a dispersion phi. That is at most z^2 phi for any d, so the rule
D > t^2 phi, with t an upper quantile of Student's distribution, has at most that tail's error rate.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.errors import RatefitError
from ratefit.formula.chunk import Chunk
from ratefit.formula.design_spec import learn_design
from ratefit.formula.model_frame import ModelFrame, drop_empty_groups
from ratefit.formula.syntax import Node
from ratefit.linalg.effects import GroupCodes
from ratefit.model.encoding import encode_frame
from ratefit.model.identification import draw_subsample
from ratefit.model.partition import EncodedPartition
from ratefit.model.problem import Problem
from ratefit.optimization.estimate import estimate_model
from ratefit.optimization.maximum_likelihood import Estimate

_FALSE_REFUSAL_RATE = 1e-4  # the nominal bound, for an offset that is correct as written
# An exposure of zero has no events, except where it was rounded to zero. An indicator has many.
_MAX_EVENT_FRACTION_AT_ZERO = 0.01
_MIN_SQUARED_DISTANCE = (
    1e-10  # a mean of h^2 below this is convergence error: the covariates span both offsets
)


def _has_logarithm(node: Node) -> bool:
    return node.is_call("log", "log1p", "log2", "log10") or any(map(_has_logarithm, node.children))


def find_positive_range(frame: ModelFrame, offset: Node) -> tuple[float, float] | None:
    """Return the range of the positive values of `offset`, or None if it cannot be an unlogged exposure."""
    if offset.is_call("I") or _has_logarithm(offset):
        return None

    def summarize_values(chunk: Chunk) -> tuple[list[float], int, float, float]:
        values, counts = chunk.evaluate_node(offset), chunk.evaluate_node(frame.spec.formula.response)
        positive = values[values > 0]
        extremes = [float(positive.min()), float(positive.max())] if len(positive) else []
        return extremes, int((values < 0).sum()), float(counts @ (values == 0)), float(counts.sum())

    extremes, negative_count, events_at_zero, events = frame.chunks.map_reduce(summarize_values)
    if negative_count or events_at_zero > _MAX_EVENT_FRACTION_AT_ZERO * events or len(set(extremes)) < 2:
        return None
    return min(extremes), max(extremes)


def reject_unlogged_offsets(frame: ModelFrame) -> None:
    for offset in frame.spec.formula.offsets if frame.summary.events else ():
        limits = find_positive_range(frame, offset)
        if limits is not None and (evidence := _test_offset(drop_empty_groups(frame), offset, limits[0])):
            raise RatefitError(
                f"offset({offset.typed}) is read as a logarithm, but its values ({limits[0]:.3g} to "
                f"{limits[1]:.3g}) behave as an exposure: {evidence}. Write offset(log({offset.typed})) or "
                f"use exposure=. If it is already on the log scale, write offset(I({offset.typed}))."
            )


def _test_offset(frame: ModelFrame, offset: Node, min_positive: float) -> str | None:
    """Describe the evidence for the logarithm of `offset`, if it is decisive."""
    design_spec = learn_design(frame)
    encoder, _ = encode_frame(frame, design_spec)
    clusters = {
        clustering.name: frame.levels[clustering.name].sort() for clustering in frame.spec.clusterings
    }
    is_mixed = bool(frame.spec.formula.random)

    def encode_chunk(chunk: Chunk) -> EncodedPartition:
        """Store the alternative offset in `log_exposure`, so that a subsample has both."""
        partition, values = encoder.encode_rows(chunk, clusters, False), chunk.evaluate_node(offset)
        alternative = partition.offset - values + np.log(np.maximum(values, min_positive / 2))
        if is_mixed:  # random intercepts enter the dispersion as clusters
            codes = tuple(GroupCodes(group.codes, group.group_count) for group in partition.groups)
            partition = replace(partition, groups=(), clusters=codes)
        return replace(partition, log_exposure=alternative)

    problem = Problem(
        frame.chunks.map_partitions(encode_chunk),
        frame.summary.row_count,
        len(design_spec.names),
        () if is_mixed else tuple(len(levels) for levels in design_spec.groups),
        design_spec.has_intercept,
    )
    if (subsample := draw_subsample(problem)) is not None:
        statistic, threshold = _compare_offsets(subsample, encoder.centre)
        if statistic < -threshold:
            return None
    statistic, threshold = _compare_offsets(problem, encoder.centre)
    if statistic == math.inf:
        return "the fit converges only with their logarithm"
    return f"their logarithm lowers the deviance by {statistic:,.4g}" if statistic > threshold else None


def _use_alternative(partition: EncodedPartition) -> EncodedPartition:
    return replace(partition, offset=partition.log_exposure)


def _fit_poisson(problem: Problem, centre: Array) -> Estimate | None:
    events, exposure = problem.partitions.map_reduce(
        lambda part: (part.sum_weighted(part.y), part.sum_weighted(np.exp(part.offset)))
    )
    try:
        with np.errstate(all="ignore"):
            return estimate_model(problem, "poisson", centre, events / exposure) if events else None
    except RatefitError:
        return None


def _compare_offsets(problem: Problem, centre: Array) -> tuple[float, float]:
    """Return D and its threshold t^2 phi. D is infinite if only the model with the logarithm converges.

    With residuals r and means mu of that model and weights w, phi is the largest of sum (w r)^2 / sum w mu
    and of sum_g (sum_{i in g} w h r)^2 / sum w h^2 mu, for g over the rows and over each clustering.
    """
    logged = _fit_poisson(
        replace(problem, partitions=problem.partitions.map_partitions(_use_alternative)), centre
    )
    if logged is None:
        return 0.0, math.inf
    if (written := _fit_poisson(problem, centre)) is None:
        return math.inf, math.inf
    if logged.residual_df < 1:
        return 0.0, math.inf
    # Only the parameters and `prepare` travel to the workers of a distributed pass.
    logged_fit, written_fit = ((e.identification.prepare, e.parameters) for e in (logged, written))

    def sum_statistics(partition: EncodedPartition) -> tuple[Array, tuple[Array, ...]]:
        eta, written_eta = (
            (prepare(rows) if prepare else rows).compute_predictor(parameters)
            for (prepare, parameters), rows in (
                (logged_fit, _use_alternative(partition)),
                (written_fit, partition),
            )
        )
        mu, difference = np.exp(eta), eta - written_eta
        residuals = partition.apply_weights(partition.y - mu)
        scores = residuals * difference
        totals = [
            2 * partition.sum_weighted(partition.y * difference - mu + np.exp(written_eta)),
            residuals @ residuals,
            partition.sum_weighted(mu),
            scores @ scores,
            partition.sum_weighted(mu * difference**2),
        ]
        return np.array(totals), tuple(clustering.sum_by_level(scores) for clustering in partition.clusters)

    totals, cluster_scores = problem.partitions.map_reduce(sum_statistics)
    statistic, residual_squares, total_mean, score_squares, distance = totals.tolist()
    if distance <= _MIN_SQUARED_DISTANCE * total_mean:
        return 0.0, math.inf
    row_dispersion = max(residual_squares / total_mean, score_squares / distance)
    dispersions = [(row_dispersion * logged.active_row_count / logged.residual_df, logged.residual_df)]
    dispersions += [(scores @ scores / distance, len(scores) - 1) for scores in cluster_scores]
    return statistic, max(phi * special.stdtrit(df, _FALSE_REFUSAL_RATE) ** 2 for phi, df in dispersions)
