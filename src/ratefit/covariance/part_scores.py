"""Scores of a compound family. Row i has the score X_i' s_i and the information X_i' W_i X_i.

The auxiliary parameters count as coefficients here, because the overall mean may depend on them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.covariance.scores import Scorer, Scores, scale_to_observation
from ratefit.data.partitions import Partitions
from ratefit.linalg.design import Design
from ratefit.linalg.effects import GroupCodes, add_effects, count_predictors
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate
lazy from ratefit.covariance.part_designs import BlockDesign, DenseDesign, PartDesign
lazy from ratefit.linalg.sparse_block import SelectedInverse


class PartRows(NamedTuple):
    """Weights are applied."""

    design: PartDesign
    scores: Array  # s, of shape (K, row_count)
    information: Array  # W, of shape (K, K, row_count); it need not be positive definite
    eta: Array


def multiply_matrices(left: Array, right: Array) -> Array:
    """Multiply each row's matrices, of shape (K, K, row_count)."""
    return np.asarray(np.einsum("jln,lkn->jkn", left, right))


def multiply_vectors(matrices: Array, vectors: Array) -> Array:
    return np.asarray(np.einsum("jkn,kn->jn", matrices, vectors))


@dataclass(frozen=True, eq=False)
class PartScorer(Scorer):
    """Its `Scores` hold the whole score in `design`, and so describe no information."""

    @staticmethod
    def from_estimate(
        estimate: Estimate, with_alpha: bool = False, leverage: str | None = None
    ) -> PartScorer:
        factorization = estimate.factorization
        size = estimate.problem.column_count + len(estimate.family.auxiliary)
        bread = factorization.covariance
        if len(bread) > size:  # a variance is zero
            bread = factorization.select_leading_block(size).covariance
        eliminated, block = factorization.elimination_coefficients[:size], factorization.block
        effects = block.compute_row_variances(leverage == "exact") if leverage and block else None
        return PartScorer(
            estimate.family, estimate.parameters, eliminated, _get_design, bread, bread, effects
        )

    def differentiate_rows(self, rows: EncodedPartition, order: int = 2) -> PartRows:
        eta, family = rows.compute_predictor(self.parameters), rows.bind_family(self.family, self.parameters)
        derivatives = family.compute_derivatives(rows.y, eta, order, rows.distinct_counts)
        design: PartDesign = (blocks := BlockDesign(rows, len(family.auxiliary)))
        if rows.groups:
            changes = [
                add_effects(
                    np.zeros((len(self.bread), rows.row_count)), rows.groups, self.elimination_coefficients, k
                )
                for k in range(count_predictors(rows.groups))
            ]
            design = DenseDesign.from_blocks(blocks, changes)
        information = rows.apply_weights(np.array(derivatives.information)) if order > 1 else np.empty(0)
        return PartRows(design, rows.apply_weights(np.array(derivatives.score)), information, eta)

    def compute_predictor_covariances(self, rows: EncodedPartition, design: PartDesign) -> Array:
        """Compute V: X_i B X_i', and the variances that the errors of any random effects add."""
        covariances = design.compute_forms(self.bread)
        if self.effects is not None:
            covariances[0, 0] += self.effects.compute_variances(rows.groups)
            for k in range(1, count_predictors(rows.groups)):
                assert isinstance(self.effects, SelectedInverse)
                for j in range(k + 1):
                    half = self.effects.compute_variances(rows.groups, (j, k)) / 2
                    covariances[j, k] += half
                    covariances[k, j] += half
        return covariances

    def __call__(self, rows: EncodedPartition) -> Scores:
        design, scores, _, eta = self.differentiate_rows(rows, 1)
        ones = np.ones(rows.row_count)
        return Scores(design.scale_rows(scores), ones, ones, eta, None)

    def compute_leverage(
        self, rows: EncodedPartition, scores: Scores, predictor_variances: Array | None = None
    ) -> Array:
        """The leverage of one observation in the direction of its score: s'VWVs / s'Vs."""
        design, score, information, _ = self.differentiate_rows(rows)
        change = multiply_vectors(self.compute_predictor_covariances(rows, design), score)
        total = (change * score).sum(axis=0)
        own = scale_to_observation(rows, (change * multiply_vectors(information, change)).sum(axis=0))
        return np.asarray(np.divide(own, total, out=np.zeros_like(own), where=total > 0).clip(0, 1))

    def expand_partitions(
        self, partitions: Partitions[EncodedPartition]
    ) -> tuple[Partitions[EncodedPartition], Scorer]:
        """Return rows whose information has rank one and whose totals by cluster are the same."""
        expanded = _ExpandedScorer(**vars(self))
        return _DerivedPartitions(partitions, partial(_expand_rows, self)), expanded


def _get_design(rows: EncodedPartition) -> Design:
    return rows.design


def _expand_rows(scorer: PartScorer, rows: EncodedPartition) -> EncodedPartition:
    """Write W as the sum of W_jk (e_j + e_k)(e_j + e_k)' for j < k, and of a diagonal for the rest.

    The result holds each term's score in `y`, and its information, which may be negative, in `weights`.
    """
    design, scores, information, _ = scorer.differentiate_rows(rows)
    count, (first, second) = len(scores), np.triu_indices(len(scores), 1)
    diagonal = 2 * np.einsum("kkn->kn", information) - information.sum(axis=1)
    directions = np.hstack([np.eye(count), np.eye(count)[:, first] + np.eye(count)[:, second]])
    indexes = np.tile(np.arange(rows.row_count), directions.shape[1])
    offset = np.zeros(len(indexes))
    return EncodedPartition(
        np.pad(scores, ((0, len(first)), (0, 0))).ravel(),
        design.select_rows(indexes).scale_rows(directions.repeat(rows.row_count, axis=1)),
        offset,
        offset,
        np.vstack([diagonal, information[first, second]]).ravel(),
        clusters=tuple(GroupCodes(cluster.codes[indexes], cluster.level_count) for cluster in rows.clusters),
    )


class _ExpandedScorer(Scorer):
    def __call__(self, rows: EncodedPartition) -> Scores:
        assert rows.weights is not None
        return Scores(rows.design, rows.y, rows.weights, rows.offset, None)


class _DerivedPartitions[S, T](Partitions[T]):
    """A mapping that is repeated in each pass, because its results are several times as large as the rows."""

    def __init__(self, source: Partitions[S], derive: Callable[[S], T]) -> None:
        self.source, self.derive = source, derive

    def map_partitions[U](self, function: Callable[[T], U]) -> Partitions[U]:
        return self.source.map_partitions(partial(_apply_composition, function, self.derive))

    def map_reduce[U](self, function: Callable[[T], U]) -> U:
        return self.source.map_reduce(partial(_apply_composition, function, self.derive))

    def find_first[U](self, function: Callable[[T], U | None]) -> U | None:
        return self.source.find_first(partial(_apply_composition, function, self.derive))


def _apply_composition[S, T, U](outer: Callable[[T], U], inner: Callable[[S], T], part: S) -> U:
    return outer(inner(part))


def build_scorer(estimate: Estimate, with_alpha: bool = False, leverage: str | None = None) -> Scorer:
    """Call `from_estimate` of the class for the estimate's family."""
    return (PartScorer if estimate.family.is_compound else Scorer).from_estimate(
        estimate, with_alpha, leverage
    )
