"""Rates averaged over the fitted rows or others, as if every row had some setting."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from ratefit.arguments import check_columns
from ratefit.data.frames import prepend_labels
from ratefit.data.partitions import add_results
from ratefit.errors import RatefitError
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame
from ratefit.formula.screening import buffer_levels
from ratefit.postestimation.new_rows import NewRows, read_new_rows
from ratefit.postestimation.prediction_checks import (
    count_extrapolations,
    count_nans,
    warn_extrapolations,
    warn_nan_predictions,
)
from ratefit.postestimation.prediction_design import (
    build_prediction_design,
    check_group,
    check_predictor,
    label_groups,
    parse_setting,
    to_list,
    with_setting,
)
from ratefit.results.distribution import ParameterDistribution, Quantity, stack_intervals
from ratefit.results.empty_groups import (
    compute_weighted_exposure,
    get_empty_group_chunks,
    list_level_codes,
    sum_empty_group_exposure,
)
from ratefit.results.model import Model

MAX_SETTINGS = 2_000
_MAX_VALUES = 30  # of a numeric column, to be tabulated without a list of values

By = str | Sequence[str] | Mapping[str, Sequence[Any]]


def select_population(
    model: Model, purpose: str, data: Any, settings: Sequence[Mapping[str, Any]], group: str | None
) -> ModelFrame | NewRows:
    """Return the fitted rows, or those of `data`, which may lack the columns that every setting has."""
    if data is None:
        return model.require_frame(purpose)
    for setting in settings:
        parse_setting(model.encoder, setting)
    supplied = set.intersection(*map(set, settings))
    return read_new_rows(model, data, check_group(model.encoder, group), supplied=supplied)


def get_total_exposure(model: Model, frame: ModelFrame | NewRows) -> float:
    if isinstance(frame, NewRows):
        return frame.exposure
    return model.totals.exposure + sum_empty_group_exposure(frame)


def average_rates(
    model: Model,
    distribution: ParameterDistribution,
    frame: ModelFrame | NewRows,
    settings: Sequence[Mapping[str, Any]],
    group: str | None,
) -> list[Quantity]:
    """Compute the exposure-weighted mean rate under each setting, over fitted rows and empty groups."""
    encoder, spec = model.encoder, model.spec
    parsed, group = [parse_setting(encoder, values) for values in settings], check_group(encoder, group)
    total_exposure = get_total_exposure(model, frame)
    warn_extrapolations(model, sum((count_extrapolations(model, s) for s in parsed), Counter()))

    def sum_chunk(selected: list[Chunk], chunk: Chunk) -> tuple[Quantity, ...] | None:
        if not chunk.row_count:
            return None
        shares = compute_weighted_exposure(spec, chunk) / total_exposure
        designs = (build_prediction_design(encoder, with_setting(encoder, chunk, s), group) for s in selected)
        return tuple(distribution.sum_rates(design, shares) for design in designs)

    def sum_empty_groups(selected: list[Chunk], chunk: Chunk) -> tuple[Quantity | None, ...] | None:
        """The rate is zero unless the setting replaces every level that has no events."""
        if not chunk.row_count:
            return None
        sums: list[Quantity | None] = []
        for setting in selected:
            codes = list_level_codes(encoder.design_spec, with_setting(encoder, chunk, setting))
            is_estimable = (np.reshape(codes, (-1, chunk.row_count)) >= 0).all(axis=0)
            sums += sum_chunk([setting], chunk.select_rows(np.flatnonzero(is_estimable))) or [None]
        return tuple(sums)

    def sum_rows(selected: list[Chunk]) -> list[Quantity]:
        sums = frame.chunks.map_reduce(partial(sum_chunk, selected))
        if isinstance(frame, ModelFrame) and (chunks := get_empty_group_chunks(frame)) is not None:
            sums = add_results(sums, chunks.map_reduce(partial(sum_empty_groups, selected)))
        return list(sums or ())

    def evaluate_first_row(chunk: Chunk) -> tuple[Quantity, ...] | None:
        return sum_chunk(parsed, chunk.select_rows(np.arange(min(chunk.row_count, 1))))

    if len(parsed) > 1 and is_proportional(model, settings):
        row_rates = frame.chunks.find_first(evaluate_first_row) or ()
        if all(((rate.values > 0) & (rate.values < np.inf)).all() for rate in row_rates):
            log_scale = sum_rows(parsed[:1])[0].take_log().subtract_quantity(row_rates[0].take_log())
            return [add_results(log_scale, rate.take_log()).take_exp() for rate in row_rates]
    return sum_rows(parsed)


def is_proportional(model: Model, settings: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a change of setting multiplies every row's rate alike, so that one sum is enough."""
    spec, fixed = model.spec, set(settings[0])
    if (
        not model.family_type.has_log_linear_mean
        or model.is_linear
        or spec.rate_offsets
        or any(set(other) != fixed for other in settings)
    ):
        return False
    together = [*model.term_columns, *model.grouping_term_columns]
    return all(columns <= fixed or not columns & fixed for columns in together)


def compute_adjusted_rates(
    model: Model,
    distribution: ParameterDistribution,
    by: By,
    per: float,
    group: str | None,
    level: float,
    data: Any = None,
) -> pl.DataFrame:
    given = by if isinstance(by, Mapping) else dict.fromkeys(check_columns("by", by))
    values = {name: list_values(model, None, name, listed) for name, listed in given.items()}
    if not 0 < np.prod([float(len(listed)) for listed in values.values()]) <= MAX_SETTINGS:
        raise RatefitError(f"by= must give from 1 to {MAX_SETTINGS:,} combinations of values.")
    settings = [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
    frame = select_population(model, "An adjusted rate", data, settings, group)
    intervals = [
        distribution.compute_interval(rate, level)
        if model.is_linear
        else distribution.compute_interval(rate.take_log(), level).exponentiate_limits()
        for rate in average_rates(model, distribution, frame, settings, group)
    ]
    labels = {name: [chosen[name] for chosen in settings] for name in values}
    rates = stack_intervals(intervals)
    warn_nan_predictions(count_nans(rates.estimate))
    return _label_groups(
        model, prepend_labels(labels, rates.multiply_limits(per).to_frame()), frame, settings, group
    )


def compute_contrast(
    model: Model,
    distribution: ParameterDistribution,
    a: Mapping[str, Any],
    b: Mapping[str, Any],
    per: float,
    group: str | None,
    level: float,
    data: Any = None,
) -> pl.DataFrame:
    frame = select_population(model, "A contrast", data, [a, b], group)
    first, second = average_rates(model, distribution, frame, [a, b], group)
    ratio = distribution.compute_interval(
        first.take_log().subtract_quantity(second.take_log()), level
    ).exponentiate_limits()
    difference = distribution.compute_interval(first.subtract_quantity(second), level).multiply_limits(per)
    warn_nan_predictions(count_nans(difference.estimate))
    table = prepend_labels(
        {"measure": ["ratio", "difference"]}, stack_intervals([ratio, difference]).to_frame()
    )
    return _label_groups(model, table, frame, [a, b], group)


def _label_groups(
    model: Model,
    table: pl.DataFrame,
    frame: ModelFrame | NewRows,
    settings: Sequence[Mapping[str, Any]],
    group: str | None,
) -> pl.DataFrame:
    columns = frame.chunks.parts[0].factors if isinstance(frame, NewRows) else model.spec.grouping_columns
    return label_groups(model.encoder, table, group, {*columns, *settings[0]})


def list_values(model: Model, frame: ModelFrame | None, name: str, listed: Sequence[Any] | None) -> list[Any]:
    """Without `frame`, the fitted rows are used if the result does not hold the values."""
    check_predictor(model.encoder, name, with_groupings=True)
    if listed is not None:
        return to_list(listed)
    extent = model.predictor_summaries.get(name)
    if extent is not None and extent.levels:
        return list(extent.levels)
    frame = frame or model.require_frame(f"The list of the values of {name}")
    if extent is None:
        return frame.levels[name].sort().to_list()
    distinct = frame.chunks.map_reduce(
        lambda chunk: buffer_levels(pl.Series(chunk.numbers[name]).unique().head(_MAX_VALUES + 1))
    ).concatenate_pieces()
    if len(distinct) > _MAX_VALUES:
        raise RatefitError(
            f"{name} has more than {_MAX_VALUES} values. List the values, as in "
            f'by={{"{name}": [{extent.low:.3g}, {extent.high:.3g}]}}.'
        )
    return [int(v) for v in distinct.sort()] if (distinct % 1 == 0).all() else distinct.sort().to_list()
