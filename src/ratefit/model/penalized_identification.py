"""Identification under a penalty, which determines its own coefficients whatever the rows are."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ratefit.arrays import Array
from ratefit.linalg.factorization import HessianFactorization
from ratefit.model.partition import EncodedPartition
from ratefit.model.problem import Problem
from ratefit.model.rank import WeightFunction, change_basis, factorize_information
lazy from ratefit.latent.penalty import Penalty

if TYPE_CHECKING:
    from ratefit.model.identification import Identification


def pin_penalized_columns(
    factorization: HessianFactorization, penalty: Penalty | None
) -> HessianFactorization:
    """Add so large a ridge to any penalized columns that only the others can have a small pivot."""
    if penalty is None:
        return factorization
    squares = factorization.information.dense.diagonal()
    return factorization.add_diagonal((penalty.precision > 0) * (1e3 * squares + 1))


def reduce_penalized_problem(
    problem: Problem,
    identify_columns: Callable[[Problem, Array], Identification],
    centre: Array,
    level_counts: tuple[int, ...],
    get_weights: WeightFunction,
) -> Identification:
    """Identify the unpenalized columns alone, then restore the others. `level_counts` are the absorbed."""
    assert problem.penalty is not None
    count, effect_count = problem.column_count, sum(problem.level_counts)
    is_free = problem.penalty.precision == 0
    free, selection = np.flatnonzero(is_free), np.eye(count)[:, is_free]
    partitions = problem.partitions.map_partitions(partial(_select_columns, selection))
    reduced = identify_columns(
        replace(problem, partitions=partitions, column_count=len(free), penalty=None), centre[free]
    )
    rows = np.append(free, count + np.arange(effect_count))

    def embed_vectors(vectors: Array | None) -> Array | None:
        if vectors is None:
            return None
        embedded = np.zeros((count + effect_count, *vectors.shape[1:]))
        embedded[rows[: len(vectors)]] = vectors
        return embedded

    basis, kept = np.eye(count + effect_count, count), np.arange(count)
    if reduced.basis is not None:
        # Each working column replaces the last encoded column that it involves.
        replaced = free[[np.flatnonzero(column[: len(free)])[-1] for column in reduced.basis.T]]
        basis[:, replaced] = embed_vectors(reduced.basis)
        kept = np.union1d(replaced, np.flatnonzero(~is_free))
    basis, mask_rows = basis[:, kept], reduced.prepare

    def prepare_partition(partition: EncodedPartition) -> EncodedPartition:
        if mask_rows is not None:
            masked = mask_rows(_select_columns(selection, partition))
            partition = replace(partition, offset=masked.offset)
        return change_basis(partition, basis)

    working = problem.partitions.map_partitions(prepare_partition)
    rows_used = working if level_counts else working.map_partitions(lambda part: replace(part, groups=()))
    factorization, total_weight = factorize_information(rows_used, level_counts, get_weights)
    penalty, encoded_scales = problem.penalty.change_basis(basis), np.ones(count)
    if reduced.encoded_scales is not None:
        encoded_scales[free] = reduced.encoded_scales
    return replace(
        reduced,
        problem=replace(problem, partitions=working, column_count=len(kept), penalty=penalty),
        column_scales=np.sqrt(factorization.information.dense.diagonal() / total_weight),
        initial_hessian=factorization.add_diagonal(penalty.precision),
        subsample=None,
        basis=basis,
        encoded_scales=encoded_scales,
        null=embed_vectors(reduced.null),
        aliased={int(free[j]): embed_vectors(vector) for j, vector in reduced.aliased.items()},
        diverging=embed_vectors(reduced.diverging),
        directions=embed_vectors(reduced.directions),
        prepare=prepare_partition,
    )


def _select_columns(selection: Array, partition: EncodedPartition) -> EncodedPartition:
    return replace(partition, design=partition.design.transform_columns(selection))
