"""The information matrix [X Z]'W[X Z] by blocks, and the prior precision of the effects."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from ratefit.arrays import Array
from ratefit.data.partitions import ConcatenationBuffer
from ratefit.linalg.design import Design
from ratefit.linalg.effects import CodedBlock, SlopeCodes, scale_rows, sum_by_effect
lazy from ratefit.linalg.cross_tables import Entries, merge_entries

_MAX_DENSE_PAIRS = 2**18  # a table of two groupings this small is cheaper than a list of its rows

type Border = tuple[Sequence[Array], Array]  # for m more parameters: (m, row_count) cross terms, and (m, m)


class Information(NamedTuple):
    """A symmetric matrix over the dense parameters and the groups' effects. It adds across partitions."""

    dense: Array
    off_diagonal_block: Array | None = None  # dense parameters by all levels
    diagonal: Array | None = None
    # Effects by effects, for two groupings, or above the diagonal for one that has slopes.
    pairs: dict[tuple[int, int], ConcatenationBuffer[Entries]] | None = None

    def select_effects(self) -> Information:
        return self._replace(dense=np.empty((0, 0)), off_diagonal_block=None)

    def select_leading_parameters(self, count: int) -> Information:
        """Drop the dense parameters from index `count`, and keep the effects."""
        block = None if self.off_diagonal_block is None else self.off_diagonal_block[:count]
        return self._replace(dense=self.dense[:count, :count], off_diagonal_block=block)


class Precision(NamedTuple):
    """The matrix Q of u ~ N(0, Q^-1). It is block diagonal by grouping."""

    diagonal: Array
    lower_entries: Entries = (np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))
    constraints: Any = None  # a sparse A with A u = 0
    cache: list[Any] | None = None  # holds the symbolic analysis that other values of Q can reuse

    @property
    def off_diagonal(self) -> Any:
        """Both triangles as a sparse matrix, or None if all effects are independent."""
        rows, columns, values = self.lower_entries
        if not len(values):
            return None
        lower = csr_array((values, (rows, columns)), (len(self.diagonal),) * 2)
        return lower + lower.T

    def multiply_effects(self, effects: Array) -> Array:
        product: Array = self.diagonal * effects
        rows, columns, values = self.lower_entries
        if effects.ndim > 1:
            return np.array([self.multiply_effects(row) for row in effects]).reshape(effects.shape)
        for own, other in ((rows, columns), (columns, rows)) if len(values) else ():
            product += np.bincount(own, values * effects.take(other), len(product))
        return product


def compute_bordered_gram(design: Design, weights: Array, border: Border | None) -> Array:
    """Compute X'WX, with a row and a column appended for each parameter of `border`."""
    if border is None:
        return design.compute_gram(weights)
    count = design.column_count
    gram = np.empty((count + len(border[1]),) * 2)
    gram[:count, :count], gram[count:, count:] = design.compute_gram(weights), border[1]
    for index, cross in enumerate(border[0], count):
        gram[index, :count] = gram[:count, index] = design.multiply_transposed(cross)
    return gram


def compute_information(
    design: Design | None, groups: tuple[CodedBlock, ...], weights: Array, border: Border | None = None
) -> Information:
    """Compute X'WX, X'WZ and Z'WZ for `weights` of shape (row_count,), or Z'WZ alone without `design`."""
    dense = np.empty((0, 0)) if design is None else compute_bordered_gram(design, weights, border)
    if not groups:
        return Information(dense)
    off_diagonal_block = None
    if design is not None:
        off_diagonal_block = np.hstack([group.sum_design(design, weights) for group in groups])
        if border is not None:
            rows = [sum_by_effect(groups, cross) for cross in border[0]]
            off_diagonal_block = np.vstack([off_diagonal_block, *rows])
    return Information(dense, off_diagonal_block, *compute_effects_information(groups, [[weights]]))


def compute_effects_information(
    groups: Sequence[CodedBlock], weights: Sequence[Sequence[Array]]
) -> tuple[Array, dict[tuple[int, int], ConcatenationBuffer[Entries]]]:
    """Compute Z'WZ as the last fields of `Information`. `weights[j][k]` are for the predictors j and k."""
    diagonals, entries = [], {}
    for index, group in enumerate(groups):
        own = weights[group.predictor][group.predictor]
        if isinstance(group, SlopeCodes):
            diagonal, entries[index, index] = _sum_within_levels(group, own)
            diagonals.append(diagonal)
        else:
            diagonals.append(group.sum_by_level(own))
    for (i, a), (j, b) in combinations(enumerate(groups), 2):
        entries[i, j] = _list_cross_entries(a, b, weights[a.predictor][b.predictor])
    pairs = {
        key: ConcatenationBuffer(pieces, sum(len(piece[0]) for piece in pieces), merge_entries)
        for key, pieces in entries.items()
    }
    return np.concatenate(diagonals), pairs


def _sum_within_levels(group: SlopeCodes, weights: Array) -> tuple[Array, list[Entries]]:
    """Compute one block of Z'WZ: its diagonal, and its entries above that."""
    diagonal, levels, components = (
        np.zeros(group.level_count),
        np.arange(group.group_count),
        group.list_components(),
    )
    pieces: list[Entries] = [(levels[:0], levels[:0], np.empty(0))]
    for index, (start, values) in enumerate(components):
        scaled = scale_rows(weights, values)
        for other_start, other_values in components[index:]:
            totals = np.bincount(group.codes, scale_rows(scaled, other_values), len(levels))
            if other_start == start:
                diagonal[start : start + len(levels)] = totals
            else:
                pieces.append((levels + start, levels + other_start, totals))
    return diagonal, pieces


def _list_cross_entries(a: CodedBlock, b: CodedBlock, weights: Array) -> list[Entries]:
    """List the entries of Z_a'W Z_b. They may repeat."""
    rows, columns, cell_count = a.codes, b.codes, a.group_count * b.group_count
    products = [
        (a_start, b_start, scale_rows(scale_rows(weights, a_values), b_values))
        for a_start, a_values in a.list_components()
        for b_start, b_values in b.list_components()
    ]
    if cell_count <= min(_MAX_DENSE_PAIRS, len(weights)):
        cells = a.codes * b.group_count + b.codes
        products = [(i, j, np.bincount(cells, values, cell_count)) for i, j, values in products]
        used = np.flatnonzero(np.any([table for _, _, table in products], axis=0))
        rows, columns = np.divmod(used, b.group_count)
        products = [(i, j, table[used]) for i, j, table in products]
    return [(rows + i if i else rows, columns + j if j else columns, values) for i, j, values in products]
