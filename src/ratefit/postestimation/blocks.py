"""A model's predictors as blocks of comparisons, each against its first point."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ratefit.arguments import check_columns, check_finite
from ratefit.data.columns import Origin
from ratefit.data.frames import to_frame
from ratefit.data.labels import format_label
from ratefit.errors import RatefitError, suggest_name
from ratefit.formula.arithmetic import list_columns
from ratefit.formula.design_spec import Value
from ratefit.formula.screening import convert_frame
from ratefit.formula.variables import Variable
from ratefit.linalg.design import Design
from ratefit.postestimation.ratios import build_difference_design, get_held_values, subtract_first_row
from ratefit.results.distribution import PredictionDesign
from ratefit.results.model import Model


@dataclass(frozen=True)
class Block:
    """The lines of one variable, or of one column that enters through a curve or several variables."""

    name: str
    variables: tuple[Variable, ...]
    kind: str  # levels, slope or curve
    points: tuple[Any, ...] = ()  # the first is the reference
    unit: str = "unit"  # of a slope

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,) if self.kind == "curve" else self.variables[0].columns

    @property
    def labels(self) -> list[str]:
        if self.kind == "slope":
            step = self.points[1]
            return [f"per {self.unit}" if step == 1 else f"per {format_label(step)} {self.unit}s"]
        return [format_label(point) for point in self.points] or [""]


def list_blocks(model: Model) -> Iterator[Block]:
    variables, seen = model.spec.formula.variables, set()
    uses = [name for variable in variables for name in variable.columns]
    uses += [
        name for offset in model.spec.rate_offsets + model.spec.part_offsets for name in list_columns(offset)
    ]
    for variable, transforms in zip(variables, model.design_spec.transforms, strict=True):
        if variable.is_basis or any(uses.count(n) > 1 for n in variable.columns):
            for name in variable.columns:
                if name not in seen:
                    seen.add(name)
                    yield Block(name, tuple(v for v in variables if v.columns == (name,)), "curve")
        elif transforms.levels is not None:
            yield Block(variable.argument.typed, (variable,), "levels", tuple(transforms.levels))
        elif variable.column and model.predictor_summaries[variable.column].levels:
            yield Block(variable.name, (variable,), "levels", (0, 1))
        else:
            yield Block(variable.name, (variable,), "slope", (0, 1), model.get_unit_name(variable))


def select_blocks(
    blocks: list[Block],
    terms: str | Sequence[str] | None,
    increments: Mapping[str, float] | None,
    values: Mapping[str, Sequence[Any]] | None,
) -> list[Block]:
    def find_index(name: str, option: str, kinds: tuple[str, ...], description: str) -> int:
        indexes = {block.name: i for i, block in enumerate(blocks) if block.kind in kinds}
        typed = {v.typed: i for i in indexes.values() for v in blocks[i].variables}
        if name not in typed | indexes:
            raise RatefitError(
                f"{option}= names {description}, and {name!r} is not one. {suggest_name(str(name), indexes)}"
            )
        return (typed | indexes)[name]

    if not blocks:
        raise RatefitError("The model has no predictors to tabulate. rates() gives the overall rate.")
    if not all(isinstance(option, Mapping | None) for option in (increments, values)):
        raise RatefitError('Give mappings, as in increments={"bmi": 5} or values={"age": [40, 60, 80]}.')
    for name, step in (increments or {}).items():
        i = find_index(name, "increments", ("slope",), "numeric terms that are straight lines")
        blocks[i] = replace(blocks[i], points=(0, check_finite(f"The increment of {name}", step)))
    for name, listed in (values or {}).items():
        i = find_index(name, "values", ("curve",), "columns that enter through a spline or several terms")
        if np.ndim(listed) != 1 or len(listed) < 2:
            raise RatefitError(f"The values of {name} are a list of two or more, with the reference first.")
        blocks[i] = replace(blocks[i], points=tuple(listed))
    names = check_columns("terms", terms)
    all_kinds = ("levels", "slope", "curve")
    return [
        blocks[find_index(name, "terms", all_kinds, "the model's predictors")] for name in names
    ] or blocks


def build_contrasts(
    model: Model, block: Block, at: Mapping[str, Any] | None, predictor: int = 0
) -> PredictionDesign:
    """Build the change in one predictor from the first point to each later one."""
    if block.kind == "curve":
        reference, *others = block.points
        return build_difference_design(
            model, block.name, reference, others, get_held_values(model, at), predictor
        )
    return PredictionDesign(subtract_first_row(model, _build_block_design(model, block, at), predictor))


def _build_block_design(model: Model, block: Block, at: Mapping[str, Any] | None) -> Design:
    """Build a row for each of the block's points. Variables that do not modify it cancel, so are zero."""
    design_spec, point_count = model.design_spec, len(block.points)
    values: list[Value]
    if at is None:
        widths = {part.variable: part.column_count for term in design_spec.terms for part in term.parts}
        values = [
            [np.zeros(point_count)] * widths.get(i, 1)  # a variable of a random slope may be in no term
            if transform.levels is None
            else np.zeros(point_count, np.int16)
            for i, transform in enumerate(design_spec.transforms)
        ]
    else:
        frame = to_frame(
            {name: [value] * point_count for name, value in get_held_values(model, at).items()},
            model.spec.predictors,
        )
        values = design_spec.evaluate_variables(
            convert_frame(model.spec, frame, Origin(location=" of the setting"), design_spec.text_columns)
        )
    own = model.spec.formula.variables.index(block.variables[0])
    is_numeric = design_spec.transforms[own].levels is None
    values[own] = [np.array(block.points, float)] if is_numeric else np.arange(point_count, dtype=np.int16)
    return model.encoder.layout.build_design(values, point_count, np.zeros(len(design_spec.names)))
