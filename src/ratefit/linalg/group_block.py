"""The block of the information that belongs to groups' effects, which is never formed in full.

The largest grouping whose block is diagonal is eliminated. The Schur complement of the remaining ones is
inverted if it is small or diagonal, and solved by conjugate gradients otherwise.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack
lazy from scipy.sparse import csr_array, diags_array, vstack
lazy from scipy.sparse.linalg import LinearOperator, cg

from ratefit.arrays import Array
from ratefit.data.partitions import sum_results
from ratefit.errors import RatefitError
from ratefit.linalg.cross_tables import Entries, find_connected_components, to_operator, to_sparse
from ratefit.linalg.design import BLOCK_VALUES, Design
from ratefit.linalg.effects import CodedBlock
from ratefit.linalg.information import Information, Precision
from ratefit.parallel import THREAD_COUNT, map_in_threads, split_range

MAX_INVERTED_LEVELS = 4_000


def invert_positive(values: Array) -> Array:
    """Zero where there is nothing to divide by: a level whose rows have all vanished."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


class CovarianceFactor(NamedTuple):
    """For standard normal z, a draw with the block's inverse as its covariance is

    x[remaining] = root z[remaining],    x[eliminated] = eliminated_sds z[eliminated] - cross x[remaining].
    """

    eliminated: slice
    remaining: Array
    eliminated_sds: Array
    root: Any = None  # None if no effects remain
    cross: Any = None


class GroupBlock:
    """Z'WZ + Q, where Q is `precision`, or zero for absorbed effects."""

    def __init__(
        self, information: Information, level_counts: tuple[int, ...], precision: Precision | None
    ) -> None:
        assert information.diagonal is not None and information.pairs is not None
        self.level_counts, self.precision = level_counts, precision
        self.diagonal = (
            information.diagonal if precision is None else information.diagonal + precision.diagonal
        )
        self._coupling = None if precision is None else precision.off_diagonal
        # A last grouping without levels is eliminated if Q couples the effects of every other one.
        level_counts = (*level_counts, 0)
        starts, candidates = np.cumsum((0, *level_counts)), np.array(level_counts)
        if self._coupling is not None:
            candidates[np.searchsorted(starts, self._coupling.nonzero()[0], "right") - 1] = -1
        self.largest = int(np.argmax(candidates))
        self._eliminated = slice(starts[self.largest], starts[self.largest + 1])
        self._remaining = np.r_[: self._eliminated.start, self._eliminated.stop : starts[-1]]
        self._starts = {
            k: start - level_counts[self.largest] * (k > self.largest) for k, start in enumerate(starts[:-1])
        }
        self._inverse_diagonal = invert_positive(self.diagonal[self._eliminated])
        self._pairs = information.pairs
        self.is_direct = True
        self._min_pivot = 1e-11 if precision is None else 1e-16  # random effects are never redundant
        if len(self._remaining):
            self._assemble_blocks()
            self.is_direct = precision is not None or self._is_cheap_to_invert

    def _list_entries(self, first: int, second: int) -> list[Entries]:
        """The cross terms of two groupings, numbered as in the eliminated and the remaining blocks."""
        pieces = self._pairs[min(first, second), max(first, second)].pieces
        shifts = [0 if k == self.largest else int(self._starts[k]) for k in (first, second)]
        ordered = [(i, j, w) if first < second else (j, i, w) for i, j, w in pieces]
        return [(i + shifts[0], j + shifts[1], w) if any(shifts) else (i, j, w) for i, j, w in ordered]

    def _assemble_blocks(self) -> None:
        others = [k for k in range(len(self.level_counts)) if k != self.largest]
        eliminated, remaining = len(self._inverse_diagonal), len(self._remaining)
        pieces = [piece for k in others if eliminated for piece in self._list_entries(self.largest, k)]
        entries = sum(len(piece[0]) for piece in pieces)
        self._is_dense = not eliminated or (
            remaining <= 500 and eliminated * remaining <= max(10 * entries, 100_000)
        )
        self._pieces, self._shape = pieces, (eliminated, remaining)
        remaining_cross = [
            piece for a in others for b in others if a != b for piece in self._list_entries(a, b)
        ]
        self._remaining_cross = (
            to_sparse(remaining_cross, (remaining, remaining)).tocsr() if remaining_cross else None
        )
        if self._coupling is not None:
            coupling = self._coupling[self._remaining][:, self._remaining]
            self._remaining_cross = (
                coupling if self._remaining_cross is None else self._remaining_cross + coupling
            )
        self._is_cheap_to_invert = self._is_dense or (remaining <= 1000 and entries <= 30 * eliminated)

    @cached_property
    def _cross(self) -> Any:
        if not self._is_dense:
            return to_sparse(self._pieces, self._shape)
        cross = np.zeros(self._shape)
        for i, j, weights in self._pieces:
            np.add.at(cross.ravel(), i.astype(np.intp, copy=False) * self._shape[1] + j, weights)
        return cross

    @cached_property
    def _products(self) -> Any:
        """`_cross`, or where nothing will be inverted and it is large, a cheaper stand-in for products."""
        return (
            self._cross if self.is_direct or len(self._pieces) < 3 else to_operator(self._pieces, self._shape)
        )

    @cached_property
    def _inverted(self) -> tuple[Any, int, float]:
        """A generalised inverse of what elimination leaves, with its rank and log determinant."""
        diagonal = self.diagonal[self._remaining]
        if self._is_dense:
            _check_inverse_size(len(diagonal))
            shares = split_range(
                len(self._cross), max(BLOCK_VALUES // len(diagonal), -(-len(self._cross) // THREAD_COUNT))
            )
            update = sum_results(
                map_in_threads(
                    lambda s: Design.from_dense(self._cross[s].T).compute_gram(self._inverse_diagonal[s]),
                    shares,
                )
            )
        else:
            update = self._cross.T.tocsr() @ self._cross.multiply(self._inverse_diagonal[:, None]).tocsr()
            if self._remaining_cross is None and update.count_nonzero() == np.count_nonzero(
                update.diagonal()
            ):  # nested
                complement = diagonal - update.diagonal()
                kept = complement > self._min_pivot * diagonal
                return (
                    diags_array(invert_positive(complement * kept)).tocsr(),
                    kept.sum(),
                    np.log(complement[kept]).sum(),
                )
            _check_inverse_size(len(diagonal))
            update = update.toarray()
        complement = (
            np.diag(diagonal)
            - update
            + (0 if self._remaining_cross is None else self._remaining_cross.toarray())
        )
        scale = np.sqrt(invert_positive(diagonal))
        factor, order, rank, _ = lapack.dpstrf(
            complement * scale * scale[:, None], tol=self._min_pivot, lower=1
        )
        rank *= factor[0, 0] ** 2 > self._min_pivot  # LAPACK does not test the first pivot
        kept, inverse = order[:rank] - 1, np.zeros_like(complement)
        if rank:
            lower = np.tril(lapack.dpotri(factor[:rank, :rank], lower=1)[0])
            inverse[kept[:, None], kept] = lower + np.tril(lower, -1).T
        log_determinant = 2 * np.log(factor.diagonal()[:rank] / scale[kept]).sum()
        return inverse * scale * scale[:, None], int(rank), log_determinant

    def solve_system(self, right: Array, is_approximate: bool = False) -> Array:
        """One solution to a row of `right`. `is_approximate` is enough for a Newton step."""
        eliminated = right[..., self._eliminated] * self._inverse_diagonal
        if not len(self._remaining):
            return eliminated
        reduced = right[..., self._remaining] - (self._products.T @ eliminated.T).T
        remaining = (
            reduced @ self._inverted[0]
            if self.is_direct
            else self._solve_iteratively(reduced, right, is_approximate)
        )
        solution = np.empty_like(right)
        solution[..., self._eliminated] = (
            eliminated - (self._products @ remaining.T).T * self._inverse_diagonal
        )
        solution[..., self._remaining] = remaining
        return solution

    def _solve_iteratively(self, reduced: Array, right: Array, is_approximate: bool) -> Array:
        diagonal = self.diagonal[self._remaining]
        scale, transposed = np.sqrt(invert_positive(diagonal)), self._products.T

        def multiply_vector(vector: Array) -> Array:
            vector = vector * scale
            product = diagonal * vector - transposed @ (self._products @ vector * self._inverse_diagonal)
            return np.asarray(
                scale
                * (product if self._remaining_cross is None else product + self._remaining_cross @ vector)
            )

        def solve_column(pair: tuple[Array, Array]) -> Array:
            # The system is singular, so aiming below the rounding error in its right side would diverge.
            size = (
                np.sqrt(diagonal.sum()) * 1e-3
                if is_approximate
                else np.linalg.norm(pair[1][self._remaining] * scale)
            )
            size = max(size, np.linalg.norm(pair[0] * scale))
            operator = LinearOperator((len(scale),) * 2, multiply_vector, dtype=float)
            solution, failed = cg(
                operator, pair[0] * scale, rtol=1e-4 * is_approximate, atol=1e-10 * size, maxiter=50_000
            )
            if failed:
                raise RatefitError(
                    "The absorbed effects did not converge: few rows link the groups of one factor to those "
                    "of another. Absorb fewer factors, or keep the well-connected part of the data."
                )
            return np.asarray(solution * scale)

        pairs = list(zip(np.atleast_2d(reduced), np.atleast_2d(right), strict=True))
        return np.array(list(map_in_threads(solve_column, pairs))).reshape(reduced.shape)

    @cached_property
    def components(self) -> Array:
        """For each other grouping, the connected part that each level of it and of the largest is in."""
        starts = np.cumsum((0, *self.level_counts))
        components = np.zeros((len(self.level_counts), starts[-1]))
        for k in (k for k in range(len(self.level_counts)) if k != self.largest):
            first, second = sorted((k, self.largest))
            parts = find_connected_components(
                self._pairs[first, second].pieces, (self.level_counts[first], self.level_counts[second])
            )
            for j, labels in zip(
                (first, second), np.split(parts + 1, [self.level_counts[first]]), strict=True
            ):
                components[k, starts[j] : starts[j + 1]] = labels if j == self.largest else -labels
        return components

    @cached_property
    def rank(self) -> int:
        """Exact when inverted or with two groupings; otherwise it may count a few redundant effects."""
        if len(self._remaining) and self.is_direct:
            return int(np.count_nonzero(self._inverse_diagonal) + self._inverted[1])
        used = self.diagonal > 0
        redundant = (
            sum(len(np.unique(k[used & (k < 0)])) for k in self.components) if len(self._remaining) else 0
        )
        return int(used.sum() - redundant)

    @property
    def log_determinant(self) -> float:
        return float(
            np.log(self.diagonal[self._eliminated]).sum() + (self._inverted[2] if len(self._remaining) else 0)
        )

    @cached_property
    def _inverse_blocks(self) -> tuple[Array, Any]:
        """The largest grouping's diagonal in the inverse, and its cross terms at the pairs that occur."""
        inverse = self._inverted[0]
        if self._is_dense:
            shares = self._cross * self._inverse_diagonal[:, None]
            cross = -shares @ inverse
            return self._inverse_diagonal - np.einsum("gk,gk->g", cross, shares), cross
        shares = self._cross.multiply(self._inverse_diagonal[:, None]).tocsr()
        step = 4_000_000 // len(self._remaining) if isinstance(inverse, np.ndarray) else shares.shape[0]
        pieces = [shares[span] for span in split_range(shares.shape[0], step)]
        cross = -vstack([csr_array((piece != 0).multiply(piece @ inverse)) for piece in pieces], format="csr")
        return self._inverse_diagonal - cross.multiply(shares).sum(axis=1), cross

    def compute_level_variances(self) -> Array:
        """The diagonal of the inverse."""
        variances = invert_positive(self.diagonal)
        if len(self._remaining):
            variances[self._eliminated] = self._inverse_blocks[0]
            variances[self._remaining] = self._inverted[0].diagonal()
        return variances

    def compute_prior_covariances(self) -> Array:
        """Compute the inverse at the entries of Q below its diagonal, of which there are none."""
        return np.empty(0)

    def compute_determinant_error(self) -> float:
        return 0.0

    def compute_row_variances(self, exact: bool = True) -> RowVariances:
        if len(self._remaining) and (exact or self.is_direct):
            eliminated, cross = self._inverse_blocks
            return RowVariances(eliminated, self.largest, self._starts, cross, self._inverted[0])
        return RowVariances(invert_positive(self.diagonal))

    def compute_effective_df(self) -> Array:
        """Compute the diagonal of I - H^-1 Q: the degrees of freedom that each random effect takes."""
        assert self.precision is not None
        df: Array = 1 - self.compute_level_variances() * self.precision.diagonal
        if self._coupling is not None:
            df[self._remaining] -= (
                self._coupling[self._remaining][:, self._remaining].multiply(self._inverted[0]).sum(axis=1)
            )
        return df

    def compute_covariance_factor(self) -> CovarianceFactor:
        sds = np.sqrt(self._inverse_diagonal)
        if not len(self._remaining):
            return CovarianceFactor(self._eliminated, self._remaining, sds)
        inverse = self._inverted[0]
        root = np.linalg.cholesky(inverse) if isinstance(inverse, np.ndarray) else inverse.sqrt()
        cross = self._cross * self._inverse_diagonal[:, None]
        return CovarianceFactor(
            self._eliminated, self._remaining, sds, root, cross if self._is_dense else cross.tocsr()
        )


def _check_inverse_size(level_count: int) -> None:
    if level_count > MAX_INVERTED_LEVELS:
        raise RatefitError(
            f"The groupings other than the largest have {level_count:,} levels between them. "
            f"Crossed random intercepts, HC2 and HC3 are limited to {MAX_INVERTED_LEVELS:,}; absorbed "
            "effects with other errors are not."
        )


class RowVariances:
    """The variance of the sum of each row's effects. Without cross terms, they combine as if balanced."""

    def __init__(
        self, eliminated: Array, largest: int = 0, starts: Any = None, cross: Any = None, inverse: Any = None
    ) -> None:
        self._eliminated, self._largest, self._starts, self._cross, self._inverse = (
            eliminated,
            largest,
            starts,
            cross,
            inverse,
        )

    def compute_leverage(self, groups: Sequence[CodedBlock], weights: Array) -> Array:
        if self._cross is None and len(groups) > 1:
            start, free = 0, np.ones_like(weights)
            for group in groups:
                free *= 1 - weights * self._eliminated[start : start + group.level_count].take(group.codes)
                start += group.level_count
            return 1 - free
        return np.asarray(weights * self.compute_variances(groups))

    def compute_variances(self, groups: Sequence[CodedBlock]) -> Array:
        """Compute z'H^-1 z for each row. With several groupings it needs the cross terms."""
        row_count = len(groups[0].codes)
        remaining = [
            group.codes + self._starts[k]
            for k, group in enumerate(groups)
            if row_count and k != self._largest
        ]
        variances = np.zeros(row_count)
        if self._largest < len(groups):
            variances = groups[self._largest].gather_effects(self._eliminated)
            for codes in remaining:
                variances += 2 * self._cross[groups[self._largest].codes, codes]
        for codes in remaining:
            variances += sum(self._inverse[codes, other] for other in remaining)
        return variances
