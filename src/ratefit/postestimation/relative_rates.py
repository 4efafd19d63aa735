"""Adjusted rates up to a common factor, from which ratios and their functions are computed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ratefit.data.labels import Level
from ratefit.errors import RatefitError
from ratefit.postestimation.averages import average_rates, is_proportional, list_values
from ratefit.postestimation.levels import map_level_values
from ratefit.postestimation.prediction_design import (
    build_prediction_design,
    check_group,
    check_predictor,
    parse_setting,
    to_list,
)
from ratefit.postestimation.ratios import get_held_values
from ratefit.postestimation.subgroups import select_subgroup
from ratefit.results.distribution import Quantity
from ratefit.results.model import Model
from ratefit.results.result import Result


def resolve_levels(model: Model, column: str, values: Any = None, remedy: str = "") -> dict[Level, Any]:
    """Map two or more labels to values of `column`: the given ones, its levels, or its few distinct values.

    `remedy` ends the error for a continuous column.
    """
    check_predictor(model.encoder, column, with_groupings=True)
    levels = map_level_values(model, column) if column in model.predictor_summaries else {}
    if values is not None:
        levels = {value: levels.get(value, value) for value in to_list(values)}
    elif not levels:
        frame = model.require_frame(f"Listing the values of {column}")
        try:
            levels = {value: value for value in list_values(model, frame, column, None)}
        except RatefitError:
            raise RatefitError(f"{column} is continuous, so it has no levels. {remedy}".strip()) from None
    if len(levels) < 2:
        raise RatefitError(f"A comparison needs 2 or more distinct values of {column}, not {len(levels)}.")
    return levels


def compute_relative_log_rates(
    result: Result,
    settings: Sequence[Mapping[str, Any]],
    subgroup: Mapping[str, Any],
    group: str | None,
    purpose: str,
) -> list[Quantity] | None:
    """Return the log adjusted rate under each setting, plus a constant; None if `subgroup` has no rows.

    Where the ratios are the same for every row of the subgroup, one typical row replaces the average.
    """
    model, distribution, group = result.model, result.distribution, check_group(result.model.encoder, group)
    complete = [{**subgroup, **setting} for setting in settings]
    if set(complete[0]) <= set(model.spec.predictors) and is_proportional(model, complete):
        rows = (parse_setting(model.encoder, get_held_values(model, setting)) for setting in complete)
        designs = (build_prediction_design(model.encoder, row, None) for row in rows)
        rates = [distribution.sum_rates(design, np.ones(1)).take_log() for design in designs]
        if model.source is None or all(np.isfinite(rate.values).all() for rate in rates):
            return rates
    frame = select_subgroup(model, model.require_frame(purpose), subgroup)
    if subgroup and not frame.chunks.map_reduce(lambda chunk: chunk.row_count):
        return None
    return [rate.take_log() for rate in average_rates(model, distribution, frame, settings, group)]
