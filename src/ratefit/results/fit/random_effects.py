"""What a fit knows of its latent terms: the hyperparameters, and the covariance of the effects' errors.

The errors are those given the coefficients. Within a level of a term they are mean squared errors that allow
for the hyperparameters. A sum over levels or terms has the variance that independent levels would give,
times the factor by which dependence changes that variance under H^-1, for H = Z'WZ + Q.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.linalg.effects import CodedBlock, scale_rows
from ratefit.linalg.information import Precision
from ratefit.linalg.sparse_block import SparseBlock

_TINY = 1e-300  # a row with only new levels has no variance

type _LevelBlocks = tuple[Array, Sequence[Array]]  # variances, and each term's covariances within levels


class TermEstimate(NamedTuple):
    """The shapes are for a term with `width` effects for each of its levels."""

    variances: Array  # the sampling variances of the reported hyperparameters
    level_covariance: Array  # (width, width): of a new level's effects
    level_covariance_errors: Array  # (width², width²): the sampling covariance of that
    error_covariances: Array  # (width (width - 1) / 2, levels): within each level, as `combinations` orders

    @staticmethod
    def from_sd(sd: float, variances: Array, level_count: int) -> TermEstimate:
        """For a term whose only hyperparameter is the sd of its one effect for each level."""
        square = np.full((1, 1), sd**2)
        return TermEstimate(variances, square, 4 * square * variances, np.empty((0, level_count)))


@dataclass(frozen=True, eq=False)
class RandomEffects:
    terms: tuple[TermEstimate, ...]
    level_counts: tuple[int, ...]
    variances: Array  # of each effect's error
    joint: Precision | None = None  # H, unless it is block diagonal by level

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_block"}

    @cached_property
    def _block(self) -> SparseBlock:
        assert self.joint is not None
        return SparseBlock.from_precision(self.joint, self.level_counts)

    @cached_property
    def _starts(self) -> list[int]:
        return list(np.cumsum((0, *self.level_counts)).tolist())

    def _list_pairs(self, k: int) -> list[tuple[Array, Array]]:
        """List the indexes of two effects of each level of a term, in the order of `error_covariances`."""
        term = self.terms[k]
        levels = np.arange(term.error_covariances.shape[1])
        indexes = [self._starts[k] + j * len(levels) + levels for j in range(len(term.level_covariance))]
        return [(later, earlier) for earlier, later in combinations(indexes, 2)]

    @cached_property
    def _errors(self) -> _LevelBlocks:
        return self.variances, [term.error_covariances for term in self.terms]

    @cached_property
    def _conditional(self) -> _LevelBlocks:
        """The same entries of H^-1."""
        block, pairs = self._block, map(self._list_pairs, range(len(self.terms)))
        return block.compute_level_variances(), [
            np.array([block.compute_inverse_entries(*p) for p in own]) for own in pairs
        ]

    def compute_row_variances(self, blocks: Mapping[int, CodedBlock]) -> Array | float:
        """Compute the variance of the error in each row of Z u. `blocks` are those of some terms."""
        columns = {
            k: [(block.codes + start, values) for start, values in block.list_components(self._starts[k])]
            for k, block in sorted(blocks.items())
        }

        def sum_within_terms(variances: Array, covariances: Sequence[Array]) -> Array | float:
            total: Array | float = 0.0
            for k, own in columns.items():
                for indexes, values in own:
                    total += scale_rows(scale_rows(variances.take(indexes), values), values)
                for ((_, left), (_, right)), entries in zip(
                    combinations(own, 2), covariances[k], strict=True
                ):
                    total += 2 * scale_rows(scale_rows(entries.take(blocks[k].codes), left), right)
            return total

        if self.joint is None or len(blocks) < 2:
            return sum_within_terms(*self._errors)
        independent = sum_within_terms(*self._conditional)
        between = sum(
            scale_rows(
                scale_rows(self._block.compute_inverse_entries(right, left), left_values), right_values
            )
            for first, second in combinations(columns.values(), 2)
            for (left, left_values), (right, right_values) in product(first, second)
        )
        factors = np.maximum(1 + 2 * between / np.maximum(independent, _TINY), 0)
        return np.asarray(sum_within_terms(*self._errors) * factors)

    def compute_variance(self, gradient: Array) -> float:
        """Compute the variance of the error in `gradient`' u."""

        def sum_within_levels(variances: Array, covariances: Sequence[Array]) -> float:
            products = (
                gradient[rows] * gradient[columns] @ entries
                for k, own in enumerate(covariances)
                for (rows, columns), entries in zip(self._list_pairs(k), own, strict=True)
            )
            return float(gradient**2 @ variances + 2 * sum(products))

        variance = sum_within_levels(*self._errors)
        if self.joint is None or not 0 < variance < np.inf:
            return variance
        return (
            variance
            * float(self._block.solve_system(gradient) @ gradient)
            / sum_within_levels(*self._conditional)
        )

    def compute_average_shifts(self, values: Mapping[int, Array]) -> Array | float:
        """Compute log E[exp(z'u)] = z'Sz / 2 for new levels, summed over terms. z has shape (width, rows)."""
        return sum((self.terms[k].level_covariance @ z * z).sum(axis=0) / 2 for k, z in values.items())

    def compute_shift_gradients(self, values: Mapping[int, Array], row_count: int) -> Array:
        """Differentiate `compute_average_shifts` in the entries of every term's S. Rows are the last axis."""
        gradients = [np.zeros((term.level_covariance.size, row_count)) for term in self.terms]
        for k, z in values.items():
            gradients[k] += (z[:, None] * z).reshape(len(z) ** 2, -1) / 2
        return np.vstack(gradients)

    def multiply_shift_errors(self, gradients: Array) -> Array:
        """Multiply such gradients by the sampling covariance of those entries."""
        bounds = np.cumsum([term.level_covariance.size for term in self.terms])[:-1]
        pairs = zip(self.terms, np.split(gradients, bounds), strict=True)
        return np.concatenate([term.level_covariance_errors @ part for term, part in pairs])
