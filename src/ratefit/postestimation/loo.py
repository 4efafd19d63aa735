"""Leave-one-out cross-validation by Pareto-smoothed importance sampling."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import special

from ratefit.arrays import Array
from ratefit.errors import RatefitError, format_count, format_list
from ratefit.families import CountFamily
from ratefit.findings import Finding
from ratefit.lazy import freeze_arrays
from ratefit.model.partition import EncodedPartition
from ratefit.parallel import map_in_threads
from ratefit.postestimation.pareto_smoothing import PointwiseLoo, compute_pointwise_loo
from ratefit.progress import track_progress
from ratefit.results.bayes.draws import Draws

_MIN_DRAW_COUNT = 100
_MAX_KERNEL_COUNT = 1e5  # up to here, cancellation in the kernel costs less than 1e-9


@dataclass(frozen=True, eq=False)
class Loo:
    """`elpd` is the expected log predictive density, higher for a better model; `p_loo` its complexity."""

    pointwise: pl.DataFrame  # elpd, p_loo and pareto_k for each fitted row, and any frequency weight
    findings: tuple[Finding, ...]

    @property
    def elpd(self) -> float:
        return float(self.pointwise["elpd"].to_numpy() @ self._frequencies)

    @property
    def se(self) -> float:
        return self.compute_total_se(self.pointwise["elpd"].to_numpy())

    @property
    def p_loo(self) -> float:
        return float(self.pointwise["p_loo"].to_numpy() @ self._frequencies)

    @property
    def _frequencies(self) -> Array:
        table = self.pointwise
        return table["frequency"].to_numpy() if "frequency" in table else np.ones(table.height)

    def compute_total_se(self, values: Array) -> float:
        """Return the standard error of the sum over observations of `values`, which has one for each row."""
        frequencies = self._frequencies
        return math.sqrt(np.square(values - np.average(values, weights=frequencies)) @ frequencies)

    @property
    def pareto_k(self) -> Array:
        return freeze_arrays(self.pointwise["pareto_k"].to_numpy())

    def __repr__(self) -> str:
        figures = f"elpd {self.elpd:,.1f} (se {self.se:,.1f}), p_loo {self.p_loo:,.1f}"
        return "\n".join([f"{figures}, largest Pareto k {self.pareto_k.max():.2f}", *map(str, self.findings)])


@np.errstate(all="ignore")
def compute_pointwise_log_likelihoods(draws: Draws, rows: EncodedPartition) -> Array:
    """Return shape (draw_count, row_count). Under frequency weights, the value is that of one copy."""
    distribution, (counts, index) = draws.build_distribution(rows), np.unique(rows.y, return_inverse=True)
    family = distribution.family
    assert isinstance(family, CountFamily)
    if counts.max(initial=0) > _MAX_KERNEL_COUNT and not family.is_compound:
        values = (
            family.compute_saturated(counts).take(index, axis=-1) - distribution.compute_deviance(rows.y) / 2
        )
    else:
        normalizer = family.compute_normalizer(counts)
        constants = (0 if normalizer is None else normalizer) - special.gammaln(counts + 1)
        values = family.compute_derivatives(rows.y, distribution.eta, 0).kernel
        values += constants.take(index, axis=-1)
    return rows.apply_weights(values) if rows.copies is None else values


@np.errstate(all="ignore")
def compute_loo(draws: Draws, partitions: list[EncodedPartition], relative_ess: float) -> Loo:
    if len(draws) < _MIN_DRAW_COUNT:
        raise RatefitError(f"loo() needs at least {_MIN_DRAW_COUNT} draws in all. Sample again with more.")
    # In order of their counts, the rows of a block share the family's special functions.
    orders = [np.argsort(partition.y, kind="stable") for partition in partitions]
    blocks = [
        (partition, order[block])
        for partition, order in zip(partitions, orders, strict=True)
        if partition.row_count
        for block in draws.split_rows(partition.row_count)
    ]

    def compute_block(block: tuple[EncodedPartition, Array]) -> PointwiseLoo:
        rows = block[0].select_rows(block[1])
        return compute_pointwise_loo(compute_pointwise_log_likelihoods(draws, rows).T, relative_ess)

    results = track_progress(
        map_in_threads(compute_block, blocks), "Leaving out rows", len(blocks), " blocks"
    )
    starts = np.cumsum([0, *map(len, orders)])
    row_indexes = np.concatenate([order + start for order, start in zip(orders, starts, strict=False)])
    elpd, p_loo, k = np.concatenate(list(results), axis=1)[:, np.argsort(row_indexes)]
    pointwise = pl.DataFrame({"elpd": elpd, "p_loo": p_loo, "pareto_k": k})
    if copies := [partition.copies for partition in partitions if partition.copies is not None]:
        pointwise = pointwise.with_columns(frequency=np.concatenate(copies))
    limit = min(1 - 1 / math.log10(len(draws)), 0.7)
    if not len(unreliable := np.flatnonzero(k > limit)):
        return Loo(pointwise, ())
    finding = Finding(
        "loo_unreliable",
        f"Pareto k is above {limit:.2g} for {format_count(len(unreliable), 'row')} (number "
        f"{format_list((unreliable + 1).tolist())} "
        "of those fitted), so elpd is too optimistic.",
        "The posterior depends heavily on each of them: check them, or try a family with a larger variance.",
    )
    return Loo(pointwise, (finding,))
