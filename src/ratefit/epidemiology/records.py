"""Checked columns and ordered groups. Nothing is dropped here, so that totals always hold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.columns import find_indexes, reject_near_duplicates, to_factor, to_numbers
from ratefit.data.labels import format_label, sort_naturally
from ratefit.errors import RatefitError, format_rows
from ratefit.findings import Finding
from ratefit.formula.screening import is_stated_variance


class EventRows(NamedTuple):
    """Each array has shape (row_count,)."""

    events_name: str
    events: Array
    exposure: Array
    stated_variance: Array | None

    @property
    def is_binary(self) -> bool:
        return bool(self.events.max() <= 1 and ((self.events == 0) | (self.events == 1)).all())


def format_variance_name(events: str) -> str:
    return f"{events}_variance"


def format_masked_rows(mask: Array) -> str:
    return format_rows(np.flatnonzero(mask).tolist())


def reject_rows(mask: Array, problem: str, remedy: str = "") -> None:
    if mask.any():
        raise RatefitError(f"{problem} in {format_masked_rows(mask)}. {remedy}".strip())


def require_finite(name: str, values: Array) -> Array:
    if not np.isfinite(values).all():
        reject_rows(np.isnan(values), f"Column {name!r} is missing", "Fill in the values or remove the rows.")
        reject_rows(np.isinf(values), f"Column {name!r} is infinite")
    return values


def to_amounts(column: pl.Series) -> Array:
    values = require_finite(column.name, to_numbers(column))
    reject_rows(values < 0, f"Column {column.name!r} is negative")
    return values


def to_event_rows(frame: pl.DataFrame, events: str, exposure: str) -> EventRows:
    counts, time = to_amounts(frame[events]), to_amounts(frame[exposure])
    reject_rows((counts > 0) & (time == 0), f"Column {events!r} has events but {exposure!r} is zero")
    name = format_variance_name(events)
    if name in frame and frame[name].dtype.is_numeric():
        variance = to_numbers(frame[name])
        return EventRows(events, counts, time, variance if is_stated_variance(variance, counts) else None)
    return EventRows(events, counts, time, None)


def to_counts(values: Array) -> Array:
    """Return integers if all are whole, so that they print and match as such."""
    is_whole = (values == values.round()).all() and (np.abs(values) < 2**53).all()
    return values.astype(np.int64) if is_whole else values


def check_names(columns: Sequence[str]) -> None:
    for name in columns:
        if columns.count(name) > 1:
            raise RatefitError(f"The result would have two columns named {name!r}. Rename one in the data.")


def group_rows(frame: pl.DataFrame, by: Sequence[str]) -> tuple[Array, pl.DataFrame]:
    """Return each row's group, and the groups in their natural order. With no columns there is one group."""
    if frame.is_empty():
        raise RatefitError("The data has no rows.")
    if not by:
        return np.zeros(frame.height, np.int64), pl.DataFrame()
    codes, levels = zip(*(_order_levels(frame[name]) for name in by), strict=True)
    if len(by) == 1:  # every level occurs
        return codes[0], levels[0].to_frame()
    group, group_codes = index_combinations(codes, [len(column) for column in levels])
    return group, pl.DataFrame(
        [column.gather(code) for column, code in zip(levels, group_codes, strict=True)]
    )


def index_combinations(codes: Sequence[Array], level_counts: Sequence[int]) -> tuple[Array, list[Array]]:
    """Return each row's index among the sorted combinations of `codes` that occur, and their codes."""
    index, combinations = codes[0].astype(np.int64, copy=False), [np.arange(level_counts[0])]
    for code, level_count in zip(codes[1:], level_counts[1:], strict=True):
        index, pairs = _index_values(index * level_count + code, len(combinations[0]) * level_count)
        earlier, own = np.divmod(pairs, level_count)
        combinations = [*(column[earlier] for column in combinations), own]
    if len(codes) == 1:
        index, combinations[0] = _index_values(index, level_counts[0])
    return index, combinations


def _index_values(values: Array, limit: int) -> tuple[Array, Array]:
    """Return each value's index among the sorted distinct values, and those. All are in range(limit)."""
    if limit > 4 * len(values):
        distinct, indexes = np.unique(values, return_inverse=True)
        return indexes, distinct
    is_used = np.bincount(values) > 0
    return values if is_used.all() else (np.cumsum(is_used) - 1).take(values), np.flatnonzero(is_used)


def _order_levels(column: pl.Series) -> tuple[Array, pl.Series]:
    """Return each row's level index, and the sorted levels with a missing one last."""
    factor = to_factor(column)
    levels = factor.levels.cast(column.dtype) if factor.declared else factor.levels
    reject_near_duplicates(column.name, levels, "make the column categorical with declared levels")
    ordered = (
        pl.Series(sort_naturally(levels), dtype=pl.String) if levels.dtype == pl.String else levels.sort()
    )
    indexes = np.concatenate([find_indexes(levels, ordered), [len(levels)]], dtype=np.int64)
    if factor.codes.min() < 0:
        ordered = ordered.extend_constant(None, 1)
    return indexes[factor.codes], ordered.alias(column.name)


def list_missing_group_findings(group: Array, groups: pl.DataFrame) -> list[Finding]:
    return [
        Finding(
            "missing_group",
            f"Column {column.name!r} is missing in {format_masked_rows(column.is_null().to_numpy()[group])}.",
            "Rows without a label form a group of their own.",
        )
        for column in groups
        if column.null_count()
    ]


def describe_group(groups: pl.DataFrame, index: int) -> str:
    """Format a group's labels, as in "age 40 and sex F"."""
    if not groups.width:
        return "the data"
    return " and ".join(
        f"{name} {format_label(value)}" for name, value in groups.row(index, named=True).items()
    )
