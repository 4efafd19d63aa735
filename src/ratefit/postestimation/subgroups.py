"""The fitted rows that have given levels of some columns."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ratefit.arrays import Array
from ratefit.data.columns import find_indexes
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame
from ratefit.postestimation.levels import find_band_breaks
from ratefit.postestimation.prediction_design import parse_setting
from ratefit.results.empty_groups import ReducedFrame
from ratefit.results.model import Model


def build_subgroup_mask(model: Model, subgroup: Mapping[str, Any]) -> Callable[[Chunk], Array]:
    """Return a function that marks the rows with these values, or in the same band as a banded one."""
    setting = parse_setting(model.encoder, subgroup)
    breaks = {name: find_band_breaks(model, name) for name in subgroup}

    def mark_rows(chunk: Chunk) -> Array:
        mask = np.ones(chunk.row_count, bool)
        for name, points in breaks.items() if chunk.row_count else ():
            if name in setting.factors:
                column = chunk.factors[name]
                mask &= find_indexes(column.levels, setting.factors[name].levels).take(column.codes) >= 0
            elif points:
                band = np.searchsorted(points, setting.numbers[name], "right")
                mask &= np.searchsorted(points, chunk.numbers[name], "right") == band
            else:
                mask &= chunk.numbers[name] == setting.numbers[name]
        return mask

    return mark_rows


def select_subgroup(model: Model, frame: ModelFrame, subgroup: Mapping[str, Any]) -> ModelFrame:
    """Restrict the chunks of `frame`. Its summary remains that of all rows."""
    if not subgroup:
        return frame
    mark_rows = build_subgroup_mask(model, subgroup)

    def select_rows(chunk: Chunk) -> Chunk:
        return chunk.select_rows(np.flatnonzero(mark_rows(chunk)))

    if isinstance(frame, ReducedFrame):
        frame = replace(frame, empty_group_chunks=frame.empty_group_chunks.map_partitions(select_rows))
    return replace(frame, chunks=frame.chunks.map_partitions(select_rows))
