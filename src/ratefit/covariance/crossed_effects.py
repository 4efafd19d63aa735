"""The jackknife's allowance for absorbed effects that are not nested in the clusters.

Omitting a cluster would also move those effects. They are held fixed, and its score is inflated instead.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.formula.model_spec import ModelSpec
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate

MAX_CROSSED_LEVERAGE = 0.9


class CrossedEffects(NamedTuple):
    mean_leverage: float  # their levels over the rows
    total_weight: float  # of all the rows' information

    def compute_inflation(self, cluster_weights: Array) -> Array:
        """Compute sqrt(1 - mean) / (1 - h_g), where h_g is at least the cluster's share of the information.

        That is the HC2 correction for an average cluster, and near the jackknife's for a dominant one.
        """
        leverage = np.clip(cluster_weights / self.total_weight, self.mean_leverage, MAX_CROSSED_LEVERAGE)
        return np.asarray(np.sqrt(1 - self.mean_leverage) / (1 - leverage))


def find_crossed_effects(estimate: Estimate, spec: ModelSpec) -> CrossedEffects | None:
    level_count = 0
    for index, grouping in enumerate(spec.formula.absorbed):
        if not any(set(clustering.columns) <= set(grouping.columns) for clustering in spec.clusterings):
            sums = estimate.problem.partitions.map_reduce(partial(_sum_code_powers, index))
            count, first, second = sums.transpose(1, 0, 2)
            # Two different codes give a sum of squared deviations of at least 1/2.
            level_count += int((second - first**2 / count > 0.25).sum(axis=1).min())
    if not level_count or (block := estimate.factorization.block) is None:
        return None
    mean_leverage = min(level_count / estimate.active_row_count, MAX_CROSSED_LEVERAGE)
    return CrossedEffects(mean_leverage, float(block.diagonal[: block.level_counts[0]].sum()))


def _sum_code_powers(index: int, rows: EncodedPartition) -> Array:
    powers = [[cluster.codes.astype(float) ** power for power in range(3)] for cluster in rows.clusters[:2]]
    return np.array([[rows.groups[index].sum_by_level(values) for values in each] for each in powers])
