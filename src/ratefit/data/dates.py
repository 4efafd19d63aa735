"""Dates as people write them, as days since 1970."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ratefit.arguments import check_choice
from ratefit.arrays import Array
from ratefit.data.columns import to_numbers
from ratefit.errors import RatefitError, format_rows
from ratefit.findings import Finding

DATE_ORDERS = ("day-first", "month-first")
# Outside these, a date is a typing error or a code for "still alive", such as 9999-12-31.
FIRST_YEAR, LAST_YEAR = 1600, 2200

_SPREADSHEET_1970 = 25_569
# Spreadsheets disagree about the days before 1 March 1900.
_SPREADSHEET_DAYS = (61, 110_000)
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: month
    for month, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4], str(month), f"{month:02}")
}
_ORDINAL = "(?:st|nd|rd|th)?"
_UNAMBIGUOUS_FORMS = (
    r"(?<year>[0-9]{4})[-/. ]+(?<month>[0-9]{1,2}|[a-z]+)[-/. ]+(?<day>[0-9]{1,2})",
    r"(?<year>[0-9]{4})(?<month>[0-9]{2})(?<day>[0-9]{2})",
    rf"(?<day>[0-9]{{1,2}}){_ORDINAL}[-/. ]*(?<month>[a-z]+)[-/., ]*(?<year>[0-9]{{4}})",
    rf"(?<month>[a-z]+)[-/. ]+(?<day>[0-9]{{1,2}}){_ORDINAL}[-/., ]+(?<year>[0-9]{{4}})",
)
_YEAR_LAST = r"(?<one>[0-9]{1,2})[-/. ]+(?<two>[0-9]{1,2})[-/. ]+(?<year>[0-9]{4})"
_TIME = (
    r"(?:t|,? +)(?<hour>[01]?[0-9]|2[0-3]):(?<minute>[0-5][0-9])(?::(?<second>[0-5][0-9](?:\.[0-9]+)?))?"
    r" *(?<half>[ap]m)? *(?:z|utc|gmt|(?<sign>[+-])(?<zone_hour>[0-9]{2}):?(?<zone_minute>[0-9]{2})?)?$"
)
_SET_ORDER = "Set date_order= (--date-order on the command line) to 'day-first' or 'month-first'."


def to_days(column: pl.Series, order: str | None = None) -> tuple[Array, list[Finding]]:
    """Days since 1970, NaN where missing. A time of day is a fraction; one with a zone is taken in UTC."""
    order = order if order is None else check_choice("date_order", order, DATE_ORDERS)
    findings: list[Finding] = []
    if column.dtype == pl.Date:
        values = column.to_physical().cast(pl.Float64).to_numpy()
    elif column.dtype == pl.Datetime:
        values = column.dt.epoch("us").to_numpy() / 86_400e6
    elif column.dtype.is_numeric() or column.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        values, findings = _parse_dates(column.fill_nan(None) if column.dtype.is_float() else column, order)
    else:
        raise RatefitError(f"Column {column.name!r} must hold dates, not values of type {column.dtype}.")
    first, after = np.array([str(FIRST_YEAR), str(LAST_YEAR + 1)], "datetime64[D]").astype(float)
    _reject_outside_years(column, (values < first) | (values >= after))
    return values, findings


def read_decimal_years(columns: Sequence[pl.Series]) -> dict[str, Array]:
    """Return the columns that hold years such as 1995.5. Whole years alone are too coarse to count."""
    numeric = {column.name: column for column in columns if column.dtype.is_numeric()}
    years = {}
    for name, column in numeric.items():
        values = to_numbers(column)
        present = values[~np.isnan(values)]
        if len(present) and FIRST_YEAR <= np.median(present) < LAST_YEAR + 1:
            _reject_outside_years(column, (values < FIRST_YEAR) | (values >= LAST_YEAR + 1))
            years[name] = values
    return years if any((values % 1 > 0).any() for values in years.values()) else {}


def _reject_outside_years(column: pl.Series, outside: Array) -> None:
    if outside.any():
        raise RatefitError(
            f"Column {column.name!r} has a date outside the years {FIRST_YEAR} to {LAST_YEAR} in "
            f"{_format_location(column, outside)}. If it is a code, put the real date in its place."
        )


def _format_location(column: pl.Series, rows: Array) -> str:
    indexes = np.flatnonzero(rows).tolist()
    return f"{format_rows(indexes)} ({column[indexes[:1]].cast(pl.String)[0]!r})"


def _parse_dates(column: pl.Series, order: str | None) -> tuple[Array, list[Finding]]:
    """Text and numbers. A cohort has far fewer dates than rows, so each spelling is read once."""
    column = column if column.dtype.is_numeric() else column.cast(pl.String)
    spellings = column.to_frame("raw").unique().with_row_index()
    index = column.to_frame("raw").join(spellings, "raw", "left", nulls_equal=True, maintain_order="left")
    rows = index["index"].to_numpy()
    text = spellings["raw"].cast(pl.String).str.replace_all(r"\s+", " ").str.strip_chars().str.to_lowercase()
    date = text.str.replace(_TIME + r"|\.0$", "")

    unambiguous = np.fmax.reduce([_assemble_days(_extract_parts(date, form)) for form in _UNAMBIGUOUS_FORMS])
    parts = _extract_parts(date, _YEAR_LAST)
    day_first = _assemble_days(parts.rename({"one": "day", "two": "month"}))
    month_first = _assemble_days(parts.rename({"one": "month", "two": "day"}))
    order = order or _infer_order(column, day_first, month_first, rows)
    values = np.fmax(unambiguous, day_first if order == "day-first" else month_first) + _parse_time_of_day(
        text
    )

    serial = text.cast(pl.Float64, strict=False).to_numpy()
    is_serial = (serial >= _SPREADSHEET_DAYS[0]) & (serial < _SPREADSHEET_DAYS[1])
    values = np.where(is_serial, serial - _SPREADSHEET_1970, values)
    if (is_invalid := np.isnan(values) & (text.fill_null("") != "").to_numpy()).any():
        raise RatefitError(
            f"Column {column.name!r} cannot be read as a date in "
            f"{_format_location(column, is_invalid[rows])}. "
            f"It takes real dates with four-digit years: ISO (2001-12-31), {order}, or with the month's name."
        )
    return values[rows], [
        _make_spreadsheet_finding(column.name, serial[is_serial])
    ] if is_serial.any() else []


def _extract_parts(date: pl.Series, form: str) -> pl.DataFrame:
    return date.str.extract_groups(f"^{form}$").struct.unnest()


def _assemble_days(parts: pl.DataFrame) -> Array:
    """The day that each year, month and day name, or NaN if there is none."""
    iso = pl.format("{}-{}-{}", "year", pl.col("month").replace_strict(_MONTHS, default=None), "day")
    day = iso.str.to_date("%Y-%m-%d", strict=False).to_physical().cast(pl.Float64)
    return parts.select(day).to_series().to_numpy()


def _parse_time_of_day(text: pl.Series) -> Array:
    hour, minute, second, zone_hour, zone_minute = (
        pl.col(name).cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    hour = pl.when(half="am").then(hour % 12).when(half="pm").then(hour % 12 + 12).otherwise(hour)
    zone = (zone_hour * 60 + zone_minute) * pl.when(sign="-").then(-1).otherwise(1)
    parts = text.str.extract_groups(_TIME).struct.unnest()
    return parts.select((hour * 60 + minute - zone + second / 60) / 1440).to_series().to_numpy()


def _infer_order(column: pl.Series, day_first: Array, month_first: Array, rows: Array) -> str:
    """Return the order that a day after the 12th implies."""
    only_day = np.isnan(month_first) & ~np.isnan(day_first)
    only_month = np.isnan(day_first) & ~np.isnan(month_first)
    if only_day.any() and only_month.any():
        raise RatefitError(
            f"Column {column.name!r} has day-first dates in {_format_location(column, only_day[rows])} and "
            f"month-first dates in {_format_location(column, only_month[rows])}. Write them all one way."
        )
    if not (only_day | only_month).any() and (differ := np.abs(day_first - month_first) > 0).any():
        raise RatefitError(
            f"The dates in column {column.name!r} could be day-first or month-first, as in "
            f"{_format_location(column, differ[rows])}. {_SET_ORDER}"
        )
    return "month-first" if only_month.any() else "day-first"


def _make_spreadsheet_finding(name: str, serials: Array) -> Finding:
    if serials.min() >= FIRST_YEAR and serials.max() <= LAST_YEAR:
        raise RatefitError(
            f"Column {name!r} holds numbers such as {serials.min():g}, which look like years, not dates. "
            "Give full dates or decimal years such as 1995.5, or give follow-up as duration= with each "
            "scale's value at entry."
        )
    latest = int(serials.max())
    date = np.datetime64(latest - _SPREADSHEET_1970, "D")
    return Finding(
        "spreadsheet_dates",
        f"The numbers in column {name!r} were read as spreadsheet dates: the latest, {latest}, is {date}.",
        "If they count from another day, as in R, Stata and SAS, convert them to dates first.",
    )
