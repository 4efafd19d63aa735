"""Solves, the log determinant and entries of the inverse of a matrix whose Cholesky factor would be dense.

Write H = P + N, where P = L L' has the entries within each latent term and N those between terms, and let
A = -L^-1 N L'^-1. Systems in I - A are solved by conjugate gradients. For z with independent entries of ±1,
and x = (I - A)^-1 z,

    log|H| = log|P| + E[z' log(I - A) z]                       (Ubaru, Chen and Saad 2017, SIMAX 38:1075)
    H^-1 = P^-1 - P^-1 N P^-1 + E[L'^-1 A x (L'^-1 A z)'].

Only the expectations are estimated, and they are small where each level meets many others. The probes z have
a fixed seed, so the estimates are smooth and repeatable functions of H.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from ratefit.arrays import Array
from ratefit.errors import RatefitError
from ratefit.linalg.elimination_plan import EliminationPlan
from ratefit.linalg.sparse_cholesky import SparseCholesky
from ratefit.parallel import map_in_threads, split_range

_BATCH_SIZE = 8  # probes that are solved together
# With d entries of N in a row, K probes err in a variance's score by at most about 1 / (d sqrt(K)) of its
# standard error. K = (_PROBE_FACTOR / d)² holds that near 1 / _PROBE_FACTOR.
_PROBE_FACTOR = 60
_MIN_COUPLED_PROBE_COUNT = 32
_MAX_PROBE_COUNT = 256  # which the reported log determinant always uses
_MAX_ITERATIONS = 5_000
_TOLERANCE, _PROBE_TOLERANCE, _STEP_TOLERANCE = 1e-9, 1e-6, 1e-4
_ENTRY_BATCH_SIZE = 8_192  # keeps the gathered probes in cache


class IterativePlan:
    """`keys` are as for `EliminationPlan`, and `terms` gives the latent term of each node."""

    def __init__(self, size: int, keys: Array, terms: Array) -> None:
        self.size, nodes = size, np.array(np.divmod(keys, size))
        self.is_cross = terms[nodes[0]] != terms[nodes[1]]
        self.cross_nodes = nodes.compress(self.is_cross, axis=1)
        self.within_nodes = np.hstack([np.tile(np.arange(size), (2, 1)), nodes[:, ~self.is_cross]])
        self.within = EliminationPlan(size, keys[~self.is_cross])
        self.within_slots = np.append(np.arange(size), size + np.flatnonzero(~self.is_cross))
        slots = size + np.flatnonzero(self.is_cross)
        nodes = self.cross_nodes.astype(np.int32)
        self.cross_slots = csr_array((np.tile(slots, 2), (nodes.ravel(), nodes[::-1].ravel())), (size, size))
        probe_count = min((_PROBE_FACTOR * size / max(self.cross_slots.nnz, 1)) ** 2, _MAX_PROBE_COUNT)
        if not self.is_cross.all():  # then P^-1 N P^-1 is estimated too
            probe_count = max(probe_count, _MIN_COUPLED_PROBE_COUNT)
        self.batch_count = int(-(-probe_count // _BATCH_SIZE))


class _Probes(NamedTuple):
    """One batch. The arrays have shape (size, _BATCH_SIZE)."""

    log_determinant: float  # the estimate of log|I - A|
    solved: Array  # L'^-1 A x
    multiplied: Array  # L'^-1 A z
    original: Array  # L'^-1 z


class IterativeSolver:
    def __init__(self, plan: IterativePlan, values: Array) -> None:
        self._plan, self._values, pattern = plan, values, plan.cross_slots
        self._preconditioner = SparseCholesky(plan.within, values[plan.within_slots])
        self._is_diagonal = len(plan.within_slots) == plan.size
        if self._is_diagonal:  # then A itself is sparse
            scales = values[: plan.size] ** -0.5
            rows, columns = plan.cross_nodes
            values = np.append(scales, values[plan.size :] * scales.take(rows) * scales.take(columns))
        self._cross = csr_array(
            ((-values).take(pattern.data), pattern.indices, pattern.indptr), pattern.shape
        )

    def _multiply_coupling(self, vectors: Array) -> Array:
        """Compute A `vectors`."""
        if self._is_diagonal:
            return np.asarray(self._cross @ vectors)
        return self._preconditioner.solve_forward(self._cross @ self._preconditioner.solve_backward(vectors))

    def _run_conjugate_gradients(self, right: Array, tolerance: float) -> tuple[Array, Array, Array]:
        """Solve (I - A) x = `right`. Also return each iteration's step lengths and residual ratios."""
        solution, residual, direction = np.zeros_like(right), right.copy(), right.copy()
        squares, lengths, ratios = _dot_columns(right, right), list[Array](), list[Array]()
        limits = tolerance**2 * squares
        while (squares > limits).any():
            if len(lengths) == _MAX_ITERATIONS:
                raise RatefitError(
                    f"Conjugate gradients did not converge in {_MAX_ITERATIONS:,} iterations: few rows link "
                    "the levels of the crossed groupings. Use fewer groupings."
                )
            product = direction - self._multiply_coupling(direction)
            lengths.append(squares / np.maximum(_dot_columns(direction, product), 1e-300))
            solution += lengths[-1] * direction
            residual -= lengths[-1] * product
            previous, squares = squares, _dot_columns(residual, residual)
            ratios.append(squares / np.maximum(previous, 1e-300))
            direction *= ratios[-1]
            direction += residual
        return solution, np.array(lengths), np.array(ratios)

    def solve_system(self, right: Array, is_approximate: bool = False) -> Array:
        whitened, tolerance = (
            self._preconditioner.solve_forward(right),
            _STEP_TOLERANCE if is_approximate else _TOLERANCE,
        )
        return self._preconditioner.solve_backward(self._run_conjugate_gradients(whitened, tolerance)[0])

    def _solve_probes(self, seed: int) -> _Probes:
        signs = np.random.default_rng(seed).integers(2, size=(self._plan.size, _BATCH_SIZE)) * 2.0 - 1
        multiplied = self._multiply_coupling(signs)
        solution, lengths, ratios = self._run_conjugate_gradients(signs, _PROBE_TOLERANCE)
        # The first terms of log(I - A) = -A - A²/2 - ... have known traces, and serve as control variates.
        estimate = len(signs) * _integrate_logarithm(lengths, ratios) + _dot_columns(signs, multiplied)
        if self._is_diagonal:
            estimate += (_dot_columns(multiplied, multiplied) - self._cross.data @ self._cross.data) / 2
        vectors = map(self._preconditioner.solve_backward, (solution - signs, multiplied, signs))
        return _Probes(float(estimate.mean()), *vectors)

    @cached_property
    def _probes(self) -> list[_Probes]:
        return list(map_in_threads(self._solve_probes, range(self._plan.batch_count)))

    @property
    def log_determinant(self) -> float:
        return self._preconditioner.log_determinant + float(
            np.mean([p.log_determinant for p in self._probes])
        )

    def refine_log_determinant(self) -> float:
        seeds = range(_MAX_PROBE_COUNT // _BATCH_SIZE)
        estimates = map_in_threads(lambda seed: self._solve_probes(seed).log_determinant, seeds)
        return self._preconditioner.log_determinant + float(np.mean(list(estimates)))

    def _average_products(self, rows: Array, columns: Array, is_first_order_known: bool) -> Array:
        def generate_products(probes: _Probes) -> Iterator[Array]:
            right = probes.multiplied if is_first_order_known else probes.original
            for span in split_range(len(rows), _ENTRY_BATCH_SIZE):
                yield np.einsum("ik,ik->i", probes.solved.take(rows[span], 0), right.take(columns[span], 0))

        total = sum(np.concatenate([*generate_products(probes), []]) for probes in self._probes)
        return np.asarray(total / (_BATCH_SIZE * len(self._probes)))

    def compute_inverse_values(self) -> Array:
        """Estimate the inverse at the entries of the matrix."""
        plan, inverse = self._plan, np.zeros(len(self._values))
        within = self._preconditioner.compute_inverse_values()
        rows, columns = plan.cross_nodes
        cross = self._average_products(rows, columns, self._is_diagonal)
        if self._is_diagonal:
            cross -= self._values[plan.size :] * within.take(rows) * within.take(columns)
        # P^-1 N P^-1 is zero within a term.
        rows, columns = plan.within_nodes
        within += (
            self._average_products(rows, columns, True) + self._average_products(columns, rows, True)
        ) / 2
        inverse[plan.within_slots], inverse[plan.size :][plan.is_cross] = within, cross
        return inverse

    def compute_inverse_entries(self, rows: Array, columns: Array) -> Array:
        """Estimate entries of the inverse between two terms, at which the matrix is zero."""
        return self._average_products(rows, columns, self._is_diagonal)


def _dot_columns(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("ik,ik->k", left, right))


def _integrate_logarithm(lengths: Array, ratios: Array) -> Array:
    """Compute log(T)[0, 0] for the Lanczos matrix T that conjugate gradients imply for each column."""
    count, lengths, ratios = len(lengths), lengths.T, ratios.T
    lengths = np.where(lengths > 0, lengths, 1)  # a column that has converged exactly
    matrices, index = np.zeros((len(lengths), count, count)), np.arange(count)
    matrices[:, index, index] = 1 / lengths
    matrices[:, index[1:], index[1:]] += (ratios / lengths)[:, :-1]
    matrices[:, index[1:], index[:-1]] = (np.sqrt(ratios) / lengths)[:, :-1]
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    return np.asarray((eigenvectors[:, 0] ** 2 * np.log(eigenvalues)).sum(axis=1))
