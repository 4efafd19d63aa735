"""The options that choose what a summary leads with, and the unit of its rates."""

from typing import NamedTuple

from ratefit.arguments import check_column, check_positive
from ratefit.errors import RatefitError, suggest_name
from ratefit.formula.model_spec import ModelSpec


class DisplayOptions(NamedTuple):
    focus: str | None = None  # a predictor column
    per: float | None = None  # None lets each output choose its unit of exposure


def build_display_options(spec: ModelSpec, focus: str | None, per: float | None) -> DisplayOptions:
    """Check `focus` and `per`. A variable of one column, such as log(dose), resolves to that column."""
    if focus is not None and check_column("focus", focus) not in spec.predictors:
        columns = {v.typed: v.columns[0] for v in spec.formula.variables if len(v.columns) == 1}
        if focus not in columns:
            raise RatefitError(
                f"focus={focus!r} is not a predictor of the model. {suggest_name(focus, spec.predictors)}"
            )
        focus = columns[focus]
    return DisplayOptions(focus, None if per is None else check_positive("per", per))
