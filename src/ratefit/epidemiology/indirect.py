"""Indirect standardisation: observed events against those expected at reference rates."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.epidemiology.bands import check_band_edges
from ratefit.epidemiology.inflation import estimate_stratified_inflation, list_stratified_width_findings
from ratefit.epidemiology.poisson_limits import compute_exact_limits
from ratefit.epidemiology.records import (
    EventRows,
    describe_group,
    group_rows,
    list_missing_group_findings,
    to_amounts,
    to_counts,
    to_event_rows,
)
from ratefit.epidemiology.strata import Strata, StratumKey, index_by_stratum, prefix_errors, to_stratum_table
from ratefit.errors import MAX_LISTED_ITEMS, RatefitError, format_list
from ratefit.findings import Finding

INTERNAL = "internal"


def compute_expected_counts(
    frame: pl.DataFrame,
    events: str | None,
    exposure: str,
    strata: Strata,
    reference: Any,
    per: float,
    last_band: str | None,
) -> tuple[Array, list[Finding]]:
    time = to_amounts(frame[exposure])
    if isinstance(reference, str) and reference.casefold() == INTERNAL:
        if events is None:
            raise RatefitError("An internal reference takes its rates from the data, so it needs events=.")
        rates = _pool_rates(frame, events, exposure, strata)
    else:
        with prefix_errors("reference"):
            table_rates = _read_reference_rates(
                to_stratum_table(reference, strata.names, "rate"), events, exposure, strata, per
            )
        rates = {key: rate for key, rate in table_rates.items() if not np.isnan(rate)}
    expected: Array = time * np.nan_to_num(strata.match_values(rates, "reference"))[strata.code]
    findings = [
        Finding(
            "reference_finer",
            f"The reference has rates for {edges}, which the data does not use.",
            "They are taken to be empty. If a band of the data spans them, split it at the reference's "
            'edges; last_band="closed" confirms that the last one does not.',
        )
        for edges in check_band_edges(strata, strata.sum_values(time), list(rates), "reference", last_band)
    ]
    return expected, findings


def _read_reference_rates(
    table: pl.DataFrame, events: str | None, exposure: str, strata: Strata, per: float
) -> dict[StratumKey, float]:
    # Counts come first: a column of rates beside them may be per 1,000 or per 100,000.
    for counts, time in ((events, exposure), ("events", "exposure")):
        if counts is not None and counts in table and time in table:
            return _pool_rates(table, counts, time, Strata.from_frame(table, strata.names))
    return {key: rate / per for key, rate in index_by_stratum(table, strata.names, ("rate",)).items()}


def _pool_rates(frame: pl.DataFrame, events: str, exposure: str, strata: Strata) -> dict[StratumKey, float]:
    """Return each stratum's rate, which is NaN without exposure."""
    rows = to_event_rows(frame, events, exposure)
    counts, time = strata.sum_values(rows.events), strata.sum_values(rows.exposure)
    with np.errstate(invalid="ignore"):
        return dict(zip(strata.keys, counts / time, strict=True))


def compute_standardized_ratios(
    frame: pl.DataFrame,
    rows: EventRows,
    by: Sequence[str],
    strata: Strata,
    row_expected: Array,
    se: str,
    level: float,
) -> tuple[pl.DataFrame, list[Finding]]:
    group, groups = group_rows(frame, by)
    observed, expected = np.bincount(group, rows.events), np.bincount(group, row_expected)
    lower, upper = exact_limits = compute_exact_limits(observed, level)
    findings = [*_list_findings(groups, observed, expected), *list_missing_group_findings(group, groups)]
    if se == "auto":
        cell, cell_groups, _ = strata.index_cells(group)
        inflation = estimate_stratified_inflation(rows, cell, cell_groups, np.ones(cell_groups.size), level)
        lower, upper = compute_exact_limits(observed, level, inflation.factor)
        findings += list_stratified_width_findings(rows, (lower, upper), exact_limits)
    divisor = np.where(expected > 0, expected, np.nan)
    table = pl.DataFrame(
        groups.to_dict()
        | {"observed": to_counts(observed), "expected": expected}
        | {"smr": observed / divisor, "lower": lower / divisor, "upper": upper / divisor}
    )
    return table, findings


def _list_findings(groups: pl.DataFrame, observed: Array, expected: Array) -> Iterator[Finding]:
    if (indexes := np.flatnonzero(expected == 0)).size:
        labels = format_list(
            [describe_group(groups, int(index)) for index in indexes[:MAX_LISTED_ITEMS]], indexes.size
        )
        yield Finding("nothing_expected", f"No events are expected for {labels}, so there is no ratio.")
    smaller, larger = sorted([observed.sum(), expected.sum()])
    if larger > 50 * (smaller + 1):
        yield Finding(
            "reference_units",
            f"In all, {observed.sum():,.0f} events were observed and {expected.sum():,.6g} expected.",
            "Check the unit of the reference rates, and set per= if they are per 1,000 or per 100,000.",
        )
