"""Labels of variables and levels in a journal's table."""

import re
from collections.abc import Mapping

from ratefit.data.labels import format_label
from ratefit.errors import RatefitError, suggest_name
from ratefit.formula.bases import format_band_labels
from ratefit.formula.chunk import Chunk
from ratefit.formula.variables import Variable
from ratefit.results.model import Model

type Labels = Mapping[str, str] | None

_AGE_COLUMN = re.compile(r"(?<![a-z])age(?![a-z])", re.IGNORECASE)


def map_band_labels(model: Model, variable: Variable) -> dict[str, str]:
    """Map "50 to <60" to "50-59", if every value is a whole number or the column is an age."""
    breaks = model.design_spec.transforms[model.spec.formula.variables.index(variable)].points
    if variable.function != "bands" or not all(point >= 0 and float(point).is_integer() for point in breaks):
        return {}

    def has_fraction(chunk: Chunk) -> bool | None:
        return bool(chunk.row_count and (chunk.evaluate_node(variable.argument) % 1).any()) or None

    is_age = variable.argument.kind == "name" and _AGE_COLUMN.search(variable.argument.typed)
    if not is_age and (
        model.source is None or model.require_frame("A label").chunks.find_first(has_fraction)
    ):
        return {}
    return {
        label: format_label(low) + f"-{format_label(high - 1)}" * (high - low > 1)
        for label, low, high in zip(format_band_labels(breaks)[1:], breaks, breaks[1:], strict=False)
    }


def check_labels(labels: Labels, known: list[str]) -> Mapping[str, str]:
    if not isinstance(labels, Mapping | None):
        raise RatefitError('labels= maps names to text, as in labels={"smoke": "Smoker", "smoke[1]": "Yes"}.')
    for name in labels or {}:
        if name not in known:
            raise RatefitError(
                f"labels= names {name!r}, which is not in the table. {suggest_name(str(name), known)}"
            )
    return {name: str(text) for name, text in (labels or {}).items()}
