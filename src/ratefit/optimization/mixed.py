"""Maximum marginal likelihood for a model with latent terms."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ratefit.arrays import Array
from ratefit.families import CountFamily
from ratefit.linalg.information import Precision
from ratefit.model.identification import Identification
from ratefit.model.log_density import LogDensity
from ratefit.model.problem import Problem
from ratefit.optimization.maximum_likelihood import Estimate
from ratefit.optimization.newton import ConvergenceError
lazy from ratefit.latent.prior import LatentPrior
lazy from ratefit.optimization.marginal_objective import MarginalObjective, MarginalOptimum
lazy from ratefit.optimization.mixed_start import Start, find_start
lazy from ratefit.optimization.pooled import PooledObjective
lazy from ratefit.optimization.search_space import SearchSpace

# The integration error that is tolerated, as the shift of the estimates in standard errors. A bias of this
# size lowers the coverage of a 95% interval to 94.3%.
MAX_INTEGRATION_SHIFT = 0.25
DEFAULT_NODE_COUNT, MAX_NODE_COUNT = 21, 101
# The node counts that are tried in turn, each with the count that checks it. One node is Laplace.
NODE_COUNTS = {1: 7, DEFAULT_NODE_COUNT: 41, 61: MAX_NODE_COUNT}
_MIN_POOLED_ROWS = 2_000  # below this, a pass costs less than the calls on the levels
_MIN_RESTART_GAIN = 1e-4  # in the log-likelihood, for a second maximum to replace the first


@dataclass(frozen=True)
class MixedEstimate(Estimate):
    """On a boundary, `factorization`, `theta`, `precision` and `modes` are a negligible distance from it."""

    space: SearchSpace
    search_point: Array  # all the hyperparameters
    search_covariance: Array
    theta: Array
    precision: Precision
    modes: Array  # the effects
    mode_gradient: Array  # of the marginal log-likelihood, in the effects
    rough_adjustment: float  # `adjustment`, with any stochastic log determinant from few probes
    covariance: Array
    dense_covariance: Array  # of the coefficients and the family's log variances; zero where one is 0
    node_count: int
    integration_shift: float | None  # see MAX_INTEGRATION_SHIFT; None if it was not measured

    @property
    def latent(self) -> LatentPrior:
        return self.space.latent

    @cached_property
    def latent_values(self) -> Array:
        """The latent terms' hyperparameters, as reported."""
        return self.space.report_latent_values(self.search_point)

    @cached_property
    def adjustment(self) -> float:
        """The marginal log-likelihood less the conditional one."""
        assert self.factorization.block is not None
        return self.rough_adjustment + self.factorization.block.compute_determinant_error() / 2

    @property
    def model_covariance(self) -> Array:
        return self.covariance

    def compute_log_likelihood(self) -> float:
        return super().compute_log_likelihood() + self.adjustment


def supports_quadrature(problem: Problem) -> bool:
    return problem.latent is not None and problem.latent.is_one_intercept


def fit_mixed_model(
    identified: Identification,
    family_type: type[CountFamily],
    start: Array | Start,
    node_count: int | None,
    fixed_scales: Mapping[int, float],
) -> MixedEstimate:
    """Fit with `node_count` nodes, or else with the first of `NODE_COUNTS` that is accurate.

    `fixed_scales` maps a hyperparameter's index to its fixed search coordinate. A `Start` is not refined.
    """
    space = SearchSpace.from_problem(identified.problem)
    density = LogDensity(identified.problem, family_type)
    get_start = cache(
        lambda: (
            start
            if isinstance(start, Start)
            else find_start(identified, family_type, space, start, fixed_scales)
        )
    )

    def maximize_from(initial: Start, count: int) -> MarginalOptimum:
        initial.point[list(fixed_scales)] = list(fixed_scales.values())
        return MarginalObjective(
            identified, family_type, space, initial, count, fixed_scales
        ).maximize_likelihood()

    def maximize_with_nodes(count: int) -> MarginalOptimum:
        if count == 1 and not isinstance(start, Start) and _can_pool_rows(density, space):
            with suppress(ConvergenceError):  # its start is cruder, which an outlier can defeat
                pooled = PooledObjective(density, space, fixed_scales)
                point = pooled.find_start(start[density.layout.coefficients])
                point[-1] = fixed_scales.get(0, point[-1])
                return pooled.maximize_likelihood(point)
        optimum = maximize_from(get_start(), count)
        if (restart := space.find_restart(optimum.point[density.layout.hyperparameters])) is not None:
            with suppress(ConvergenceError):
                other = maximize_from(get_start()._replace(point=restart), count)
                return other if other.value > optimum.value + _MIN_RESTART_GAIN else optimum
        return optimum

    def fit_with_nodes(count: int, check_count: int | None) -> MixedEstimate:
        return build_estimate(identified, space, maximize_with_nodes(count), count, check_count)

    if node_count is not None or not supports_quadrature(identified.problem):
        return fit_with_nodes(node_count or 1, None)
    *coarser, finest = NODE_COUNTS.items()
    for counts in coarser:
        try:
            estimate = fit_with_nodes(*counts)
        except ConvergenceError:  # where the approximation is poor, it may have no maximum
            continue
        if (estimate.integration_shift or 0) <= MAX_INTEGRATION_SHIFT:
            return estimate
    return fit_with_nodes(*finest)


def _can_pool_rows(density: LogDensity, space: SearchSpace) -> bool:
    is_large = density.problem.row_count >= _MIN_POOLED_ROWS and density.layout.coefficient_count > 0
    return (
        is_large
        and density.family_type.is_equidispersed
        and space.latent.is_one_intercept
        and not space.has_large_counts
    )


def build_estimate(
    identified: Identification,
    space: SearchSpace,
    optimum: MarginalOptimum,
    node_count: int = 1,
    check_count: int | None = None,
) -> MixedEstimate:
    """With `check_count`, measure the integration error against that many nodes."""
    mode, family_type = optimum.mode, optimum.mode.density.family_type
    layout = LogDensity(identified.problem, family_type).layout
    point, covariance, shift = optimum.point[layout.hyperparameters], optimum.covariance, None
    if check_count is not None and not space.has_large_counts:
        error = optimum.compute_integration_error(check_count)
        error[layout.hyperparameters] = space.transform_gradient(point, error[layout.hyperparameters])
        shift = math.sqrt(max(error @ covariance @ error, 0))
    assert mode.density.fixed_latent is not None and mode.block.precision is not None
    effects = mode.effects * space.latent.repeat_by_level(~space.find_vanished_terms(point))
    variances, kept = (
        np.array(space.report_auxiliary_variances(point)),
        np.r_[layout.coefficients, layout.auxiliary],
    )
    log_slopes = np.divide(
        2 * optimum.point[layout.auxiliary], variances, out=0 * variances, where=variances > 0
    )
    factors = np.append(np.ones(layout.coefficient_count), log_slopes)
    return MixedEstimate(
        identified,
        family_type.from_variances(variances.tolist()),
        layout.join_blocks(optimum.point[layout.coefficients], effects=effects),
        optimum.joint.factorization,
        optimum.convergence,
        optimum.joint.detail.squared_scores / optimum.joint.detail.weight,
        space,
        point,
        covariance[layout.hyperparameters, layout.hyperparameters],
        mode.density.fixed_latent,
        mode.block.precision,
        mode.effects,
        optimum.mode_gradient,
        mode.adjustment,
        covariance[layout.coefficients, layout.coefficients],
        covariance[np.ix_(kept, kept)] * factors * factors[:, None],
        node_count,
        shift,
    )
