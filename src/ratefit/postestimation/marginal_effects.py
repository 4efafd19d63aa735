"""Average marginal effects on the expected count."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from ratefit.arguments import check_columns
from ratefit.arrays import Array
from ratefit.data.labels import format_label
from ratefit.errors import RatefitError
from ratefit.formula.arithmetic import list_columns
from ratefit.formula.chunk import Chunk
from ratefit.formula.syntax import COMPARISONS, Node
from ratefit.postestimation.averages import average_rates
from ratefit.postestimation.levels import map_level_values
from ratefit.postestimation.prediction_checks import count_nans, warn_nan_predictions
from ratefit.postestimation.prediction_design import build_prediction_design, check_group, check_predictor
from ratefit.results.distribution import Quantity, combine_quantities, stack_intervals
from ratefit.results.empty_groups import compute_weighted_exposure, get_empty_group_chunks
from ratefit.results.model import Model
from ratefit.results.result import Result

# A central difference errs by step² from curvature and eps / step from rounding, which balance at eps^(1/3).
_RELATIVE_STEP = 1e-5
_MIN_SCALE = 1e-7  # of the column's range; a smaller one would lose the derivative to rounding


def estimate_marginal_effects(
    result: Result, columns: str | Sequence[str] | None, group: str | None
) -> pl.DataFrame:
    model, group = result.model, check_group(result.model.encoder, group)
    used = set().union(*model.term_columns)
    defaults = [
        name for name in model.spec.predictors if name in used or name not in model.spec.exposure_columns
    ]
    if not (columns := check_columns("columns", columns) or defaults):
        raise RatefitError("The model has no predictors, so it has no marginal effects.")
    for column in columns:
        check_predictor(model.encoder, column)
    effects = [effect for column in columns for effect in _generate_effects(result, column, group)]
    terms, changes, quantities = zip(*effects, strict=True)
    limits = stack_intervals([result.distribution.compute_interval(q, result.level) for q in quantities])
    warn_nan_predictions(count_nans(limits.estimate))
    p = [result.test_quantities([quantity]).p for quantity in quantities]
    return pl.DataFrame({"term": terms, **limits._asdict(), "p": p, "change": changes})


def _generate_effects(result: Result, column: str, group: str | None) -> Iterator[tuple[str, str, Quantity]]:
    """Yield the term, the kind of change and the mean change in the expected count."""
    model, frame = result.model, result.model.require_frame("A marginal effect")
    spec, distribution, encoder = model.spec, result.distribution, model.encoder

    def sum_sizes(chunk: Chunk) -> Array:
        weight = chunk.numbers[spec.weights].sum() if spec.weights and chunk.row_count else chunk.row_count
        return np.array([weight, compute_weighted_exposure(spec, chunk).sum()])

    sources = filter(None, (frame.chunks, get_empty_group_chunks(frame)))
    total_weight, total_exposure = np.sum([chunks.map_reduce(sum_sizes) for chunks in sources], axis=0)
    if levels := map_level_values(model, column):
        if column in spec.exposure_columns:
            raise RatefitError(f"{column} is also the exposure, so its levels have no marginal effect.")
        settings = [{column: value} for value in levels.values()]
        first, *others = average_rates(model, distribution, frame, settings, group)
        reference, *labels = map(format_label, levels)
        scale, is_indicator = total_exposure / total_weight, column in result.coef
        for label, rate in zip(labels, others, strict=True):
            term = column if is_indicator else f"{column}[{label}]"
            yield term, f"{label} against {reference}", combine_quantities((scale, -scale), (rate, first))
        return
    compute_steps = _build_step_function(model, column)

    def sum_derivatives(chunk: Chunk) -> Quantity | None:
        if not chunk.row_count:
            return None
        values = chunk.numbers[column]
        upper, lower = values + compute_steps(values), values - compute_steps(values)
        sums = []
        for shifted_values in (upper, lower):
            shifted = replace(chunk, numbers=chunk.numbers | {column: shifted_values})
            weights = compute_weighted_exposure(spec, shifted) / ((upper - lower) * total_weight)
            sums.append(distribution.sum_rates(build_prediction_design(encoder, shifted, group), weights))
        return sums[0].subtract_quantity(sums[1])

    try:
        derivative = frame.chunks.map_reduce(sum_derivatives)
    except (
        RatefitError
    ) as error:  # the fitted values were valid, so the shifted ones left a transform's domain
        raise RatefitError(
            f"The rate has no derivative in {column} at some rows: next to them, {error}"
        ) from None
    assert derivative is not None
    yield column, "derivative", derivative


def _build_step_function(model: Model, column: str) -> Callable[[Array], Array]:
    """Return the half-width of each row's central difference, or raise if the rate jumps in `column`."""
    variables = [variable for variable in model.spec.formula.variables if column in variable.columns]
    for variable in variables:
        if variable.function in ("bands", "factor") or _has_comparison(variable.argument, column):
            raise RatefitError(
                f"{variable.typed} may jump as {column} changes, so it has no derivative. Use contrast() at "
                "two values, or write a change of slope with pmax()."
            )
    extent = model.predictor_summaries[column]
    assert extent.low is not None and extent.high is not None
    span = extent.high - extent.low or abs(extent.high)
    # A logarithm or a root curves on the scale of the value itself, and is undefined below zero.
    is_transformed = model.spec.rate_offsets or any(v.argument.kind != "name" for v in variables)
    return partial(_compute_steps, span, _MIN_SCALE * span if extent.low > 0 and is_transformed else span)


def _compute_steps(max_scale: float, min_scale: float, values: Array) -> Array:
    return _RELATIVE_STEP * values.clip(min_scale, max_scale)


def _has_comparison(node: Node, column: str) -> bool:
    if node.is_chain(*COMPARISONS, "&", "|") and column in list_columns(node):
        return True
    return any(_has_comparison(child, column) for child in node.children)
