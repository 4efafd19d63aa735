"""Identification: reduce a problem to one with a unique, finite and well-conditioned estimate."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions
from ratefit.linalg.factorization import HessianFactorization
from ratefit.model.partition import EncodedPartition, concatenate_partitions
from ratefit.model.penalized_identification import pin_penalized_columns, reduce_penalized_problem
from ratefit.model.problem import Problem
from ratefit.model.rank import (
    RankAnalysis,
    WeightFunction,
    analyze_rank,
    change_basis,
    factorize_information,
    is_well_conditioned,
)
lazy from ratefit.model.separation import (
    NULL_TOLERANCE,
    deactivate_rows,
    draw_null_effects,
    find_pairwise_separation,
    find_separation,
)

_MIN_ROWS_TO_SUBSAMPLE = 60_000


@dataclass(frozen=True)
class Identification:
    """Null vectors are scaled so that a row's product with one is under 1 only if it is rounding error."""

    problem: Problem
    column_scales: Array  # the root mean square of each working column
    initial_hessian: HessianFactorization  # the information with the counts in place of their means
    subsample: Problem | None = None
    basis: Array | None = None  # the working columns in terms of the encoded ones, where they differ
    encoded_scales: Array | None = None
    null: Array | None = None
    aliased: dict[int, Array] = field(default_factory=dict)  # the null vector of each collinear column
    diverging: Array | None = None  # the null vectors that are due to separation
    directions: Array | None = None  # the separating directions, as columns
    separated: int = 0  # the number of separated rows
    prepare: Callable[[EncodedPartition], EncodedPartition] | None = None  # encoded rows to working rows
    cells: Problem | None = None
    # For a compound family: the encoded parameters that are in the offsets and stand for their limit, and
    # the entries of `null` for the log variances.
    origin: Array | None = None
    auxiliary_null: Array | None = None


def _weight_by_counts(partition: EncodedPartition) -> Array:
    return partition.apply_weights(partition.y)


def _weight_active_rows(partition: EncodedPartition) -> Array:
    return partition.apply_weights(partition.y + 0.5 * partition.is_active)


def _weight_all_rows(partition: EncodedPartition) -> Array:
    return partition.apply_weights(np.ones(partition.row_count))


def _drop_groups(partition: EncodedPartition) -> EncodedPartition:
    return replace(partition, groups=())


def draw_subsample(problem: Problem) -> Problem | None:
    """Draw a stratified sample of the rows, or return None if the problem is small or has groups."""
    sample_size = min(max(1500 * problem.column_count, 15_000), 100_000)
    if problem.level_counts or problem.row_count < max(_MIN_ROWS_TO_SUBSAMPLE, 4 * sample_size):
        return None
    step = problem.row_count // sample_size

    def sample_rows(partition: EncodedPartition) -> EncodedPartition:
        # One random row from each interval, so that periodic data cannot alias with the step.
        starts = np.arange(0, partition.row_count - step + 1, step)
        return replace(partition, clusters=()).select_rows(
            starts + np.random.default_rng(0).integers(step, size=len(starts))
        )

    return replace(
        problem,
        partitions=problem.partitions.map_and_collect(sample_rows, concatenate_partitions),
        row_count=problem.row_count // step,
        penalty=problem.penalty and problem.penalty.scale_precision(1 / step),
    )


def identify_parameters(
    problem: Problem,
    centre: Array,
    is_count: bool = True,
    absorbed: bool = True,
    cells: Problem | None = None,
) -> Identification:
    """Detect collinearity and, if `is_count`, separation.

    Group effects are included only if they are `absorbed`: random effects cause neither. `cells` are the
    same rows collapsed to cell totals, which have the same information.
    """
    partitions, level_counts = problem.partitions, problem.level_counts if absorbed else ()
    if level_counts != problem.level_counts:
        partitions = partitions.map_partitions(_drop_groups)
    get_weights = _weight_by_counts if is_count else _weight_all_rows
    subsample = None if cells else draw_subsample(problem)
    candidates = [subsample.partitions, partitions] if subsample else [partitions]
    for candidate in [cells.partitions] if cells else candidates:
        # If the rows with events determine every parameter, no row can be separated.
        factorization, total_weight = factorize_information(candidate, level_counts, get_weights)
        is_connected = (not is_count and len(level_counts) < 3) or _has_full_effect_rank(
            candidate, factorization, get_weights
        )
        pinned = pin_penalized_columns(factorization, problem.penalty)
        if is_connected and total_weight and is_well_conditioned(pinned, centre, total_weight):
            column_scales = np.sqrt(factorization.information.dense.diagonal() / total_weight)
            subsample = None if candidate is partitions else subsample
            if (penalty := (subsample or problem).penalty) is not None:
                factorization = factorization.add_diagonal(penalty.precision)
            return Identification(problem, column_scales, factorization, subsample, cells=cells)
    del factorization, pinned
    if problem.penalty is not None:
        identify_columns = partial(identify_parameters, is_count=is_count, absorbed=absorbed)
        get_weights = _weight_active_rows if is_count else _weight_all_rows
        return reduce_penalized_problem(problem, identify_columns, centre, level_counts, get_weights)
    return _reduce_problem(problem, partitions, level_counts, centre, is_count, is_connected)


def _has_full_effect_rank(
    partitions: Partitions[EncodedPartition], factorization: HessianFactorization, get_weights: WeightFunction
) -> bool:
    """Test whether the weighted rows determine the absorbed effects up to a constant for each grouping."""
    if (block := factorization.absorbed_block) is None:
        return True
    level_counts = block.level_counts
    if block.rank <= sum(level_counts) - len(level_counts):
        return False
    if block.is_direct or len(level_counts) < 3:
        return True
    # Here `block.rank` is only an upper bound.
    null_vector = draw_null_effects(partitions, block, get_weights, 1)
    return all(np.ptp(effects) < 1 for effects in np.split(null_vector, np.cumsum(level_counts)[:-1]))


def _reduce_problem(
    problem: Problem,
    partitions: Partitions[EncodedPartition],
    level_counts: tuple[int, ...],
    centre: Array,
    is_count: bool,
    is_connected: bool,
) -> Identification:
    """Deactivate the separated rows, and change to a basis of the columns that the other rows determine."""
    squares = partitions.map_reduce(
        lambda part: part.design.with_squared_entries().multiply_transposed(np.ones(part.row_count))
    )
    column_scales = np.maximum(np.sqrt(squares / problem.row_count), 1e-6 * np.abs(centre))
    column_scales[column_scales == 0] = 1
    column_tolerances = NULL_TOLERANCE * column_scales + 1e-12 * np.abs(centre)

    def analyze_rows(rows: Partitions[EncodedPartition], get_weights: WeightFunction) -> RankAnalysis:
        analysis = analyze_rank(rows, level_counts, centre, get_weights)
        tolerances = column_tolerances @ np.abs(analysis.null[: problem.column_count])
        return analysis._replace(null=analysis.null / tolerances)

    masks = [find_pairwise_separation(partitions, level_counts)] if is_count and not is_connected else []

    def apply_masks(partition: EncodedPartition) -> EncodedPartition:
        for mask_rows in masks:
            is_separated = mask_rows(partition if level_counts else _drop_groups(partition))
            partition = deactivate_rows(partition, is_separated)
        return partition

    get_weights = _weight_active_rows if is_count else _weight_all_rows
    initial = final = analyze_rows(partitions, get_weights)
    directions = None
    if is_count:
        event_null = analyze_rows(partitions, _weight_by_counts).null
        if not is_connected or event_null.shape[1] > len(initial.dependent):
            unconnected_levels = () if is_connected else level_counts
            if result := find_separation(
                partitions.map_partitions(apply_masks), event_null, unconnected_levels
            ):
                directions = result[0]
                masks.append(result[1])
    masked = partitions.map_partitions(apply_masks)
    separated_count = masked.map_reduce(lambda part: int((~part.is_active).sum())) if masks else 0
    if separated_count:
        final = analyze_rows(masked, get_weights)

    def pad_vectors(vectors: Array) -> Array:
        missing_count = problem.column_count + sum(problem.level_counts) - len(vectors)
        return np.pad(vectors, ((0, missing_count), (0, 0))) if missing_count else vectors

    basis, null = pad_vectors(final.basis), pad_vectors(final.null)

    def prepare_partition(partition: EncodedPartition) -> EncodedPartition:
        return change_basis(apply_masks(partition), basis)

    working = problem.partitions.map_partitions(prepare_partition)
    factorization, total_weight = factorize_information(
        working if level_counts else working.map_partitions(_drop_groups), level_counts, get_weights
    )
    if (
        len(level_counts) > 2
        and (block := factorization.absorbed_block)
        and (separated_count or not is_connected)
    ):
        # Connected components determine the estimable predictions of two groupings, but not of three.
        null_effects = draw_null_effects(working, block, get_weights, 2)
        null = np.hstack([null, np.pad(null_effects, ((problem.column_count, 0), (0, 0)))])
    return Identification(
        replace(problem, partitions=working, column_count=basis.shape[1]),
        np.sqrt(factorization.information.dense.diagonal() / total_weight),
        factorization,
        basis=basis,
        encoded_scales=column_scales,
        null=null,
        aliased=dict(zip(initial.dependent, initial.null.T, strict=True)),
        diverging=pad_vectors(final.null[:, ~np.isin(final.dependent, initial.dependent)]),
        directions=None if directions is None else pad_vectors(directions),
        separated=separated_count,
        prepare=prepare_partition,
    )
