"""Standard populations by age, pooled to fit other bands."""

import math
from collections.abc import Sequence

import numpy as np

from ratefit.arrays import Array
from ratefit.data.ages import AgeBand, parse_age_band
from ratefit.errors import RatefitError
from ratefit.findings import Finding

_MIN_ASSUMED_OPEN_AGE = 75  # evenly spaced edges that stop below this may describe a truncated range
_MIN_UNREPORTED_OPEN_AGE = 85  # most tables end at 85 or 90 and over

# The lower edges of the bands, and their weights.
# fmt: off
POPULATIONS: dict[str, tuple[Sequence[int], Sequence[float]]] = {
    # Ahmad et al., Age standardization of rates: a new WHO standard, GPE Discussion Paper 31, WHO 2001.
    # The published percentages, times 1,000; their rounding makes the sum 100,035.
    "who": (
        range(0, 101, 5),
        (8860, 8690, 8600, 8470, 8220, 7930, 7610, 7150, 6590, 6040, 5370,
         4550, 3720, 2960, 2210, 1520, 910, 440, 150, 40, 5),
    ),
    # Eurostat, Revision of the European Standard Population: report of Eurostat's task force, 2013.
    "european": (
        (0, 1, *range(5, 96, 5)),
        (1000, 4000, 5500, 5500, 5500, 6000, 6000, 6500, 7000, 7000, 7000,
         7000, 6500, 6000, 5500, 5000, 4000, 2500, 1500, 800, 200),
    ),
    # Day, Population projections of the United States, Current Population Reports P25-1130, 1996, as the
    # standard million of SEER. Pooled, it is that of Anderson and Rosenberg, Natl Vital Stat Rep 47(3), 1998.
    "us2000": (
        (0, 1, *range(5, 86, 5)),
        (13818, 55317, 72533, 73032, 72169, 66478, 64529, 71044, 80762, 81851,
         72118, 62716, 48454, 38793, 34264, 31773, 26999, 17842, 15508),
    ),
    # Segi, Cancer mortality for selected sites in 24 countries (1950-57), Tohoku University 1960, as
    # modified in Doll, Payne and Waterhouse, Cancer incidence in five continents, 1966.
    "segi": (
        (0, 1, *range(5, 86, 5)),
        (2400, 9600, 10000, 9000, 9000, 8000, 8000, 6000, 6000, 6000,
         6000, 5000, 4000, 4000, 3000, 2000, 1000, 500, 500),
    ),
}
# fmt: on


def pool_population(name: str, lower: Sequence[float], upper: Sequence[float]) -> Array:
    """Sum the population's weight in each band of ages."""
    edges, weights = POPULATIONS[name]
    cumulative = dict(zip([*edges, math.inf], np.cumsum([0, *weights]), strict=True))
    for age in (*lower, *upper):
        if age not in cumulative:
            raise RatefitError(
                f"The {name!r} standard has no band that starts at age {age:g}. Its bands start at "
                f"{', '.join(map(str, edges[:4]))}, ... {edges[-1]}; yours may join but not divide them."
            )
    return np.array([cumulative[high] - cumulative[low] for low, high in zip(lower, upper, strict=True)])


def compute_band_weights(
    name: str, levels: Sequence[str], last_band: str | None
) -> tuple[Array, list[Finding]]:
    """Compute weights for age bands labelled as 40, "40-44", "[40,45)", "<5" or "85+"."""
    bands = [_parse_band(name, level) for level in levels]
    lower = [band.lower for band in bands]
    edges = sorted(lower)
    next_edges = dict(zip(edges, [*edges[1:], math.inf], strict=True))
    implied_upper = next_edges.copy()
    if bands[lower.index(edges[-1])].upper is None:
        implied_upper[edges[-1]] = _find_last_upper_edge(edges, last_band)
    upper = [implied_upper[low] if high is None else high for low, high in bands]
    for level, low, high in zip(levels, lower, upper, strict=True):
        if lower.count(low) > 1 or not low < high <= next_edges[low]:
            raise RatefitError(f"The age band {level!r} is empty, or overlaps another.")
    weights = pool_population(name, lower, upper)

    pooled_labels = [
        f"{low:g}+" if high == math.inf else f"{low:g}-{high - 1:g}"
        for low, high in sorted(
            (band.lower, implied_upper[band.lower]) for band in bands if band.upper is None
        )
        if high - low > 5 and low < _MIN_UNREPORTED_OPEN_AGE
    ]
    if last_band is not None or not pooled_labels:
        return weights, []
    return weights, [
        Finding(
            "standard_pooled",
            f"Each age was taken as the lower edge of a band, with the last band open, so the {name!r} "
            f"standard was pooled into {', '.join(pooled_labels)}.",
            'If the bands differ, label them as ranges, such as 40-44; last_band="open" confirms them.',
        )
    ]


def _find_last_upper_edge(edges: Sequence[float], last_band: str | None) -> float:
    """A closed last band is as wide as the one before it."""
    widths = np.diff(edges[-3:])
    if last_band == "closed":
        if not widths.size:
            raise RatefitError('last_band="closed" needs two bands to give a width. Label it as in 40-44.')
        return float(edges[-1] + widths[-1])
    if last_band is None and edges[-1] < _MIN_ASSUMED_OPEN_AGE and widths.size > 1 and widths[0] == widths[1]:
        raise RatefitError(
            f"The age bands are evenly spaced lower edges that stop at {edges[-1]:g}. Set "
            f'last_band="closed" if the last is {edges[-1]:g}-{edges[-1] + widths[1] - 1:g}, or '
            f'last_band="open" if it is {edges[-1]:g} and over, or label the bands as ranges.'
        )
    return math.inf


def _parse_band(name: str, level: str) -> AgeBand:
    if (band := parse_age_band(level)) is None:
        raise RatefitError(
            f"The {name!r} standard is by age, and {level!r} is not an age band such as 40, '40-44' or '85+'."
        )
    return band
