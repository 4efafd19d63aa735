"""Observed rates along one column: totals in bins, and a local Poisson smooth with a robust band."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame
from ratefit.postestimation.observed import Axis, Observed, extract_rows
from ratefit.postestimation.row_sampling import compute_bin_edges
from ratefit.results.distribution import Interval

_BIN_COUNT = 200
_POINT_COUNT = 80
_SPAN = 0.75  # the share of the rows in the window of each point of a smooth
_MIN_BINS = 6  # with fewer distinct values, the rate at each is the smooth
_MAX_SLOPE = 8.0  # change in the log rate from the middle of a window to its edge
_MAX_LEVERAGE = 0.99


class BinTotals(NamedTuple):
    """Sums over the rows of each bin, for weight w, events y and exposure t. Each has shape (bin_count,)."""

    rows: Array  # with frequency weights, of the expanded rows
    events: Array  # w y
    exposure: Array  # w t
    moment: Array  # w t x
    squared_events: Array  # (w y)²
    cross_products: Array  # w y w t
    squared_exposure: Array  # (w t)²

    @property
    def x(self) -> Array:
        return self.moment / self.exposure

    @property
    def rate(self) -> Array:
        return self.events / self.exposure

    def sum_squared_residuals(self, rate: Array) -> Array:
        return (self.squared_events - 2 * rate * self.cross_products + rate**2 * self.squared_exposure).clip(
            0
        )

    def merge_bins(self, max_count: int) -> BinTotals:
        """Merge neighbours into at most `max_count` bins with similar numbers of rows."""
        indexes = (max_count * (self.rows.cumsum() - self.rows / 2) / self.rows.sum()).astype(int)
        starts = np.flatnonzero(np.diff(indexes, prepend=-1))
        return self if len(self.rows) <= max_count else BinTotals(*np.add.reduceat(self, starts, axis=1))


def sum_bins(
    frame: ModelFrame, x: Axis, by: Axis | None, sample: Observed, of_counts: bool
) -> list[BinTotals]:
    """Sum all rows, for each level of `by`. A bin is a level of a factor, or a narrow range of numbers."""
    spec, group_count = frame.spec, 1 if by is None or by.levels is None else len(by.levels)
    if x.levels is not None:
        edges = np.arange(1.0, len(x.levels))
    else:
        distinct = np.unique(sample.x)
        edges = distinct[1:] if len(distinct) <= _BIN_COUNT else compute_bin_edges(sample.x, _BIN_COUNT)
    shape = (len(BinTotals._fields), group_count, len(edges) + 1)

    def sum_chunk(chunk: Chunk) -> Array:
        if not chunk.row_count:
            return np.zeros(shape)
        rows = extract_rows(spec, x, by, chunk)
        cells = rows.group * shape[2] + np.searchsorted(edges, rows.x, "right")
        events, exposure = rows.weight * rows.events, rows.weight * (1 if of_counts else rows.exposure)
        copies = rows.weight if spec.frequency_column else np.ones(chunk.row_count)
        squares = (events**2 / copies, events * exposure / copies, exposure**2 / copies)
        columns = (copies, events, exposure, exposure * rows.x, *squares)
        return np.reshape([np.bincount(cells, column, shape[1] * shape[2]) for column in columns], shape)

    sums = frame.chunks.map_reduce(sum_chunk).transpose(1, 0, 2)
    return [BinTotals(*totals[:, totals[0] > 0]) for totals in sums]


@np.errstate(all="ignore")
def compute_smooth(bins: BinTotals, is_factor: bool, level: float) -> tuple[Array, Interval]:
    """Return x and the rate there, or each level's crude rate. The limits are NaN without events or df.

    The variance of the log rate is a sandwich of the rows' squared residuals, so it allows for
    overdispersion, but it takes the rows to be independent and leaves out the bias of smoothing.
    """
    if is_factor or len(bins.rows) < _MIN_BINS:
        grid, rate, df = bins.x, bins.rate, bins.rows - 1
        variance = bins.sum_squared_residuals(rate) * bins.rows / df / bins.events**2
    else:
        grid, rate, variance, df = _smooth_local_rate(bins)
    factor = np.exp(special.stdtrit(df, (1 + level) / 2) * np.sqrt(variance))
    return grid, Interval(rate, rate / factor, rate * factor)


def _smooth_local_rate(bins: BinTotals) -> tuple[Array, Array, Array, Array]:
    """Fit a log-linear rate at each point, with tricube weights. Return x, rate, variance of its log, df."""
    x, rows, events, exposure = bins.x, bins.rows, bins.events, bins.exposure
    grid = np.linspace(x[0], x[-1], _POINT_COUNT)
    offsets = x - grid[:, None]
    nearest = np.argsort(np.abs(offsets), axis=1)
    neighbor_counts = np.maximum((rows[nearest].cumsum(axis=1) < _SPAN * rows.sum()).sum(axis=1), 3)
    offsets /= (
        1.05 * np.abs(np.take_along_axis(offsets, nearest, 1))[np.arange(_POINT_COUNT), neighbor_counts, None]
    )
    offsets = offsets.clip(-1, 1)
    kernel = (1 - np.abs(offsets) ** 3) ** 3
    total, moment = kernel @ events, (kernel * offsets) @ events
    # With the level profiled out, the slope's score is monotone, so bisection cannot fail on sparse events.
    slope = np.zeros(_POINT_COUNT)
    for halvings in range(1, 30):
        tilted = kernel * exposure * np.exp(slope[:, None] * offsets)
        score = moment - total * (tilted * offsets).sum(axis=1) / tilted.sum(axis=1)
        slope += np.sign(score) * _MAX_SLOPE / 2**halvings
    rate = total / tilted.sum(axis=1)
    # Influence of an event in each bin on the log rate: the first row of the inverse information.
    first, second, third = ((rate[:, None] * tilted * offsets**power).sum(axis=1) for power in range(3))
    determinant = first * third - second**2
    influence = kernel * (third[:, None] - second[:, None] * offsets) / determinant[:, None]
    bin_rates = np.interp(x, grid, rate)
    leverage = np.nan_to_num(np.interp(x, grid, third / determinant) * bin_rates * exposure / rows)
    squares = bins.sum_squared_residuals(bin_rates) / (1 - leverage.clip(0, _MAX_LEVERAGE))
    shares = influence**2 * bin_rates * exposure  # each bin's part of the variance, for Satterthwaite's df
    return grid, rate, influence**2 @ squares, shares.sum(axis=1) ** 2 / (shares**2 / rows).sum(axis=1)
