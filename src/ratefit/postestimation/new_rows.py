"""Other rows than the fitted ones, for the estimands that sum over them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.columns import Origin, to_factor
from ratefit.data.partitions import InMemoryPartitions
from ratefit.data.sources import is_dask, read_source_batches, read_whole_frame, split_frames
from ratefit.errors import RatefitError
from ratefit.formula.arithmetic import list_columns
from ratefit.formula.chunk import Chunk
from ratefit.formula.screening import convert_frame, find_missing, with_groupings
from ratefit.postestimation.prediction_checks import count_extrapolations, warn_extrapolations
from ratefit.postestimation.prediction_design import check_group, get_stated_group
from ratefit.postestimation.predictions import get_exposure
from ratefit.results.empty_groups import compute_weighted_exposure
from ratefit.results.model import Model


@dataclass(frozen=True)
class NewRows:
    chunks: InMemoryPartitions[Chunk]
    exposure: float  # weighted
    incomplete_count: int = 0  # of rows that were left out


def read_new_rows(
    model: Model,
    new: Any,
    group: str | None,
    *,
    with_outcome: bool = False,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    supplied: Collection[str] = (),
    drop_incomplete: bool = False,
) -> NewRows:
    """Read the model's columns, `required` and any of `optional`, except those that a setting `supplied`.

    A row has weight 1 if `new` lacks the model's weights. A missing value is refused unless
    `drop_incomplete`, since a total without some of its rows would be wrong.
    """
    if is_dask(new):
        raise RatefitError("New rows are summed in memory. Pass a path, or collect the Dask frame first.")
    spec, group = model.spec, get_stated_group(group)
    groupings = spec.grouping_columns if spec.formula.absorbed or group == "known" else ()
    needed = [name for name in (*spec.predictors, *groupings) if name not in supplied]
    needed += [*spec.exposure_columns, *required, *list_columns(spec.formula.response) * with_outcome]
    optional = [*optional, *(spec.grouping_columns if group is None else ()), *filter(None, [spec.weights])]
    needed, text = list(dict.fromkeys(needed)), model.design_spec.string_level_columns
    batches = (
        read_source_batches(new, needed, optional, spec.labels, text) if needed else [read_whole_frame(new)]
    )
    chunks, row_count = list[Chunk](), 0
    for frame, origin in split_frames(batches):
        names = [name for name in frame.columns if name in needed or name in optional]
        chunks += _convert_rows(model, frame, names, origin, drop_incomplete)
        row_count += frame.height
    exposure = sum(float(compute_weighted_exposure(spec, chunk).sum()) for chunk in chunks)
    if not exposure:
        raise RatefitError("There is no complete new row with a positive exposure and weight.")
    counts = [count_extrapolations(model, chunk) for chunk in chunks]
    warn_extrapolations(model, sum(counts[1:], counts[0]))
    return NewRows(InMemoryPartitions(chunks), exposure, row_count - sum(c.row_count for c in chunks))


def _convert_rows(
    model: Model, frame: pl.DataFrame, names: list[str], origin: Origin, drop_incomplete: bool
) -> Iterator[Chunk]:
    spec = model.spec
    modelled = [name for name in names if name in spec.columns]
    columns = frame[modelled] if modelled else pl.DataFrame(height=frame.height)
    chunk = convert_frame(spec, columns, origin, model.design_spec.text_columns)
    chunk.factors.update({name: to_factor(frame[name]) for name in names if name not in modelled})
    missing = find_missing(chunk)
    for name, is_missing in () if drop_incomplete else missing.items():
        chunk.reject_rows(is_missing, f"Column {name!r} is missing", "Fill it in, or remove those rows.")
    if missing:
        chunk = chunk.select_rows(np.flatnonzero(~np.logical_or.reduce(list(missing.values()))))
    if spec.weights is not None:
        chunk = replace(chunk, numbers={spec.weights: np.ones(chunk.row_count)} | chunk.numbers)
        problem = f"The weights {spec.weights!r} are negative"
        chunk.reject_rows(chunk.numbers[spec.weights] < 0, problem, "Correct or remove them.")
    if chunk.row_count:
        get_exposure(model, chunk)  # refuses a negative one
        yield with_groupings(spec, chunk)


def allow_new_levels(model: Model, group: str | None) -> str | None:
    """Check `group`, and average over the random effects of new groups and times, as held-out rows need."""
    return check_group(model.encoder, group, "average" if model.spec.formula.random else "error")


def get_weights(model: Model, chunk: Chunk) -> Array:
    return np.ones(chunk.row_count) if model.spec.weights is None else chunk.numbers[model.spec.weights]


def compute_outcome(model: Model, chunk: Chunk) -> Array:
    response = model.spec.formula.response
    events = chunk.evaluate_node(response)
    chunk.reject_rows(events < 0, f"The count {response.typed!r} is negative", "Correct those values.")
    return events
