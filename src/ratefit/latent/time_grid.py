"""The order and spacing of the times of a series, from the labels of its levels."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.errors import RatefitError

_LAST_LABEL = r"(?s)^(?<group>.*):(?<time>(?:[^:\\]|\\.)*)$"
_GRID_TOLERANCE = 0.02  # in steps; months in years to three decimals are within 0.012 of their grid
_MAX_TYPICAL_GAP = 1_000  # in steps; times on a finer grid than that are treated as continuous
_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3_600, "minute": 60, "second": 1}


class TimeGrid(NamedTuple):
    """The pairs of levels that are consecutive in one series."""

    order: Array  # of all levels, by series and then by time
    earlier: Array
    later: Array
    gaps: Array  # in steps; integers if `is_regular`
    is_regular: bool
    step: str  # in prose
    series_count: int


def build_time_grid(levels: pl.Series, is_within_groups: bool, term: str) -> TimeGrid:
    """`levels` are times, or labels "group:time" with colons in either part escaped."""
    series = np.zeros(len(levels), np.intp)
    if is_within_groups:
        parts = levels.str.replace_all(r"\\[:\\]", "__").str.extract_groups(_LAST_LABEL).struct.unnest()
        lengths = parts["group"].str.len_chars()
        series = levels.str.head(lengths).rank("dense").to_numpy().astype(np.intp)
        levels = levels.str.slice(lengths + 1).str.replace_all(r"\\(.)", "$1")
    times, unit = _parse_times(levels, term)
    order = np.lexsort((times, series))
    is_pair = np.diff(series[order]) == 0
    earlier, later = order[:-1][is_pair], order[1:][is_pair]
    gaps = times[later] - times[earlier]
    if not len(gaps):
        raise RatefitError(f"{term} needs a group with at least 2 distinct times, to estimate a correlation.")
    if not gaps.all():
        raise RatefitError(
            f"{term} has one time in two spellings, such as {levels[int(later[gaps.argmin()])]!r}."
        )
    step, is_regular = _find_step(gaps)
    gaps = np.rint(gaps / step) if is_regular else gaps / step
    return TimeGrid(
        order, earlier, later, gaps, is_regular, _format_step(step, unit), len(levels) - len(gaps)
    )


def _parse_times(levels: pl.Series, term: str) -> tuple[Array, str]:
    """Return numbers and their unit. Dates on one day of the month, or at its end, are counted in months."""
    numbers = levels.cast(pl.Float64, strict=False)
    if not numbers.null_count() and numbers.is_finite().all():
        return numbers.to_numpy(), ""
    text = levels.cast(pl.String).str.replace(r"^(\d{4}-\d\d)$", "${1}-01").str.replace("T", " ")
    text = text.str.replace(r"^(\d{4}-\d\d-\d\d)$", "${1} 00:00").str.replace(r"( \d\d:\d\d)$", "${1}:00")
    local = text.str.replace(r"(Z|[+-]\d\d:\d\d)$", "").str.to_datetime("%F %T%.f", strict=False)
    if local.null_count():
        raise RatefitError(
            f"{term} needs times that are numbers or dates such as 2020-01-31, but has the value "
            f"{levels.filter(local.is_null())[0]!r}."
        )
    if local.dt.time().n_unique() > 1:  # a time of day is counted in UTC, so a change of clocks is no gap
        zoned = text.str.to_datetime("%F %T%.f%#z", strict=False)
        local = local if zoned.null_count() else zoned
    elif local.dt.day().n_unique() == 1 or (local.dt.day() == local.dt.days_in_month()).all():
        return (12 * local.dt.year() + local.dt.month()).to_numpy().astype(float), "month"
    return local.dt.epoch("ms").to_numpy() / 1000, "second"


def _find_step(gaps: Array) -> tuple[float, bool]:
    """Return the largest step of which all gaps are multiples, or else the median gap."""
    if (gaps == np.rint(gaps)).all() and gaps.max() < 2**62:
        step = float(np.gcd.reduce(gaps.astype(np.int64)))
    else:
        step = float(gaps[gaps < 1.5 * gaps.min()].mean())
    steps = gaps / step
    if np.abs(steps - np.rint(steps)).max() <= _GRID_TOLERANCE and np.median(steps) <= _MAX_TYPICAL_GAP:
        return step, True
    return float(np.median(gaps)), False


def _format_step(step: float, unit: str) -> str:
    if unit == "second":
        unit = next((name for name, size in _SECONDS.items() if not math.fmod(step, size)), unit)
        step /= _SECONDS[unit]
    return f"{step:.4g}" + (f" {unit}{'s' * (step != 1)}" if unit else "")
