"""Observed events against one column: its axis, and a sample of the rows."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.labels import Level, sort_naturally
from ratefit.errors import RatefitError
from ratefit.formula.chunk import Chunk
from ratefit.formula.design_spec import compute_level_codes, learn_variable
from ratefit.formula.model_frame import ModelFrame, build_model_frame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.syntax import Node
from ratefit.formula.terms import Formula
from ratefit.formula.variables import Variable
from ratefit.postestimation.row_sampling import choose_rows

_MAX_LEVELS = 200


def _make_variable(name: str, function: str = "") -> Variable:
    return Variable(function, Node("name", name), name, (name,))


def order_levels(levels: Sequence[Level], variables: Iterable[Variable]) -> list[Level]:
    """A reference chosen with ref= goes back among levels that are in their natural order, as ages are."""
    if any(variable.reference is not None for variable in variables):
        ordered = sort_naturally(levels)
        if [level for level in ordered if level != levels[0]] == list(levels[1:]):
            return ordered
    return list(levels)


class Axis(NamedTuple):
    """A column as numbers, or as indexes among its `levels`."""

    name: str
    levels: pl.Series | None

    @staticmethod
    def from_frame(frame: ModelFrame, name: str, as_levels: bool) -> Axis:
        if not as_levels:
            return Axis(name, None)
        levels = learn_variable(_make_variable(name, "factor"), frame).levels
        if levels is None or len(levels) > _MAX_LEVELS:
            raise RatefitError(f"{name} has too many values to show each. Group them into fewer first.")
        return Axis(name, levels)

    def get_values(self, chunk: Chunk) -> Array:
        if self.levels is None:
            return chunk.numbers[self.name]
        return compute_level_codes(_make_variable(self.name, "factor"), (), self.levels, chunk)


class Observed(NamedTuple):
    x: Array
    group: Array
    events: Array
    exposure: Array
    weight: Array


def build_observed_frame(data: Any, events: str, exposure: str | None, x: str, by: str | None) -> ModelFrame:
    variables = (_make_variable(x), *([_make_variable(by, "factor")] if by is not None else []))
    terms = tuple((i,) for i in range(len(variables)))
    return build_model_frame(
        ModelSpec(Formula("", Node("name", events), variables, terms, True), exposure), data
    )


def is_continuous(frame: ModelFrame, name: str) -> bool:
    """Return whether the column is numeric, with values other than 0 and 1."""

    def has_non_binary_values(chunk: Chunk) -> bool | None:
        return True if name in chunk.numbers and not np.isin(chunk.numbers[name], (0, 1)).all() else None

    is_numeric = name in frame.spec.numeric or name in frame.summary.numeric
    return is_numeric and bool(frame.chunks.find_first(has_non_binary_values))


def get_amounts(spec: ModelSpec, chunk: Chunk) -> tuple[Array, Array, Array]:
    """Each row's events, exposure and weight."""
    exposure, ones = chunk.compute_exposure(spec), np.ones(chunk.row_count)
    weight = ones if spec.weights is None else chunk.numbers[spec.weights]
    return chunk.evaluate_node(spec.formula.response), ones if exposure is None else exposure, weight


def extract_rows(spec: ModelSpec, x: Axis, by: Axis | None, chunk: Chunk) -> Observed:
    group = np.zeros(chunk.row_count, np.intp) if by is None else by.get_values(chunk).astype(np.intp)
    return Observed(x.get_values(chunk), group, *get_amounts(spec, chunk))


def sample_rows(frame: ModelFrame, x: Axis, by: Axis | None) -> Observed:
    spec, total = frame.spec, frame.summary.row_count

    def sample_chunk(chunk: Chunk) -> list[Observed]:
        sample = chunk.select_rows(choose_rows(chunk.row_count, chunk.origin, total))
        return [extract_rows(spec, x, by, sample)] if sample.row_count else []

    return Observed(*map(np.concatenate, zip(*frame.chunks.map_reduce(sample_chunk), strict=True)))
