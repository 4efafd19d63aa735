"""Sums that identify the fitted rows in any order, and contain no row's values and no label."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions
from ratefit.formula.chunk import Chunk
from ratefit.formula.design_spec import DesignSpec
from ratefit.formula.model_frame import ModelFrame
from ratefit.linalg.effects import SlopeCodes
from ratefit.model.partition import EncodedPartition
from ratefit.results.empty_groups import compute_weighted_exposure, get_empty_group_chunks, list_level_codes

# Far above the rounding error of reordering a float64 sum, and below one row's share of 1e8 rows.
RELATIVE_TOLERANCE = 1e-9


class Checksum(NamedTuple):
    values: Array
    tolerances: Array

    def is_close(self, other: Checksum) -> bool:
        return self.values.shape == other.values.shape and bool(
            (np.abs(self.values - other.values) <= self.tolerances).all()
        )


class Fingerprint(NamedTuple):
    """docs/saving.md defines the sums. Stored files hold them, so a changed formula needs a new kind."""

    column_sums: Checksum
    cross_products: Checksum | None  # format 1 has none
    cluster_sums: dict[str, Checksum]  # by clustering; format 1 has none
    empty_group_sums: Checksum | None = None  # only with absorbed effects; format 1 has none

    def find_difference(self, other: Fingerprint) -> str | None:
        """Name what differs in `other`, among the checksums that both have."""
        if not self.column_sums.is_close(other.column_sums):
            return "covariates, events, exposures or weights"
        if self.cross_products and other.cross_products:  # noqa: SIM102
            if not self.cross_products.is_close(other.cross_products):
                return "group labels, weights or covariates"
        if self.empty_group_sums and other.empty_group_sums:  # noqa: SIM102
            if not self.empty_group_sums.is_close(other.empty_group_sums):
                return "rows in groups without events"
        for name, checksum in self.cluster_sums.items():
            if name in other.cluster_sums and not checksum.is_close(other.cluster_sums[name]):
                return f"clusters of {name!r}"
        return None


def _hash_indexes(count: int, seed: int) -> Array:
    """Return cos(i² + seed) for i < count: irregular values that no library version changes."""
    return np.asarray(np.cos(np.arange(count, dtype=float) ** 2 + seed))


def _build_features(partition: EncodedPartition) -> Array:
    """Return F, of shape (5 + grouping_count, row_count): nonlinear functions of every fitted value."""
    design, ones = partition.design, np.ones(partition.row_count)
    projection = design.multiply_coefficients(2 + _hash_indexes(design.column_count, 0))
    groups = [
        np.arcsinh(values) if isinstance(group, SlopeCodes) else values
        for seed, group in enumerate(partition.groups, 1)
        for values in [group.gather_effects(_hash_indexes(group.level_count, seed))]
    ]
    weights = ones if partition.weights is None else np.log1p(partition.weights)
    return np.array(
        [ones, weights, np.arcsinh(partition.y), partition.offset, np.arcsinh(projection), *groups]
    )


def _sum_partition(partition: EncodedPartition) -> tuple[Array, ...]:
    design, squared = partition.design, partition.design.with_squared_entries()
    vectors = partition.apply_weights(np.array([np.abs(partition.y), np.exp(partition.offset)]))
    features = _build_features(partition)
    return (
        design.multiply_transposed(vectors),
        squared.multiply_transposed(vectors),
        vectors.sum(axis=1),
        np.hstack([features @ features.T, design.multiply_transposed(features)]),
        np.concatenate([np.square(features).sum(axis=1), squared.multiply_transposed(features[0])]),
        *(np.array([cluster.sum_by_level(row) for row in features]) for cluster in partition.clusters),
    )


def sum_empty_groups(design_spec: DesignSpec, frame: ModelFrame) -> Checksum | None:
    """Sum the rows of absorbed groups without events, which adjusted rates read."""
    spec, chunks = design_spec.spec, get_empty_group_chunks(frame)
    if not spec.formula.absorbed:
        return None

    def sum_chunk(chunk: Chunk) -> Array:
        if not chunk.row_count:
            return np.zeros(2)
        columns = [np.arcsinh(chunk.numbers[name]) for name in spec.predictors if name in chunk.numbers]
        columns += list_level_codes(design_spec, chunk)
        mixture = np.cos(_hash_indexes(len(columns), 0) @ np.array(columns, float))
        exposure = compute_weighted_exposure(spec, chunk)
        return np.array([exposure.sum(), exposure @ mixture])

    values = np.zeros(2) if chunks is None else chunks.map_reduce(sum_chunk)
    return Checksum(values, np.full(2, RELATIVE_TOLERANCE * values[0]))


def compute_fingerprint(partitions: Partitions[EncodedPartition], clusterings: Sequence[str]) -> Fingerprint:
    """Sum in one pass. Each tolerance is RELATIVE_TOLERANCE times the sum's Cauchy-Schwarz bound."""
    sums, squares, totals, products, norms, *by_cluster = partitions.map_reduce(_sum_partition)
    feature_norms = norms[: len(products)]
    cluster_sums = {}
    for name, cluster_totals in zip(clusterings, by_cluster, strict=True):
        # Squared totals depend on which rows share a cluster, but not on its label.
        values = np.square(cluster_totals).sum(axis=1)
        cluster_sums[name] = Checksum(values, RELATIVE_TOLERANCE * (values + feature_norms))
    return Fingerprint(
        Checksum(sums, RELATIVE_TOLERANCE * np.sqrt(squares * totals[:, None])),
        Checksum(products, RELATIVE_TOLERANCE * np.outer(np.sqrt(feature_norms), np.sqrt(norms))),
        cluster_sums,
    )
