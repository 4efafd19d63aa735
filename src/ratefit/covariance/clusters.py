"""Sandwich covariances for clustered rows: HC0 to HC3, and the default jackknife."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.covariance.cluster_totals import Clustering
from ratefit.covariance.crossed_effects import CrossedEffects
from ratefit.covariance.degrees_of_freedom import (
    MIN_COUNTED_LEVERAGE,
    MomentDf,
    build_moment_df,
    pack_symmetric,
)
from ratefit.covariance.matrices import Covariance, apply_eigenvalue_floor, compute_sandwich
from ratefit.covariance.scores import UNIT_LEVERAGE_THRESHOLD
from ratefit.covariance.working_variance import WorkingVariance
from ratefit.data.partitions import sum_results
from ratefit.errors import format_count
from ratefit.findings import Finding

MIN_CLUSTER_DF = 2.0  # Cauchy tails would be far too wide for a jackknife, which is biased upward
JACKKNIFE_TOLERANCE = 1e-3  # relative, on each cluster's influence
_EXACT_TOLERANCE = 1e-10


class Jackknife(NamedTuple):
    matrix: Array
    influential: Clustering  # the clusters whose leverage is at least MIN_COUNTED_LEVERAGE
    leverage: Array  # trace(B F_g) of those
    typical_eigenvalues: Array  # of B F_g, in the direction of the cluster's score


def combine_clusterings(matrices: list[Array], metric: Array) -> Array:
    """With two cluster columns, the third matrix is for their intersection, which both have counted."""
    if len(matrices) == 1:
        return matrices[0]
    return apply_eigenvalue_floor(matrices[0] + matrices[1] - matrices[2], np.zeros_like(metric), metric)


def compute_cluster_sandwich(clustering: Clustering, power: float) -> Array:
    """HC0 times G/(G - 1) for power=0, HC2 for 1/2 and HC3 for 1."""

    def sum_batch(batch: Clustering) -> Array:
        totals = batch.sum_scores()[0]
        columns = batch.compute_influence(totals, power, _EXACT_TOLERANCE) if power else totals
        return np.asarray(columns @ columns.T)

    clustering = clustering.cache_information() if power else clustering
    total = sum_results(map(sum_batch, clustering.iterate_batches()))
    if power:
        return total
    return compute_sandwich(clustering.scorer.outer_bread, total / (1 - 1 / clustering.count))


def compute_jackknife(clustering: Clustering, crossed: CrossedEffects | None) -> Jackknife:
    """(G - 1)/G times the sum of the outer products of the one-step leave-one-cluster-out changes."""

    def sum_batch(batch: Clustering) -> tuple[Array, list[Array], list[Array]]:
        totals, (weights, leverage) = batch.sum_scores(with_leverage=True)
        if len(totals) > len(batch.scorer.bread):
            totals = batch.scorer.score_projection @ totals
        if crossed is not None:
            totals *= crossed.compute_inflation(weights)
        indexes, bread = np.flatnonzero(leverage > MIN_COUNTED_LEVERAGE), batch.scorer.bread
        scores = influence = totals[:, indexes]
        if len(indexes):
            influence = batch.select_clusters(indexes).compute_influence(scores, 1, JACKKNIFE_TOLERANCE)
            totals[:, indexes] = 0
        plain, inflated = (np.einsum("jg,jg->g", scores, columns) for columns in (bread @ scores, influence))
        eigenvalues = 1 - np.divide(plain, inflated, out=np.ones_like(plain), where=inflated > plain)
        return influence @ influence.T + compute_sandwich(bread, totals @ totals.T), [leverage], [eigenvalues]

    clustering = clustering.cache_information()
    matrix, leverages, eigenvalues = sum_results(map(sum_batch, clustering.iterate_batches()))
    leverage = np.concatenate(leverages)
    indexes = np.flatnonzero(leverage > MIN_COUNTED_LEVERAGE)
    return Jackknife(
        matrix * (1 - 1 / clustering.count),
        clustering.select_clusters(indexes),
        leverage[indexes],
        np.concatenate(eigenvalues),
    )


def compute_default_covariance(
    clusterings: list[Clustering],
    get_working_variance: Callable[[], WorkingVariance],
    crossed: CrossedEffects | None,
) -> Covariance:
    """The working variance is needed only where one cluster alone determines a direction."""
    bread, counts = clusterings[0].scorer.bread, [clustering.count for clustering in clusterings[:2]]
    jackknives = [compute_jackknife(clustering, crossed) for clustering in clusterings]
    matrices = [jackknife.matrix for jackknife in jackknives]
    matrix = combine_clusterings(matrices, bread)
    for one_way in matrices[:2] if len(matrices) > 1 else ():
        matrix = apply_eigenvalue_floor(matrix, one_way, bread)
    directions = [_find_unit_leverage_directions(jackknife) for jackknife in jackknives[:2]]
    findings = []
    if columns := [vectors for by_cluster in directions for vectors in by_cluster.values()]:
        vectors = np.hstack(columns)
        design_effect = np.linalg.eigvalsh(
            compute_sandwich(np.linalg.inv(np.linalg.cholesky(bread)), matrix)
        )[-1]
        working = get_working_variance()
        design_effect = max(design_effect, working.dispersion * working.mean_sampling_weight)
        matrix = matrix + design_effect * vectors @ vectors.T
        for clustering, by_cluster in zip(clusterings, directions, strict=False):
            # If most clusters have their own intercept, no variance between clusters is left to borrow.
            if 2 * len(by_cluster) > clustering.count:
                intercepts, dispersions = clustering.find_own_intercepts(working)
                matrix += (intercepts * (dispersions - design_effect)) @ intercepts.T
                break
        findings.append(_make_single_cluster_finding(vectors.shape[1]))
    return Covariance(
        matrix,
        f"Leave-one-cluster-out standard errors ({format_cluster_counts(counts)}), "
        "with t intervals on Satterthwaite degrees of freedom",
        _build_cluster_df(jackknives[:2], directions, min(counts) - 1),
        tuple(findings),
    )


def _find_unit_leverage_directions(jackknife: Jackknife) -> dict[int, Array]:
    candidates = np.flatnonzero(jackknife.leverage > UNIT_LEVERAGE_THRESHOLD)
    if len(candidates) and (blocks := jackknife.influential.blocks) is not None:
        root = np.linalg.cholesky(jackknife.influential.scorer.bread)
        largest = np.linalg.eigvalsh(root.T @ blocks[candidates] @ root)[:, -1]
        candidates = candidates[largest > UNIT_LEVERAGE_THRESHOLD]
    if not len(candidates):
        return {}
    directions = jackknife.influential.select_clusters(candidates).find_unit_leverage_directions()
    return {int(candidates[index]): vectors for index, vectors in directions.items()}


def _build_cluster_df(
    jackknives: list[Jackknife], directions: list[dict[int, Array]], maximum: float
) -> float | MomentDf:
    """A_g = B F_g B, less the directions of leverage 1, whose variance is pooled from the other clusters."""
    bread = jackknives[0].influential.scorer.bread
    pairs = [pair for pair in zip(jackknives, directions, strict=True) if len(pair[0].leverage)]

    def compute_concentration() -> Array:
        total = np.zeros_like(bread)
        for (_, clustering, _, factors), by_cluster in pairs:
            total += compute_sandwich(bread, clustering.sum_information(factors))
            for index, vectors in by_cluster.items():
                total -= factors[index] * vectors @ vectors.T
        return total

    def compute_moments(projection: Array) -> Array:
        moments = []
        for jackknife, by_cluster in pairs:
            blocks = jackknife.influential.project_information(projection @ bread)
            for index, vectors in by_cluster.items():
                blocks[index] -= (projected := projection @ vectors) @ projected.T
            moments.append(pack_symmetric(blocks))
        return np.vstack(moments)

    if not pairs:
        return maximum
    cluster_count = sum(len(jackknife.leverage) for jackknife, _ in pairs)
    limits = min(MIN_CLUSTER_DF, maximum), maximum
    return build_moment_df(bread, cluster_count, compute_concentration, compute_moments, limits)


def format_cluster_counts(counts: list[int]) -> str:
    return " by ".join(f"{count:,}" for count in counts) + " clusters"


def _make_single_cluster_finding(count: int) -> Finding:
    return Finding(
        "single_cluster_effect",
        f"The model has {format_count(count, 'comparison')} resting on one cluster alone, "
        "as when one cluster is treated.",
        "Such an effect cannot be separated from that cluster's own variation, "
        "which is assumed to equal that of the others.",
    )
