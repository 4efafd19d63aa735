"""Parsing of age-band labels, as statistical agencies and `cut` functions write them."""

import math
import re
from typing import NamedTuple


class AgeBand(NamedTuple):
    lower: float
    upper: float | None  # exclusive; math.inf for an open band, None if the label is a single age


# Prefixes and units: Eurostat's Y1-4 and Y_GE85, Nomis's "Aged 1 to 4", CDC WONDER's "1-4 years".
_AFFIXES = re.compile(r"^(?:age[ds]?(?: ?group)?|y(?=[_\d]))|(?:years?|yrs?|y\b)(?: old| of age)?|[\s_:]")
_AGE = r"(\d{1,3}(?:\.\d+)?)"
_AND_OVER = r"\+|-|plus|(?:and|or|&)(?:over|older|above|more|up)"
_AND_UNDER = r"(?:and|or|&)(?:under|younger|below|less)"


def parse_age_band(label: str) -> AgeBand | None:
    """Return the edges that `label` states, or None if it is not an age band.

    Ages are in completed years, so "1-4" is [1, 5), "<=4" is [0, 5) and "over 64" is [65, inf).
    """
    text = _AFFIXES.sub("", label.strip().casefold())
    if match := re.fullmatch(_AGE, text):
        return AgeBand(float(match[1]), None)
    if match := re.fullmatch(rf"{_AGE}(?:[-–—]|to|through){_AGE}", text):
        return AgeBand(float(match[1]), math.floor(float(match[2])) + 1.0)
    if match := re.fullmatch(rf"\[{_AGE},(?:{_AGE}|inf)\)|{_AGE}(?:-|to)(?:<|under){_AGE}", text):
        return AgeBand(float(match[1] or match[3]), float(match[2] or match[4] or math.inf))
    if match := re.fullmatch(rf"(?:<|lt|under|below|lessthan|youngerthan){_AGE}", text):
        return AgeBand(0.0, float(match[1]))
    if match := re.fullmatch(rf"(?:<=|≤|le){_AGE}|{_AGE}{_AND_UNDER}", text):
        return AgeBand(0.0, float(match[1] or match[2]) + 1)
    if match := re.fullmatch(rf"(?:>=|≥|ge){_AGE}|{_AGE}(?:{_AND_OVER})", text):
        return AgeBand(float(match[1] or match[2]), math.inf)
    if match := re.fullmatch(rf"(?:>|gt|over|above|olderthan){_AGE}", text):
        return AgeBand(float(match[1]) + 1, math.inf)
    return None
