"""The maximum likelihood of a compound family, by way of every model that is nested in it.

Each predictor beside eta is absent, constant or free. A model starts from the maxima of those one step
simpler, and keeps the best of them if it finds nothing higher. Its likelihood is thus at least theirs.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.families import CountFamily
from ratefit.families.compound import DISPERSION_PART
from ratefit.model.identification import Identification
from ratefit.model.log_density import LogDensity
from ratefit.model.part_identification import get_predictor_slices
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.limits import (
    Geometry,
    Limit,
    fix_null_directions,
    maximize_locally,
    maximize_to_limit,
)
from ratefit.optimization.maximum_likelihood import Estimate
from ratefit.optimization.newton import ConvergenceError

_ABSENT, _CONSTANT, _FREE = range(3)
_BOUNDARY_VALUE = -60.0  # a logit or a log variance that is indistinguishable from minus infinity
_ABSENT_SHIFT = -1e12
_MIN_START_VALUE = -6.0  # below this mean, a predictor is on the plateau of its boundary
_START_SHIFT = 2.0  # of a predictor, for the starts that look for a second mode
_SEARCH_TOLERANCE, _SUBSAMPLE_TOLERANCE = 1e-3, 0.05
# A deficit in a subsample's log-likelihood, of over 6 standard errors, that the other rows will not reverse.
_DECISIVE_DEFICIT = 20.0
_MIN_MODE_DIFFERENCE = 0.05  # in the log-likelihood, for two maxima on a subsample to count as distinct

type _Node = tuple[int, ...]  # for each predictor beside eta: absent, constant or free


class _Block(NamedTuple):
    """The parameters of one predictor beside eta. Vectors have an entry for every parameter."""

    columns: slice
    constant: Array  # the direction that is nearest to adding 1 to the predictor
    origin: Array  # the values that are nearest to cancelling its offset
    means: Array  # its mean over the rows is means @ (parameters - origin)
    start: float
    levels: tuple[int, ...]

    def set_value(self, parameters: Array, value: float) -> Array:
        changed = parameters.copy()
        changed[self.columns] = (self.origin + value * self.constant)[self.columns]
        return changed

    def leave_boundary(self, parameters: Array) -> Array:
        is_interior = self.means @ (parameters - self.origin) > _MIN_START_VALUE
        return parameters if is_interior else self.set_value(parameters, self.start)


class _Candidate(NamedTuple):
    value: float
    parameters: Array
    node: _Node
    information: Array


class NestedSearch:
    """`density` has no latent terms."""

    def __init__(self, identified: Identification, density: LogDensity, log_rate: float) -> None:
        self.identified, self.density = identified, density
        self.geometry = Geometry.from_identification(identified, density.layout.auxiliary_count)
        self.start, self.blocks = self._build_blocks(log_rate)
        self.top = tuple(block.levels[-1] for block in self.blocks)

    def _build_blocks(self, log_rate: float) -> tuple[Array, list[_Block]]:
        sample, layout = self.identified.subsample or self.identified.problem, self.density.layout

        def sum_columns(partition: EncodedPartition) -> tuple[Array, Array, float]:
            assert partition.parts is not None
            ones = np.ones(partition.row_count)
            offsets = partition.sum_scores([0 * ones, *partition.parts.offsets])[0]
            return (
                partition.sum_scores([ones] * len(partition.designs))[0],
                offsets,
                partition.sum_weighted(ones),
            )

        totals, offsets, weight = sample.partitions.map_reduce(sum_columns)
        gram, ones = self.identified.initial_hessian, np.ones(layout.auxiliary_count)
        constant, means = np.append(gram.solve_system(totals), ones), np.append(totals / weight, ones)
        origin = np.append(-gram.solve_system(offsets), 0 * ones)
        mean_columns, *slices = get_predictor_slices(sample)
        slices += [slice(j, j + 1) for j in range(layout.auxiliary.start, layout.auxiliary.stop)]
        specs = [*self.density.family_type.part_specs, *[DISPERSION_PART] * layout.auxiliary_count]
        start, blocks = np.zeros(layout.size), []
        start[mean_columns] = log_rate * constant[mean_columns]
        for columns, spec in zip(slices, specs, strict=True):
            mask = np.zeros(layout.size)
            mask[columns] = 1
            own_means = mask * means
            is_nested = bool(spec.boundary_code) and abs(constant @ own_means - 1) < 1e-6
            levels = (_ABSENT, _CONSTANT, _FREE) if mask.sum() > 1 else (_ABSENT, _FREE)
            # Rounding error in the other coefficients would meet a penalty when the constant is large.
            mask *= np.abs(constant * means) > 1e-9 if is_nested else 1
            blocks.append(
                _Block(
                    columns,
                    mask * constant,
                    origin,
                    own_means,
                    spec.start,
                    levels if is_nested else (_FREE,),
                )
            )
            start = blocks[-1].set_value(start, _BOUNDARY_VALUE if is_nested else spec.start)
        return start, blocks

    def _restrict_geometry(self, geometry: Geometry, node: _Node) -> Geometry:
        is_kept, constants = np.ones(len(self.start), bool), []
        for block, level in zip(self.blocks, node, strict=True):
            is_kept[block.columns] = level == _FREE
            constants += [block.constant] * (level == _CONSTANT)
        return geometry.restrict_directions(np.column_stack([geometry.whitening[:, is_kept], *constants]))

    def _search_nodes(self, density: LogDensity, geometry: Geometry, tolerance: float) -> list[_Candidate]:
        """List the maxima of every nested model, from the highest."""
        candidates: list[_Candidate] = []
        best: dict[_Node, Array] = {}
        failure = None
        for node in product(*(block.levels for block in self.blocks)):
            starts = []
            for k, block in enumerate(self.blocks):
                if index := block.levels.index(node[k]):
                    simpler = (*node[:k], block.levels[index - 1], *node[k + 1 :])
                    starts.append(block.leave_boundary(best[simpler]))
                    if sum(map(bool, node)) == index == 1 and density is self.density:
                        starts.append(block.set_value(best[simpler], block.start + 2 * _START_SHIFT))
            starts = starts or [self.start]
            if node == self.top and density is self.density:
                starts += self._list_distant_starts(starts[0])
            for start in starts:
                try:
                    candidates.append(self._maximize_node(density, geometry, node, start, tolerance))
                except ConvergenceError as error:
                    failure = error
            nested = [c for c in candidates if all(a <= b for a, b in zip(c.node, node, strict=True))]
            best[node] = max(nested, key=lambda c: c.value).parameters if nested else starts[0]
        if not candidates:
            assert failure is not None
            raise failure
        return sorted(candidates, key=lambda candidate: -candidate.value)

    def _list_distant_starts(self, parameters: Array) -> list[Array]:
        """Give each predictor in turn a large value, at which it may explain what another did."""
        starts = []
        for block in self.blocks:
            if _ABSENT in block.levels:
                start = parameters
                for other in self.blocks:
                    start = other.set_value(start, other.start + _START_SHIFT * (1 if other is block else -1))
                starts.append(start)
        return starts

    def _maximize_node(
        self, density: LogDensity, geometry: Geometry, node: _Node, start: Array, tolerance: float
    ) -> _Candidate:
        restricted = self._restrict_geometry(geometry, node)
        # Where the mean is large, even `_BOUNDARY_VALUE` could explain a zero better than the counts do.
        absent = [block.constant for block, level in zip(self.blocks, node, strict=True) if level == _ABSENT]
        shift = _ABSENT_SHIFT * sum(absent)
        optimum = maximize_locally(
            lambda parameters, order: density.compute_derivatives(parameters + shift, order),
            start,
            restricted,
            tolerance,
        )
        return _Candidate(
            optimum.value, optimum.parameters, node, optimum.derivatives.factorization.information
        )

    def find_interior_start(self) -> Array:
        """Find a rough maximum, and reset each predictor that is near its boundary in any row."""
        parameters = self._search_nodes(self.density, self.geometry, _SUBSAMPLE_TOLERANCE)[0].parameters
        for block in self.blocks:
            values = self.geometry.probes[:, block.columns] @ (parameters - block.origin)[block.columns]
            if _ABSENT in block.levels and values.min() < _MIN_START_VALUE:
                parameters = block.set_value(parameters, block.start)
        return parameters

    def find_maximum(self) -> Limit:
        objective, geometry, subsample = (
            self.density.compute_derivatives,
            self.geometry,
            self.identified.subsample,
        )
        if subsample is not None:
            # An outlier that the subsample missed can overflow at its estimate.
            with suppress(ConvergenceError):
                return self._continue_from_subsample(replace(self.density, problem=subsample))
        best = self._search_nodes(self.density, geometry, _SEARCH_TOLERANCE)[0]
        return maximize_to_limit(objective, best.parameters, geometry)

    def _continue_from_subsample(self, density: LogDensity) -> Limit:
        """Maximize on all the rows from each maximum that the subsample does not rule out."""
        share = density.problem.row_count / self.density.problem.row_count
        geometry = replace(self.geometry, total_weight=self.geometry.total_weight * share)
        candidates = self._search_nodes(density, geometry, _SUBSAMPLE_TOLERANCE)
        row_weight, rivals = geometry.row_weight, list[_Candidate]()
        for candidate in candidates:
            is_new = all(
                other.node != candidate.node
                or other.value - candidate.value > _MIN_MODE_DIFFERENCE * row_weight
                for other in rivals
            )
            is_close = candidates[0].value - candidate.value < _DECISIVE_DEFICIT * row_weight
            # A constant predictor is an interior point of the free one, and needs no maximum of its own.
            if is_new and is_close and (_CONSTANT not in candidate.node or not rivals):
                rivals.append(candidate)
        objective, best = self.density.compute_derivatives, rivals[0]
        if len(rivals) == 1:
            return maximize_to_limit(objective, best.parameters, self.geometry, best.information / share)
        maxima = []
        for rival in rivals:
            start = rival.parameters
            for block, level in zip(self.blocks, rival.node, strict=True):
                start = start if level == _ABSENT else block.leave_boundary(start)
            maxima.append(
                self._maximize_node(self.density, self.geometry, rival.node, start, _SEARCH_TOLERANCE)
            )
        return maximize_to_limit(objective, max(maxima, key=lambda c: c.value).parameters, self.geometry)


def build_density(
    identified: Identification, family_type: type[CountFamily], fixed_scales: Mapping[int, float]
) -> LogDensity:
    if not fixed_scales:
        return LogDensity(identified.problem, family_type)
    variances = [scale**2 for _, scale in sorted(fixed_scales.items())]
    return LogDensity.from_family(identified.problem, family_type.from_variances(variances))


def fit_compound_family(
    identified: Identification,
    family_type: type[CountFamily],
    log_rate: float,
    fixed_scales: Mapping[int, float],
) -> Estimate:
    search = NestedSearch(identified, build_density(identified, family_type, fixed_scales), log_rate)
    try:
        limit = search.find_maximum()
    except ConvergenceError as error:
        raise ConvergenceError(
            f"The likelihood of this {family_type.label} model has no clear maximum after {error.record}. "
            "With few events, several parts can diverge together. Drop terms from the zero or dispersion "
            "part, or use bayes().",
            error.record,
        ) from error
    return build_limit_estimate(identified, search.density, search.geometry, limit)


def build_limit_estimate(
    identified: Identification, density: LogDensity, geometry: Geometry, limit: Limit
) -> Estimate:
    """Set a variance that is at its boundary to zero, and remove the directions without information."""
    layout, optimum = density.layout, limit.optimum
    coefficients, auxiliary = optimum.parameters[layout.coefficients], optimum.parameters[layout.auxiliary]
    if limit.null.size and layout.auxiliary_count:
        boundary = LogDensity.from_family(
            density.problem, density.family_type.from_variances([0.0] * len(auxiliary))
        )
        tolerance = optimum.derivatives.rounding_error * geometry.row_weight + 1e-12 * abs(optimum.value)
        if boundary.compute_derivatives(coefficients, 1).value >= optimum.value - tolerance:
            geometry = Geometry.from_identification(identified, 0)
            limit = maximize_to_limit(boundary.compute_derivatives, coefficients, geometry)
            return build_limit_estimate(identified, boundary, geometry, limit)
    derivatives: Any = optimum.derivatives
    family = density.build_family(optimum.parameters)
    if limit.null.size:
        identified, coefficients = fix_null_directions(identified, geometry, coefficients, limit.null)
        reduced = replace(density, problem=identified.problem)
        derivatives = reduced.compute_derivatives(np.append(coefficients, auxiliary), 2)
    sums = derivatives.detail
    score_scale = sums.squared_scores / sums.weight if sums.weight > 0 else math.nan
    return Estimate(
        identified, family, coefficients, derivatives.factorization, optimum.convergence, score_scale
    )
