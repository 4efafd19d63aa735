"""The AR(1) effects of new times, conditional on those of the fitted times.

The process is Markov, so only the nearest fitted time on each side matters. With their correlations a and b
to the new effect, its mean is (a (1 - b²) u_before + b (1 - a²) u_after) / (1 - a² b²), and its variance is
sd² (1 - a²) (1 - b²) / (1 - a² b²). A side without a fitted time has the correlation 0.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.columns import find_indexes
from ratefit.latent.autoregressive import Autoregressive
from ratefit.latent.base import LatentTerm
from ratefit.latent.time_grid import TimeGrid, build_time_grid


class Forecast(NamedTuple):
    """The last axis of each array has an entry for each level, or for each row."""

    indexes: Array  # (2, count): the fitted levels before and after, or 0 where there is none
    distances: Array  # (2, count): to those levels, in steps; infinite where there is none
    positions: Array  # in steps
    segments: Array  # equal for the times of one series that no fitted time separates

    def select_rows(self, rows: Array | slice) -> Forecast:
        return Forecast(*(values[..., rows] for values in self))

    def compute_means(self, rho: Array, effects: Array) -> Array:
        """`rho` has shape (draw_count, 1), and `effects` (draw_count, fitted level count)."""
        a, b = (_compute_correlations(rho, distances) for distances in self.distances)
        before, after = (effects[:, indexes] for indexes in self.indexes)
        return np.asarray((a * (1 - b**2) * before + b * (1 - a**2) * after) / (1 - (a * b) ** 2))

    def compute_variance_fractions(self, rho: Array) -> Array:
        """Compute the conditional variance over sd², of shape (draw_count, count)."""
        a, b = (_compute_correlations(rho, distances) ** 2 for distances in self.distances)
        return np.asarray((1 - a) * (1 - b) / (1 - a * b))

    def sum_correlated_products(self, rho: float, values: Array) -> float:
        """Compute sum_jk values_j values_k cor(u_j, u_k | fitted effects), which is Markov too."""
        order = np.lexsort((self.positions, self.segments))
        values, correlation = values[order], np.asarray(rho)
        gaps = np.where(np.diff(self.segments[order]) == 0, np.diff(self.positions[order]), np.inf)
        before, after = 1 - _compute_correlations(correlation, self.distances[:, order]) ** 2
        factors = _compute_correlations(correlation, gaps)
        factors *= np.sqrt(before[:-1] * after[1:] / (before[1:] * after[:-1]))
        carried = np.zeros(len(values))
        for j, factor in enumerate(factors):
            carried[j + 1] = factor * (carried[j] + values[j])
        return float(values @ (values + 2 * carried))


def _compute_correlations(rho: Array, distances: Array) -> Array:
    """Compute rho^distance. A negative rho has the sign of the nearest whole distance."""
    is_finite = np.isfinite(distances)
    steps = np.where(is_finite, distances, 1)
    return np.asarray(
        is_finite * np.abs(rho) ** steps * np.where((rho < 0) & (np.rint(steps) % 2 == 1), -1, 1)
    )


def build_forecast(term: LatentTerm, levels: pl.Series) -> Forecast | None:
    """Locate `levels` among the fitted times of an AR(1) term. Other terms have no forecast."""
    if not isinstance(term, Autoregressive):
        return None
    indexes = find_indexes(levels, term.levels).astype(np.intp)
    is_new = indexes < 0
    times = pl.concat([term.levels.cast(pl.String), levels.filter(is_new).cast(pl.String)])
    indexes[is_new] = np.arange(len(term.levels), len(times))
    joint = build_time_grid(times, term.spec.is_within_groups, term.spec.text)
    return _locate_times(term.grid, joint, indexes)


def _locate_times(fitted: TimeGrid, joint: TimeGrid, indexes: Array) -> Forecast:
    """`joint` has the fitted levels and then the new ones. A fitted level gets no neighbors: it is known."""
    count, order = len(joint.order), joint.order
    gaps = np.full(count, np.nan)  # to each level from the one before it in its series
    gaps[joint.later] = joint.gaps
    starts, is_fitted = np.isnan(gaps[order]), order < len(fitted.order)
    positions, series, ranks = np.nancumsum(gaps[order]), np.cumsum(starts), np.argsort(order)
    # New times between the fitted ones shorten the joint grid's step, and rho is for the fitted step.
    positions *= fitted.gaps.sum() / (positions[ranks[fitted.later]] - positions[ranks[fitted.earlier]]).sum()
    before = np.maximum.accumulate(np.where(is_fitted, np.arange(count), 0))
    after = np.minimum.accumulate(np.where(is_fitted, np.arange(count), count - 1)[::-1])[::-1]
    nearest = np.array([before, after])
    exists = is_fitted[nearest] & (series[nearest] == series) & ~is_fitted
    return Forecast(
        np.where(exists, order[nearest], 0),
        np.where(exists, np.abs(positions[nearest] - positions), np.inf),
        positions,
        np.cumsum(starts | is_fitted),
    ).select_rows(ranks[indexes])
