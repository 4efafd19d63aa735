"""The derivative of a row's K predictors in the dense parameters: a matrix X_i of shape (K, size)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np

from ratefit.arrays import Array
from ratefit.linalg.design import Design
from ratefit.model.part_columns import compute_joint_gram
from ratefit.model.partition import EncodedPartition


class PartDesign(Protocol):
    def scale_rows(self, factors: Array) -> Design:
        """Return the design whose row i is X_i' f_i, for `factors` of shape (K, row_count)."""

    def compute_gram(self, weights: Array) -> Array:
        """Compute sum_i X_i' W_i X_i, for symmetric `weights` of shape (K, K, row_count)."""

    def compute_forms(self, matrix: Array) -> Array:
        """Compute each X_i M X_i', of shape (K, K, row_count), for a symmetric M."""

    def select_rows(self, rows: Array) -> PartDesign: ...


@dataclass(frozen=True, eq=False)
class BlockDesign:
    """Each parameter belongs to one predictor."""

    rows: EncodedPartition
    auxiliary_count: int

    @cached_property
    def _designs(self) -> list[Design]:
        return (
            self.rows.designs + [Design.from_dense(np.ones((1, self.rows.row_count)))] * self.auxiliary_count
        )

    def scale_rows(self, factors: Array) -> Design:
        assert self.rows.parts is not None
        return self.rows.parts.scale_design(self.rows.design, list(factors))

    def compute_gram(self, weights: Array) -> Array:
        return compute_joint_gram(self._designs, [list(row) for row in weights])

    def compute_forms(self, matrix: Array) -> Array:
        designs = self._designs
        slices = [slice(*pair) for pair in pairwise(np.cumsum([0, *(d.column_count for d in designs)]))]
        forms = np.empty((len(designs), len(designs), self.rows.row_count))
        for j, left in enumerate(designs):
            forms[j, j] = left.compute_quadratic_forms(matrix[slices[j], slices[j]])
            for k in range(j + 1, len(designs)):
                forms[j, k] = forms[k, j] = _compute_cross_forms(
                    left, designs[k], matrix[slices[j], slices[k]]
                )
        return forms

    def select_rows(self, rows: Array) -> BlockDesign:
        return BlockDesign(self.rows.select_rows(rows), self.auxiliary_count)


def _compute_cross_forms(left: Design, right: Design, matrix: Array) -> Array:
    """Compute x'Mz for each row x of `left` and z of `right`."""
    forms = np.einsum("jn,jn->n", left.multiply_coefficients(matrix[:, right.dense_indexes].T), right.dense)
    for block in right.categorical_blocks:
        by_cell = (block.table @ matrix[:, block.column_indexes].T).T
        forms += block.scale_rows(left.multiply_by_group(by_cell, block.codes))
    return np.asarray(forms)


@dataclass(frozen=True, eq=False)
class DenseDesign:
    """Every parameter moves every predictor, as when random effects follow the coefficients."""

    values: Array  # (K, size, row_count)

    @staticmethod
    def from_blocks(design: BlockDesign, effect_changes: Sequence[Array | float]) -> DenseDesign:
        """Subtract effect_changes[k], of shape (size, row_count), from predictor k."""
        ones, count = np.ones(design.rows.row_count), len(design.rows.designs) + design.auxiliary_count
        values = np.array([design.scale_rows(np.outer(unit, ones)).to_dense() for unit in np.eye(count)])
        for columns, change in zip(values, effect_changes, strict=False):
            columns -= change
        return DenseDesign(values)

    def scale_rows(self, factors: Array) -> Design:
        return Design.from_dense(np.einsum("kpn,kn->pn", self.values, factors))

    def compute_gram(self, weights: Array) -> Array:
        terms = (
            self.scale_rows(row).dense @ columns.T for row, columns in zip(weights, self.values, strict=True)
        )
        return np.asarray(sum(terms))

    def compute_forms(self, matrix: Array) -> Array:
        return np.asarray(np.einsum("jpn,kpn->jkn", matrix @ self.values, self.values))

    def select_rows(self, rows: Array) -> DenseDesign:
        return DenseDesign(self.values[:, :, rows])
