"""Collinearity within each predictor of a compound family. Divergence is found while maximizing."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from ratefit.arrays import Array
from ratefit.latent.penalty import Penalty
from ratefit.linalg.factorization import HessianFactorization
from ratefit.linalg.information import Information
from ratefit.model.identification import Identification, draw_subsample, identify_parameters
from ratefit.model.partition import EncodedPartition
from ratefit.model.penalized_identification import pin_penalized_columns
from ratefit.model.problem import Problem
from ratefit.model.rank import is_well_conditioned


def get_predictor_slices(problem: Problem) -> list[slice]:
    slices = problem.partitions.find_first(lambda rows: None if rows.parts is None else rows.parts.slices)
    assert slices is not None
    return slices


def identify_parts(problem: Problem, centre: Array) -> Identification:
    """The `initial_hessian` of the result is the block diagonal of each predictor's weighted Gram matrix."""
    subsample = draw_subsample(problem)
    for candidate in filter(None, (subsample, problem)):
        gram, total_weight = _factorize_grams(candidate)
        if is_well_conditioned(pin_penalized_columns(gram, problem.penalty), centre, total_weight):
            identified = _build_identification(candidate, gram, total_weight)
            return replace(identified, problem=problem, subsample=None if candidate is problem else subsample)
    return _reduce_problem(problem, centre)


def _factorize_grams(problem: Problem) -> tuple[HessianFactorization, float]:
    def sum_grams(partition: EncodedPartition) -> tuple[tuple[Array, ...], float]:
        weights = partition.apply_weights(np.ones(partition.row_count))
        return tuple(design.compute_gram(weights) for design in partition.designs), float(weights.sum())

    grams, total_weight = problem.partitions.map_reduce(sum_grams)
    return HessianFactorization(Information(block_diag(*grams))), total_weight


def _build_identification(
    problem: Problem, gram: HessianFactorization, total_weight: float
) -> Identification:
    column_scales = np.sqrt(gram.information.dense.diagonal() / total_weight)
    penalized = gram if problem.penalty is None else gram.add_diagonal(problem.penalty.precision)
    return Identification(problem, column_scales, penalized)


def _select_predictor(index: int, partition: EncodedPartition) -> EncodedPartition:
    return replace(partition, design=partition.designs[index], parts=None, groups=())


def _select_penalty(penalty: Penalty | None, columns: slice) -> Penalty | None:
    if penalty is None:
        return None
    pairs = [
        (block._replace(columns=block.columns - columns.start), smoothing)
        for block, smoothing in zip(penalty.blocks, penalty.smoothing, strict=True)
        if columns.start <= block.columns[0] < columns.stop
    ]
    if not pairs:
        return None
    blocks, smoothing = zip(*pairs, strict=True)
    return Penalty(blocks, smoothing, columns.stop - columns.start)


def _reduce_problem(problem: Problem, centre: Array) -> Identification:
    """Identify each predictor's columns alone, and join the bases."""
    bases, scales, aliased = [], [], dict[int, Array]()
    size = problem.column_count + sum(problem.level_counts)
    for index, columns in enumerate(get_predictor_slices(problem)):
        count = columns.stop - columns.start
        partitions = problem.partitions.map_partitions(partial(_select_predictor, index))
        alone = Problem(
            partitions, problem.row_count, count, (), penalty=_select_penalty(problem.penalty, columns)
        )
        own = identify_parameters(alone, centre[columns], is_count=False)
        bases.append(np.eye(count) if own.basis is None else own.basis)
        scales.append(own.column_scales if own.encoded_scales is None else own.encoded_scales)
        padding = columns.start, size - columns.stop
        aliased |= {columns.start + j: np.pad(vector, padding) for j, vector in own.aliased.items()}
    basis = block_diag(*bases)

    def prepare_partition(partition: EncodedPartition) -> EncodedPartition:
        return partition.transform_columns(basis)

    working = replace(
        problem,
        partitions=problem.partitions.map_partitions(prepare_partition),
        column_count=basis.shape[1],
        penalty=problem.penalty and problem.penalty.change_basis(basis),
    )
    return replace(
        _build_identification(working, *_factorize_grams(working)),
        basis=np.pad(basis, ((0, size - len(basis)), (0, 0))),
        encoded_scales=np.concatenate(scales),
        null=np.reshape([*aliased.values()], (-1, size)).T,
        aliased=aliased,
        diverging=np.empty((size, 0)),
        prepare=prepare_partition,
    )
