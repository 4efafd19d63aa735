"""Splitting of follow-up at every edge of every scale, with sums by cell."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
from scipy import special

from ratefit.arrays import Array
from ratefit.epidemiology.follow_up import FollowUp
from ratefit.epidemiology.inflation import MIN_DF
from ratefit.epidemiology.records import (
    format_masked_rows,
    format_variance_name,
    group_rows,
    list_missing_group_findings,
    reject_rows,
    to_amounts,
    to_counts,
)
from ratefit.errors import RatefitError
from ratefit.findings import Finding
from ratefit.progress import track_progress

VARIANCE_COLUMN = format_variance_name("events")
POOLED_CASE_COUNT = 5  # the weight of the pooled variance ratio, in people with events
BLOCK_ROWS = 16_384
MAX_CELLS = 20_000_000
# Times this close, relative to their size, are equal: 59.9 + 0.1 is on the edge at 60, and so is a sum
# of values saved with 15 digits.
RELATIVE_TOLERANCE = 1e-13


def tabulate_follow_up(
    frame: pl.DataFrame, follow_up: FollowUp, event: str, by: Sequence[str]
) -> tuple[pl.DataFrame, list[Finding]]:
    """Sum the events, their variance and the exposure in each cell that has any exposure."""
    events = to_amounts(frame[event])
    reject_rows(events != events.round(), f"Column {event!r} is not a whole number of events")
    if events.min(initial=2) >= 1 and events.max(initial=1) == 2:
        raise RatefitError(
            f"Column {event!r} has only the values 1 and 2, as a status code has. Recode it to 1 for the "
            "event and 0 otherwise; where 2 is the event, as in R's survival package, subtract 1."
        )
    group, groups = group_rows(frame, by)
    shape = [*(scale.edges.size for scale in follow_up.scales), max(groups.height, 1)]
    if math.prod(shape) >= 2**62:
        raise RatefitError("There are too many combinations of bands and groups to number. Use fewer.")
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape) - 1)], np.int64)

    tolerance = RELATIVE_TOLERANCE * sum(
        (np.abs(scale.start) for scale in follow_up.scales), follow_up.duration + follow_up.magnitude
    )
    for scale in follow_up.scales:
        reject_rows(
            scale.edge_times[scale.offset] - scale.start > tolerance,
            f"Follow-up starts below the first band of {scale.name!r}, which begins at {scale.edges[0]:g},",
            "Add a lower edge, so that no time is lost.",
        )
    exit_cell = group.copy()
    blocks = [slice(start, start + BLOCK_ROWS) for start in range(0, frame.height, BLOCK_ROWS)]
    cells, exposure = _sum_pieces(
        piece
        for block in track_progress(blocks, "Splitting follow-up", len(blocks), "block")
        for piece in _split_block(follow_up, block, tolerance[block], strides, exit_cell[block])
    )

    is_instant, cases = (events > 0) & (follow_up.duration == 0), events > 0
    if is_instant.any():
        reject_rows(
            is_instant & ~np.isin(exit_cell, cells),
            "There is an event with no follow-up, in a cell where no one else has any,",
            "Give it a short follow-up, such as half a day, or use wider bands.",
        )
    *bands, cell_groups = np.unravel_index(cells, shape)
    counts = np.bincount(np.searchsorted(cells, exit_cell[cases]), events[cases], cells.size)
    table = pl.DataFrame(
        {
            scale.name: to_counts(scale.edges)[band]
            for scale, band in zip(follow_up.scales, bands, strict=True)
        }
        | {column.name: column.gather(cell_groups) for column in groups}
        | {"events": to_counts(counts), "exposure": exposure / follow_up.unit}
        | {VARIANCE_COLUMN: _estimate_variances(events, follow_up, group, counts, cell_groups)}
    )
    return table, [
        *follow_up.findings,
        *_list_event_findings(event, events, is_instant),
        *list_missing_group_findings(group, groups),
    ]


def _estimate_variances(
    events: Array, follow_up: FollowUp, group: Array, counts: Array, cell_groups: Array
) -> pl.Series:
    """Estimate the variance of each cell's count, which is the count if each person has at most one event.

    With recurrent events it is the count times the variance ratio of the people in the cell's group, shrunk
    toward that of all groups. The variance is null if no group has two people to compare.
    """
    if events.max() <= 1:
        return pl.Series(to_counts(counts))
    duration, group_events = follow_up.duration, np.bincount(group, events)
    leverage = duration / np.maximum(np.bincount(group, duration), 1e-300)[group]
    mean = leverage * group_events[group]
    squares, expected = (np.bincount(group, terms) for terms in ((events - mean) ** 2, mean * (1 - leverage)))
    case_counts = np.bincount(group, events > 0) * expected / np.maximum(group_events, 1)
    if expected.sum() <= RELATIVE_TOLERANCE * group_events.sum():
        return pl.Series([None] * counts.size, dtype=pl.Float64)
    own, pooled = squares / np.maximum(expected, 1e-300), squares.sum() / expected.sum()
    ratios = (case_counts * own + POOLED_CASE_COUNT * pooled) / (case_counts + POOLED_CASE_COUNT)
    # Later calls use normal limits, so the ratio carries the uncertainty of its own estimate.
    quantile = special.stdtrit(max(case_counts.sum() / 2, MIN_DF), 0.975) / special.ndtri(0.975)
    return pl.Series(counts * np.maximum(ratios * quantile**2, 1)[cell_groups])


def _split_block(
    follow_up: FollowUp, block: slice, tolerance: Array, strides: Array, exit_cell: Array
) -> Iterator[tuple[Array, Array]]:
    """Advance each person in a block to their next edge or exit, yielding the cells and the time in them.

    `exit_cell` holds each person's group, and is left holding the cell in which they exit.
    """
    duration, cell = follow_up.duration[block], exit_cell.copy()
    edge_times = [scale.edge_times for scale in follow_up.scales]
    starts = [scale.start[block] for scale in follow_up.scales]
    next_indexes = []
    for scale, start, stride in zip(follow_up.scales, starts, strides, strict=True):
        next_index = scale.offset[block] + np.searchsorted(scale.edges, scale.lower_bound[block], "right")
        while (passed := scale.edge_times[next_index] - start <= tolerance).any():
            next_index += passed
        cell += (next_index - scale.offset[block] - 1) * stride
        next_indexes.append(next_index)

    rows: Array = np.arange(duration.size)
    now: Array = np.zeros(duration.size)
    while rows.size:
        crossings = [
            times.take(at) - start for times, at, start in zip(edge_times, next_indexes, starts, strict=True)
        ]
        until = np.minimum.reduce([duration, *crossings])
        reach = until + tolerance
        # An exit on an edge does not cross it, which leaves the event in the band that ends there.
        continues = reach < duration
        yield cell, np.where(continues, until, duration) - now
        exit_cell[rows] = cell
        for next_index, crossing, stride in zip(next_indexes, crossings, strides, strict=True):
            crossed = crossing <= reach
            next_index += crossed
            cell = cell + crossed * stride
        kept = np.flatnonzero(continues)
        rows, now, cell, duration, tolerance = (
            a.take(kept) for a in (rows, until, cell, duration, tolerance)
        )
        starts, next_indexes = [a.take(kept) for a in starts], [a.take(kept) for a in next_indexes]


def _sum_pieces(pieces: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Return the sorted cells with any time, and their time. Pieces merge once they outnumber the cells."""
    buffered, buffered_count = [(np.zeros(0, np.int64), np.zeros(0))], 0
    for piece in pieces:
        buffered.append(piece)
        buffered_count += piece[0].size
        if buffered_count > max(8 * BLOCK_ROWS, buffered[0][0].size):
            buffered, buffered_count = [_merge_pieces(buffered)], 0
    return _merge_pieces(buffered)


def _merge_pieces(pieces: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    cell, time = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
    if cell.max() < 8 * cell.size:
        cells = np.arange(cell.max() + 1)
    else:
        cells, cell = np.unique(cell, return_inverse=True)
    total = np.bincount(cell, time)
    if (filled := np.flatnonzero(total)).size > MAX_CELLS:
        raise RatefitError(f"The table has over {MAX_CELLS:,} cells. Use wider bands or fewer by columns.")
    return cells[filled], total[filled]


def _list_event_findings(name: str, events: Array, is_instant: Array) -> Iterator[Finding]:
    if is_instant.any():
        yield Finding(
            "event_without_follow_up",
            f"There is an event with no follow-up in {format_masked_rows(is_instant)}.",
            "It is counted in the cell where follow-up starts, and adds no exposure.",
        )
    if (is_multiple := events > 1).any():
        yield Finding(
            "several_events",
            f"Column {name!r} is above 1 in {format_masked_rows(is_multiple)}, "
            "and counts as that many events at exit.",
            "If it is a status code, recode it to 0 and 1.",
        )
