"""A family's normalizer, summed over the rows once and interpolated in log alpha.

The sum is an analytic function of log alpha alone, so piecewise polynomials through Chebyshev nodes give it
to rounding error, and a draw then costs no gamma function.
"""

from dataclasses import dataclass

import numpy as np

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions, sum_results
from ratefit.families import Family
from ratefit.model.partition import EncodedPartition
from ratefit.parallel import split_range

_MIN_LOG_ALPHA, _MAX_LOG_ALPHA = -70, 26  # beyond these the sum is linear
_MIDPOINTS = np.arange(_MIN_LOG_ALPHA + 1.0, _MAX_LOG_ALPHA, 2)
_NODE_COUNT = 16
_NODES = np.cos(np.pi * (np.arange(_NODE_COUNT) + 0.5) / _NODE_COUNT)


@dataclass(frozen=True, eq=False)
class InterpolatedNormalizer:
    coefficients: Array  # (piece_count, 2, node_count): for the value, and for its derivative

    @staticmethod
    def from_partitions(
        partitions: Partitions[EncodedPartition], family_type: type[Family]
    ) -> InterpolatedNormalizer | None:
        """Return None if the family has no normalizer."""
        if len(family_type.auxiliary_specs) != 1:
            return None
        family = family_type.from_predictors((_MIDPOINTS[:, None] + _NODES).reshape(-1, 1))
        if family.compute_normalizer(np.empty(0)) is None:
            return None

        def sum_at_nodes(partition: EncodedPartition) -> Array:
            counts, weights = partition.frequencies
            spans = split_range(len(counts), 32)
            total: Array = sum_results(
                np.asarray(family.compute_normalizer(counts[s])) @ weights[s] for s in spans
            )
            return total

        values = partitions.map_reduce(sum_at_nodes).reshape(-1, _NODE_COUNT)
        powers = np.linalg.solve(np.vander(_NODES, increasing=True), values.T).T
        derivatives = np.roll(powers * np.arange(_NODE_COUNT), -1, axis=1)
        return InterpolatedNormalizer(np.stack([powers, derivatives], axis=1))

    def compute_derivatives(self, log_alpha: Array) -> tuple[Array, Array]:
        """Compute the value and the first derivative, for `log_alpha` of shape (draw_count,)."""
        clipped = np.fmin(np.fmax(log_alpha, _MIN_LOG_ALPHA), _MAX_LOG_ALPHA - 1e-9)
        pieces = ((clipped - _MIN_LOG_ALPHA) / 2).astype(np.intp)
        powers = np.vander(clipped - _MIDPOINTS[pieces], _NODE_COUNT, increasing=True)
        value, derivative = np.einsum("dkp,dp->kd", self.coefficients[pieces], powers)
        return value + derivative * np.maximum(log_alpha - clipped, 0), derivative
