"""The log density and its gradient at a few points, for thousands of calls on rows in memory.

Points have shape (chain_count, layout.size). Callers ignore floating-point warnings: a value that is not
finite is a rejected proposal.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ratefit.arrays import Array
from ratefit.data.partitions import InMemoryPartitions, sum_results
from ratefit.families import CountFamily
from ratefit.linalg.design import Design
from ratefit.linalg.effects import EffectsBlock, GroupCodes, SortedGroupCodes, add_effects, sum_by_effect
from ratefit.model.batch_density import BatchDensity
from ratefit.model.layout import ParameterLayout
from ratefit.model.partition import EncodedPartition
from ratefit.parallel import split_range

_BLOCK_ROWS = 8192  # for a few chains, these stay in cache
_MAX_DENSE_VALUES = 30_000  # up to here, a product with dummy columns beats looking up factor codes
_BLOCKS_PER_THREAD = 12  # less work than this does not repay a thread


class _RowBlock:
    """Rows that are sorted by the grouping at `sorted_index`."""

    def __init__(self, rows: EncodedPartition, sorted_index: int, layout: ParameterLayout) -> None:
        if rows.design.categorical_blocks and rows.row_count * rows.design.column_count <= _MAX_DENSE_VALUES:
            rows = replace(rows, design=Design.from_dense(rows.design.to_dense()))
        self.rows, self.weights, self.layout = rows, rows.apply_weights(np.ones(rows.row_count)), layout
        self.groups: list[EffectsBlock] = [
            SortedGroupCodes(group) if k == sorted_index and isinstance(group, GroupCodes) else group
            for k, group in enumerate(rows.groups)
        ]

    def _compute_predictor(self, points: Array) -> Array:
        design = self.rows.designs[0]
        eta = design.multiply_coefficients(points[:, : design.column_count])
        eta += self.rows.offset
        return add_effects(eta, self.groups, points[:, self.layout.effects]) if self.groups else eta

    def _bind_family(self, family: CountFamily, points: Array) -> CountFamily:
        if self.rows.parts is None:
            return family
        return self.rows.bind_family(family, self.layout.drop_hyperparameters(points))

    def sum_cumulants(self, family: CountFamily, points: Array) -> Array:
        family = self._bind_family(family, points)
        return family.sum_cumulants(self.rows.y, self.weights, self._compute_predictor(points))

    def sum_derivatives(
        self, family: CountFamily, points: Array, with_value: bool
    ) -> tuple[Array | None, Array]:
        """Sum the cumulants, and the kernel's gradient."""
        rows, layout, eta = self.rows, self.layout, self._compute_predictor(points)
        family, gradient = self._bind_family(family, points), np.zeros(points.shape)
        scores = family.compute_kernel_scores(rows.y, eta)
        gradient[:, layout.coefficients], gradient[:, layout.auxiliary] = rows.sum_scores(scores)
        if self.groups:
            gradient[:, layout.effects] = sum_by_effect(
                self.groups, *map(rows.apply_weights, scores[: len(rows.designs)])
            )
        return family.sum_cumulants(rows.y, self.weights, eta) if with_value else None, gradient


class ChainDensity:
    def __init__(self, batch: BatchDensity, purpose: str) -> None:
        """`purpose` is the subject of the error if the rows are not in memory."""
        self._batch, self._density = batch, batch.density
        problem, layout = batch.density.problem, batch.density.layout
        largest = int(np.argmax(problem.level_counts)) if problem.level_counts else 0
        blocks = []
        for part in problem.partitions.require_in_memory(purpose):
            order = (
                np.argsort(part.groups[largest].codes, kind="stable")
                if part.groups
                else np.arange(part.row_count)
            )
            spans = split_range(part.row_count, _BLOCK_ROWS) if part.row_count else []
            blocks += [_RowBlock(part.select_rows(order[span]), largest, layout) for span in spans]
        self._tasks = [blocks[span] for span in split_range(len(blocks), _BLOCKS_PER_THREAD)]

    def _sum_blocks[T](self, function: Callable[[_RowBlock], T]) -> T:
        if len(self._tasks) == 1:
            return sum_results(map(function, self._tasks[0]))
        return InMemoryPartitions(self._tasks).map_reduce(lambda blocks: sum_results(map(function, blocks)))

    def _build_family(self, points: Array) -> CountFamily:
        family = self._density.build_family(points)
        assert isinstance(family, CountFamily)
        return family

    def _complete_values(self, points: Array, cumulants: Array) -> Array:
        return self._batch.complete_likelihood(points, cumulants) + self._density.compute_log_prior(points)

    def compute_values(self, points: Array) -> Array:
        family = self._build_family(points)
        return self._complete_values(
            points, self._sum_blocks(lambda block: block.sum_cumulants(family, points))
        )

    def compute_gradients(self, points: Array, with_value: bool) -> tuple[Array | None, Array]:
        family = self._build_family(points)
        cumulants, gradient = self._sum_blocks(
            lambda block: block.sum_derivatives(family, points, with_value)
        )
        if self._density.has_hyperparameter_gradient and (normalizer := self._batch.normalizer) is not None:
            index = self._density.layout.auxiliary.start
            gradient[:, index] += normalizer.compute_derivatives(points[:, index])[1]
        self._density.add_prior_gradient(points, gradient)
        return None if cumulants is None else self._complete_values(points, cumulants), gradient
