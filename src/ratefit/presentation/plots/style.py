"""Figure creation, colours, log axes and text escaping, shared by all plots."""

import io
import math
import textwrap
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullLocator

from ratefit.arrays import Array
from ratefit.data.labels import format_label
from ratefit.errors import RatefitError, format_count
from ratefit.postestimation.row_sampling import SHOWN_ROWS
from ratefit.presentation.tables import escape_control_characters

# Okabe and Ito's colours, which stay distinct for colour-blind readers; the faintest on white come last.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
GREY = "#666666"
FIGURE_SIZE = (6.4, 4.2)
MARKERS = "osD^vP<X"  # so that groups stay distinct in black and white
LINE_STYLES = ("-", "--", "-.", ":") * 2
OUTSIDE_LEGEND: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}  # for a legend

type Panels = Axes | Sequence[Axes] | Array | None


def create_figure(size: tuple[float, float] = FIGURE_SIZE) -> Figure:
    """Create a figure outside pyplot, so that it needs no display and is garbage-collected."""
    figure = Figure(figsize=size, layout="constrained")
    # A notebook renders figures automatically only after pyplot has been imported.
    vars(figure)["_repr_png_"] = partial(render_png, figure)
    return figure


def prepare_axes(ax: Axes | None = None, size: tuple[float, float] = FIGURE_SIZE) -> tuple[Figure, Axes]:
    """Return the figure and axes to draw on: new ones, or `ax` with its style unchanged."""
    if ax is None:
        ax = apply_style(create_figure(size).add_subplot())
    return ax.figure.figure, ax


def prepare_panels(
    ax: Panels, count: int, size: tuple[float, float] = (3.4, 2.6), column_count: int = 3, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and `count` axes: those in `ax`, or a new grid with panels of `size` inches."""
    if ax is not None:
        axes = list(np.ravel(np.array(ax, object)))
        if len(axes) != count:
            raise RatefitError(
                f"This plot has {format_count(count, 'panel')}, so ax= takes that many axes, not {len(axes)}."
            )
        return axes[0].figure.figure, axes
    column_count = 2 if count == 4 else min(count, column_count)
    row_count = math.ceil(count / column_count)
    figure = create_figure((max(column_count * size[0], FIGURE_SIZE[0]), row_count * size[1] + 0.4))
    figure.set_layout_engine("constrained", hspace=0.06)
    grid = list(figure.subplots(row_count, column_count, squeeze=False, **shared).flat)
    for unused_axes in grid[count:]:
        unused_axes.remove()
    return figure, [apply_style(panel) for panel in grid[:count]]


def apply_style(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_prop_cycle(color=PALETTE)
    return ax


def render_png(figure: Figure, dpi: int = 110) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def escape_text(text: object) -> str:
    """Escape user text, so that matplotlib does not parse dollar signs as mathtext."""
    return escape_control_characters(str(text)).replace("$", r"\$")


def truncate_label(text: object, max_length: int = 40) -> str:
    """Escape `text` and elide its middle. The end is kept, since it holds the level of a coefficient."""
    formatted, half = escape_control_characters(format_label(text)), max_length // 2
    return escape_text(
        formatted if len(formatted) <= max_length else f"{formatted[:half]}…{formatted[1 - half :]}"
    )


def add_legend(
    ax: Axes, entries: Sequence[tuple[Any, object]], title: str | None = None, **options: Any
) -> None:
    """Add a legend. Labels are set afterwards, since matplotlib hides those with a leading underscore."""
    box = ax.legend(
        [handle for handle, _ in entries], ["-"] * len(entries), frameon=False, fontsize="small", **options
    )
    for text, (_, name) in zip(box.get_texts(), entries, strict=True):
        text.set_text(truncate_label(name))
    if title is not None:
        box.set_title(truncate_label(title))
        box.get_title().set_fontsize("small")


def add_subtitle(ax: Axes, *parts: str) -> None:
    """Print the non-empty `parts` above the axes, to state what the plot holds fixed or omits."""
    if text := "; ".join(filter(None, parts)):
        width = int(16 * ax.get_position().width * ax.figure.figure.get_figwidth())
        lines = textwrap.wrap(
            escape_control_characters(text[0].upper() + text[1:]),
            max(width, 30),
            max_lines=3,
            placeholder=" …",
        )
        ax.set_title("\n".join(map(escape_text, lines)), loc="left", fontsize="small", color=GREY)


def describe_sample(sample_size: int, total: int) -> str:
    return f"points are a random {sample_size:,} of {total:,} rows" * (total > SHOWN_ROWS)


def draw_points(ax: Axes, x: Array, y: Array, color: str, point_count: int) -> Any:
    """Draw a scatter plot whose marker size and opacity decrease with `point_count`."""
    size, alpha = (22, 0.8) if point_count <= 100 else (10, 0.45) if point_count <= 1_000 else (5, 0.25)
    return ax.scatter(x, y, size, color, alpha=alpha, linewidths=0, rasterized=point_count > 500)


def configure_level_axis(ax: Axes, levels: Sequence[object], max_count: int = 25) -> None:
    """Label x positions 0, 1, 2, ... with `levels`, thinned to at most `max_count` ticks."""
    step, names = math.ceil(len(levels) / max_count), [truncate_label(level) for level in levels]
    rotation_options: dict[str, Any] = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        if sum(map(len, names[::step])) > 45
        else {}
    )
    ax.set_xticks(range(0, len(levels), step), names[::step], **rotation_options)
    ax.set_xlim(-0.5, len(levels) - 0.5)


def check_color_count(name: str, count: int) -> None:
    if count > len(PALETTE):
        raise RatefitError(
            f"{count:,} {name} are too many to distinguish by colour. The maximum is {len(PALETTE)}."
        )


def configure_ratio_axis(ax: Axes, which: Literal["x", "y"]) -> None:
    """Set a log scale with a reference line at 1. Call it last, since the ticks depend on the limits."""
    ax.set(**{f"{which}scale": "log"})
    draw_reference_line(ax, which, 1)
    configure_log_axis(ax, which)


def draw_reference_line(ax: Axes, which: Literal["x", "y"], value: float) -> None:
    (ax.axvline if which == "x" else ax.axhline)(value, color=GREY, linewidth=0.8, zorder=1)


def configure_log_axis(ax: Axes, which: Literal["x", "y"], max_count: int = 9) -> None:
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    low, high = sorted(axis.get_view_interval())
    has_long_labels = which == "x" and (low < 1e-3 or high > 1e4)
    axis.set_major_locator(
        FixedLocator(_choose_log_ticks(low, high, min(max_count, 5) if has_long_labels else max_count))
    )
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_locator(NullLocator())


def _choose_log_ticks(low: float, high: float, max_count: int) -> list[float]:
    """Return the densest round ticks in [low, high], about `max_count` at most."""
    if high < 4 * low:
        locators: list[MaxNLocator | LogLocator] = [MaxNLocator(min(max_count, 7), steps=[1, 2, 5, 10])]
    else:
        locators = [LogLocator(subs=subs, numticks=99) for subs in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3))]
    for locator in (*locators, LogLocator(numticks=max_count + 1)):
        ticks = [float(tick) for tick in locator.tick_values(low, high) if low <= tick <= high]
        if 0 < len(ticks) <= max_count + (high < 4 * low):
            break
    return ticks
