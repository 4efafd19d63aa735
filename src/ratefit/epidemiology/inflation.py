"""The variance inflation that `rates`, `smr` and `standardize` share. docs/rates.md has the equations.

A unit is a row or a cluster. Units with one rate form a cell, and a group is one line of the result: a single
cell in `rates`, and a cell for each stratum in `smr` and `standardize`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.epidemiology.records import EventRows, format_variance_name
from ratefit.findings import Finding
from ratefit.model.dispersion import OVERDISPERSION_TEST_LEVEL, compute_dispersion_weights
from ratefit.parallel import split_range

POISSON_SE_CHOICES = ("auto", "model")
MIN_DF = 4  # a t quantile on fewer would make the limits uninformative, even for Poisson rows
MIN_EFFECTIVE_UNITS = 6  # a group with fewer has at least the dispersion of the whole table
MIN_UNITS_WITH_EVENTS = 5  # likewise
# Below this count an overdispersed group has at least the table's jackknife, up to a multiple of its own.
MIN_UNPOOLED_UNITS, MAX_POOLED_MULTIPLE = 20, 2
MAX_UNREPORTED_WIDTH_RATIO = 2
MAX_LEVERAGE = 1 - 1e-12  # above this, a residual is rounding error
_BLOCK_ROWS = 2**14  # the temporary arrays of a block fit in the CPU cache


class Inflation(NamedTuple):
    """Each field has shape (group_count,)."""

    factor: Array  # multiplies the Poisson variance; at least 1
    dispersion: Array  # NaN without events or residual degrees of freedom


def compute_residual_terms(
    events: Array, residual: Array, variance: Array, leverage: Array, share: Array, is_binary: bool
) -> dict[str, Array]:
    """Compute the terms whose sums by group `estimate_inflation` takes. Shapes are (unit_count,).

    `variance` is the unit's Poisson variance at its cell's rate, `leverage` its share of the cell's exposure,
    and `share` its share of the Poisson variance of the group's estimate. `is_binary` says that no unit has
    several events. Exposure may then end at the event, and a weight that depends on it would be biased.
    """
    is_informative = (variance > 0) & (np.maximum(leverage, share) < MAX_LEVERAGE)
    indicator, squares = is_informative.astype(np.float64), residual**2
    residual_df, share = indicator * (1 - leverage), indicator * share
    weights = indicator * compute_dispersion_weights(variance, is_binary)
    jackknife = share * squares / (variance * residual_df * (1 - share) + (1 - indicator))
    return {
        "unit_count": indicator,
        "units_with_events": is_informative & (events > 0),
        "residual_df": residual_df,
        "squared_residuals": weights * squares,
        "variances": weights * variance * residual_df,
        "squared_shares": share**2,
        "jackknife": jackknife,
        "squared_jackknife": jackknife**2,
    }


def sum_terms_by_group(
    compute_terms: Callable[[slice], Mapping[str, Array]], group: Array, group_count: int
) -> dict[str, Array]:
    """Sum each term by `group`, of shape (row_count,). `compute_terms` is called on slices of the rows."""
    sums: dict[str, Array] = {}
    for block in split_range(len(group), max(_BLOCK_ROWS, 4 * group_count)):
        for name, term in compute_terms(block).items():
            sums[name] = sums.get(name, 0) + np.bincount(group[block], term, group_count)
    return sums


def estimate_inflation(sums: Mapping[str, Array], level: float) -> Inflation:
    """Take the largest of 1 and the estimates of the variance ratio, each widened from z to t.

    The dispersion is efficient if the variance is proportional to the mean. The jackknife holds for any
    variance, but has few degrees of freedom, so it applies only where either estimate rejects the Poisson.
    """
    residual_df = sums["residual_df"]
    if not (table_df := residual_df.sum()):
        return Inflation(np.ones(residual_df.size), np.full(residual_df.size, np.nan))
    with np.errstate(divide="ignore", invalid="ignore"):
        dispersion, jackknife = sums["squared_residuals"] / sums["variances"], sums["jackknife"]
        effective_units, residual_fraction = 1 / sums["squared_shares"], residual_df / sums["unit_count"]
        # Satterthwaite's degrees of freedom, from the shares or from the jackknife's own variance.
        share_df = effective_units * residual_fraction
        jackknife_variance = np.maximum(sums["squared_jackknife"] - jackknife**2 / sums["unit_count"], 0)
        jackknife_df = np.fmin(share_df, 2 * jackknife**2 / jackknife_variance * residual_fraction)

    def widen_ratio(ratio: Array, df: Array, min_df: float) -> Array:
        quantile = special.stdtrit(np.maximum(df, min_df), (1 + level) / 2)
        return np.asarray(ratio * (quantile / special.ndtri((1 + level) / 2)) ** 2)

    p_value = np.fmin(
        special.chdtrc(residual_df, residual_df * dispersion), special.chdtrc(share_df, share_df * jackknife)
    )
    robust = widen_ratio(np.fmax(dispersion, jackknife), jackknife_df, np.clip(table_df, 2, MIN_DF))
    # The tolerance keeps six equal shares from counting as 5.999... units.
    is_small = effective_units < MIN_EFFECTIVE_UNITS - 1e-9
    is_small |= sums["units_with_events"] < MIN_UNITS_WITH_EVENTS
    is_overdispersed = p_value < OVERDISPERSION_TEST_LEVEL
    factor = np.fmax(widen_ratio(dispersion, residual_df, MIN_DF), np.where(is_overdispersed, robust, 1))
    pooled_dispersion, pooled_jackknife = np.nansum([dispersion, jackknife] * residual_df, axis=1) / table_df
    # Skewed counts give a low estimate and a low variance together, which other groups can correct.
    is_pooled = is_overdispersed & (effective_units < MIN_UNPOOLED_UNITS)
    factor = np.where(is_pooled, np.clip(pooled_jackknife, factor, MAX_POOLED_MULTIPLE * factor), factor)
    minimum = np.where(is_small, pooled_dispersion, 1)
    return Inflation(np.maximum(factor, minimum).clip(1), dispersion)


def estimate_stratified_inflation(
    rows: EventRows, cell: Array, cell_groups: Array, coefficients: Array, level: float
) -> Inflation:
    """Estimate the inflation of each group's sum over its cells of `coefficients` times the cell's events.

    `cell` has shape (row_count,); `cell_groups` and `coefficients` have shape (cell_count,).
    """
    squared_coefficients = coefficients**2
    if rows.stated_variance is not None:
        variance, events = (
            np.bincount(cell_groups, squared_coefficients * np.bincount(cell, values))
            for values in (rows.stated_variance, rows.events)
        )
        overall = rows.stated_variance.sum() / rows.events.sum() if rows.events.any() else 1
        return Inflation(
            _divide_with_default(variance, events, overall), _divide_with_default(variance, events, np.nan)
        )
    cell_events, cell_exposure = np.bincount(cell, rows.events), np.bincount(cell, rows.exposure)
    leverage = rows.exposure / np.where(cell_exposure > 0, cell_exposure, 1).take(cell)
    # A row that is alone in its cell has no residual. It takes the inflation of the group's other rows.
    has_residual, is_binary = leverage < MAX_LEVERAGE, rows.is_binary
    contributions = squared_coefficients * cell_events * np.bincount(cell, leverage * has_residual)
    group_variances = np.bincount(cell_groups, contributions)
    share_per_variance = _divide_with_default(squared_coefficients, group_variances[cell_groups], 0)

    def compute_terms(block: slice) -> dict[str, Array]:
        events, mean = rows.events[block], leverage[block] * cell_events.take(cell[block])
        variance = mean * (has_residual[block] & (squared_coefficients > 0).take(cell[block]))
        share = variance * share_per_variance.take(cell[block])
        return compute_residual_terms(events, events - mean, variance, leverage[block], share, is_binary)

    cell_sums = sum_terms_by_group(compute_terms, cell, len(cell_groups))
    return estimate_inflation(
        {name: np.bincount(cell_groups, sums) for name, sums in cell_sums.items()}, level
    )


def _divide_with_default(numerator: Array, denominator: Array, default: float) -> Array:
    quotient = np.full(numerator.shape, default, float)
    return np.asarray(np.divide(numerator, denominator, out=quotient, where=denominator > 0))


def list_stratified_width_findings(
    rows: EventRows, limits: tuple[Array, Array], exact_limits: tuple[Array, Array]
) -> list[Finding]:
    if rows.stated_variance is not None or rows.is_binary:
        return []
    return list_width_findings(limits, exact_limits, rows.events_name, "add those columns to strata=")


def list_width_findings(
    limits: tuple[Array, Array], exact_limits: tuple[Array, Array], events: str, strata_remedy: str
) -> list[Finding]:
    """Report limits that are far wider than the exact ones, as they are if the rows are unstated strata."""
    with np.errstate(invalid="ignore"):
        ratios = (limits[1] - limits[0]) / (exact_limits[1] - exact_limits[0])
    if not (is_wide := ratios > MAX_UNREPORTED_WIDTH_RATIO).any():
        return []
    return [
        Finding(
            "wide_limits",
            f"{is_wide.sum():,} of {ratios.size:,} intervals are over twice as wide as the exact Poisson "
            f"ones (up to {ratios[is_wide].max():.3g} times), because the rates of their rows differ.",
            "That is right if the rows are a sample of people, sites or periods. If they are strata of one "
            f"population, such as age bands, {strata_remedy}, or state that the counts are Poisson with "
            f'se="model" or a column {format_variance_name(events)!r} equal to {events!r}.',
        )
    ]
