"""Plots in time order: the series with its fitted and counterfactual values, and the autocorrelation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from scipy import special
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import MaxNLocator

from ratefit.arguments import check_column, check_integer, check_positive
from ratefit.arrays import Array
from ratefit.covariance.time_index import TimeIndex, index_fitted_rows
from ratefit.data.decimal_years import convert_years_to_days
from ratefit.data.labels import format_label
from ratefit.errors import RatefitError, suggest_name
from ratefit.formula.chunk import Chunk
from ratefit.postestimation.autocorrelation import compute_autocorrelations, find_time_index
from ratefit.postestimation.new_rows import allow_new_levels, read_new_rows
from ratefit.postestimation.series import tabulate_series
from ratefit.presentation import summary
from ratefit.presentation.plots import style
from ratefit.presentation.plots.style import GREY, PALETTE, Panels
from ratefit.results.result import Result

_MAX_PANEL_COUNT = 12
_MAX_LAG_COUNT = 1_000
_MAX_CONNECTED_GAP = 1.5  # in steps


def plot_series(
    result: Result,
    baseline: Mapping[str, Any] | None = None,
    *,
    time: str | None = None,
    new: Any = None,
    by: str | None = None,
    per: float | None = None,
    group: str | None = None,
    ax: Panels = None,
) -> Figure:
    """Observed and fitted values over time, summed over the rows of each time. The bands are for the mean.

    Args:
        baseline: Adds the counterfactual with these values, as in {"policy": 0}, where it differs.
        time: The column on the x axis. By default it is the model's `time`, or a predictor of dates.
        new: Rows that were not fitted, with their outcome, to show beside the model's projection.
        by: A column of the model. Each of its values gets a panel.
        per: The unit of exposure. Without an exposure, the plot shows counts.
        group: As in `predict_rate`.
        ax: The axes to draw on, one for each panel.

    Returns:
        The figure.

    Raises:
        RatefitError: If there is no time column, or the fitted rows are not attached.
    """
    model, spec = result.model, result.model.spec
    index, group = _build_index(result, time), allow_new_levels(model, group)
    per = check_positive("per", summary.choose_rate_multiplier(result) if per is None else per)
    chunks = model.require_frame("A plot of the series").chunks.require_in_memory("A plot of the series")
    if by is not None and check_column("by", by) not in spec.columns:
        raise RatefitError(f"by={by!r} is not a column of the model. {suggest_name(by, spec.columns)}")
    panels, new_panels = _split_chunks(chunks, by), {}
    if new is not None:
        required = [index.column, *filter(None, [by])]
        rows = read_new_rows(model, new, group, with_outcome=True, required=required)
        new_panels = _split_chunks(rows.chunks.parts, by)
    size = (7.0, 4.0 if len(panels) == 1 else 2.4)
    column_count = 1 if len(panels) < 4 else 2
    figure, axes = style.prepare_panels(ax, len(panels), size, column_count, sharex=True)
    for (label, parts), panel in zip(panels.items(), axes, strict=True):
        fitted = tabulate_series(result, parts, index.column, {}, group)
        lines = [("Fitted", fitted, PALETTE[0], "-")]
        if label in new_panels:
            projected = tabulate_series(result, new_panels[label], index.column, {}, group)
            lines.append(("Expected", projected, PALETTE[2], "--"))
        points = _scale_table(result, pl.concat(line[1] for line in lines), per)
        x = _to_axis(index, points["time"].to_numpy())
        entries = [(style.draw_points(panel, x, points["observed"].to_numpy(), "0.2", len(x)), "Observed")]
        if baseline is not None:
            table = tabulate_series(result, parts, index.column, baseline, group)
            table = table.filter(~np.isclose(table["estimate"], fitted["estimate"], rtol=1e-9, atol=0))
            setting = ", ".join(f"{name} = {format_label(value)}" for name, value in baseline.items())
            lines.append((f"If {setting}", table, PALETTE[1], "--"))
        for name, table, color, line_style in lines:
            entries.append(
                (_draw_line(panel, index, _scale_table(result, table, per), color, line_style), name)
            )
        _label_axes(panel, result, index, per)
        if by is not None:
            style.add_subtitle(panel, f"where {by} = {format_label(label)}")
        if ax is None and panel not in axes[-column_count:]:
            panel.set_xlabel("")
        if panel is axes[0]:
            height = 1.0 if by is None else 1.12  # above the subtitle
            style.add_legend(
                panel,
                entries,
                ncols=len(entries),
                loc="lower left",
                bbox_to_anchor=(0, height),
                borderaxespad=0,
            )
    return figure


def _build_index(result: Result, time: str | None) -> TimeIndex:
    frame = result.model.require_frame("A plot in time order")
    if time is None:
        if (index := find_time_index(frame)) is None:
            raise RatefitError("The model has no time column. Name one with time=, here or in the fit.")
        return index
    names = frame.chunks.find_first(lambda chunk: list(chunk.numbers) if chunk.row_count else None) or []
    if check_column("time", time) not in names:
        raise RatefitError(
            f"time={time!r} is not a numeric column of the model. Refit with time={time!r}. "
            f"{suggest_name(time, names)}"
        )
    return index_fitted_rows(frame, time)


def _split_chunks(chunks: list[Chunk], by: str | None) -> dict[Any, list[Chunk]]:
    panels: dict[Any, list[Chunk]] = {}
    for chunk in filter(lambda chunk: chunk.row_count, chunks):
        if by is None:
            panels.setdefault(None, []).append(chunk)
            continue
        values = chunk.get_column(by)
        for value in values.unique().head(_MAX_PANEL_COUNT + 1):
            panels.setdefault(value, []).append(chunk.select_rows(np.flatnonzero(values == value)))
    if len(panels) > _MAX_PANEL_COUNT:
        raise RatefitError(f"by={by!r} has more than {_MAX_PANEL_COUNT} values. Leave it out, to sum them.")
    return dict(sorted(panels.items()))


def _scale_table(result: Result, table: pl.DataFrame, per: float) -> pl.DataFrame:
    if result.model.spec.exposure_name is None and not result.model.totals.is_risk:
        return table
    return table.with_columns(pl.exclude("time", "exposure") * per / pl.col("exposure"))


def _to_axis(index: TimeIndex, times: Array) -> Array:
    return (convert_years_to_days(times) * 86_400).astype("datetime64[s]") if index.is_date else times


def _draw_line(ax: Axes, index: TimeIndex, table: pl.DataFrame, color: str, line_style: str) -> Any:
    """A regular series is broken at its gaps."""
    times, columns = table["time"].to_numpy(), table["estimate", "lower", "upper"].to_numpy()
    breaks = np.flatnonzero(np.diff(times) > _MAX_CONNECTED_GAP * index.step) + 1
    breaks = breaks if 10 * len(breaks) < len(times) else breaks[:0]
    x = _to_axis(index, np.insert(times, breaks, times[breaks]))
    estimate, lower, upper = np.insert(columns, breaks, np.nan, axis=0).T
    ax.fill_between(x, lower, upper, color=color, alpha=0.18, linewidth=0)
    return ax.plot(x, estimate, color=color, linestyle=line_style, linewidth=1.4)[0]


def _label_axes(ax: Axes, result: Result, index: TimeIndex, per: float) -> None:
    spec = result.model.spec
    has_rates = spec.exposure_name is not None or result.model.totals.is_risk
    label = summary.format_rate_label(result, per) if has_rates else spec.formula.response.typed
    ax.set(xlabel=style.truncate_label(index.column), ylabel=style.escape_text(label))
    if index.is_date:
        ax.xaxis.set_major_locator(locator := AutoDateLocator())
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def plot_autocorrelation(
    result: Result, lags: int | None = None, *, time: str | None = None, ax: Axes | None = None
) -> Figure:
    """The correlation of Pearson residuals at each lag, within each series, and its range under independence.

    Args:
        lags: The largest lag, in steps of the series. By default a third of its length, from 1 to 60.
        time: The column that orders the rows. By default it is the model's `time`, or a predictor of dates.
        ax: The axes to draw on.

    Returns:
        The figure.

    Raises:
        RatefitError: If there is no time column, or the fitted rows are not attached.
    """
    index = _build_index(result, time)
    default = int(np.clip(len(index.times) // 3, 1, 60))
    lag_count = default if lags is None else check_integer("lags", lags, 1, _MAX_LAG_COUNT)
    values, errors = compute_autocorrelations(
        result.get_fitted_values("An autocorrelation"), index, lag_count
    )
    figure, ax = style.prepare_axes(ax)
    x, limits = np.arange(1, lag_count + 1), special.ndtri((1 + result.level) / 2) * errors
    ax.fill_between(x, -limits, limits, color=GREY, alpha=0.15, linewidth=0)
    ax.vlines(x, 0, values, color=PALETTE[0], linewidth=1.4)
    ax.scatter(x, values, 14, PALETTE[0])
    style.draw_reference_line(ax, "y", 0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=f"Lag, in steps of {style.truncate_label(index.column)}", ylabel="Residual autocorrelation")
    style.add_subtitle(ax, f"the band holds {100 * result.level:g}% of the values for independent rows")
    return figure
