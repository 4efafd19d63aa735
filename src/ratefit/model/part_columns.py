"""The columns and offsets of each predictor, in a design that holds those of all the predictors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ratefit.arrays import Array
from ratefit.linalg.design import Design


@dataclass(frozen=True, eq=False)
class PartColumns:
    """Predictor k has the columns from bounds[k] to bounds[k + 1]. Predictor 0 is the count part."""

    bounds: tuple[int, ...]
    offsets: Array  # (part_count, row_count), for the predictors from 1
    effect_predictors: tuple[int, ...] = ()  # for each latent term, the predictor to which its effects add

    @cached_property
    def slices(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(self.bounds)]

    def select_rows(self, rows: Array | slice) -> PartColumns:
        return replace(self, offsets=self.offsets[:, rows])

    def transform_columns(self, basis: Array) -> PartColumns:
        return replace(self, bounds=transform_bounds(self.bounds, basis))

    def split_design(self, design: Design) -> list[Design]:
        return [select_columns(design, columns) for columns in self.slices]

    def compute_predictors(self, designs: Sequence[Design], coefficients: Array) -> list[Array]:
        """Compute the predictors from 1. Leading axes of `coefficients` are batch axes."""
        return [
            design.multiply_coefficients(coefficients[..., columns]) + offset
            for design, columns, offset in zip(designs[1:], self.slices[1:], self.offsets, strict=True)
        ]

    def scale_design(self, design: Design, factors: Sequence[Array]) -> Design:
        """Multiply each row's columns of predictor k by its entry of factors[k].

        Each factor beyond those of the designs is appended as a column, for a constant predictor.
        """
        count, extra = len(self.slices), len(factors) - len(self.slices)
        dense = np.empty((len(design.dense) + extra, design.row_count))
        spans = pairwise(np.searchsorted(design.dense_indexes, self.bounds).tolist())
        for (start, stop), factor in zip(spans, factors, strict=False):
            np.multiply(design.dense[start:stop], factor, out=dense[start:stop])
        for index, factor in enumerate(factors[count:], len(design.dense)):
            dense[index] = factor
        blocks = tuple(
            replace(block, values=block.scale_rows(factors[self._find_predictor(block.column_indexes[0])]))
            for block in design.categorical_blocks
        )
        indexes = np.append(design.dense_indexes, design.column_count + np.arange(extra))
        return Design(design.column_count + extra, dense, indexes, blocks)

    def _find_predictor(self, column: int) -> int:
        return int(np.searchsorted(self.bounds, column, "right")) - 1


def transform_bounds(bounds: Sequence[int], basis: Array) -> tuple[int, ...]:
    """Find the bounds for the columns X `basis`, which must be block diagonal by predictor."""
    counts = [int(basis[start:stop].any(axis=0).sum()) for start, stop in pairwise(bounds)]
    assert sum(counts) == basis.shape[1], "Each column of the basis must belong to one predictor."
    return tuple(np.cumsum([0, *counts]).tolist())


def select_columns(design: Design, columns: slice) -> Design:
    """Return a view of consecutive columns. No categorical block may lie partly among them."""
    rows = slice(*np.searchsorted(design.dense_indexes, [columns.start, columns.stop]))
    blocks = tuple(
        replace(block, column_indexes=block.column_indexes - columns.start)
        for block in design.categorical_blocks
        if columns.start <= block.column_indexes[0] < columns.stop
    )
    indexes = design.dense_indexes[rows] - columns.start
    return Design(columns.stop - columns.start, design.dense[rows], indexes, blocks)


def compute_joint_gram(designs: Sequence[Design], weights: Sequence[Sequence[Array]]) -> Array:
    """Compute the blocks X_j' W_jk X_k, where weights[j][k] has shape (row_count,) and j <= k is read."""
    slices = [slice(*pair) for pair in pairwise(np.cumsum([0, *(d.column_count for d in designs)]))]
    gram = np.empty((slices[-1].stop,) * 2)
    for j, left in enumerate(designs):
        gram[slices[j], slices[j]] = left.compute_gram(weights[j][j])
        for k in range(j + 1, len(designs)):
            block = _compute_cross_gram(left, designs[k], weights[j][k])
            gram[slices[j], slices[k]], gram[slices[k], slices[j]] = block, block.T
    return gram


def _compute_cross_gram(left: Design, right: Design, weights: Array) -> Array:
    block = np.zeros((left.column_count, right.column_count))
    if not weights.any():  # the two parts of a hurdle are independent
        return block
    block[:, right.dense_indexes] = left.multiply_transposed(right.dense * weights).T
    for categorical in right.categorical_blocks:
        by_cell = left.sum_by_group(
            categorical.codes, categorical.cell_count, categorical.scale_rows(weights)
        )
        block[:, categorical.column_indexes] = by_cell @ categorical.table
    return block
