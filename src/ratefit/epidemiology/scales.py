"""Time scales: when each person's follow-up crosses each edge."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError

DAYS_PER_YEAR = 365.25
MAX_EDGES = 10_000


@dataclass(frozen=True)
class Scale:
    """Person i reaches edge j at `edge_times[offset[i] + j] - start[i]` after entry.

    An infinite time follows the last edge. `lower_bound` is the value at entry, or slightly less.
    """

    name: str
    edges: Array
    edge_times: Array
    offset: Array
    start: Array
    lower_bound: Array


def check_edges(name: str, values: Any) -> Array:
    try:
        edges = np.fromiter(islice(values, MAX_EDGES + 1), float)
    except TypeError, ValueError:
        edges = np.array([])
    if edges.size > MAX_EDGES:
        raise RatefitError(f"The scale {name!r} has too many edges. The limit is {MAX_EDGES:,}.")
    if edges.size and edges[-1] == np.inf:
        edges = edges[:-1]
    if isinstance(values, str) or not (
        edges.size and np.isfinite(edges).all() and (np.diff(edges) > 0).all()
    ):
        raise RatefitError(f"The edges of {name!r} must be increasing numbers, such as [0, 60, 70].")
    return edges


def build_value_scale(name: str, edges: Array, at_entry: Array, unit: float = 1.0) -> Scale:
    """Build a scale that advances by one for each `unit` of follow-up."""
    offset = np.broadcast_to(0, at_entry.shape)
    return Scale(name, edges, np.append(edges * unit, np.inf), offset, at_entry * unit, at_entry)


def build_date_scale(name: str, edges: Array, origin: Array, entry: Array) -> Scale:
    """Build a scale of years since `origin`, with follow-up in days. Whole years end on anniversaries.

    Years are counted from 1 March, so that a date has the same index in each and 29 February comes last.
    """
    month = np.floor(origin).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    year = (month - 2) // 12
    years = np.arange(year.min(), year.max() + 1)
    row = year - years[0]
    # No date lies 10,000 years from another, and clipping keeps the calendar from overflowing.
    whole, part = np.divmod(edges.clip(-10_000, 10_000), 1)
    begins, ends = (_compute_march_first(years[:, None] + whole.astype(np.int64) + step) for step in (0, 1))
    edge_times = np.column_stack([begins + part * (ends - begins), np.full(years.size, np.inf)])
    start = entry - (origin - _compute_march_first(years)[row])
    # The Gregorian calendar stays within 3 days of its mean year.
    lower_bound = (entry - origin - 3) / 365.2425
    return Scale(
        name,
        edges,
        edge_times.ravel(),
        np.broadcast_to(row * edge_times.shape[1], entry.shape),
        start,
        lower_bound,
    )


def build_switch_scale(name: str, delay: Array) -> Scale:
    """Build a scale that is 0 until `delay` after entry, and 1 from then on."""
    edge_times, offset = np.array([-np.inf, 0, np.inf]), np.broadcast_to(0, delay.shape)
    return Scale(name, np.array([0.0, 1.0]), edge_times, offset, -delay, np.zeros(delay.shape))


def extend_first_band(scale: Scale) -> Scale:
    """Put the time before the scale's origin in its first band, which must start at 0."""
    if scale.edges[0] != 0:
        raise RatefitError(f"The edges of {scale.name!r} must start at 0, not {scale.edges[0]:g}.")
    edge_times = scale.edge_times.copy()
    edge_times[:: scale.edges.size + 1] = -np.inf
    return replace(scale, edge_times=edge_times)


def _compute_march_first(years_since_1970: Array) -> Array:
    first: Array = (years_since_1970 * 12 + 2).astype("datetime64[M]").astype("datetime64[D]").astype(float)
    return first
