"""Plots of actual against expected events, for fitted or held-out rows."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ratefit.arguments import check_column, check_integer, check_positive
from ratefit.postestimation.calibration import MAX_LEVEL_COUNT, tabulate_calibration
from ratefit.presentation import summary
from ratefit.presentation.plots import style
from ratefit.presentation.plots.style import PALETTE
from ratefit.results.result import Result


def plot_lift(
    result: Result,
    new: Any = None,
    *,
    bins: int = 10,
    per: float | None = None,
    group: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Actual and predicted rates in bins of equal exposure, from the lowest predicted rate to the highest.

    Args:
        new: Held-out rows, with their outcome. By default the fitted rows.
        bins: The number of bins. Rows with one predicted rate stay together.
        per: The unit of exposure.
        group: As in `predict_rate`.
        ax: The axes to draw on.

    Returns:
        The figure.

    Raises:
        RatefitError: If `new` lacks a column, or is omitted and the fitted rows are not attached.
    """
    table = tabulate_calibration(result, None, new, check_integer("bins", bins, 2, MAX_LEVEL_COUNT), group)
    per = check_positive("per", summary.choose_rate_multiplier(result) if per is None else per)
    expected, actual, lower, upper = (
        per * (table[name] / table["exposure"]).to_numpy()
        for name in ("expected", "actual", "lower", "upper")
    )
    figure, ax = style.prepare_axes(ax)
    x = np.arange(table.height)
    points = ax.errorbar(x, actual, [actual - lower, upper - actual], fmt="o", color=PALETTE[0])
    (line,) = ax.plot(x, expected, "s--", color=PALETTE[1], markersize=4, zorder=3)
    style.add_legend(
        ax, [(points, f"Actual ({100 * result.level:g}% interval)"), (line, "Predicted")], loc="upper left"
    )
    style.configure_level_axis(ax, table["label"].to_list())
    ax.set(xlabel="Bin of predicted rate", ylabel=style.escape_text(summary.format_rate_label(result, per)))
    style.add_subtitle(ax, _describe_rows(new))
    return figure


def plot_actual_expected(
    result: Result,
    column: str | None = None,
    new: Any = None,
    *,
    bins: int = 10,
    group: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Actual over expected events for each level or bin of a column. A pattern suggests a missing term.

    Args:
        column: A column of the model, or any column of `new`. By default, the predicted rate.
        new: Held-out rows, with their outcome. By default the fitted rows.
        bins: The number of bins, of equal exposure, for a numeric column with more values than that.
        group: As in `predict_rate`.
        ax: The axes to draw on.

    Returns:
        The figure.

    Raises:
        RatefitError: If `new` lacks a column, or is omitted and the fitted rows are not attached.
    """
    column = None if column is None else check_column("column", column)
    table = tabulate_calibration(result, column, new, check_integer("bins", bins, 2, MAX_LEVEL_COUNT), group)
    ratio, lower, upper = (
        (table[name] / table["expected"]).to_numpy() for name in ("actual", "lower", "upper")
    )
    figure, ax = style.prepare_axes(ax)
    ax.errorbar(np.arange(table.height), ratio, [ratio - lower, upper - ratio], fmt="o", color=PALETTE[0])
    style.draw_reference_line(ax, "y", 1)
    style.configure_level_axis(ax, table["label"].to_list())
    label = f"Actual / expected ({100 * result.level:g}% interval)"
    ax.set(xlabel=style.truncate_label(column or "Bin of predicted rate"), ylabel=label)
    style.add_subtitle(ax, _describe_rows(new))
    return figure


def _describe_rows(new: Any) -> str:
    return "the fitted rows, which flatter the model" if new is None else "new rows"
