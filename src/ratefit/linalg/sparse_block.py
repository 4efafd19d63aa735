"""The block H = Z'WZ + Q of any latent terms, factorized directly where its fill allows.

Constraints A u = 0 are imposed by conditioning (Rue and Held 2005, section 2.3.3): with V = H^-1 A', the
inverse becomes H^-1 - V (A V)^-1 V', and the determinant is multiplied by |A V| / |A A'|.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
lazy from scipy.sparse import csr_array

from ratefit.arrays import Array
from ratefit.errors import RatefitError
from ratefit.linalg.effects import CodedBlock
from ratefit.linalg.elimination_plan import EliminationPlan
from ratefit.linalg.information import Information, Precision
from ratefit.linalg.iterative import IterativePlan, IterativeSolver
from ratefit.linalg.sparse_cholesky import SparseCholesky

# A factorization is direct if it costs no more than a dense one of this size, or than blocks of the second
# size for all the effects. The pairs of its rounds are limited likewise, since each takes 24 bytes.
_MAX_DENSE_SIZE, _MAX_BLOCK_SIZE = 1_500, 300
_MAX_PAIR_COUNT, _MAX_FEW_LEVEL_PAIR_COUNT, _MAX_PAIRS_PER_ENTRY = 2e6, 1e7, 5
# A constrained matrix may be singular off its subspace, so its diagonal is raised. The relative part is just
# above rounding error: more would bias the determinant where large entries of Q nearly cancel.
_JITTER, _ABSOLUTE_JITTER = 1e-15, 1e-8
_REPAIRS = 10.0 ** np.arange(-3, 7)


class SparseStructure:
    """The analysis of one list of entries below the diagonal, which may have repeats."""

    def __init__(self, level_counts: Sequence[int], rows: Array, columns: Array) -> None:
        self.size = size = sum(level_counts)
        self.given = rows, columns
        keys, self.entry_indexes = np.unique(rows.astype(np.int64) * size + columns, return_inverse=True)
        self.rows, self.columns = np.divmod(keys, size)
        self.starts = np.searchsorted(self.rows, np.arange(size + 1))
        has_few_levels = size - max(level_counts) <= _MAX_DENSE_SIZE
        budget = _MAX_FEW_LEVEL_PAIR_COUNT if has_few_levels else _MAX_PAIR_COUNT
        plan = EliminationPlan(size, keys, budget + _MAX_PAIRS_PER_ENTRY * len(keys))
        self.plan: EliminationPlan | IterativePlan = plan
        if len(level_counts) > 1 and plan.layout.cost > max(_MAX_DENSE_SIZE**3, size * _MAX_BLOCK_SIZE**2):
            self.plan = IterativePlan(size, keys, np.arange(len(level_counts)).repeat(level_counts))

    def factorize_values(self, values: Array) -> SparseCholesky | IterativeSolver:
        if isinstance(self.plan, IterativePlan):
            return IterativeSolver(self.plan, values)
        return SparseCholesky(self.plan, values)

    def to_matrix(self, values: Array) -> Any:
        """Build the strict lower triangle."""
        return csr_array((values, self.columns, self.starts), (self.size, self.size))


def list_cross_entries(information: Information, level_counts: Sequence[int]) -> tuple[Array, Array, Array]:
    """List the rows, columns and values of Z'WZ below the diagonal."""
    starts = np.cumsum((0, *level_counts))
    pieces = [
        (rows + starts[j], columns + starts[i], values)
        for (i, j), buffer in (information.pairs or {}).items()
        for columns, rows, values in buffer.pieces
    ]
    empty = np.empty(0, np.intp)
    rows, columns, values = map(np.concatenate, zip((empty, empty, np.empty(0)), *pieces, strict=True))
    return rows, columns, values


class SparseBlock:
    """Has the interface of `GroupBlock` for random effects. Arrays of effects have them in the last axis."""

    def __init__(
        self,
        data_diagonal: Array,
        cross_entries: tuple[Array, Array, Array],
        level_counts: tuple[int, ...],
        precision: Precision,
    ) -> None:
        self.level_counts, self.precision = level_counts, precision
        self.diagonal = data_diagonal + precision.diagonal
        rows, columns, values = map(np.append, precision.lower_entries, cross_entries, strict=True)
        self._structure = structure = self._find_structure(rows, columns)
        off_diagonal = np.bincount(structure.entry_indexes, values, len(structure.rows))
        self.is_direct = isinstance(structure.plan, EliminationPlan)
        # Rows with negative information can make H indefinite. A larger diagonal still gives ascent steps.
        for boost in (0 if precision.constraints is None else _JITTER, *_REPAIRS):
            diagonal = self.diagonal + boost * (np.abs(data_diagonal) + precision.diagonal)
            if precision.constraints is not None:
                diagonal[precision.constraints.indices] += _ABSOLUTE_JITTER
            try:
                self._solver = structure.factorize_values(np.append(diagonal, off_diagonal))
            except np.linalg.LinAlgError:
                continue
            self.is_repaired = boost > _JITTER
            return
        raise RatefitError("The fit overflowed. Check the offset, and the covariates for extreme values.")

    @staticmethod
    def from_precision(precision: Precision, level_counts: tuple[int, ...] = ()) -> SparseBlock:
        """Factorize `precision` alone. Without `level_counts`, it counts as one term."""
        empty, size = np.empty(0, np.intp), len(precision.diagonal)
        entries = empty, empty, np.empty(0)
        return SparseBlock(np.zeros(size), entries, level_counts or (size,), precision._replace(cache=None))

    def _find_structure(self, rows: Array, columns: Array) -> SparseStructure:
        cache = [] if self.precision.cache is None else self.precision.cache
        for structure in cache[:]:
            if all(map(np.array_equal, structure.given, (rows, columns), strict=True)):
                return structure  # type: ignore[no-any-return]
        cache[:] = [structure := SparseStructure(self.level_counts, rows, columns)]
        return structure

    @cached_property
    def _conditioning(self) -> tuple[Array, Array, float]:
        """With C C' = A V: the matrices C^-1 V' and C^-1 A, and the change of the log determinant."""
        constraints = self.precision.constraints.toarray()
        solved = self._solver.solve_system(constraints.T).T
        root = np.linalg.cholesky(solved @ constraints.T)
        change = 2 * np.log(root.diagonal()).sum() - np.linalg.slogdet(constraints @ constraints.T)[1]
        return (
            solve_triangular(root, solved, lower=True),
            solve_triangular(root, constraints, lower=True),
            change,
        )

    def _impose_constraints(self, effects: Array) -> Array:
        if self.precision.constraints is None:
            return effects
        return np.asarray(effects - effects @ self._conditioning[1].T @ self._conditioning[0])

    def solve_system(self, right: Array, is_approximate: bool = False) -> Array:
        solution = self._solver.solve_system(np.atleast_2d(right).T, is_approximate).T.reshape(right.shape)
        return self._impose_constraints(solution)

    def color_noise(self, noise: Array) -> Array:
        """Map standard normal `noise` of shape (count, size) to draws whose covariance is the inverse."""
        assert isinstance(self._solver, SparseCholesky)
        return self._impose_constraints(self._solver.solve_backward(noise.T).T)

    def whiten_vectors(self, vectors: Array) -> Array:
        """Compute `vectors` L'^-1, where L L' = H."""
        assert isinstance(self._solver, SparseCholesky)
        return self._solver.solve_forward(vectors.T).T

    @property
    def log_determinant(self) -> float:
        if self.is_repaired:
            return np.nan
        return self._solver.log_determinant + (
            0 if self.precision.constraints is None else self._conditioning[2]
        )

    def compute_determinant_error(self) -> float:
        """Estimate `log_determinant` less its exact value."""
        return self._solver.log_determinant - self._solver.refine_log_determinant()

    def _compute_constraint_correction(self, rows: Array, columns: Array) -> Array | float:
        if self.precision.constraints is None:
            return 0.0
        return sum(vector.take(rows) * vector.take(columns) for vector in self._conditioning[0])

    @cached_property
    def _selected_inverse(self) -> tuple[Array, Array]:
        """The inverse on the diagonal, and at the structure's entries."""
        structure, nodes = self._structure, np.arange(self._structure.size)
        diagonal, lower = np.split(self._solver.compute_inverse_values(), [structure.size])
        return (
            diagonal - self._compute_constraint_correction(nodes, nodes),
            lower - self._compute_constraint_correction(structure.rows, structure.columns),
        )

    def compute_level_variances(self) -> Array:
        return self._selected_inverse[0]

    def compute_prior_covariances(self) -> Array:
        """Compute the inverse at `precision.lower_entries`."""
        return self._selected_inverse[1].take(
            self._structure.entry_indexes[: len(self.precision.lower_entries[0])]
        )

    def compute_inverse_entries(self, rows: Array, columns: Array) -> Array:
        """Compute the inverse at any entries below the diagonal."""
        if not len(rows):
            return np.empty(0)
        values = self._selected_inverse[1]
        indexes = self._structure.to_matrix(np.arange(1, len(values) + 1))[rows, columns]
        entries = np.append(0.0, values).take(indexes)
        if len(absent := np.flatnonzero(indexes == 0)):
            nodes = rows[absent], columns[absent]
            entries[absent] = self._solver.compute_inverse_entries(
                *nodes
            ) - self._compute_constraint_correction(*nodes)
        return entries

    def compute_effective_df(self) -> Array:
        """Compute the diagonal of H^-1 Z'WZ: the degrees of freedom that each effect takes."""
        rows, columns, values = self.precision.lower_entries
        products, size = values * self.compute_prior_covariances(), len(self.diagonal)
        df = 1 - self.compute_level_variances() * self.precision.diagonal
        if self.precision.constraints is not None:
            df -= np.einsum("ki,ki->i", *self._conditioning[:2])
        return np.asarray(df - np.bincount(rows, products, size) - np.bincount(columns, products, size))

    def compute_row_variances(self, exact: bool = True) -> SelectedInverse:
        diagonal, lower = self._selected_inverse
        return SelectedInverse(diagonal, self._structure.to_matrix(lower))


class SelectedInverse:
    """The entries of H^-1 that the fitted rows involve."""

    def __init__(self, diagonal: Array, lower: Any) -> None:
        self._diagonal, self._lower = diagonal, lower

    def compute_leverage(self, groups: Sequence[CodedBlock], weights: Array) -> Array:
        return np.asarray(weights * self.compute_variances(groups))

    def compute_variances(self, groups: Sequence[CodedBlock], predictors: tuple[int, int] = (0, 0)) -> Array:
        """Compute z_j' H^-1 z_k + z_k' H^-1 z_j for each row and `predictors` j < k, or z_j' H^-1 z_j."""
        total = np.zeros(len(groups[0].codes))
        for i, j in combinations_with_replacement(range(len(groups)), 2) if len(total) else ():
            if tuple(sorted((groups[i].predictor, groups[j].predictor))) == predictors:
                covariances = self._compute_covariances(groups, i, j)
                total += covariances if i == j else 2 * covariances
        return total

    def _compute_covariances(self, groups: Sequence[CodedBlock], first: int, second: int) -> Array:
        """Compute each row's covariance between the contributions of two blocks, for `first` <= `second`."""
        starts = np.cumsum([0, *(group.level_count for group in groups)])
        left, right = groups[first], groups[second]
        total = np.zeros(len(left.codes))
        for a, (a_start, a_values) in enumerate(left.list_components(starts[first])):
            for b, (b_start, b_values) in enumerate(right.list_components(starts[second])):
                if first != second:
                    entries = self._lower[right.codes + b_start, left.codes + a_start]
                elif a == b:
                    entries = self._diagonal[a_start:].take(left.codes)
                elif a < b:
                    levels = np.arange(left.group_count)
                    entries = (2 * self._lower[levels + b_start, levels + a_start]).take(left.codes)
                else:
                    continue
                for values in (a_values, b_values):
                    if values is not None:
                        entries *= values
                total += entries
        return total
