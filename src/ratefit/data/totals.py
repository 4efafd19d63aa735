"""Detection of rows that total other rows, which would count every event twice.

A total's events and exposure both equal the sum of its parts. Small numbers do so by chance, so each match
carries an estimate of its probability in a table without totals. Labels only ever support the arithmetic.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.dtypes import normalize_dtype

_TOTAL = r"(grand |sub-? ?)?(totals?|totaal|total[et]|sum|summe|gesamt|insgesamt|合计|合計|итого)"
_EXPLICIT_TOTAL = re.compile(rf"\W*{_TOTAL}\W*", re.I)
_TOTAL_LABEL = re.compile(rf"\W*({_TOTAL}|all|overall|both|persons|combined)\b.*|.*\b{_TOTAL}\W*", re.I)

EXPOSURE_TOLERANCE = 1e-3  # relative; published populations are rounded
_MAX_CERTAIN_LOG_P, _MAX_AMBIGUOUS_LOG_P = math.log(1e-4), math.log(0.1)
_MAX_RUN_LOG_P = math.log(1e-6)  # lower, since every row is tested
_MAX_INCOMPLETE_LOG_P, _MAX_TIER_COUNT = math.log(1e-3), 4
_MIN_AMBIGUOUS_EVENTS = 10
_MIN_SHARE, _MAX_SHARE = 0.2, 0.7  # of the exposure, in a total whose label does not suggest one
_COMPARABLE_DTYPES = (pl.Float64, pl.Float32, pl.Int64, pl.Int32, pl.String)  # these need no conversion


class TotalsMatch(NamedTuple):
    is_total: Array  # of shape (row_count,)
    is_certain: bool


def is_total_label(label: str) -> bool:
    """Return whether `label` is a usual name for a total, such as "Total" or "All ages"."""
    return bool(_TOTAL_LABEL.fullmatch(label))


@dataclass(frozen=True)
class _Table:
    events: Array
    exposure: Array | None
    labels: list[pl.Series]
    is_suppressed: Array  # rows whose events are missing

    @cached_property
    def sizes(self) -> Array:
        return self.events if self.exposure is None else self.exposure

    @cached_property
    def total_size(self) -> float:
        return max(float(self.sizes.sum()), 1e-300)

    @cached_property
    def max_share(self) -> float:
        return float(self.sizes.max()) / self.total_size

    @cached_property
    def codes(self) -> dict[str, Array]:
        """Dense codes by column, with 0 for null, in order of increasing level count."""
        labels = pl.DataFrame([_to_labels(column) for column in self.labels])
        ranks = labels.select(pl.all().rank("dense").fill_null(0).cast(pl.Int64))
        return dict(sorted(((c.name, c.to_numpy()) for c in ranks), key=lambda item: item[1].max()))

    @cached_property
    def resolution(self) -> float:
        """The unit that exposures are rounded to. Infinite if they take few values, as by design."""
        distinct = np.unique(self.sizes)
        if self.exposure is None or 2 * len(distinct) < min(len(self.events), 200) or distinct[-1] > 1e12:
            return math.inf
        return max(int(np.gcd.reduce(np.rint(distinct * 1e6).astype(np.int64))), 1) / 1e6

    def estimate_log_p(self, events: Array, exposure: Array, exposure_error: Array) -> Array:
        """Return log P(events match) + log P(exposures match), for each candidate total.

        Two Poisson counts of mean E are equal with probability about 1/sqrt(4 pi E). An exposure T falls
        within d of a given value with probability about 2d/T.
        """
        log_p = -0.5 * np.log(np.maximum(4 * np.pi * events, 1))
        if self.exposure is None:
            return np.asarray(log_p)
        if np.allclose(self.events * self.exposure.sum(), self.exposure * self.events.sum()):
            log_p *= 0  # the events follow from the exposures, so they are no further evidence
        distance = 2 * np.maximum(np.abs(exposure_error), self.resolution)
        return np.asarray(log_p + np.log(np.minimum(distance / np.maximum(exposure, 1e-300), 1)))


def find_totals(
    events: Array, exposure: Array | None, labels: Iterable[pl.Series], is_suppressed: Array | None = None
) -> TotalsMatch:
    """Find nested totals, outermost first. If a match is ambiguous, return that match alone."""
    remaining = np.arange(len(events))
    is_total = np.zeros(len(events), bool)
    table = _Table(
        events, exposure, list(labels), is_total.copy() if is_suppressed is None else is_suppressed
    )
    while len(remaining) >= 3:
        # The largest match, since the order of the columns must not matter.
        match = max(_iterate_matches(table), key=lambda m: (m.is_certain, m.is_total.sum()), default=None)
        if match is None:
            break
        if not match.is_certain:
            return TotalsMatch(np.isin(np.arange(len(events)), remaining[match.is_total]), False)
        is_total[remaining[match.is_total]] = True
        remaining = remaining[~match.is_total]
        table = _Table(
            events[remaining],
            exposure if exposure is None else exposure[remaining],
            [column.filter(~match.is_total) for column in table.labels],
            table.is_suppressed[~match.is_total],
        )
    return TotalsMatch(is_total, True)


def _iterate_matches(table: _Table) -> Iterator[TotalsMatch]:
    # If a level totals the others throughout the table, the largest row has that level.
    measures = [table.events] if table.exposure is None else [table.exposure, table.events]
    largest_rows = dict.fromkeys(int(measure.argmax()) for measure in measures)
    for column in table.labels:
        for label, is_level in _iterate_candidate_levels(column, largest_rows):
            yield from _match_level(table, is_level, label)
    if table.exposure is not None:
        yield from _match_runs(table, table.exposure)


def _to_labels(column: pl.Series) -> pl.Series:
    if column.dtype.is_temporal():
        return column.to_physical()
    return column.cast(pl.String) if isinstance(column.dtype, pl.Enum) else normalize_dtype(column)


def _iterate_candidate_levels(column: pl.Series, rows: Iterable[int]) -> Iterator[tuple[object, Array]]:
    """Yield the label and row mask of each level in `rows`, and of an explicit total. NaN counts as null."""
    if not isinstance(column.dtype, _COMPARABLE_DTYPES):
        column = _to_labels(column)
    labels = [None if (label := column[row]) != label else label for row in rows]
    if isinstance(column.dtype, pl.String):
        labels += sorted(filter(_EXPLICIT_TOTAL.fullmatch, filter(None, column.unique().to_list())))[:1]
    for label in dict.fromkeys(labels):
        if label is None:
            yield label, normalize_dtype(column).is_null().to_numpy()
        elif isinstance(label, str):  # `to_numpy` would create an object for each row
            is_level = column == label
            yield label, (is_level.fill_null(False) if column.has_nulls() else is_level).to_numpy()
        else:
            yield label, column.to_numpy() == label


def _match_level(table: _Table, is_level: Array, label: object) -> Iterator[TotalsMatch]:
    """Compare one level with the others, in cells that the remaining columns make finer and finer."""
    level_count, row_count = np.count_nonzero(is_level), len(is_level)
    if 2 * level_count > row_count:
        return
    is_explicit = isinstance(label, str) and bool(_EXPLICIT_TOTAL.fullmatch(label))
    is_suggestive = label is None or (isinstance(label, str) and (is_total_label(label) or not label.strip()))
    if not is_suggestive:
        if (level_count + 1) * table.max_share < _MIN_SHARE:  # too few rows, as in any continuous column
            return
        share = table.sizes @ is_level / table.total_size
        if not (_MIN_SHARE <= share <= _MAX_SHARE and share * row_count >= 1.2 * level_count):
            return

    def has_parts(cells: Array) -> Array:
        return np.asarray(is_level & (np.bincount(cells, ~is_level) > 0)[cells])

    def iterate_cells() -> Iterator[Array]:
        cells = np.zeros(row_count, np.int64)
        yield cells
        for codes in table.codes.values():
            finer = np.unique(cells * (codes.max() + 1) + codes, return_inverse=True)[1]
            # A measurement, or a code for the level's column, would separate totals from their parts.
            if finer.max() > cells.max() and has_parts(finer).sum() >= 0.9 * level_count:
                yield (cells := finer)

    for cells in iterate_cells():
        is_certain = _classify_level(table, cells, is_level, is_explicit, is_suggestive)
        if is_certain is not None:
            yield TotalsMatch(has_parts(cells), is_certain)


def _classify_level(
    table: _Table, cells: Array, is_level: Array, is_explicit: bool, is_suggestive: bool
) -> bool | None:
    """Return True if the level is a total, False if that is ambiguous, and None if it is ordinary data."""
    measures = (np.ones(len(cells)), table.events, table.sizes)
    totals = np.array([np.bincount(cells, measure * is_level) for measure in measures])
    parts = np.array([np.bincount(cells, measure * ~is_level) for measure in measures])
    is_testable = (totals[0] > 0) & (parts[0] > totals[0]) & (totals[1] + parts[1] > 0)
    (counts, events, exposure), (part_counts, part_events, part_exposure) = (
        sums[:, is_testable] for sums in (totals, parts)
    )
    rounding = np.minimum(table.resolution * part_counts / 2, 0.01 * exposure)
    is_equal = np.isclose(events, part_events, rtol=1e-9, atol=0) & (
        np.abs(exposure - part_exposure) <= np.maximum(EXPOSURE_TOLERANCE * exposure, rounding)
    )
    cell_count, match_count = len(events), int(is_equal.sum())
    if not match_count or 2 * match_count < cell_count:
        # A total exceeds its parts if some of them are suppressed or were filtered out.
        is_excess = events >= 0.98 * part_events
        if is_explicit and cell_count and is_excess.mean() > 0.5:
            return False
        if table.exposure is None or not cell_count or counts.max() > 1:
            return None
        has_suppressed = (np.bincount(cells, table.is_suppressed) > 0)[is_testable]
        is_possible = _may_be_total(table, totals[1:, is_testable], parts[1:, is_testable], has_suppressed)
        return False if is_possible else None
    # Identical cells, as in a replicated design, are one piece of evidence.
    evidence = np.unique(np.array([events, exposure, exposure - part_exposure])[:, is_equal], axis=1)
    log_p = table.estimate_log_p(*evidence).sum() + _log_binomial(cell_count, match_count)
    has_exposure = table.exposure is not None
    if is_explicit or log_p < _MAX_CERTAIN_LOG_P - (0 if has_exposure else 10) + 3 * is_suggestive:
        return True
    is_plausible = is_suggestive or (has_exposure and log_p < _MAX_AMBIGUOUS_LOG_P and counts.max() == 1)
    return False if is_plausible and evidence[0].sum() >= _MIN_AMBIGUOUS_EVENTS else None


def _may_be_total(table: _Table, totals: Array, parts: Array, has_suppressed: Array) -> bool:
    """Test for a total whose parts have suppressed events, or include whole tiers of subtotals.

    `totals` and `parts` hold events and exposure, in shape (2, cell_count). Each tier adds the total again.
    """
    if not parts[1].sum() < (_MAX_TIER_COUNT + 0.5) * totals[1].sum():
        return False
    tier_count = round(parts[1].sum() / totals[1].sum())
    events, exposure = max(tier_count, 1) * totals
    is_equal = np.abs(exposure - parts[1]) <= EXPOSURE_TOLERANCE * exposure
    is_equal &= has_suppressed | np.isclose(events, parts[0], rtol=1e-9, atol=0)
    if 2 * is_equal.sum() < len(is_equal) or math.isinf(table.resolution):
        return False
    evidence = np.array([events * ~has_suppressed, exposure, exposure - parts[1]])[:, is_equal]
    log_p = table.estimate_log_p(*np.unique(evidence, axis=1)).sum()
    return bool(log_p + _log_binomial(len(is_equal), int(is_equal.sum())) < _MAX_INCOMPLETE_LOG_P)


def _match_runs(table: _Table, exposure: Array) -> Iterator[TotalsMatch]:
    """Find subtotals under any labels: rows that equal the sum of two or more rows just above, or below."""
    row_count = len(exposure)
    for step in (1, -1):
        events, times = table.events[::step], exposure[::step]
        # A subtotal has at least the exposure of the two adjacent rows, which rules out most rows.
        rows = np.flatnonzero(times[1:-1] + times[:-2] <= (1 + 2 * EXPOSURE_TOLERANCE) * times[2:]) + 2
        time_sums = np.concatenate(([0], times.cumsum()))
        target, tolerance = time_sums[rows] - (times := times[rows]), EXPOSURE_TOLERANCE * times
        start = time_sums.searchsorted(target - tolerance)
        error = time_sums[start] - target
        is_total = (start <= rows - 2) & (np.abs(error) <= tolerance) & (times > 0)
        if not is_total.any():
            continue
        event_sums, events = np.concatenate(([0], events.cumsum())), events[rows]
        is_total &= np.abs(event_sums[rows] - event_sums[start] - events) <= 1e-9 * events
        if not is_total.any() or math.isinf(table.resolution):
            continue
        log_p = table.estimate_log_p(events, times, error)
        if times @ is_total < 0.1 * time_sums[-1]:  # isolated matches must each be beyond chance
            is_total &= log_p + math.log(row_count) < _MAX_RUN_LOG_P
        if log_p @ is_total + _log_binomial(row_count, int(is_total.sum())) < _MAX_RUN_LOG_P:
            yield TotalsMatch(np.isin(np.arange(row_count), rows[is_total])[::step], True)


def _log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
