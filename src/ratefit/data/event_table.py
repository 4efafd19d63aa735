"""Reading a table of events and exposure into memory."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from ratefit.data.sources import is_dask, make_source, read_label_columns, read_source_batches
from ratefit.data.total_rows import (
    TOTAL_COLUMN,
    Measures,
    coerce_numbers,
    get_total_mask,
    make_totals_finding,
    mark_totals,
)
from ratefit.findings import Finding


def read_marked_table(
    data: Any,
    columns: Sequence[str],
    *,
    events: str,
    exposure: str | None,
    optional: Sequence[str] = (),
    labels: Sequence[str] = (),
) -> pl.DataFrame:
    """Read `columns`, those of `optional` that exist, and TOTAL_COLUMN if the table has totals."""

    def compute_measures(frame: pl.DataFrame) -> Measures:
        return coerce_numbers(frame[events]), None if exposure is None else coerce_numbers(frame[exposure])

    source = make_source(data.compute() if is_dask(data) else data)
    if isinstance(source, pl.LazyFrame):
        source = source.collect()
    [frame] = read_source_batches(source, columns, [*optional, TOTAL_COLUMN], labels, can_stream=False)
    if TOTAL_COLUMN in columns:
        return frame
    return mark_totals(frame, compute_measures, lambda: read_label_columns(source, columns, frame.height))


def read_event_table(data: Any, columns: Sequence[str], **roles: Any) -> tuple[pl.DataFrame, list[Finding]]:
    """Like `read_marked_table`, but drop the totals and report them."""
    frame = read_marked_table(data, columns, **roles)
    if TOTAL_COLUMN not in frame or TOTAL_COLUMN in columns:
        return frame, []
    is_total = get_total_mask(frame)
    findings = [make_totals_finding(int(is_total.sum()))] if is_total.any() else []
    return frame.filter(~is_total).drop(TOTAL_COLUMN), findings
