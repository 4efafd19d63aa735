"""Refusals of specifications that would give wrong estimates or intervals without failing."""

import math
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.errors import RatefitError, format_count
from ratefit.formula.arithmetic import list_columns
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame
from ratefit.formula.syntax import Node
lazy from ratefit.families import FAMILIES
lazy from ratefit.validation.offset_scale import reject_unlogged_offsets

# Two quantities are the same if their difference has at most this fraction of their variance: a standard
# deviation of a tenth, which admits a rounded copy such as whole days beside years.
_MAX_RESIDUAL_VARIANCE = 0.01
_LOGARITHM_SLOPES = (1.0, 1 / math.log(10), 1 / math.log(2))  # of log, log10 and log2 on log
# The slope of the total offset on a log exposure is 1 if it enters once, and 2 if it enters twice.
MAX_EXPOSURE_SLOPE = 1.5
_CONSTANT_VARIANCE = 1e-20  # of a logarithm that is constant up to rounding error


def reject_misspecification(frame: ModelFrame, family: str) -> None:
    """Raise for a duplicated exposure, an offset that lacks its logarithm, or inconsistent cluster ids."""
    reject_cluster_variants(frame)
    _reject_duplicate_exposure(frame, frame.spec.weights if FAMILIES[family].is_count else None)
    reject_unlogged_offsets(frame)


def reject_cluster_variants(frame: ModelFrame) -> None:
    for name in dict.fromkeys(name for clustering in frame.spec.clusterings for name in clustering.columns):
        levels = frame.levels[name]
        if levels.dtype != pl.String:
            continue
        normalized = levels.str.strip_chars().str.replace_all(r"\s+", " ").str.to_lowercase()
        if variant_count := int(normalized.is_duplicated().sum()):
            raise RatefitError(
                f"The cluster column {name!r} has {format_count(variant_count, 'id')} that differ from "
                "another only in letter case or spaces, which would split their clusters. Normalize the "
                "spelling or, if they are distinct clusters, recode the ids as integers."
            )


@dataclass(frozen=True)
class OffsetMoments:
    """Moments over rows of m log-scale terms: the exposure, the offsets, then the weights if included.

    Indexes m to 2m - 1 are the exponentials of the same terms.
    """

    labels: list[str]
    nodes: list[Node]
    offset_count: int  # the terms that add up to the total offset
    means: Array  # (2m,)
    covariance: Array  # (2m, 2m)

    def compute_total_slope(self, index: int) -> float:
        """Regress the total offset on term `index`; return zero if that term is constant."""
        variance = self.covariance[index, index]
        total = self.covariance[index, : self.offset_count].sum()
        return float(total / variance) if variance > _CONSTANT_VARIANCE else 0.0

    def is_multiple(self, index: int, base: int, slope: float) -> bool:
        """Test whether term `index` is `slope` times term `base`, plus a constant."""
        variance, covariance = self.covariance[index, index], self.covariance[index, base]
        residual = variance - 2 * slope * covariance + slope**2 * self.covariance[base, base]
        return bool(variance > _CONSTANT_VARIANCE and residual <= _MAX_RESIDUAL_VARIANCE * variance)

    def is_duplicate(self, index: int, base: int) -> bool:
        """Test whether term `index` repeats the log exposure in term `base`."""
        has_same_columns = set(list_columns(self.nodes[base])) <= set(list_columns(self.nodes[index]))
        if self.covariance[base, base] <= _CONSTANT_VARIANCE:
            return has_same_columns and bool(self.means[base] and self.means[base] == self.means[index])
        if index >= self.offset_count:
            return self.is_multiple(index, base, 1)
        # A further offset may cancel the repetition, as in offset(log(expected)) + offset(-log(t)).
        total_slope = self.compute_total_slope(base)
        if any(self.is_multiple(index, base, s) and total_slope > 1 + s / 2 for s in _LOGARITHM_SLOPES):
            return True
        if self.nodes[index].is_call("I"):
            return False
        exponential = len(self.nodes) + base
        unit_ratio = self.means[index] / self.means[exponential]
        is_unlogged_copy = unit_ratio > 0 and self.is_multiple(index, exponential, unit_ratio)
        own_slope = self.covariance[index, base] / self.covariance[base, base]
        is_factor = has_same_columns and min(total_slope, 1 + own_slope) > MAX_EXPOSURE_SLOPE
        return bool(is_unlogged_copy or (is_factor and self.nodes[index].is_call("log")))


def compute_offset_moments(frame: ModelFrame, weights: str | None = None) -> OffsetMoments:
    spec = frame.spec
    terms = [(f"offset({node.typed})", node, False) for node in spec.formula.offsets]
    if spec.exposure is not None:
        terms.insert(0, (f"exposure={spec.exposure!r}", Node("name", spec.exposure), True))
    offset_count = len(terms)
    if weights is not None:
        terms.append((f"weights={weights!r}", Node("name", weights), True))

    def evaluate_terms(chunk: Chunk) -> Array:
        values = np.array(
            [
                np.log(chunk.evaluate_node(n)) if needs_log else chunk.evaluate_node(n)
                for _, n, needs_log in terms
            ]
        )
        return np.vstack([values, np.exp(values.clip(-100, 100))])

    # Shifting by one row keeps the variance of a constant term at zero.
    shift = frame.chunks.find_first(
        lambda chunk: evaluate_terms(chunk.select_rows(np.arange(1))) if chunk.row_count else None
    )
    assert shift is not None

    def sum_moments(chunk: Chunk) -> tuple[Array, Array]:
        values = evaluate_terms(chunk) - shift
        return values.sum(axis=1), values @ values.T

    means, products = (total / frame.summary.row_count for total in frame.chunks.map_reduce(sum_moments))
    labels, nodes = [term[0] for term in terms], [term[1] for term in terms]
    return OffsetMoments(labels, nodes, offset_count, means + shift[:, 0], products - np.outer(means, means))


def _reject_duplicate_exposure(frame: ModelFrame, weights: str | None) -> None:
    if len(frame.spec.formula.offsets) + (frame.spec.exposure is not None) + (weights is not None) < 2:
        return
    moments = compute_offset_moments(frame, weights)
    for base, index in permutations(range(len(moments.nodes)), 2):
        if base < moments.offset_count and moments.is_duplicate(index, base):
            remedy = (
                "Keep only one. If they are different quantities, give their product as the one exposure."
                if index < moments.offset_count
                else "A count model already weights each row by its exposure: remove weights=."
            )
            raise RatefitError(
                f"The exposure is given twice: {moments.labels[index]} repeats {moments.labels[base]}, "
                f"apart from its unit. {remedy}"
            )
