"""The meaning of `time=` in a posterior, whose likelihood must itself describe the serial correlation."""

import re
from dataclasses import replace

from ratefit.covariance.time_index import index_fitted_rows
from ratefit.formula.model_frame import ModelFrame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.parts import add_parts, get_part_texts
from ratefit.formula.terms import read_formula


def add_serial_terms(frame: ModelFrame) -> ModelSpec:
    """Add ar1(time) and, if there are several series, ar1(time | series): the working model of `fit`.

    A formula that has an AR(1) term on the time column is kept.
    """
    spec = frame.spec
    if spec.time is None or spec.has_serial_term:
        return spec
    time, *series = map(_quote_name, (spec.time, *index_fitted_rows(frame, spec.time).series_columns))
    text = f"{spec.formula.text} + ar1({time})" + f" + ar1({time} | {':'.join(series)})" * bool(series)
    return replace(spec, formula=add_parts(read_formula(text), get_part_texts(spec.formula)))


def _quote_name(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*", name) else f"`{name}`"
