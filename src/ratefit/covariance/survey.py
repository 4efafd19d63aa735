"""Taylor linearisation for a stratified sample of units drawn with replacement (Binder 1983)."""

import numpy as np

from ratefit.arrays import Array
from ratefit.covariance.cluster_totals import Clustering
from ratefit.covariance.matrices import Covariance, compute_sandwich
from ratefit.covariance.scores import Scorer
from ratefit.errors import RatefitError, format_count
from ratefit.formula.model_frame import ModelFrame
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate


def compute_survey_covariance(estimate: Estimate, scorer: Scorer, frame: ModelFrame) -> Covariance:
    """The meat is sum_h scale_h (sum_g z_g z_g' - centering_h t_h t_h'), with t_h = sum_g z_g."""
    design, has_strata, has_clusters = frame.survey_design, frame.spec.strata is not None, frame.spec.clusters
    scales, stratum_count = design.scales, len(design.unit_counts)
    if design.df < 1:
        raise RatefitError(
            f"The survey design has {design.df} degrees of freedom (units less strata), so no variance can "
            "be estimated. Merge strata, or check that cluster= names the primary sampling unit."
        )

    def get_strata(rows: EncodedPartition) -> Array:
        return rows.clusters[-1].codes if has_strata else np.zeros(rows.row_count, np.intp)

    def sum_terms(rows: EncodedPartition) -> tuple[Array, Array]:
        scores, strata = scorer(rows), get_strata(rows)
        if has_clusters:
            terms = (
                rows.clusters[0].sum_by_level(scales[strata]),
                rows.clusters[0].sum_by_level(strata * 0 + 1),
            )
            return scores.sum_by_group(strata, stratum_count), np.array(terms)
        return scores.sum_by_group(strata, stratum_count), scores.sum_outer_products(scales[strata])

    totals, terms = estimate.problem.partitions.map_reduce(sum_terms)
    meat = -(totals * scales * design.centering) @ totals.T
    if has_clusters:
        unit_scales, start = terms[0] / np.maximum(terms[1], 1), 0
        for batch in Clustering.from_estimate(estimate, scorer, 0, len(unit_scales)).iterate_batches():
            scores = batch.sum_scores()[0]
            meat += (scores * unit_scales[start : start + batch.count]) @ scores.T
            start += batch.count
    else:
        meat += terms
    strata = f" in {stratum_count:,} strata" if stratum_count > 1 else ""
    units = format_count(int(design.unit_counts.sum()), "sampling unit")
    return Covariance(
        compute_sandwich(scorer.outer_bread, meat),
        f"Survey (Taylor-linearised) standard errors ({units}{strata}), "
        f"with t intervals on {format_count(design.df, 'degree')} of freedom",
        float(design.df),
        tuple(design.list_findings()),
    )
