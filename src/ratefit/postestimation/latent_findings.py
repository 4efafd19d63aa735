"""Findings on the latent terms of a fit."""

from collections.abc import Iterator

import numpy as np

from ratefit.arrays import Array
from ratefit.findings import Finding
from ratefit.latent import LatentTerm
from ratefit.linalg.effects import GroupCodes
from ratefit.optimization.mixed import MAX_INTEGRATION_SHIFT, MixedEstimate

_MIN_SPARSE_GROUP_SD = 1.5
_REMEDY = "bayes() shows how large it could be."


def check_latent_terms(estimate: MixedEstimate) -> Iterator[Finding]:
    yield from _check_sparse_groups(estimate)
    for term, point, min_sd in estimate.space.split_point(estimate.search_point):
        if term.is_on_boundary(point, min_sd):
            yield from _report_boundary(term, term.report_search_point(point, min_sd))


def _report_boundary(term: LatentTerm, values: Array) -> Iterator[Finding]:
    pairs = list(zip(term.hyperparameters, values, strict=True))
    if zeros := [spec.key for spec, value in pairs if spec.kind == "sd" and not value]:
        for key in zeros:
            subject = "groups" if key == term.spec.grouping else "effects"
            yield Finding(
                "zero_variance",
                f"The {subject} of {key} differ no more than by chance: their sd is 0.",
                _REMEDY,
            )
    limits = [
        f"{spec.name} is {value:g}"
        for spec, value in pairs
        if spec.kind != "sd" and (abs(value) == 1 or (spec.kind == "fraction" and not value))
    ]
    if limits or not zeros:
        detail = ", and ".join(limits) or "one effect is a combination of the others"
        yield Finding(
            "singular_covariance",
            f"The covariance of the effects of {term.key} is estimated on its boundary: {detail}. That is "
            "the maximum of the likelihood, and is common when the data say little about it.",
            "With few groups the intervals may be too narrow. Simplify the term, or use bayes().",
        )


def _check_sparse_groups(estimate: MixedEstimate) -> Iterator[Finding]:
    """A group without events has a one-sided likelihood, which a wide normal approximates badly."""
    shift = estimate.integration_shift
    is_accurate = estimate.node_count > 1 if shift is None else shift <= MAX_INTEGRATION_SHIFT
    terms = list(estimate.latent.split_parameters(estimate.theta))
    scales = [np.square(term.spec.scales or 1) for term, _ in terms]
    sds = [
        np.sqrt((term.compute_level_covariance(theta).diagonal() * s).sum())
        for (term, theta), s in zip(terms, scales, strict=True)
    ]
    if is_accurate or max(sds) < _MIN_SPARSE_GROUP_SD:
        return
    events = estimate.problem.partitions.map_reduce(
        lambda rows: tuple(GroupCodes(g.codes, g.group_count).sum_by_level(rows.y) for g in rows.groups)
    )
    for (term, _), sd, totals in zip(terms, sds, events, strict=True):
        count = len(term.levels)
        if sd >= _MIN_SPARSE_GROUP_SD and (empty := int((totals[:count] == 0).sum())) > count / 3:
            yield Finding(
                "sparse_groups",
                f"{empty:,} of the {count:,} groups of {term.spec.grouping} have no events, and their sd is "
                f"{sd:.3g}. The Laplace approximation can be far off there, in the sd and the baseline.",
                "Use bayes(), which needs no such approximation, or cluster= without the random effects.",
            )
