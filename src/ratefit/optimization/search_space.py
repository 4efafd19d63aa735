"""The coordinates in which the hyperparameters of a mixed model are optimized.

A variance is the square of a signed scale plus a negligible floor, and `LatentTerm.from_search_point` treats
the other kinds alike. The likelihood is smooth in them, so a boundary is an ordinary maximum.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.latent.base import LatentTerm, compute_jacobian
from ratefit.latent.prior import LatentPrior
from ratefit.linalg.effects import GroupCodes
from ratefit.model.partition import EncodedPartition
from ratefit.model.problem import Problem

_NEGLIGIBLE_SCALE = 1e-3  # a scale counts as zero below this share of the least that the data could resolve
_MAX_KERNEL_EVENTS = 1e8  # beyond this, only the deviance keeps enough digits to compare likelihoods
_RESTART_ANGLE = 2.0  # a correlation of -0.4, or a fraction of 0.2


class SearchSpace(NamedTuple):
    """A point has the latent terms' coordinates, and then the family's scales."""

    latent: LatentPrior
    min_sds: Array  # for each term
    min_auxiliary_scale: float
    events: float

    @staticmethod
    def from_problem(problem: Problem) -> SearchSpace:
        assert problem.latent is not None

        def sum_events(partition: EncodedPartition) -> tuple[tuple[Array, ...], list[float]]:
            events = partition.apply_weights(partition.y)
            groups = (GroupCodes(group.codes, group.group_count) for group in partition.groups)
            return tuple(group.sum_by_level(events) for group in groups), [events.max(initial=0)]

        by_term, row_maxima = problem.partitions.map_reduce(sum_events)
        floors = _NEGLIGIBLE_SCALE / np.sqrt(np.maximum([*map(np.max, by_term), max(row_maxima)], 1))
        return SearchSpace(problem.latent, floors[:-1], float(floors[-1]), float(by_term[0].sum()))

    @property
    def has_large_counts(self) -> bool:
        return self.events > _MAX_KERNEL_EVENTS

    @property
    def latent_count(self) -> int:
        return len(self.latent.hyperparameters)

    def split_point(self, point: Array) -> Iterator[tuple[LatentTerm, Array, float]]:
        """Yield each term with its coordinates and its least sd."""
        for (term, part), min_sd in zip(self.latent.split_parameters(point), self.min_sds, strict=True):
            yield term, part, float(min_sd)

    def to_unconstrained(self, point: Array) -> Array:
        """Map `point` to theta and the family's log variances."""
        auxiliary = np.log(point[..., self.latent_count :] ** 2 + self.min_auxiliary_scale**2)
        return np.concatenate([self.latent.from_search_point(point, self.min_sds), auxiliary], axis=-1)

    def transform_gradient(self, point: Array, gradient: Array) -> Array:
        return np.asarray(compute_jacobian(self.to_unconstrained, point) @ gradient)

    def list_min_steps(self, point: Array) -> Array:
        """List a change of each coordinate that is negligible, but well above rounding error."""
        floors = [term.compute_search_floors(x, min_sd) for term, x, min_sd in self.split_point(point)]
        return np.concatenate([*floors, np.full(len(point) - self.latent_count, self.min_auxiliary_scale)])

    def report_latent_values(self, point: Array) -> Array:
        return np.concatenate([t.report_search_point(x, min_sd) for t, x, min_sd in self.split_point(point)])

    def report_auxiliary_variances(self, point: Array) -> list[float]:
        scales, floor = point[self.latent_count :], self.min_auxiliary_scale
        return list(np.where(np.abs(scales) > 2 * floor, scales**2 + floor**2, 0).tolist())

    def find_restart(self, point: Array) -> Array | None:
        """Find another start if `point` has a term with angles on a boundary: maybe a local maximum."""
        restart, is_needed = point.copy(), False
        for term, part, min_sd in self.split_point(restart):
            if not term.is_search_scale.all() and term.is_on_boundary(part, min_sd):
                initial, is_needed = term.initial_search_point, True
                part[:] = np.where(term.is_search_scale, initial / 2, _RESTART_ANGLE)
        return restart if is_needed else None

    def find_vanished_terms(self, point: Array) -> Array:
        """Mask the terms whose effects are all zero."""
        parts = self.split_point(point)
        return np.array([(np.abs(x[term.is_search_scale]) < 2 * min_sd).all() for term, x, min_sd in parts])
