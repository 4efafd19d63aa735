"""The forest plot of `compare_levels`: one block of lines for each comparison."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ratefit.data.labels import format_label
from ratefit.errors import RatefitError
from ratefit.postestimation.level_comparisons import compare_levels
from ratefit.presentation import summary
from ratefit.presentation.journal import format_interval, format_p_value
from ratefit.presentation.plots import style
from ratefit.presentation.plots.forest import draw_intervals, draw_value_labels, label_lines
from ratefit.results.result import Result

_MAX_LINES = 120


def plot_comparisons(
    result: Result,
    column: str,
    by: str | Sequence[str] | None = None,
    pairs: str = "reference",
    adjust: str | None = None,
    *,
    values: Sequence[Any] | None = None,
    group: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """A forest plot of `compare_levels`, which takes the same arguments, with the interaction's p-value.

    Args:
        column: As in `compare_levels`.
        by: As in `compare_levels`.
        pairs: As in `compare_levels`.
        adjust: As in `compare_levels`.
        values: As in `compare_levels`.
        group: As in `compare_levels`.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The figure.

    Raises:
        RatefitError: As `compare_levels` does.
    """
    table = compare_levels(result, column, by, pairs, adjust, values, group)
    return draw_comparisons(result, table, column, adjust, ax)


def draw_comparisons(
    result: Result, table: pl.DataFrame, column: str, adjust: str | None = None, ax: Axes | None = None
) -> Figure:
    if table.height > _MAX_LINES:
        raise RatefitError(f"{table.height:,} comparisons are too many to plot; the limit is {_MAX_LINES}.")
    by, labels, positions, rows = table.columns[: table.columns.index("level")], list[str](), [], []
    for (level, reference), block in table.group_by("level", "reference", maintain_order=True):
        labels.append(f"{format_label(level)} against {format_label(reference)}")
        for row in block.iter_rows(named=True):
            labels += [", ".join(f"{name} {format_label(row[name])}" for name in by)] * bool(by)
            positions.append(len(labels) - 1)
            rows.append((row["estimate"], row["lower"], row["upper"]))
    figure, ax = style.prepare_axes(ax, (6.4, 1.4 + 0.28 * len(labels)))
    draw_intervals(ax, np.array(positions), np.array(rows).T, 0, True)
    label_lines(ax, labels)
    for index, tick in enumerate(ax.get_yticklabels()):
        tick.set_fontweight("normal" if index in positions else "bold")
    draw_value_labels(ax, [format_interval(*row) for row in rows], positions)
    interval = summary.format_interval_name(result) + (", simultaneous" if adjust else "")
    measure = summary.get_measure_name(result).capitalize()
    ax.set_xlabel(f"{measure} ratio for {style.truncate_label(column)} ({interval})")
    if by and (p := table["interaction_p"][0]) is not None:
        style.add_subtitle(ax, f"interaction p {format_p_value(p)}")
    elif by:
        style.add_subtitle(ax, "the model has no such interaction")
    style.configure_ratio_axis(ax, "x")
    return figure
