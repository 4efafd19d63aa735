"""Ratios of overall rates, by standardisation, for a family whose mean is not log-linear.

Each is the mean rate of the fitted rows with one variable changed, over that with it at the reference.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ratefit.data.labels import format_label
from ratefit.errors import RatefitError
from ratefit.formula.chunk import Chunk
from ratefit.formula.design_spec import Value
from ratefit.postestimation.prediction_design import build_prediction_design, parse_setting, with_setting
from ratefit.postestimation.ratios import reject_linear
from ratefit.results.distribution import Interval, Quantity, stack_intervals
from ratefit.results.empty_groups import compute_weighted_exposure
from ratefit.results.fit.result import FitResult
from ratefit.results.result import Result
lazy from ratefit.postestimation.blocks import (
    Block,
    build_contrasts,
    list_blocks,
    select_blocks,
)
lazy from ratefit.postestimation.levels import list_round_values

MAX_DEFAULT_LEVELS = 50  # of a variable in the summary, since each level costs a pass over the rows
SCHEMA = {"variable": pl.String, "term": pl.String, "comparison": pl.String} | dict.fromkeys(
    (*Interval._fields, "p"), pl.Float64
)
_ROUNDING_ERROR = 1e-11  # of the difference between the logarithms of two sums over rows
CACHE_KEY = "_overall_ratios"


def standardize_contrasts(
    result: Result, block: Block, at: Mapping[str, Any] | None = None
) -> list[Quantity]:
    """Compute the log ratio of each later point to the first. A slope's points are added to each row."""
    model, distribution, encoder = result.model, result.distribution, result.model.encoder
    frame, fixed = model.require_frame("An overall ratio"), parse_setting(encoder, at or {})
    kind, points, spec = block.kind, block.points, model.spec
    settings = [parse_setting(encoder, {block.name: point}) for point in points] if kind == "curve" else []
    index = None if settings else spec.formula.variables.index(block.variables[0])

    def change_values(own: Value, point_index: int) -> Value:
        if not isinstance(own, list):
            return np.full_like(own, point_index)
        return [own[0] * (kind == "slope") + points[point_index]]

    def sum_chunk(chunk: Chunk) -> tuple[Quantity, ...] | None:
        if not chunk.row_count:
            return None
        weights, chunk = compute_weighted_exposure(spec, chunk), with_setting(encoder, chunk, fixed)
        if index is None:
            designs = (
                build_prediction_design(encoder, with_setting(encoder, chunk, s), None) for s in settings
            )
            return tuple(distribution.sum_rates(design, weights) for design in designs)
        base, values = (
            build_prediction_design(encoder, chunk, None),
            encoder.design_spec.evaluate_variables(chunk),
        )
        sums = []
        for point_index in range(len(points)):
            changed = [*values[:index], change_values(values[index], point_index), *values[index + 1 :]]
            design = encoder.layout.build_design(changed, chunk.row_count, encoder.centre)
            sums.append(distribution.sum_rates(replace(base, design=design), weights))
        return tuple(sums)

    reference, *others = (total.take_log() for total in frame.chunks.map_reduce(sum_chunk) or ())
    return [other.subtract_quantity(reference) for other in others]


def _compute_limits(result: Result, log_ratio: Quantity) -> Interval:
    """A variable that acts only through a part that has vanished has a ratio of 1, but not a certain one."""
    estimate, lower, upper = result.distribution.compute_interval(log_ratio, result.level)
    is_degenerate = (upper - lower < _ROUNDING_ERROR) & (np.abs(estimate) < _ROUNDING_ERROR)
    return Interval(estimate, *(np.where(is_degenerate, np.nan, limit) for limit in (lower, upper)))


def compute_log_contrasts(result: Result, block: Block, at: Mapping[str, Any] | None) -> Interval:
    """Compare each later point of `block` with the first, on the scale of the link."""
    if result.model.family_type.has_log_linear_mean:
        return compute_part_contrasts(result, block, at, 0)
    return stack_intervals([_compute_limits(result, q) for q in standardize_contrasts(result, block, at)])


def compare_with_reference(result: Result, block: Block, at: Mapping[str, Any] | None) -> Interval:
    """Compare each later point with the first, as a ratio, or as a difference in a linear model."""
    interval = compute_log_contrasts(result, block, at)
    return interval if result.model.is_linear else interval.exponentiate_limits()


def compute_part_contrasts(
    result: Result, block: Block, at: Mapping[str, Any] | None, predictor: int
) -> Interval:
    """Compare each later point with the first, within one predictor."""
    points = build_contrasts(result.model, block, at, predictor)
    return result.distribution.predict_linear(points, result.level)


def compute_overall_ratios(
    result: Result,
    terms: str | Sequence[str] | None,
    increments: Mapping[str, float] | None,
    values: Mapping[str, Sequence[Any]] | None,
) -> pl.DataFrame:
    reject_linear(result.model)
    is_default = terms is None and increments is None and values is None
    if is_default and (table := get_default_ratios(result)) is not None:
        return table.clone()
    blocks = select_blocks(list_mean_blocks(result), terms, increments, values)
    return tabulate_overall_ratios(result, blocks)


def tabulate_overall_ratios(result: Result, blocks: Sequence[Block]) -> pl.DataFrame:
    rows = []
    for block in blocks:
        block = _fill_points(result, block)
        for (term, comparison), quantity in zip(
            _list_labels(block), standardize_contrasts(result, block), strict=True
        ):
            limits = _compute_limits(result, quantity).exponentiate_limits()
            is_tested = isinstance(result, FitResult) and np.isfinite(limits).all()
            p = result.test_quantities([quantity]).p if is_tested else np.nan
            rows.append((block.name, term, comparison, *(float(column[0]) for column in limits), p))
    return pl.DataFrame(rows, SCHEMA, orient="row")


def _fill_points(result: Result, block: Block) -> Block:
    if block.points:
        return block
    extent = result.model.predictor_summaries[block.name]
    return replace(block, points=extent.levels or list_round_values(extent))


def _list_labels(block: Block) -> list[tuple[str, str]]:
    """Name each contrast as its coefficient would be named, and in words."""
    name, (reference, *others) = block.name, map(format_label, block.points)
    if block.kind == "slope":
        return [
            (name, f"each {block.unit} of {name}")
            if others == ["1"]
            else (f"{name} (per {others[0]})", f"each {others[0]} {block.unit}s of {name}")
        ]
    if block.kind == "curve":
        return [
            (f"{name}[{label} vs {reference}]", f"{name} {label} against {reference}") for label in others
        ]
    own, is_binary = block.variables[0].name, not block.variables[0].function and block.points == (0, 1)
    return [
        (own if is_binary else f"{own}[{label}]", f"{name} {label} against {reference}") for label in others
    ]


def get_default_ratios(result: Result) -> pl.DataFrame | None:
    """Return the summary's table, which is saved with the result. It is None if it needs absent rows."""
    model = result.model
    if CACHE_KEY not in vars(result) and model.source and not model.family_type.has_log_linear_mean:
        tables = [pl.DataFrame(schema=SCHEMA)]
        for block in list_mean_blocks(result):
            with suppress(RatefitError):  # a round value may be outside the domain of a transform
                tables += (
                    [tabulate_overall_ratios(result, [block])]
                    if len(block.points) <= MAX_DEFAULT_LEVELS
                    else []
                )
        attach_default_ratios(result, pl.concat(tables))
    table: pl.DataFrame | None = vars(result).get(CACHE_KEY)
    return table


def attach_default_ratios(result: Result, table: pl.DataFrame) -> None:
    vars(result)[CACHE_KEY] = table


def list_mean_blocks(result: Result) -> list[Block]:
    """List the blocks that can change the mean, which the dispersion does unless the counts are truncated."""
    model = result.model
    counted = model.family_type.mean_predictor_count
    used = {
        name
        for term, names in zip(model.design_spec.terms, model.term_columns, strict=True)
        if term.predictor < counted
        for name in names
    }
    return [block for block in list_blocks(model) if used.intersection(block.columns)]
