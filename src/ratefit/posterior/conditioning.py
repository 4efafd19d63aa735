"""The moments of the design's columns, and a basis in which the posterior's Hessian is well conditioned."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, lapack

from ratefit.arrays import Array
from ratefit.families import Family
from ratefit.families.base import PartSpec
from ratefit.model.cells import collapse_cells
from ratefit.model.log_density import LogDensity
from ratefit.model.partition import EncodedPartition
from ratefit.model.prior import PriorDensity
from ratefit.model.problem import Problem

_MIN_RELATIVE_PIVOT = 1e-4  # the share of a column's norm that the earlier ones leave
_PART_INFORMATION = 0.25  # of one row in a part's predictor: the most that a logit can have
_BOUNDARY_SHIFT = -3.0  # of a part's predictor, for a start near the model without that part


class Moments(NamedTuple):
    weight: float
    totals: Array
    gram: Array
    events: float
    exposure: float
    positive_weight: float  # of the rows with events
    part_offsets: Array  # (part_count,), summed

    @staticmethod
    def from_problem(problem: Problem) -> Moments:
        def sum_partition(part: EncodedPartition) -> Moments:
            weights, design = part.apply_weights(np.ones(part.row_count)), part.design
            totals = design.multiply_transposed(weights), design.compute_gram(weights)
            return Moments(
                weights.sum(),
                *totals,
                part.sum_weighted(part.y),
                part.sum_weighted(np.exp(part.offset)),
                0.0 if part.parts is None else part.sum_weighted(part.y > 0),
                np.empty(0) if part.parts is None else part.parts.offsets @ weights,
            )

        return problem.partitions.map_reduce(sum_partition)

    @property
    def means(self) -> Array:
        return self.totals / self.weight

    @property
    def log_rate(self) -> float:
        """Half an event is added, as by Jeffreys' prior, so that it is finite without events."""
        return math.log(self.events + 0.5) - math.log(self.exposure)

    def list_part_centres(self, specs: Sequence[PartSpec]) -> list[float]:
        """List a moderate intercept for each part. A hurdle's is the cloglog of the observed P(y > 0)."""
        log_hazard = math.log(-math.log1p(-(self.positive_weight + 0.5) / (self.weight + 1)))
        return [
            (log_hazard if spec.has_exposure else spec.start) - float(offset) / self.weight
            for spec, offset in zip(specs, self.part_offsets, strict=True)
        ]


class ConditionedPosterior(NamedTuple):
    density: LogDensity
    basis: Array  # from its coefficients to the encoded ones
    start: Array  # the coefficients nearest to one common rate
    step_scale: Array  # the typical change in eta for a unit step in each coefficient
    events: float
    boundary_starts: tuple[Array, ...] = ()  # for each part that can vanish, `start` near that limit


def condition_posterior(
    problem: Problem,
    family_type: type[Family],
    prior: PriorDensity,
    moments: Moments,
    predictor_bounds: Sequence[int],
) -> ConditionedPosterior:
    """The basis is block diagonal by predictor. `predictor_bounds` is that of `DesignSpec`."""
    events, specs = moments.events + 0.5, family_type.part_specs
    informations = [events, *[_PART_INFORMATION * moments.weight] * len(specs)]
    blocks = [
        _factorize_predictor(moments, prior, slice(*pair), information)
        for pair, information in zip(pairwise(predictor_bounds), informations, strict=True)
    ]
    triangle = block_diag(*(block[0] for block in blocks))
    constants = block_diag(*(block[1] for block in blocks))  # (predictor_count, column_count)
    start = np.array([moments.log_rate, *moments.list_part_centres(specs)]) @ constants
    starts = [
        start,
        *(start + _BOUNDARY_SHIFT * c for c, s in zip(constants[1:], specs, strict=True) if s.boundary_code),
    ]
    norms, step_unit = (
        np.linalg.norm(triangle, axis=0),
        np.repeat(informations, np.diff(predictor_bounds)) ** -0.5,
    )
    if (np.abs(np.diagonal(triangle)) > _MIN_RELATIVE_PIVOT * norms).all():
        cells = collapse_cells(problem) if family_type.is_equidispersed else None
        density = LogDensity(cells or problem, family_type, prior)
        return ConditionedPosterior(
            density, np.eye(len(start)), start, norms * step_unit, events, tuple(starts[1:])
        )
    basis, (start, *starts) = lapack.dtrtri(triangle)[0], [triangle @ point for point in starts]
    partitions = problem.partitions.map_partitions(lambda part: part.transform_columns(basis))
    density = LogDensity(replace(problem, partitions=partitions), family_type, prior.change_basis(basis))
    return ConditionedPosterior(density, basis, start, step_unit, events, tuple(starts))


def _factorize_predictor(
    moments: Moments, prior: PriorDensity, columns: slice, information: float
) -> tuple[Array, Array]:
    """Compute R, with R'R near the posterior precision of `columns`, and the coefficients nearest to eta = 1.

    `information` is that of all the rows in a constant predictor.
    """
    gram = moments.gram[columns, columns]
    lengths = np.sqrt(np.maximum(gram.diagonal(), 1e-200))
    values, vectors = np.linalg.eigh(gram / lengths / lengths[:, None])
    roots = np.sqrt(np.maximum(values, 1e-15) * information / moments.weight)
    # Square roots are stacked, because a sum of the two precisions would round the smaller away.
    stacked = np.vstack([roots[:, None] * vectors.T * lengths, prior.matrix[:, columns]])
    triangle, is_resolved = np.linalg.qr(stacked, mode="r"), values > 1e-10
    coordinates = vectors[:, is_resolved].T @ (moments.totals[columns] / lengths) / values[is_resolved]
    return triangle * np.sign(np.diagonal(triangle))[:, None], vectors[:, is_resolved] @ coordinates / lengths
