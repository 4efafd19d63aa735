"""Separation: rows without events whose fitted means tend to zero as the likelihood increases.

With A = [X Z], row i is separated if some direction d has (A d)_i < 0, A d <= 0, and A d = 0 in every row
with events (Correia, Guimarães and Zylkin, "Verifying the existence of maximum likelihood estimates for
generalized linear models"). The test reads only the design and which counts are zero, never fitted means.

Null vectors are scaled so that a row's product with one is under 1 only if it is rounding error.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl
lazy from scipy.optimize import linprog
lazy from scipy.sparse import block_array, csr_array, hstack, vstack
lazy from scipy.sparse.csgraph import connected_components

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions
from ratefit.errors import RatefitError
from ratefit.linalg.cross_tables import to_sparse
from ratefit.linalg.design import Design
from ratefit.linalg.group_block import GroupBlock
from ratefit.model.partition import SEPARATED_OFFSET, EncodedPartition
from ratefit.model.rank import MAX_PRODUCT_VALUES, WeightFunction, factorize_information
from ratefit.parallel import split_range

NULL_TOLERANCE = 1e-8  # a product with a null vector, relative to its terms, that counts as zero
_FEASIBILITY_TOLERANCE = 1e-7  # that of HiGHS, on constraints scaled to entries of about 1
_MAX_NUMPY_KEYS = 1_000  # polars deduplicates many rows faster, but has a larger fixed cost
_MIN_DECREASE = 10 * _FEASIBILITY_TOLERANCE  # in some row, for a direction to count as separating
# Bounds on the error of a projected unit-variance vector: by factorization, and by conjugate gradients.
_DIRECT_TOLERANCE, _ITERATIVE_TOLERANCE = 1e-9, 1e-5
_PROBE_COUNT = 3  # random null vectors; a nonzero product is missed only if it is near zero with all of them
_CONSTRAINT_BATCH = 500
# These select between two exact formulations, and so affect only the cost.
_MAX_CHEAP_CLASSES = 1_000
_MAX_DENSE_PROBES = 300

type RowMask = Callable[[EncodedPartition], Array]


def deactivate_rows(partition: EncodedPartition, is_separated: Array) -> EncodedPartition:
    return replace(partition, offset=np.where(is_separated, SEPARATED_OFFSET, partition.offset))


def find_pairwise_separation(
    partitions: Partitions[EncodedPartition], level_counts: tuple[int, ...]
) -> RowMask:
    """Find the rows that two absorbed groupings separate without the other parameters.

    A row with events is an equality between its two effects, and a row without is an inequality. A row is
    therefore separated exactly when its levels are in different strongly connected components.
    """
    event_information, row_information = partitions.map_reduce(
        lambda part: (part.compute_information(part.y), part.compute_information(part.is_active * 1.0))
    )
    assert event_information.pairs is not None and row_information.pairs is not None
    components = {}
    for a, b in combinations(range(len(level_counts)), 2):
        forward_edges, backward_edges = (
            to_sparse(pairs[a, b].pieces, (level_counts[a], level_counts[b])).tocsr() > 0
            for pairs in (row_information.pairs, event_information.pairs)
        )
        graph = block_array([[None, forward_edges], [backward_edges.T, None]], format="csr")
        components[a, b] = np.split(connected_components(graph, connection="strong")[1], [level_counts[a]])

    def mask_rows(partition: EncodedPartition) -> Array:
        groups = partition.groups
        differences = [x[groups[a].codes] != y[groups[b].codes] for (a, b), (x, y) in components.items()]
        return np.asarray(np.logical_or.reduce(differences))

    return mask_rows


def draw_null_effects(
    partitions: Partitions[EncodedPartition],
    block: GroupBlock,
    get_weights: WeightFunction,
    count: int,
    seed: int = 0,
) -> Array:
    """Draw `count` random null vectors of W^(1/2) Z, as columns: v - (Z'WZ)^- Z'WZ v for normal v."""
    probes = np.random.default_rng(seed).normal(size=(count, sum(block.level_counts)))

    def multiply_information(partition: EncodedPartition) -> Array:
        weights, effects = get_weights(partition), _drop_design(partition)
        return np.array(
            [effects.multiply_transposed(weights * effects.multiply_coefficients(v)) for v in probes]
        )

    projections = probes - block.solve_system(partitions.map_reduce(multiply_information))
    return np.asarray(projections.T / (_DIRECT_TOLERANCE if block.is_direct else _ITERATIVE_TOLERANCE))


def _drop_design(partition: EncodedPartition) -> EncodedPartition:
    return replace(partition, design=Design.from_dense(np.empty((0, partition.row_count))))


def _mark_events(partition: EncodedPartition) -> Array:
    return np.asarray((partition.y > 0) * 1.0)


@dataclass(frozen=True)
class _SearchSpace:
    """The directions d = `null` a + c[`level_classes`] / NULL_TOLERANCE, with variables (a, c).

    The columns of `null` leave the rows with events unchanged. The effects c do so under equality
    constraints, which are sparse where a basis of their null space would be dense. Levels whose effects are
    equal in every null vector of Z share one class, so a well-connected set of levels is one variable.
    """

    null: Array  # (parameter_count, k)
    null_probes: Array  # (_PROBE_COUNT, parameter_count), random combinations of `null`
    effect_probes: Array | None = None  # (_PROBE_COUNT, level_count), random null vectors of Z
    level_classes: Array | None = None  # (level_count,)

    @property
    def class_count(self) -> int:
        return 0 if self.level_classes is None else int(self.level_classes.max()) + 1

    def measure_rows(self, partition: EncodedPartition) -> tuple[Array, Array, Array]:
        """Return each row's products with `null_probes`, the scale of c in it, and its overall scale.

        The overall scale is zero in a row that no direction changes.
        """
        products = partition.multiply_coefficients(self.null_probes)
        effect_scales = np.zeros(partition.row_count)
        if self.effect_probes is not None:
            changes = _drop_design(partition).multiply_coefficients(self.effect_probes)
            effect_scales = (np.abs(changes).max(axis=0) >= 1) / NULL_TOLERANCE
        scales = np.maximum(np.abs(products).max(axis=0), effect_scales)
        return products, effect_scales, scales * ((scales >= 1) & (partition.y == 0))

    def get_classes(self, partition: EncodedPartition) -> Array:
        """Return the class of each row's level in each grouping, of shape (row_count, grouping_count)."""
        if self.level_classes is None:
            return np.empty((partition.row_count, 0), np.intp)
        starts = np.cumsum([0, *(group.level_count for group in partition.groups)])
        return np.column_stack(
            [self.level_classes[start + g.codes] for start, g in zip(starts, partition.groups, strict=False)]
        )

    def build_indicators(self, classes: Array, values: Array) -> Any:
        row_indexes = np.repeat(np.arange(len(classes)), classes.shape[1])
        entries = (values[row_indexes], (row_indexes, classes.ravel()))
        return csr_array(entries, (len(classes), self.class_count))

    def build_inequalities(self, partition: EncodedPartition) -> list[tuple[Array, Any]]:
        """Return keys and sparse coefficients of the distinct rows that some direction changes."""
        products, effect_scales, scales = self.measure_rows(partition)
        indexes = np.flatnonzero((scales > 0) & partition.is_active)
        if not len(indexes):
            return []
        classes, effect_scales = self.get_classes(partition), effect_scales / np.maximum(scales, 1)
        products = np.vstack([products[:, indexes] / scales[indexes], effect_scales[indexes]])
        keys = np.hstack([products.T.round(12), classes[indexes]])
        distinct = _find_distinct_rows(keys)
        indexes, blocks = indexes[distinct], []
        for span in split_range(len(indexes), MAX_PRODUCT_VALUES // (self.null.shape[1] + 1) + 1):
            changes = partition.select_rows(indexes[span]).multiply_coefficients(self.null.T).T
            blocks.append(csr_array(np.where(np.abs(changes) < 1, 0, changes / scales[indexes[span], None])))
        indicators = self.build_indicators(classes[indexes], effect_scales[indexes])
        return [(keys[distinct], hstack([vstack(blocks), indicators], format="csr"))]

    def build_equalities(self, partitions: Partitions[EncodedPartition]) -> Any:
        """Return the sparse coefficients of the distinct rows with events."""

        def list_classes(partition: EncodedPartition) -> list[Array]:
            classes = self.get_classes(partition)[partition.y > 0]
            return [classes[_find_distinct_rows(classes)]]

        if self.level_classes is None:
            return csr_array((0, self.null.shape[1]))
        classes = np.vstack(partitions.map_reduce(list_classes))
        classes = classes[_find_distinct_rows(classes)]
        indicators = self.build_indicators(classes, np.ones(len(classes)))
        return hstack([csr_array((len(classes), self.null.shape[1])), indicators], format="csr")

    def expand_solutions(self, solutions: Array) -> tuple[Array, Array]:
        """Convert columns of variables to their two terms of d, each of shape (parameter_count, count)."""
        null_term = self.null @ solutions[: self.null.shape[1]]
        effect_term = np.zeros_like(null_term)
        if self.level_classes is not None:
            effect_term[-len(self.level_classes) :] = solutions[self.null.shape[1] + self.level_classes]
        return null_term, effect_term


def _find_distinct_rows(keys: Array) -> Array:
    """Return the index of one occurrence of each distinct row, in sorted order of the rows."""
    if len(keys) <= _MAX_NUMPY_KEYS:
        return np.unique(keys, axis=0, return_index=True)[1]
    table = pl.DataFrame(keys, orient="row")
    distinct = table.with_row_index().unique(table.columns, keep="first").sort(table.columns)
    return distinct["index"].to_numpy().astype(np.intp)


def _build_search_space(
    partitions: Partitions[EncodedPartition], null: Array, level_counts: tuple[int, ...]
) -> _SearchSpace:
    block = (
        factorize_information(partitions, level_counts, _mark_events)[0].absorbed_block
        if level_counts
        else None
    )
    effect_probes = level_classes = None
    if block is not None:
        probes = draw_null_effects(partitions, block, _mark_events, _PROBE_COUNT)
        if _reduce_probes(partitions, probes).size:
            classes = _classify_levels(probes, level_counts)
            # Redundant groupings, as in a gravity model, leave many classes but few null dimensions.
            basis = _find_effect_basis(partitions, block) if classes.max() > _MAX_CHEAP_CLASSES else None
            if basis is None:
                effect_probes, level_classes = probes.T, classes
            else:
                null = np.hstack([null, np.pad(basis, ((len(null) - len(basis), 0), (0, 0)))])
    null_probes = np.random.default_rng(0).normal(size=(_PROBE_COUNT, null.shape[1])) @ null.T
    return _SearchSpace(null, null_probes, effect_probes, level_classes)


def _classify_levels(probes: Array, level_counts: tuple[int, ...]) -> Array:
    """Give one class to the levels of a grouping whose entries agree in every column of `probes`."""
    labels = [np.repeat(np.arange(len(level_counts)), level_counts)]
    for probe in probes.T:
        ordered = np.sort(probe)
        labels.append(np.searchsorted(ordered[1:][np.diff(ordered) >= 1], probe, side="right"))
    return np.asarray(np.unique(labels, axis=1, return_inverse=True)[1])


def _reduce_probes(partitions: Partitions[EncodedPartition], probes: Array) -> Array:
    """Return combinations of the columns of `probes` that change the active rows independently."""

    def sum_products(partition: EncodedPartition) -> tuple[Array, int]:
        effects = _drop_design(partition)
        is_changed = np.abs(effects.multiply_coefficients(probes.T[:_PROBE_COUNT])).max(axis=0) >= 1
        changes = effects.select_rows(np.flatnonzero(is_changed & partition.is_active))
        products = changes.multiply_coefficients(probes.T)
        return products @ products.T, changes.row_count

    gram, row_count = partitions.map_reduce(sum_products)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    # Rounding adds under 1 for each row, and the eigenvalues have a relative error of their own.
    return np.asarray(probes @ eigenvectors[:, eigenvalues > max(row_count, 1e-13 * eigenvalues[-1])])


def _find_effect_basis(partitions: Partitions[EncodedPartition], block: GroupBlock) -> Array | None:
    """Return a dense basis of the null effects that change active rows, or None if it would be large."""
    probes = np.empty((sum(block.level_counts), 0))
    while (count := probes.shape[1]) < _MAX_DENSE_PROBES:
        batch = draw_null_effects(partitions, block, _mark_events, max(count // 2, 8), seed=count)
        probes = np.hstack([probes, batch])
        basis = _reduce_probes(partitions, probes)
        if basis.shape[1] <= probes.shape[1] - _PROBE_COUNT:
            return basis
    return None


def find_separation(
    partitions: Partitions[EncodedPartition], null: Array, level_counts: tuple[int, ...]
) -> tuple[Array, RowMask] | None:
    """Return the separating directions, as columns, and the mask of the rows that they separate.

    `null` has a null vector of the rows with events for each dependent column of X. `level_counts` is empty
    unless the absorbed effects may have null vectors of their own.
    """
    space = _build_search_space(partitions, null, level_counts)
    null = space.null
    if not null.shape[1] + space.class_count:
        return None
    if not (blocks := partitions.map_reduce(space.build_inequalities)):
        return None
    distinct = _find_distinct_rows(np.vstack([keys for keys, _ in blocks]))
    inequalities = vstack([matrix for _, matrix in blocks], format="csr")[distinct]
    equalities = space.build_equalities(partitions)
    directions, solutions = [], []
    while inequalities.shape[0]:
        # The usual case needs no solver: a null vector of one sign, such as that of an empty level.
        lowest, highest = inequalities.min(axis=0).toarray(), inequalities.max(axis=0).toarray()
        signs = ((lowest < -_MIN_DECREASE) & (highest <= 0)) * 1.0 - (
            (highest > _MIN_DECREASE) & (lowest >= 0)
        )
        signs[null.shape[1] :] = 0
        solution = signs if signs.any() else _solve_linear_program(inequalities, equalities)
        changes = inequalities @ solution
        if changes.min() >= -_MIN_DECREASE:
            break
        if signs.any():
            directions.append(null[:, np.flatnonzero(signs)] * signs[signs != 0])
        else:
            null_term, effect_term = space.expand_solutions(solution[:, None])
            directions.append(null_term + effect_term / NULL_TOLERANCE)
        solutions.append(solution)
        inequalities = inequalities[changes >= -_FEASIBILITY_TOLERANCE]
    if not solutions:
        return None
    null_terms, effect_terms = space.expand_solutions(np.array(solutions).T)

    def mask_rows(partition: EncodedPartition) -> Array:
        _, effect_scales, scales = space.measure_rows(partition)
        indexes, is_separated = np.flatnonzero(scales), np.zeros(partition.row_count, bool)
        candidates = partition.select_rows(indexes)
        changes = candidates.multiply_coefficients(null_terms.T)
        changes += candidates.multiply_coefficients(effect_terms.T) * effect_scales[indexes]
        is_separated[indexes] = changes.min(axis=0) < -np.maximum(_FEASIBILITY_TOLERANCE * scales[indexes], 1)
        return is_separated

    return np.hstack(directions), mask_rows


def _solve_linear_program(inequalities: Any, equalities: Any) -> Array:
    """Minimize 1'G v subject to G v <= 0, E v = 0 and |v| <= 1, by constraint generation on G."""
    row_count, variable_count = inequalities.shape
    batch_size = max(_CONSTRAINT_BATCH, 4 * variable_count)
    objective, active = inequalities.sum(axis=0), np.arange(0, row_count, row_count // batch_size + 1)
    while True:
        bounds = np.zeros(len(active)), np.zeros(equalities.shape[0])
        result = linprog(objective, inequalities[active], bounds[0], equalities, bounds[1], (-1, 1))
        if not result.success:
            raise RatefitError(
                f"The linear program that tests for separation failed with {row_count:,} constraints and "
                f"{variable_count:,} variables: {result.message} Merge sparse levels, or use bayes()."
            )
        changes = inequalities @ result.x
        violated = np.setdiff1d(np.flatnonzero(changes > _FEASIBILITY_TOLERANCE), active)
        if not len(violated):
            return np.asarray(result.x)
        active = np.append(active, violated[np.argsort(-changes[violated])[:batch_size]])
