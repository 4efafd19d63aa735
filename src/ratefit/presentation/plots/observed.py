"""Scatter plots of observed rates against one column, with a smoother."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ratefit.arguments import check_choice, check_column, check_positive
from ratefit.arrays import Array
from ratefit.errors import RatefitError, suggest_name
from ratefit.formula.model_frame import ModelFrame
from ratefit.postestimation.local_rates import BinTotals, compute_smooth, sum_bins
from ratefit.postestimation.observed import (
    Axis,
    Observed,
    build_observed_frame,
    is_continuous,
    sample_rows,
)
from ratefit.presentation import summary
from ratefit.presentation.plots import style
from ratefit.presentation.plots.style import LINE_STYLES, MARKERS, PALETTE
from ratefit.results.distribution import Interval
from ratefit.results.result import Result

POINTS = ("auto", "rows", "bins")
_BIN_NOTE = "circles are binned rates, with areas in proportion to exposure"
_MAX_ROW_HEIGHT = 5  # times the highest binned rate; above it the curve would have under a fifth of the axis
_MAX_BAND_HEIGHT = 1.5  # times the highest point or line
_MAX_SHOWN_BINS = 24
_MAX_MARKER_AREA = 120  # points²; at a level it is 4 times that, to show around the level's own marker


def observed(
    data: Any,
    x: str,
    *,
    events: str,
    exposure: str | None = None,
    by: str | None = None,
    per: float = 1,
    counts: bool = False,
    points: str = "auto",
    ax: Axes | None = None,
) -> Figure:
    """Each row's rate, or with `counts` its events, against `x`, with a smooth for each level of `by`.

    The smooth is a local Poisson fit to all the rows. A factor has the crude rate of each level instead.
    Its 95% band allows for overdispersion, and takes the rows to be independent.

    Args:
        data: A frame, a dict of columns, or a path or glob.
        x: The column on the x axis.
        events: The column of counts.
        exposure: The column of time or size at risk.
        by: A column with a curve for each level.
        per: The unit of exposure for rates, such as 1000.
        counts: Whether to show events in place of rates.
        points: "rows", "bins", or "auto", which bins if single rows would flatten the curve.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The figure.

    Raises:
        RatefitError: If a column is absent or invalid.
    """
    exposure = None if exposure is None else check_column("exposure", exposure)
    by = None if by is None else check_column("by", by)
    frame = build_observed_frame(data, check_column("events", events), exposure, check_column("x", x), by)
    return _draw_observed(frame, x, by, per, counts, points, 0.95, ax)


def plot_fitted_rows(
    result: Result,
    x: str,
    *,
    by: str | None = None,
    per: float = 1,
    counts: bool = False,
    points: str = "auto",
    ax: Axes | None = None,
) -> Figure:
    """The fitted rows against `x`, with a smooth for each level of `by`, as in `ratefit.plot.observed`.

    Args:
        x: The column on the x axis.
        by: A column with a curve for each level.
        per: The unit of exposure for rates, such as 1000.
        counts: Whether to show events in place of rates.
        points: "rows", "bins", or "auto", which bins if single rows would flatten the curve.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The figure.

    Raises:
        RatefitError: If the fitted rows are not attached.
    """
    columns = result.model.spec.columns
    for name in (x, by):
        if name is not None and name not in columns:
            raise RatefitError(
                f"The model has no column {name!r}. {suggest_name(str(name), columns)} "
                "ratefit.plot.observed() takes any column of the data."
            )
    frame = result.model.require_frame("A plot of the data")
    return _draw_observed(frame, x, by, per, counts, points, result.level, ax)


def _draw_observed(
    frame: ModelFrame,
    x: str,
    by: str | None,
    per: float,
    counts: bool,
    points: str,
    level: float,
    ax: Axes | None,
) -> Figure:
    per, points, spec = check_positive("per", per), check_choice("points", points, POINTS), frame.spec
    x_axis = Axis.from_frame(frame, x, not is_continuous(frame, x))
    groups = None if by is None else Axis.from_frame(frame, by, True)
    levels = [] if groups is None or groups.levels is None else groups.levels.to_list()
    style.check_color_count(f"levels of {by}", len(levels))
    sample, scale = sample_rows(frame, x_axis, groups), 1 if counts else per
    totals, is_factor = sum_bins(frame, x_axis, groups, sample, counts), x_axis.levels is not None
    figure, ax = style.prepare_axes(ax)
    sample = sample._replace(exposure=np.ones_like(sample.x)) if counts else sample
    note, handles = draw_data(ax, sample, totals, is_factor, scale, points), []
    for series_index, bins in enumerate(totals):
        grid, limits = compute_smooth(bins, is_factor, level)
        grid = grid + is_factor * compute_dodge_offset(series_index, len(levels))
        handles.append(_draw_smooth(ax, grid, limits.multiply_limits(scale), series_index, is_factor))
    if x_axis.levels is not None:
        style.configure_level_axis(ax, x_axis.levels.to_list())
    if levels:
        style.add_legend(ax, list(zip(handles, levels, strict=True)), by, **style.OUTSIDE_LEGEND)
    outcome = spec.formula.response.typed
    ax.set_xlabel(style.truncate_label(x))
    ax.set_ylabel(
        style.escape_text(outcome if counts else f"{outcome} {summary.format_unit(spec.exposure_name, per)}")
    )
    style.add_subtitle(
        ax,
        note or style.describe_sample(len(sample.x), frame.summary.row_count),
        "the band ignores clustering" * bool(spec.clusters or spec.formula.groupings),
        f"{frame.dropped_count:,} unusable rows left out" * bool(frame.dropped_count),
    )
    return figure


def compute_dodge_offset(series_index: int, count: int) -> float:
    """Return the x offset of one of `count` series from a level's position."""
    return (series_index - (count - 1) / 2) * 0.6 / count if count else 0


def _draw_smooth(ax: Axes, x: Array, limits: Interval, series_index: int, is_factor: bool) -> Any:
    """Draw the rate and its band. The band of a few events may be far wider, and does not set the axis."""
    color, is_discrete = PALETTE[series_index], is_factor or len(x) == 1
    options: dict[str, Any] = {"linestyle": LINE_STYLES[series_index], "linewidth": 2}
    if is_discrete:
        options = {
            "linestyle": "",
            "marker": MARKERS[series_index],
            "markersize": 8,
            "markeredgecolor": "black",
        }
    (line,) = ax.plot(x, limits.estimate, color=color, zorder=3, **options)
    data_limits = ax.dataLim.frozen()
    if is_discrete:
        ax.vlines(x, limits.lower, limits.upper, color, linewidth=2, zorder=2.5)
    else:
        ax.fill_between(x, limits.lower, limits.upper, color=color, alpha=0.2, linewidth=0)
    ax.dataLim.y1 = min(ax.dataLim.y1, _MAX_BAND_HEIGHT * data_limits.y1)
    ax.autoscale_view()
    return line


def draw_data(
    ax: Axes, sample: Observed, totals: list[BinTotals], is_factor: bool, scale: float, points: str = "auto"
) -> str:
    """Draw the sampled rows, or bins if the rows would flatten the curve. Return a note that says which."""
    merged = [
        bins if is_factor else bins.merge_bins(_MAX_SHOWN_BINS // min(len(totals), 2)) for bins in totals
    ]
    rates = sample.events / sample.exposure
    max_bin_rate = max(bins.rate.max(initial=0) for bins in merged)
    is_binned = rates.max() > _MAX_ROW_HEIGHT * max_bin_rate > 0 if points == "auto" else points == "bins"
    max_exposure = max(bins.exposure.max(initial=0) for bins in merged)
    jitter = is_factor * np.random.default_rng(0).uniform(-0.08, 0.08, len(sample.x))
    for series_index, bins in enumerate(merged):
        color, shift = PALETTE[series_index], is_factor * compute_dodge_offset(series_index, len(totals))
        if is_binned:
            areas = _MAX_MARKER_AREA * (4 if is_factor else 1) * bins.exposure / max_exposure
            ax.scatter(bins.x + shift, scale * bins.rate, areas, facecolors="none", edgecolors=color)
        else:
            is_shown = sample.group == series_index
            style.draw_points(
                ax, (sample.x + shift + jitter)[is_shown], scale * rates[is_shown], color, len(rates)
            )
    return _BIN_NOTE if is_binned else ""
