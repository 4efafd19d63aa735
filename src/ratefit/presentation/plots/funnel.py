"""The funnel plot of standardised ratios against expected counts."""

from typing import Any

import numpy as np
import polars as pl
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ratefit.arrays import Array
from ratefit.data.frames import to_frame
from ratefit.data.labels import format_label
from ratefit.epidemiology.poisson_limits import compute_exact_limits
from ratefit.epidemiology.records import to_amounts
from ratefit.errors import RatefitError
from ratefit.presentation.plots.style import GREY, PALETTE, configure_ratio_axis, escape_text, prepare_axes

_LIMIT_STYLES = {0.95: "--", 0.998: ":"}
_MAX_LABELS = 10


def funnel(table: Any, ax: Axes | None = None) -> Figure:
    """Each ratio in a table from `smr` against its expected count, within 95% and 99.8% control limits.

    A group lies outside a funnel just when its exact interval at that level excludes 1. Those furthest
    outside the 95% funnel are named. A group with no events is a triangle on the lower edge.

    Args:
        table: A table with the columns `observed` and `expected`.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The figure.

    Raises:
        RatefitError: If no group has any expected events.
    """
    names = list(getattr(table, "column_names", getattr(table, "columns", ())))
    frame = to_frame(table, ["observed", "expected"], names)
    frame = frame.filter(to_amounts(frame["expected"]) > 0)
    if frame.is_empty():
        raise RatefitError("No group has any expected events, so there is nothing to plot.")
    observed, expected = to_amounts(frame["observed"]), to_amounts(frame["expected"])
    ratio, right = observed / expected, 1.12 * expected.max()
    lower, upper = compute_exact_limits(observed, min(_LIMIT_STYLES))
    is_outside = (lower > expected) | (upper < expected)
    # Leave room for the funnel's narrow end, however close to 1 the groups are.
    min_extent = np.exp(min(4.5 / np.sqrt(right), 2))
    bottom, top = ratio[observed > 0].min(initial=1 / min_extent) / 1.15, ratio.max(initial=min_extent) * 1.15
    height = np.where(observed > 0, ratio, bottom)

    figure, ax = prepare_axes(ax)
    _draw_limits(ax, right)
    size = 24 if ratio.size < 500 else 6
    for marker, has_marker in (("o", observed > 0), ("v", observed == 0)):
        for color, is_selected in zip(
            PALETTE, (has_marker & ~is_outside, has_marker & is_outside), strict=False
        ):
            style: dict[str, Any] = {
                "marker": marker,
                "clip_on": False,
                "zorder": 3,
                "rasterized": ratio.size > 5_000,
            }
            ax.scatter(expected[is_selected], height[is_selected], size, color, linewidths=0, **style)
    ax.set(xlim=(0, right), xlabel="Expected events", ylim=(bottom, top), ylabel="Observed / expected events")
    configure_ratio_axis(ax, "y")
    ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    groups = frame[names[: names.index("observed")] if names else []]
    _label_outliers(ax, groups, expected, height, is_outside * np.abs(np.sqrt(observed) - np.sqrt(expected)))
    return figure


def _draw_limits(ax: Axes, right: float) -> None:
    """Each curve joins the expected counts at which some observed count is just significant."""
    counts = np.geomspace(0.05, right + 5 * np.sqrt(right) + 10, 400)
    for level, line_style in _LIMIT_STYLES.items():
        for expected, name in zip(
            compute_exact_limits(counts, level), (f"{100 * level:g}% limits", None), strict=True
        ):
            ax.plot(expected, counts / expected, line_style, color=GREY, linewidth=1, label=name)


def _label_outliers(ax: Axes, groups: pl.DataFrame, x: Array, y: Array, distance: Array) -> None:
    """Label points in decreasing order of `distance`, skipping labels that would overlap."""
    for index in (
        np.argsort(-distance)[: min(_MAX_LABELS, np.count_nonzero(distance))] if groups.width else ()
    ):
        name = escape_text(", ".join(map(format_label, groups.row(int(index)))))
        occupied_boxes = [text.get_window_extent() for text in ax.texts]
        text = ax.annotate(name, (x[index], y[index]), (4, 3), textcoords="offset points", fontsize="small")
        if text.get_window_extent().count_overlaps(occupied_boxes):
            text.remove()
