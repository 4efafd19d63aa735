"""Formatting, matching and ordering of factor levels."""

import math
import re
from collections.abc import Iterable

lazy from ratefit.data.ages import parse_age_band

type Level = str | int | float | bool

_NUMBER = re.compile(r"((?<![\w\-.])-?\d+(?:\.\d+)?|\d+)")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d{0,14})(?:\.\d*)?|\.\d+)")
_MAX_AGE_BANDS = 500  # more levels than this are identifiers, which are not worth parsing


def format_label(level: object) -> str:
    """Format `level` as in a coefficient's name: 65 and 65.0 are both "65"."""
    if isinstance(level, float):
        return str(int(level)) if level.is_integer() and abs(level) < 1e18 else repr(float(level))
    return str(level)


def normalize_label(level: object) -> str:
    """Return one key for all spellings of a level: 40, 40.0, "40" and " 40.0"; True, "TRUE" and 1."""
    text = format_label(level).strip()
    if text.casefold() in ("true", "false"):
        return "1" if text.casefold() == "true" else "0"
    return format_label(float(text)) if _PLAIN_NUMBER.fullmatch(text) else text


def sort_naturally(levels: Iterable[Level]) -> list[Level]:
    """Sort numbers by value, age bands by age, and other text ignoring case, with "p2" before "p10"."""
    ordered = sorted(levels, key=_make_sort_key)
    if len(ordered) > _MAX_AGE_BANDS:
        return ordered
    numbered = [level for level in ordered if isinstance(level, str) and _NUMBER.search(level)]
    lower_edges: dict[Level, float] = {}
    for level in numbered:
        if (band := parse_age_band(level)) is None:
            return ordered
        lower_edges[level] = band.lower
    if 2 * len(numbered) <= len(ordered):
        return ordered
    # Labels without a number, such as "Not stated", follow the bands.
    return sorted(ordered, key=lambda level: lower_edges.get(level, math.inf))


def _make_sort_key(level: Level) -> tuple[object, ...]:
    if not isinstance(level, str):
        return (level,)
    text = level.casefold()
    unprefixed = re.sub(r"^(?:[<>]=?|[≤≥\[(])\s*(?=-?\d)", "", text)
    side = -1 if text[:1] in "<≤" else 1 if text[:1] in ">≥" else 0
    parts: list[object] = [float(part) if i % 2 else part for i, part in enumerate(_NUMBER.split(unprefixed))]
    return (parts[:2], side, parts[2:], level)
