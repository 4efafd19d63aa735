"""A Poisson model with one random intercept, through its levels' totals.

For a level, let Y be the events and M = sum w exp(x'beta + offset). With q = 1 / sd², m = M e^u at the mode
u, and h = m + q, the Laplace approximation is sum w y (x'beta + offset) plus, for each level,

    F = Y u - m - q u² / 2 - log(h / q) / 2.

The modes need no pass over the rows, and the Hessian has a formula, so a fit takes a few passes in all.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.data.partitions import InMemoryPartitions, call_ignoring_float_errors
from ratefit.latent.base import compute_jacobian
from ratefit.linalg.design import Design
from ratefit.linalg.effects import GroupCodes
from ratefit.model.log_density import Derivatives, LogDensity
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.laplace import (
    ConditionalMode,
    compute_marginal_gradient,
    find_conditional_mode,
)
from ratefit.optimization.marginal_information import MarginalInformation
from ratefit.optimization.marginal_objective import MarginalOptimum, maximize_marginal
from ratefit.optimization.search_space import SearchSpace

_MIN_MEAN = 1e-200  # for a level whose rows are all separated
_START_SD_RANGE = 0.05, 2.0


class _Levels(NamedTuple):
    """The levels' totals at one value of the coefficients."""

    log_totals: Array  # log M
    modes: Array
    means: Array  # of x, weighted by the rows' shares of M; shape (column_count, level_count)


def _differentiate_levels(
    events: Array, log_totals: Array, theta: Array, modes: Array
) -> tuple[Array, Array]:
    """Differentiate F in log M and in theta. One Newton step carries a complex step into the modes."""
    q, m = np.exp(-theta), np.exp(log_totals + modes)
    step = (events - m - q * modes) / (m + q)
    modes, m = modes + step, m * (1 + step)
    share = q / (m + q)
    return -m * (1 + share / (m + q) / 2), (q * modes**2 - (1 - share) * (1 + share * modes)) / 2


class PooledObjective:
    def __init__(self, density: LogDensity, space: SearchSpace, fixed_indexes: Collection[int]) -> None:
        self._density, self._space, self._partitions = density, space, density.problem.partitions
        self._is_free = np.append(np.ones(density.layout.coefficient_count, bool), not fixed_indexes)

        def sum_events(rows: EncodedPartition) -> tuple[Array, Array]:
            events = rows.apply_weights(rows.y)
            return rows.groups[0].sum_by_level(events), rows.design.multiply_transposed(events)

        self._events, self._column_events = self._partitions.map_reduce(sum_events)

    def find_start(self, coefficients: Array) -> Array:
        """Append the moment estimate of the sd to `coefficients`."""
        totals = self._partitions.map_reduce(
            lambda rows: rows.groups[0].sum_by_level(_compute_means(coefficients, rows)[1])
        )
        variance = math.log1p(max(((self._events - totals) ** 2 - self._events).sum() / (totals @ totals), 0))
        start = np.append(coefficients, np.clip(math.sqrt(variance), *_START_SD_RANGE))
        start[0] -= self._density.problem.has_intercept * start[-1] ** 2 / 2
        return start

    @np.errstate(all="ignore")
    def compute_derivatives(self, point: Array, order: int) -> Derivatives[_Levels | None]:
        """Differentiate twice, whatever the `order`. The value leaves out terms that are constant."""
        events, coefficients, theta = self._events, point[:-1], self._space.to_unconstrained(point[-1:])
        evaluated = self._partitions.map_partitions(
            partial(call_ignoring_float_errors, partial(_compute_means, coefficients))
        )
        totals, sums = evaluated.map_reduce(_sum_by_level)
        log_totals, q = np.log(np.maximum(totals, _MIN_MEAN)), np.exp(-theta)
        # m / q solves x + log x = log(M / q) + Y / q. A Newton step restores the digits that cancel.
        ratios = special.wrightomega(log_totals + theta + events / q)
        modes = np.where(ratios > 1, np.log(ratios) - theta - log_totals, events / q - ratios)
        m = np.exp(log_totals + modes)
        modes += (events - m - q * modes) / (m + q)
        m = np.exp(log_totals + modes)
        value = (
            self._column_events @ coefficients
            + (events * modes - m - (q * modes**2 + np.log1p(m / q)) / 2).sum()
        )
        if not math.isfinite(value):
            return Derivatives(-math.inf, point, None, None)

        def compute_scores(arguments: Array) -> Array:
            """`arguments` are a change of each log M, and the search coordinate."""
            shift, scale = arguments[..., :1], arguments[..., 1:]
            variance = scale**2 + self._space.min_sds**2
            in_total, in_theta = _differentiate_levels(events, log_totals + shift, np.log(variance), modes)
            return np.stack([in_total, in_theta * 2 * scale / variance], axis=-2)

        arguments, means = np.array([0, point[-1]]), sums * np.exp(-log_totals)
        (in_total, in_scale), second = compute_scores(arguments), compute_jacobian(compute_scores, arguments)
        weights = -in_total * np.exp(-log_totals)
        matrix = np.empty((len(point), len(point)))
        matrix[:-1, :-1] = evaluated.map_reduce(
            lambda pair: pair[0].design.compute_gram(pair[1] * pair[0].groups[0].gather_effects(weights))
        )
        matrix[:-1, :-1] -= means * (second[0, 0] - in_total) @ means.T
        matrix[-1] = matrix[:, -1] = -np.append(means @ second[1, 0], second[1, 1].sum())
        gradient = np.append(self._column_events + means @ in_total, in_scale.sum())
        if (penalty := self._density.penalty) is not None:
            value += penalty.compute_log_density(coefficients)
            gradient[:-1] += penalty.compute_gradient(coefficients)
            penalty.add_information(matrix)
        information = MarginalInformation(matrix, len(coefficients), self._is_free, point)
        return Derivatives(
            value, gradient * self._is_free, information, _Levels(log_totals, modes, means), 1e-6
        )

    def maximize_likelihood(self, start: Array) -> MarginalOptimum:
        point, optimum = maximize_marginal(self.compute_derivatives, start, False)
        levels, latent, family = optimum.derivatives.detail, self._space.latent, self._density.family_type()
        assert levels is not None
        theta, linear = self._space.to_unconstrained(point[-1:]), np.append(point[:-1], levels.modes)
        density = self._density.fix_latent_variances(theta)
        joint = density.compute_derivatives(linear, 2)
        information, block = joint.factorization.information, joint.factorization.block
        adjustment = float(latent.compute_log_density(theta, levels.modes)) - block.log_determinant / 2
        mode = ConditionalMode(
            density, family, linear, information.select_effects(), block, joint.detail.value, adjustment
        )
        in_mode = -information.diagonal / block.diagonal / 2
        covariance = optimum.derivatives.factorization.compute_covariance()
        measure_error = partial(self._compute_integration_error, point[:-1], theta, levels)
        return MarginalOptimum(
            point, optimum.value, mode, in_mode, joint, covariance, optimum.convergence, measure_error
        )

    def _compute_integration_error(
        self, coefficients: Array, theta: Array, levels: _Levels, node_count: int
    ) -> Array:
        """Compute the gradient under quadrature less that under Laplace, with one row for each level."""
        count, offset = len(self._events), levels.log_totals - coefficients @ levels.means
        groups = (GroupCodes(np.arange(count), count),)
        rows = EncodedPartition(self._events, Design.from_dense(levels.means), offset, offset, groups=groups)
        problem = replace(self._density.problem, partitions=InMemoryPartitions([rows]), row_count=count)
        mode = find_conditional_mode(
            replace(self._density, problem=problem), np.append(coefficients, theta), levels.modes
        )
        return (
            compute_marginal_gradient(mode.with_quadrature(node_count)).dense
            - compute_marginal_gradient(mode).dense
        )


def _compute_means(coefficients: Array, rows: EncodedPartition) -> tuple[EncodedPartition, Array]:
    eta = rows.design.multiply_coefficients(coefficients)
    eta += rows.offset
    return rows, rows.apply_weights(np.exp(eta, out=eta))


def _sum_by_level(pair: tuple[EncodedPartition, Array]) -> tuple[Array, Array]:
    (group,), design, means = pair[0].groups, pair[0].design, pair[1]
    return group.sum_by_level(means), group.sum_design(design, means)
