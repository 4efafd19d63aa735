"""Follow-up records, given as durations or as dates, checked and converted to time scales."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from ratefit.arguments import check_column
from ratefit.arrays import Array
from ratefit.data.columns import to_numbers
from ratefit.data.dates import read_decimal_years, to_days
from ratefit.data.decimal_years import convert_days_to_years, convert_years_to_days
from ratefit.epidemiology.records import reject_rows, require_finite, to_amounts
from ratefit.epidemiology.scales import (
    DAYS_PER_YEAR,
    Scale,
    build_date_scale,
    build_switch_scale,
    build_value_scale,
    extend_first_band,
)
from ratefit.errors import RatefitError
from ratefit.findings import Finding

_YEAR_ZERO = np.array(["0000-01-01"], "datetime64[D]").astype(float)


@dataclass(frozen=True)
class FollowUp:
    """`duration / unit` is exposure: dates are split in days, where the arithmetic is exact."""

    duration: Array
    unit: float
    scales: list[Scale]
    findings: list[Finding]
    magnitude: Array | float = 0.0  # of the numbers whose differences the times are


@dataclass(frozen=True)
class Timing:
    """The columns that say how long each person was followed."""

    duration: str | None
    entry: str | None
    exit: str | None
    birth: str | None

    def __post_init__(self) -> None:
        specified = {name for name, value in vars(self).items() if value is not None}
        if specified not in ({"duration"}, {"entry", "exit"}, {"entry", "exit", "birth"}):
            raise RatefitError(
                "Give follow-up either as duration=, or as the dates entry= and exit= (with birth= for age)."
            )
        for name in specified:
            check_column(name, getattr(self, name))

    def list_columns(
        self, scales: Mapping[str, object], switches: Mapping[str, str]
    ) -> tuple[list[str], list[str]]:
        """List the required and the optional columns. `switches` is the argument `time_varying`."""
        named = [name for name in (*vars(self).values(), *switches.values()) if name is not None]
        derived = {f"since_{name}" for name in ("entry", *switches)}
        if self.duration is not None:
            return named + [n for n in scales if n not in derived], [n for n in scales if n == "since_entry"]
        return named, list(scales)

    def read_follow_up(
        self, frame: pl.DataFrame, edges: Mapping[str, Array], switches: Mapping[str, str], order: str | None
    ) -> FollowUp:
        if self.duration is None:
            times, is_in_days, findings = self._read_dates(frame, switches, order)
        else:
            times = {column: to_numbers(frame[column]) for column in switches.values()}
            is_in_days, findings = False, []
        entry, end, origins = self._list_origins(frame, times)
        # A switch that never comes is put after the exit.
        starts = {name: np.fmin(times[column], end + 1) for name, column in switches.items()}
        for name, start in starts.items():
            reject_rows(np.isinf(start), f"Column {switches[name]!r} is infinite")
        since_switch = {f"since_{name}": start for name, start in starts.items()}
        origins, unit = origins | since_switch, DAYS_PER_YEAR if is_in_days else 1.0

        def build_scale(name: str) -> Scale:
            if name == "period" and name in origins and is_in_days:
                return build_date_scale(name, edges[name], _YEAR_ZERO, entry)
            if name in origins and is_in_days:
                return build_date_scale(name, edges[name], origins[name], entry)
            if name in origins:
                return build_value_scale(name, edges[name], entry - origins[name])
            if name not in frame and self.duration is None:
                raise RatefitError(
                    f"There is no time scale {name!r}. Dates give 'period', 'since_entry' and, with birth=, "
                    "'age'. Any other scale must be a column of years at entry."
                )
            return build_value_scale(name, edges[name], _get_entry_values(frame, name), unit)

        scales = [extend_first_band(build_scale(n)) if n in since_switch else build_scale(n) for n in edges]
        scales += [build_switch_scale(name, start - entry) for name, start in starts.items()]
        # Differences of decimal years keep the rounding error of the years themselves.
        magnitude = 0.0 if is_in_days else np.abs(entry)
        return FollowUp(end - entry, unit, scales, findings, magnitude)

    def _list_origins(
        self, frame: pl.DataFrame, times: dict[str, Array]
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Return the times of entry and exit, and that at which each derived scale is zero."""
        if self.duration is not None:
            return np.zeros(frame.height), to_amounts(frame[self.duration]), {}
        dates = {role: require_finite(name, times[name]) for role, name in vars(self).items() if name}
        entry = dates["entry"]
        reject_rows(dates["exit"] < entry, f"Exit ({self.exit!r}) is before entry ({self.entry!r})")
        origins = {"period": np.zeros(1), "since_entry": entry}
        if "birth" in dates:
            reject_rows(entry < dates["birth"], f"Entry ({self.entry!r}) is before birth ({self.birth!r})")
            origins["age"] = dates["birth"]
        return entry, dates["exit"], origins

    def _read_dates(
        self, frame: pl.DataFrame, switches: Mapping[str, str], order: str | None
    ) -> tuple[dict[str, Array], bool, list[Finding]]:
        """Return each column, in decimal years if entry and exit are, and else in days; and which it is."""
        names = [name for name in (*vars(self).values(), *switches.values()) if name is not None]
        years = read_decimal_years([frame[name] for name in names])
        is_in_days = not (self.entry in years and self.exit in years)
        times, findings = {}, []
        for name in dict.fromkeys(names):
            if name in years:
                times[name] = convert_years_to_days(years[name]) if is_in_days else years[name]
            else:
                days, date_findings = to_days(frame[name], order)
                times[name] = days if is_in_days else convert_days_to_years(days)
                findings += date_findings
        return times, is_in_days, findings


def _get_entry_values(frame: pl.DataFrame, name: str) -> Array:
    return require_finite(name, to_numbers(frame[name])) if name in frame else np.zeros(frame.height)
