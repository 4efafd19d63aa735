"""Ratios of adjusted rates between the levels of a predictor, overall or by subgroup."""

import math
from collections.abc import Sequence
from itertools import combinations, product
from typing import Any

import numpy as np
import polars as pl

from ratefit.arguments import check_choice, check_column, check_columns
from ratefit.data.frames import prepend_labels
from ratefit.errors import RatefitError
from ratefit.findings import Finding
from ratefit.postestimation.averages import MAX_SETTINGS
from ratefit.postestimation.multiplicity import ADJUSTMENTS, adjust_family
from ratefit.postestimation.prediction_checks import count_nans, warn_caller, warn_nan_predictions
from ratefit.postestimation.prediction_design import check_predictor
from ratefit.postestimation.relative_rates import compute_relative_log_rates, resolve_levels
from ratefit.results.distribution import Quantity, stack_intervals
from ratefit.results.model import Model
from ratefit.results.result import Result

PAIRS = ("reference", "all")


def compare_levels(
    result: Result,
    column: str,
    by: str | Sequence[str] | None,
    pairs: str,
    adjust: str | None,
    values: Sequence[Any] | None,
    group: str | None,
) -> pl.DataFrame:
    model, by, pairs = result.model, check_columns("by", by), check_choice("pairs", pairs, PAIRS)
    adjust = None if adjust is None else check_choice("adjust", adjust, ADJUSTMENTS)
    check_predictor(model.encoder, check_column("column", column))
    if column in by:
        raise RatefitError(f"by= names {column!r}, which is the column that is compared.")
    if adjust == "tukey" and pairs != "all":
        raise RatefitError('adjust="tukey" needs pairs="all". Against one reference, use adjust="holm".')
    levels = resolve_levels(model, column, values, "List those to compare in values=, the reference first.")
    by_levels = [
        resolve_levels(model, name, None, "Write it with bands(), or use ratio_curve() with at=.")
        for name in by
    ]
    pair_count = math.comb(len(levels), 2) if pairs == "all" else len(levels) - 1
    if (count := pair_count * math.prod(map(len, by_levels))) > MAX_SETTINGS:
        raise RatefitError(f"That makes {count:,} comparisons; the limit is {MAX_SETTINGS:,}.")
    indexes = list(combinations(range(len(levels)), 2))[:pair_count]
    settings, labels = [{column: value} for value in levels.values()], list(levels)
    rows, intervals, p_values, reference_ratios = [], [], [], []
    for subgroup_labels in product(*by_levels):
        subgroup = {name: known[key] for name, known, key in zip(by, by_levels, subgroup_labels, strict=True)}
        rates = compute_relative_log_rates(result, settings, subgroup, group, "This comparison")
        if rates is None:
            continue
        ratios = [rates[second].subtract_quantity(rates[first]) for first, second in indexes]
        tests = [result.test_quantities([ratio]) for ratio in ratios]
        p, level = adjust_family(tests, adjust, len(levels), result.level)
        rows += [(*subgroup_labels, labels[second], labels[first]) for first, second in indexes]
        intervals += [result.distribution.compute_interval(ratio, level) for ratio in ratios]
        p_values.append(p)
        reference_ratios.append(ratios[: len(levels) - 1])
    *by_columns, level_labels, reference_labels = map(list, zip(*rows, strict=True))
    limits = stack_intervals(intervals).exponentiate_limits()
    warn_nan_predictions(count_nans(limits.estimate))
    table = limits.to_frame().with_columns(p=np.concatenate(p_values))
    if by:
        p_value = (
            _test_heterogeneity(result, reference_ratios) if _check_interaction(model, column, by) else None
        )
        table = table.with_columns(interaction_p=pl.lit(p_value, pl.Float64))
    table = prepend_labels({"level": level_labels, "reference": reference_labels}, table)
    return prepend_labels(dict(zip(by, by_columns, strict=True)), table)


def _check_interaction(model: Model, column: str, by: Sequence[str]) -> bool:
    """Return whether a term has both `column` and one of `by`, and warn if none does."""
    terms = [*model.term_columns, *model.grouping_term_columns]
    if any(column in columns and not columns.isdisjoint(by) for columns in terms):
        return True
    message = (
        f"The model has no interaction of {column} with {' or '.join(by)}, so these ratios are not each "
        "subgroup's own estimates, and interaction_p is null."
    )
    warn_caller(Finding("no_interaction", message, f"Write {column} * {by[0]} in the formula."))
    return False


def _test_heterogeneity(result: Result, log_ratios: list[list[Quantity]]) -> float:
    """Return the p-value for equal ratios in every subgroup that has an estimate of them."""
    differences = []
    for ratios in zip(*log_ratios, strict=True):
        finite = [ratio for ratio in ratios if np.isfinite(ratio.values).all()]
        differences += [ratio.subtract_quantity(finite[0]) for ratio in finite[1:]]
    try:
        return result.test_quantities(differences).p if differences else math.nan
    except RatefitError:  # too few clusters for a joint test, though enough for each ratio
        return math.nan
