"""A concave quadratic in the coefficients and effects that approximates the likelihood and their priors.

The effects' own prior is left out. Its gradient and information are means over a sample of points, so for a
sample of the posterior its error has no linear or quadratic part. It serves only to propose draws.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from ratefit.arrays import Array
from ratefit.families import Family
from ratefit.linalg.effects import count_predictors, sum_by_effect
from ratefit.linalg.information import Information
from ratefit.linalg.sparse_block import list_cross_entries
from ratefit.model.likelihood import compute_joint_information
from ratefit.model.log_density import LogDensity
from ratefit.model.partition import EncodedPartition
from ratefit.parallel import split_range

_BLOCK_VALUES = 100_000  # points × rows held at once
_MAX_VALUES, _MIN_POINTS = 2_000_000, 8  # points × rows; many rows need few points
_MIN_INFORMATION = 1e-12  # of a row, so that the pattern of Z'WZ does not depend on the point
# Nodes are evenly spaced in log(1 + alpha max(y)). A row's weight then has a relative error under 1%.
_NODE_SPACING = 0.25
_MAX_LOG_ALPHA = 8.0


class Quadratic(NamedTuple):
    """Leading axes are batch axes. `size` counts the coefficients and then the effects."""

    gradient: Array  # (size,)
    dense_rows: Array  # (coefficient_count, size): the information in the coefficients' rows
    diagonal: Array  # (size,): that of the effects, after a zero for each coefficient
    values: Array  # the information between effects, at the pattern


def sum_row_information(density: LogDensity, family: Family, points: Array) -> tuple[Array, Information]:
    """Sum the mean gradient and information over `points`, which hold coefficients and effects."""

    def sum_partition(part: EncodedPartition) -> tuple[Array, Information]:
        designs, count = part.designs, len(part.designs)
        scores, weights = np.zeros((count, part.row_count)), np.zeros((count, count, part.row_count))
        for span in split_range(len(points), max(_BLOCK_VALUES // max(part.row_count, 1), 1)):
            eta = part.compute_predictor(points[span])
            rows = part.bind_family(family, points[span]).compute_derivatives(
                part.y, eta, 2, part.distinct_counts
            )
            for j in range(count):
                scores[j] += np.broadcast_to(rows.score[j], eta.shape).sum(axis=0)
                for k in range(j, count):
                    weights[j, k] += np.broadcast_to(rows.information[j][k], eta.shape).sum(axis=0)
        scores, weights = np.nan_to_num(scores / len(points)), np.nan_to_num(weights / len(points))
        weights = part.apply_weights(_floor_information(weights))
        in_effects = sum_by_effect(part.groups, *part.apply_weights(scores)[: count_predictors(part.groups)])
        gradient = np.append(part.sum_scores(list(scores))[0], in_effects)
        return gradient, compute_joint_information(designs, part.groups, [list(row) for row in weights])

    return density.problem.partitions.map_reduce(sum_partition)


def _floor_information(weights: Array) -> Array:
    """Make each row's matrix positive definite. The shape is (K, K, row_count); its upper half is read."""
    if len(weights) == 1:
        return np.maximum(weights, _MIN_INFORMATION)
    values, vectors = np.linalg.eigh(weights.transpose(2, 0, 1), "U")
    return np.asarray(
        (vectors * np.maximum(values, _MIN_INFORMATION)[:, None] @ vectors.mT).transpose(1, 2, 0)
    )


class Surrogate:
    """The quadratic is interpolated between nodes in the family's first variance parameter."""

    def __init__(self, density: LogDensity, points: Array, pattern: Sequence[Array]) -> None:
        """`points` end with the layout's parameters. `pattern` has the effects' lower entries."""
        layout, self._density, self._pattern = density.layout, density, pattern
        points = points[-max(_MAX_VALUES // density.problem.row_count, _MIN_POINTS) :, -layout.size :]
        self._points, self._auxiliary = (
            layout.drop_hyperparameters(points),
            points[:, layout.auxiliary].mean(axis=0),
        )
        self.centre = self._points.mean(axis=0)
        self._max_count = max(density.problem.partitions.map_reduce(lambda part: [part.y.max(initial=1)]))
        self._nodes: dict[int, Quadratic] = {}

    def _get_node(self, index: int) -> Quadratic:
        if index not in self._nodes:
            auxiliary = self._auxiliary.copy()
            auxiliary[:1] = math.log(math.expm1(max(index, 1e-4) * _NODE_SPACING) / self._max_count)
            self._nodes[index] = self._compute_quadratic(self._density.family_type.from_predictors(auxiliary))
        return self._nodes[index]

    def _compute_quadratic(self, family: Family) -> Quadratic:
        layout, prior = self._density.layout, self._density.prior
        gradient, information = sum_row_information(self._density, family, self._points)
        assert (
            prior is not None
            and information.diagonal is not None
            and information.off_diagonal_block is not None
        )
        gradient[layout.coefficients] += prior.compute_gradient(self._points[:, layout.coefficients]).mean(
            axis=0
        )
        dense = information.dense + prior.compute_secant_information(self.centre[layout.coefficients])
        rows, columns, values = list_cross_entries(information, layout.level_counts)
        if len(self._pattern[0]):
            values = csr_array((values, (rows, columns)), (len(information.diagonal),) * 2)[*self._pattern]
        diagonal = np.append(np.zeros(layout.coefficient_count), information.diagonal)
        return Quadratic(gradient, np.hstack([dense, information.off_diagonal_block]), diagonal, values)

    def interpolate_nodes(self, auxiliary: Array) -> Quadratic:
        """Compute the quadratic for each row of `auxiliary`, or one for all rows if it has no columns."""
        if not auxiliary.shape[1]:
            return Quadratic(*(block[None] for block in self._get_node(0)))
        positions = (
            np.log1p(self._max_count * np.exp(np.fmin(auxiliary[:, 0], _MAX_LOG_ALPHA))) / _NODE_SPACING
        )
        indexes = np.union1d(positions.astype(int), positions.astype(int) + 1)
        weights = np.maximum(1 - np.abs(positions[:, None] - indexes), 0)
        nodes = zip(*map(self._get_node, indexes.tolist()), strict=True)
        return Quadratic(*(np.tensordot(weights, np.array(blocks), 1) for blocks in nodes))
