"""Checks on strata that are matched by their lower edges, which do not show how wide a band is."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.labels import format_label
from ratefit.epidemiology.strata import Strata, StratumKey
from ratefit.errors import RatefitError, format_list

LAST_BAND_CHOICES = ("open", "closed")
_OLD_AGES = (65, 150)  # the range of edges at which an age table usually ends with an open band
# The last band may be open if its exposure exceeds that of the band before it by these ratios.
_OPEN_RATIO, _OPEN_RATIO_IN_OLD_AGE, _OPEN_RATIO_OF_SINGLE_YEARS = 1.25, 1 / 3, 3
_MIN_CONSECUTIVE_FRACTION = 1 / 3


def check_band_edges(
    strata: Strata, exposure: Array, table_keys: Sequence[StratumKey], role: str, last_band: str | None
) -> list[str]:
    """Refuse data whose bands span several of a table's. `exposure` has a value for each stratum.

    Return descriptions of the table's other unused edges above the data's first, which are taken to be empty.
    """
    descriptions = []
    for index, name in enumerate(strata.names):
        stratum_edges, table_edges = (_parse_edges(keys, index) for keys in (strata.keys, table_keys))
        edges, table_edges = (np.unique(e[np.isfinite(e)]) for e in (stratum_edges, table_edges))
        if not edges.size or not (unused := np.setdiff1d(table_edges[table_edges > edges[0]], edges)).size:
            continue
        # Consecutive integers are single years or codes, among which gaps are usual.
        has_unit_steps = bool(np.median(np.diff(table_edges)) == 1)
        interior, above = unused[unused < edges[-1]], unused[unused > edges[-1]]
        if interior.size and not (
            has_unit_steps and np.mean(np.diff(edges) == 1) > _MIN_CONSECUTIVE_FRACTION
        ):
            raise RatefitError(
                f"The {role} has finer bands than the data: the data's bands span its "
                f"{_describe_edges(name, interior)}. Split the data at the {role}'s edges, or pool the "
                f"{role} into the data's bands. If those bands are empty, remove them from the {role}."
            )
        last_exposures = [exposure[stratum_edges == edge].sum() for edge in edges[-2:]]
        if above.size and _is_last_band_open(edges[-1], last_exposures, has_unit_steps, last_band):
            raise RatefitError(
                f"The data's last band of {name} starts at {edges[-1]:g}, and the {role} continues with "
                f"{_describe_edges(name, above)}. If that band is open, split it at the {role}'s edges or "
                f'pool the {role} from {edges[-1]:g}. If it ends at {above[0]:g}, set last_band="closed".'
            )
        if (unconfirmed := interior if last_band == "closed" else unused).size:
            descriptions.append(_describe_edges(name, unconfirmed))
    return descriptions


def _is_last_band_open(
    edge: float, last_exposures: Sequence[float], has_unit_steps: bool, last_band: str | None
) -> bool:
    """Without `last_band`, decide by the exposure, which declines towards a closed last band."""
    is_old_age = _OLD_AGES[0] <= edge < _OLD_AGES[1]
    if last_band == "closed" or (has_unit_steps and not (is_old_age and edge % 5 == 0)):
        return False
    if last_band == "open" or len(last_exposures) < 2:
        return last_band == "open" or not has_unit_steps
    band_ratio = _OPEN_RATIO_IN_OLD_AGE if is_old_age else _OPEN_RATIO
    ratio = _OPEN_RATIO_OF_SINGLE_YEARS if has_unit_steps else band_ratio
    return bool(last_exposures[1] > ratio * last_exposures[0])


def _parse_edges(keys: Sequence[StratumKey], index: int) -> Array:
    """Return NaN for a label that is not a number."""
    return pl.Series([key[index] for key in keys], dtype=pl.String).cast(pl.Float64, strict=False).to_numpy()


def _describe_edges(name: str, edges: Array) -> str:
    return f"{name} {format_list([format_label(float(edge)) for edge in edges])}"
