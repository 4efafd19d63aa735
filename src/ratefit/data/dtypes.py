"""Conversions between storage types that keep the value as the user wrote it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from ratefit.data.labels import format_label


def widen_float(column: pl.Series) -> pl.Series:
    """Cast to Float64. Float32 goes through its shortest decimal, so 0.7 does not become 0.699999988."""
    return (column.cast(pl.String) if column.dtype == pl.Float32 else column).cast(pl.Float64)


def normalize_dtype(column: pl.Series) -> pl.Series:
    """Cast integers to Int64, or to String if they overflow it, and NaN to null.

    Float32 is kept, since `widen_float` is slow and matters only where values are compared.
    """
    dtype = column.dtype
    if dtype.is_integer() or (isinstance(dtype, pl.Decimal) and dtype.scale == 0):
        integers = column.cast(pl.Int64, strict=False)
        return integers if integers.null_count() == column.null_count() else column.cast(pl.String)
    if dtype.is_numeric():
        column = column if dtype == pl.Float32 else column.cast(pl.Float64)
        return column.fill_nan(None) if math.isnan(column.sum()) else column
    return column.cast(pl.String) if dtype == pl.Categorical else column


def build_enum(name: str, levels: Iterable[object], codes: pl.Series) -> pl.Series:
    """Return `levels[codes]` as an Enum, which declares the order of the levels."""
    labels = [format_label(level) for level in levels]
    return pl.Series(name, labels, dtype=pl.Enum(labels)).gather(codes)


def has_declared_order(arrow_type: Any, metadata: Mapping[bytes, bytes] | None) -> bool:
    """Return whether an Arrow dictionary lists declared levels, not just values in order of appearance."""
    is_from_factor = bool({b"pandas", b"r"} & set(metadata or ()))
    return hasattr(arrow_type, "ordered") and (arrow_type.ordered or is_from_factor)


def convert_epoch_offsets(column: pl.Series, epoch: str, unit: str) -> pl.Series:
    """Convert counts of `unit` since `epoch`. A week, month, quarter or half-year becomes its first day."""
    start, count = pl.lit(epoch).str.to_date(), pl.first().cast(pl.Float64)
    if unit in ("1s", "1ms"):
        microseconds = (count * (1e6 if unit == "1s" else 1e3)).round().cast(pl.Int64, strict=False)
        times = start.cast(pl.Datetime("us")) + pl.duration(microseconds=microseconds)
    else:
        count = (count / 86_400 if unit == "day_seconds" else count).floor().cast(pl.Int32, strict=False)
        if unit == "week":  # Stata's years have exactly 52 weeks
            times = start.dt.offset_by(pl.format("{}y", count // 52)) + pl.duration(weeks=count % 52)
        elif unit.endswith("mo"):
            times = start.dt.offset_by(pl.format("{}mo", count * int(unit[0])))
        else:
            times = (start.cast(pl.Int32) + count).cast(pl.Date)
    return column.to_frame().select(times.alias(column.name)).to_series()
