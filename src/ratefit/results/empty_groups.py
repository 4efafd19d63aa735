"""Rows of absorbed groups without events. They are not fitted, but their exposure counts at rate zero."""

from dataclasses import dataclass, fields
from functools import partial

import numpy as np

from ratefit.arrays import Array
from ratefit.data.columns import find_indexes
from ratefit.data.partitions import Partitions
from ratefit.formula.chunk import Chunk
from ratefit.formula.design_spec import DesignSpec, find_level_codes
from ratefit.formula.model_frame import ModelFrame, drop_empty_groups
from ratefit.formula.model_spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class ReducedFrame(ModelFrame):
    empty_group_chunks: Partitions[Chunk]


def split_empty_groups(frame: ModelFrame) -> ModelFrame:
    """Apply `drop_empty_groups`, and retain the dropped rows for `get_empty_group_chunks`."""
    reduced = drop_empty_groups(frame)
    if reduced is frame:
        return frame
    levels = {grouping.name: reduced.levels[grouping.name] for grouping in frame.spec.formula.absorbed}

    def select_empty_rows(chunk: Chunk) -> Chunk:
        is_empty = [
            find_indexes(chunk.factors[name].levels, fitted).take(chunk.factors[name].codes) < 0
            for name, fitted in levels.items()
        ]
        return chunk.select_rows(np.flatnonzero(np.logical_or.reduce(is_empty)))

    return ReducedFrame(
        **{field.name: getattr(reduced, field.name) for field in fields(reduced)},
        empty_group_chunks=frame.chunks.map_partitions(select_empty_rows),
    )


def get_empty_group_chunks(frame: ModelFrame) -> Partitions[Chunk] | None:
    return frame.empty_group_chunks if isinstance(frame, ReducedFrame) else None


def compute_weighted_exposure(spec: ModelSpec, chunk: Chunk) -> Array:
    exposure = chunk.compute_exposure(spec) if chunk.row_count else None
    weights = np.ones(chunk.row_count) if spec.weights is None else chunk.numbers[spec.weights]
    return weights if exposure is None else weights * exposure


def sum_empty_group_exposure(frame: ModelFrame) -> float:
    chunks, compute = get_empty_group_chunks(frame), partial(compute_weighted_exposure, frame.spec)
    return 0.0 if chunks is None else chunks.map_reduce(lambda chunk: float(compute(chunk).sum()))


def list_level_codes(design_spec: DesignSpec, chunk: Chunk) -> list[Array]:
    """Return each row's fitted level, or -1, for every factor and then every grouping."""
    formula = design_spec.spec.formula
    factors = [
        find_level_codes(variable, transform.points, transform.levels, chunk)
        for variable, transform in zip(formula.variables, design_spec.transforms, strict=True)
        if transform.levels is not None
    ]
    return factors + [
        find_indexes(chunk.factors[grouping.name].levels, levels).take(chunk.factors[grouping.name].codes)
        for grouping, levels in zip(formula.groupings, design_spec.groups, strict=True)
    ]
