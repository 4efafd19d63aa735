"""The numeric Cholesky factorization L L' of a sparse matrix, by an `EliminationPlan`.

A pivot p with the multipliers l = H[neighbors, p] / H[p, p] gives the entries of the inverse S from those of
its neighbors (Takahashi, Fagan and Chin 1973):

    S[neighbors, p] = -S[neighbors, neighbors] l,    S[p, p] = 1 / H[p, p] - l' S[neighbors, p].

Right-hand sides have shape (size, count).
"""

from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from ratefit.arrays import Array
from ratefit.linalg.block_tridiagonal import BlockTridiagonalCholesky
from ratefit.linalg.elimination_plan import EliminationPlan


class SparseCholesky:
    """`values` fill the plan's first slots. Raises `np.linalg.LinAlgError` unless positive definite."""

    def __init__(self, plan: EliminationPlan, values: Array) -> None:
        self._plan, work = plan, np.zeros(plan.slot_count)
        work[: plan.entry_count] = values
        self._multipliers: list[Array] = []
        for step in plan.rounds:
            entries = work.take(step.slots)
            multipliers = entries / work.take(step.pivots).take(step.owners)
            work[step.neighbors] -= np.bincount(step.neighbor_indexes, multipliers * entries)
            products = multipliers.take(step.first_entries) * entries.take(step.second_entries)
            work[step.targets] -= np.bincount(step.target_indexes, products)
            self._multipliers.append(multipliers)
        self._remainder = BlockTridiagonalCholesky(plan.layout, work.take(plan.remainder_slots))
        work[plan.remainder] = 1
        self._pivots = work[: plan.size].copy()
        if not (self._pivots > 0).all():
            raise np.linalg.LinAlgError
        self.log_determinant = float(np.log(self._pivots).sum()) + self._remainder.log_determinant
        self._scales = self._pivots[:, None] ** -0.5

    @cached_property
    def _factors(self) -> list[tuple[Array, Array, Any, Any]]:
        """Each round's pivots and neighbors, and its multipliers as a matrix and its transpose."""
        factors = []
        for step, multipliers in zip(self._plan.rounds, self._multipliers, strict=True):
            if len(multipliers):
                shape = len(step.pivots), len(step.neighbors)
                matrix = csr_array((multipliers, step.neighbor_indexes, step.starts), shape)
                factors.append((step.pivots, step.neighbors, matrix, matrix.T))
        return factors

    def solve_forward(self, right: Array) -> Array:
        """Compute L^-1 `right`."""
        result, remainder = np.array(right, float, order="C"), self._plan.remainder
        if result.shape[1] == 1:  # building the sparse matrices would cost more than one product
            vector = result[:, 0]
            for step, multipliers in zip(self._plan.rounds, self._multipliers, strict=True):
                products = multipliers * vector.take(step.pivots).take(step.owners)
                vector[step.neighbors] -= np.bincount(step.neighbor_indexes, products)
        else:
            for pivots, neighbors, _, transposed in self._factors:
                result[neighbors] -= transposed @ result.take(pivots, axis=0)
        if len(remainder):
            result[remainder] = self._remainder.solve_forward(result[remainder])
        result *= self._scales
        return result

    def solve_backward(self, right: Array) -> Array:
        """Compute L'^-1 `right`. For standard normal `right`, its covariance is the inverse."""
        result, remainder = np.multiply(right, self._scales, order="C"), self._plan.remainder
        if len(remainder):
            result[remainder] = self._remainder.solve_backward(result[remainder])
        if result.shape[1] == 1:
            vector = result[:, 0]
            for step, multipliers in zip(self._plan.rounds[::-1], self._multipliers[::-1], strict=True):
                products = multipliers * vector.take(step.neighbors).take(step.neighbor_indexes)
                vector[step.pivots] -= np.bincount(step.owners, products, len(step.pivots))
        else:
            for pivots, neighbors, matrix, _ in reversed(self._factors):
                result[pivots] -= matrix @ result.take(neighbors, axis=0)
        return result

    def solve_system(self, right: Array, is_approximate: bool = False) -> Array:
        return self.solve_backward(self.solve_forward(right))

    def compute_inverse_values(self) -> Array:
        """Compute the inverse at the entries of the matrix."""
        plan = self._plan
        inverse = np.empty(plan.slot_count)
        inverse[plan.remainder_slots] = self._remainder.compute_inverse_values()
        for step, multipliers in zip(reversed(plan.rounds), reversed(self._multipliers), strict=True):
            entries = -multipliers * inverse.take(step.neighbors).take(step.neighbor_indexes)
            between = inverse.take(step.targets).take(step.target_indexes)
            pairs = step.first_entries, step.second_entries
            for own, other in (pairs, pairs[::-1]):
                entries -= np.bincount(own, between * multipliers.take(other), len(entries))
            inverse[step.slots] = entries
            explained = np.bincount(step.owners, multipliers * entries, len(step.pivots))
            inverse[step.pivots] = 1 / self._pivots.take(step.pivots) - explained
        return inverse[: plan.entry_count]

    def compute_inverse_entries(self, rows: Array, columns: Array) -> Array:
        """Compute any entries of the inverse, with one solve for each distinct column."""
        if len(np.unique(rows)) < len(np.unique(columns)):
            rows, columns = columns, rows
        distinct, indexes = np.unique(columns, return_inverse=True)
        entries, batch_size = np.empty(len(rows)), max(4_000_000 // self._plan.size, 1)
        for start in range(0, len(distinct), batch_size):
            units = np.arange(self._plan.size)[:, None] == distinct[start : start + batch_size]
            selected = np.flatnonzero(indexes // batch_size == start // batch_size)
            entries[selected] = self.solve_system(units)[rows[selected], indexes[selected] - start]
        return entries

    def refine_log_determinant(self) -> float:
        return self.log_determinant
