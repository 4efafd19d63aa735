"""The effect of one predictor at each value of the columns that modify it."""

import math
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.data.labels import Level
from ratefit.errors import RatefitError
from ratefit.postestimation.blocks import Block, list_blocks
from ratefit.postestimation.levels import list_round_values, map_level_values
from ratefit.postestimation.overall_ratios import compute_log_contrasts
from ratefit.postestimation.ratios import list_modifiers
from ratefit.results.distribution import Interval
from ratefit.results.joint_test import UNDEFINED_TEST, JointTest
from ratefit.results.model import Model
from ratefit.results.result import Result

MAX_SUBGROUPS = 12
FOCUS_CACHE_KEY = "_focus_limits"
_MAX_MODIFIER_VALUES = 3  # of a continuous modifier


class SubgroupEffect(NamedTuple):
    subgroup: dict[str, Level]
    limits: Interval  # on the scale of the linear predictor, for each point of the block but the first


class FocusEffects(NamedTuple):
    block: Block
    effects: list[SubgroupEffect]
    subgroup_count: int  # `effects` has at most MAX_SUBGROUPS of them
    interaction_test: JointTest | None  # of every term in which the column meets a modifier


def compute_focus_effects(result: Result, column: str) -> FocusEffects:
    model = result.model
    block = next((b for b in list_blocks(model) if column in b.columns), Block(column, (), "curve"))
    if block.kind == "curve":
        points = list(map_level_values(model, column)) or list_round_values(model.predictor_summaries[column])
        block = replace(block, points=tuple(points))
    modifiers = [name for name in list_modifiers(model, column) if name not in block.columns]
    values = {name: _map_modifier_values(model, name) for name in modifiers}
    effects, saved = [], get_saved_limits(result, column)
    for labels, index in zip(product(*values.values()), range(MAX_SUBGROUPS), strict=False):
        subgroup = dict(zip(modifiers, labels, strict=True))
        at = {name: values[name][label] for name, label in subgroup.items()}
        limits = (
            compute_log_contrasts(result, block, at or None) if saved is None else Interval(*saved[index])
        )
        effects.append(SubgroupEffect(subgroup, limits))
    return FocusEffects(
        block, effects, math.prod(map(len, values.values())), _test_interaction(result, column)
    )


def get_saved_limits(result: Result, column: str) -> Array | None:
    """Return the limits that were saved for `column`, of shape (subgroup_count, 3, contrast_count)."""
    limits: Array | None = vars(result).get(FOCUS_CACHE_KEY, {}).get(column)
    return limits


def attach_saved_limits(result: Result, column: str, limits: Array) -> None:
    vars(result)[FOCUS_CACHE_KEY] = {column: limits}


def compute_limits_to_save(result: Result) -> Array | None:
    """Return the limits of the focus by subgroup, if they are overall ratios, which need the rows."""
    model, column = result.model, result.model.display.focus
    if column is None or model.family_type.has_log_linear_mean or not list_modifiers(model, column):
        return None
    try:
        return np.array([effect.limits for effect in compute_focus_effects(result, column).effects])
    except RatefitError:  # the rows are absent, or a round value is outside the domain of a transform
        return None


def _map_modifier_values(model: Model, column: str) -> dict[Level, Any]:
    return map_level_values(model, column) or {
        value: value
        for value in sorted(list_round_values(model.predictor_summaries[column], _MAX_MODIFIER_VALUES))
    }


def _test_interaction(result: Result, column: str) -> JointTest | None:
    model = result.model
    indexes = [
        index
        for term, columns in zip(model.design_spec.terms, model.term_columns, strict=False)
        if column in columns and len(columns) > 1 and len(term.parts) > 1
        for index in term.columns
    ]
    try:
        return result.test_restrictions(np.eye(len(result.coef))[indexes]) if indexes else None
    except RatefitError:
        return UNDEFINED_TEST
