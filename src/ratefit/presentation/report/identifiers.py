"""Detection of the columns whose values identify subjects, groups or clusters."""

import re
from itertools import pairwise

import numpy as np

from ratefit.data.labels import format_label
from ratefit.results.model import Model

MIN_IDENTIFIER_LEVELS = 15  # as in the id_as_factor finding
_IDENTIFIER_WORDS = frozenset(
    {"id", "identifier", "mrn", "name", "participant", "patient", "person", "subject"}
)
_SERIAL_NUMBER = re.compile(r"\d{5}|^[^\W\d_]+[-_ #]?\d{3}")  # 7773401 or NHS007, but neither 2019 nor Q1
_RANGE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:-|–|to|,)\s*(\d+(?:\.\d+)?)")
_YEAR = re.compile(r"(?:19|20)\d\d")


def find_identifier_columns(model: Model) -> frozenset[str]:
    """Return the groupings, the clusters, and the columns of factors that may be identifiers."""
    spec = model.spec
    columns = {*spec.grouping_columns, *spec.clusters}
    for variable, transform in zip(spec.formula.variables, model.design_spec.transforms, strict=True):
        if transform.levels is None or variable.function == "bands":
            continue
        if _is_identifier(variable.name, [format_label(level) for level in transform.levels]):
            columns.update(variable.columns)
    return frozenset(columns)


def _is_identifier(name: str, labels: list[str]) -> bool:
    """Many levels count as identifiers unless they form a scale: nothing else tells a ward from a patient."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    if words and words[-1].lower() in _IDENTIFIER_WORDS:
        return True
    if _is_scale(labels):
        return False
    return len(labels) >= MIN_IDENTIFIER_LEVELS or all(map(_SERIAL_NUMBER.search, labels))


def _is_scale(labels: list[str]) -> bool:
    """Whether `labels` are calendar years, edges of 5-year age bands, or adjoining ranges with open ends."""
    if all(map(_YEAR.fullmatch, labels)):
        return True
    if set(labels) <= {"1", *map(str, range(0, 125, 5))}:
        return True
    ranges = sorted((float(match[1]), float(match[2])) for match in map(_RANGE.search, labels) if match)
    gaps = np.array([following[0] - previous[1] for previous, following in pairwise(ranges)])
    return len(ranges) >= max(len(labels) - 2, 2) and bool(((gaps >= 0) & (gaps <= 1)).all())
