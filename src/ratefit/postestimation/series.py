"""Observed, fitted and counterfactual events at each time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.covariance.time_index import build_time_index
from ratefit.formula.chunk import Chunk
from ratefit.postestimation.new_rows import compute_outcome, get_weights
from ratefit.postestimation.prediction_design import build_prediction_design, parse_setting, with_setting
from ratefit.postestimation.predictions import predict_rates
from ratefit.results.distribution import Interval, Quantity, combine_quantities, stack_intervals
from ratefit.results.empty_groups import compute_weighted_exposure
from ratefit.results.result import Result


def tabulate_series(
    result: Result, chunks: list[Chunk], time: str, setting: Mapping[str, Any], group: str | None
) -> pl.DataFrame:
    """Sum the rows of each time: `time, observed, exposure`, and the expected events under `setting`."""
    model, index = result.model, build_time_index(chunks, time)
    exposures = [compute_weighted_exposure(model.spec, chunk) for chunk in chunks]
    events = np.concatenate([compute_outcome(model, chunk) * get_weights(model, chunk) for chunk in chunks])
    parsed = parse_setting(model.encoder, setting)
    designs = [
        build_prediction_design(model.encoder, with_setting(model.encoder, chunk, parsed), group)
        for chunk in chunks
    ]
    if len(index.times) == len(events):
        rates = stack_intervals([predict_rates(model, result.distribution, d, result.level) for d in designs])
        order = np.argsort(index.time_codes)
        totals = Interval(*(column[order] for column in rates.multiply_limits(np.concatenate(exposures))))
    else:
        sums: list[list[Quantity]] = [[] for _ in index.times]
        for chunk, design, exposure in zip(chunks, designs, exposures, strict=True):
            for code, rows in _group_rows(np.searchsorted(index.times, chunk.numbers[time])):
                sums[code].append(result.distribution.sum_rates(design.select_rows(rows), exposure[rows]))
        totals = stack_intervals([_compute_limits(result, quantities) for quantities in sums])
    observed, exposure = index.sum_by_cell(np.array([events, np.concatenate(exposures)]))[:, 0].T
    return pl.DataFrame({"time": index.times, "observed": observed, "exposure": exposure} | totals._asdict())


def _group_rows(codes: Array) -> list[tuple[int, Array]]:
    order = np.argsort(codes, kind="stable")
    values, starts = np.unique(codes[order], return_index=True)
    return list(zip(values.tolist(), np.split(order, starts[1:]), strict=True))


def _compute_limits(result: Result, quantities: list[Quantity]) -> Interval:
    total = combine_quantities([1.0] * len(quantities), quantities)
    if result.model.is_linear:
        return result.distribution.compute_interval(total, result.level)
    return result.distribution.compute_interval(total.take_log(), result.level).exponentiate_limits()
