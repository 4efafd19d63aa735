"""The test for a linear trend in the log rate over ordered levels."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from ratefit.arguments import check_column, check_finite
from ratefit.data.labels import Level, sort_naturally
from ratefit.errors import RatefitError, format_list
from ratefit.postestimation.levels import find_band_breaks
from ratefit.postestimation.observed import order_levels
from ratefit.postestimation.prediction_design import check_predictor, to_list
from ratefit.postestimation.relative_rates import compute_relative_log_rates, resolve_levels
from ratefit.results.distribution import combine_quantities
from ratefit.results.joint_test import tabulate_tests
from ratefit.results.model import Model
from ratefit.results.result import Result

type Scores = Mapping[Any, float] | Sequence[Any] | None


def compute_trend_test(result: Result, column: str, scores: Scores, group: str | None) -> pl.DataFrame:
    """Test sum_i (s_i - mean s) log r_i / sum_i (s_i - mean s)² = 0, for scores s and adjusted rates r."""
    model = result.model
    check_predictor(model.encoder, check_column("column", column))
    if scores is None:
        levels = resolve_levels(model, column, None, "Its own coefficient is the trend: see test().")
        scores = _choose_scores(model, column, list(levels))
    elif not isinstance(scores, Mapping):
        scores = {level: rank for rank, level in enumerate(to_list(scores))}
    levels = resolve_levels(model, column, list(scores))
    centred = np.array([check_finite(f"The score of {level}", score) for level, score in scores.items()])
    if not np.ptp(centred):
        raise RatefitError(f"The scores of {column} are all {centred[0]:g}. At least two must differ.")
    centred -= centred.mean()
    settings = [{column: value} for value in levels.values()]
    rates = compute_relative_log_rates(result, settings, {}, group, "This test of trend") or []
    slope = combine_quantities(centred / (centred @ centred), rates)
    if not np.isfinite(slope.values).all():
        raise RatefitError(
            f"There is no test of trend in {column}, since a level has no estimate. Leave that level out of "
            "scores=, or fit the scores as a numeric column."
        )
    ratio = result.distribution.compute_interval(slope, result.level).exponentiate_limits()
    return tabulate_tests([result.test_quantities([slope])]).hstack(ratio.to_frame())


def _choose_scores(model: Model, column: str, levels: list[Level]) -> dict[Level, float]:
    """Score numbers by their values, and other levels by rank, unless their order is only alphabetical."""
    if all(isinstance(level, Real) for level in levels):
        return {level: float(level) for level in levels}
    variables = [variable for variable in model.spec.formula.variables if column in variable.columns]
    ordered = order_levels(levels, variables)
    is_sorted = ordered == sort_naturally(levels)
    is_relevelled = any(variable.reference is not None for variable in variables)
    is_declared = model.source is not None and bool(model.source.frame.summary.declared.get(column))
    is_self_ordering = all(len(text) == 1 or any(map(str.isdigit, text)) for text in map(str, levels))
    # Levels that are not sorted were declared in that order, but ref= may have moved one out of it.
    is_order_known = (is_sorted and is_self_ordering) or (
        (is_declared or not is_sorted) and not is_relevelled
    )
    if len(levels) > 2 and not (is_order_known or find_band_breaks(model, column)):
        raise RatefitError(
            f"The levels of {column} ({format_list(ordered)}) have no known order. List them from lowest to "
            "highest in scores=, or map each to a number."
        )
    return {level: rank for rank, level in enumerate(ordered)}
