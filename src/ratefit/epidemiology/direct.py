"""Direct standardisation: each group's rate if its strata were weighted as a standard population's are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.labels import format_label, normalize_label
from ratefit.epidemiology.bands import check_band_edges
from ratefit.epidemiology.inflation import estimate_stratified_inflation, list_stratified_width_findings
from ratefit.epidemiology.poisson_limits import compute_gamma_limits, compute_ratio_limits
from ratefit.epidemiology.populations import POPULATIONS, compute_band_weights
from ratefit.epidemiology.records import EventRows, describe_group, group_rows, list_missing_group_findings
from ratefit.epidemiology.strata import Strata, index_by_stratum, prefix_errors, to_stratum_table
from ratefit.errors import MAX_LISTED_ITEMS, RatefitError, format_list, suggest_name
from ratefit.findings import Finding


def compute_standardized_rates(
    frame: pl.DataFrame,
    rows: EventRows,
    by: Sequence[str],
    strata: Strata,
    weights: Array,
    versus: object,
    se: str,
    level: float,
) -> tuple[pl.DataFrame, list[Finding]]:
    """Compute rate = sum_s weights_s events_s / exposure_s for each group, over the strata s."""
    group, groups = group_rows(frame, by)
    cell, cell_groups, cell_strata = strata.index_cells(group)
    events, exposure = np.bincount(cell, rows.events), np.bincount(cell, rows.exposure)
    coefficients = weights[cell_strata] / np.where(exposure > 0, exposure, np.inf)
    # For each group: the rate, its variance, and the most that one more event could add.
    sums = np.zeros((3, max(groups.height, 1)))
    sums[0], sums[1] = (np.bincount(cell_groups, events * coefficients**power) for power in (1, 2))
    np.maximum.at(sums[2], cell_groups, coefficients)

    findings = list_missing_group_findings(group, groups)
    if (gaps := np.flatnonzero(np.bincount(cell_groups, coefficients > 0) < np.count_nonzero(weights))).size:
        sums[:, gaps] = np.nan
        empty = np.setdiff1d(np.flatnonzero(weights), cell_strata[(cell_groups == gaps[0]) & (exposure > 0)])
        findings.append(
            _make_gap_finding(groups, gaps, strata.describe_keys([strata.keys[i] for i in empty]))
        )
    lower, upper = exact_limits = compute_gamma_limits(sums[0], sums[1], sums[2], level)
    if se == "auto":
        sums[1:] *= estimate_stratified_inflation(rows, cell, cell_groups, coefficients, level).factor
        lower, upper = compute_gamma_limits(sums[0], sums[1], sums[2], level)
        findings += list_stratified_width_findings(rows, (lower, upper), exact_limits)
    columns = {"rate": sums[0], "lower": lower, "upper": upper}
    if versus is not None:
        columns |= _compute_ratios(sums, _find_comparators(groups, versus), level)
    return pl.DataFrame(groups.to_dict() | columns), findings


def compute_standard_weights(
    standard: Any, strata: Strata, rows: EventRows, last_band: str | None
) -> tuple[Array, list[Finding]]:
    """Compute weights that sum to one over the strata that have exposure."""
    exposure = strata.sum_values(rows.exposure)
    if isinstance(standard, str) and (name := standard.casefold()) in POPULATIONS:
        if len(strata.names) > 1:
            raise RatefitError(f"The {standard!r} standard is by age alone, so strata= must name one column.")
        weights, findings = compute_band_weights(name, [key[0] for key in strata.keys], last_band)
        total_weight, absent = sum(POPULATIONS[name][1]), "some ages"
    else:
        with prefix_errors("standard"):
            table = to_stratum_table(standard, strata.names, "weight")
            table_weights = index_by_stratum(table, strata.names, ("weight", "population"))
        weights, findings = strata.match_values(table_weights, "standard"), []
        weighted_keys = [key for key, weight in table_weights.items() if weight]
        check_band_edges(strata, exposure, [*strata.keys, *weighted_keys], "standard", last_band)
        exposed_keys = {key for key, total in zip(strata.keys, exposure, strict=True) if total}
        total_weight = sum(table_weights.values())
        absent = strata.describe_keys([key for key in weighted_keys if key not in exposed_keys])
    weights = weights * (exposure > 0)
    if not weights.any():
        raise RatefitError("The standard gives no weight to any stratum that has exposure.")
    if (omitted_fraction := 1 - weights.sum() / total_weight) > 1e-12:
        findings.append(
            Finding(
                "standard_truncated",
                f"The data has no exposure for {absent} ({100 * omitted_fraction:.3g}% of the standard).",
                "The rates are standardised to the rest, and compare only with others for the same strata.",
            )
        )
    return weights / weights.sum(), findings


def _make_gap_finding(groups: pl.DataFrame, gaps: Array, empty_strata: str) -> Finding:
    labels = [describe_group(groups, int(index)) for index in gaps[:MAX_LISTED_ITEMS]]
    return Finding(
        "empty_stratum",
        f"There is no standardised rate for {format_list(labels, gaps.size)}, because a rate is "
        f"needed in every stratum: {labels[0]} has no exposure for {empty_strata}.",
        "Use wider strata, or smr, which does not need them all.",
    )


def _find_comparators(groups: pl.DataFrame, versus: object) -> Array:
    """Index each group's comparator, which has `versus` in the first column and the same others; else -1."""
    if not groups.width:
        raise RatefitError("versus= picks the group to compare with, so it needs by=.")
    rows, key = groups.rows(), normalize_label(versus)
    indexes = {row[1:]: index for index, row in enumerate(rows) if normalize_label(row[0]) == key}
    if not indexes:
        choices = suggest_name(format_label(versus), (format_label(row[0]) for row in rows))
        raise RatefitError(f"versus={versus!r} is not a level of {groups.columns[0]!r}. {choices}")
    return np.array([indexes.get(row[1:], -1) for row in rows])


def _compute_ratios(sums: Array, comparator: Array, level: float) -> dict[str, Array]:
    other = np.where(comparator < 0, np.nan, sums[:, comparator])
    ratio, *limits = compute_ratio_limits(sums, other, level)
    lower, upper = np.where(comparator == np.arange(comparator.size), np.nan, limits)
    return {"ratio": ratio, "ratio_lower": lower, "ratio_upper": upper}
