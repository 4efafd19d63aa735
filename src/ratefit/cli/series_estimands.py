"""The estimands of `ratefit estimate` that sum over rows: totals, attributable and excess events, scores."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import polars as pl

from ratefit.api.presented import Presented
from ratefit.cli import common
from ratefit.cli.estimands import group_option, over_option, register_estimand, unseen_option
from ratefit.cli.settings import make_setting_option, parse_setting
lazy from ratefit.presentation.figure_files import write_figure

new_option = click.option(
    "--new", type=common.INPUT_PATH, required=True, metavar="FILE", help="The new rows."
)


def _make_plot_option(content: str) -> Callable[[Any], Any]:
    help = f"Draw {content}: png, svg or pdf."
    return click.option("--plot", type=common.OUTPUT_PATH, metavar="FILE", help=help)


@register_estimand("attributable-events")
@make_setting_option("--baseline", "The counterfactual value, as in policy=0.", required=True)
@over_option
@group_option
@_make_plot_option("the series and its counterfactual")
def estimate_attributable_events(
    result: Presented, baseline: dict[str, str], over: str | None, group: str | None, plot: Path | None
) -> pl.DataFrame:
    """Events attributable to a difference from the baseline, and their fraction. Negative if averted."""
    setting = parse_setting(result, baseline)
    table = result.estimate_attributable_events(setting, data=common.open_rows(over), group=group)
    if plot:
        write_figure(result.plot.series(setting, group=group), plot)
    return table


@register_estimand("total")
@new_option
@group_option
@unseen_option
def predict_total(result: Presented, new: str, group: str | None, unseen: str) -> pl.DataFrame:
    """The expected count, summed over new rows."""
    return result.predict_total(common.open_rows(new), group=group, unseen=unseen)


@register_estimand("excess")
@new_option
@group_option
@_make_plot_option("the series and its projection")
def estimate_excess(result: Presented, new: str, group: str | None, plot: Path | None) -> pl.DataFrame:
    """Observed against expected events in new rows, such as excess deaths."""
    rows = common.open_rows(new)
    table = result.estimate_excess(rows, group=group)
    if plot:
        write_figure(result.plot.series(new=rows, group=group), plot)
    return table


@register_estimand("scores")
@new_option
@group_option
@_make_plot_option("the lift, or with --by actual over expected")
@click.option("--by", metavar="COLUMN", help="For --plot: the column on the x axis.")
def score_predictions(
    result: Presented, new: str, group: str | None, plot: Path | None, by: str | None
) -> pl.DataFrame:
    """Deviance, actual over expected and Gini, for held-out rows."""
    if by is not None and plot is None:
        raise click.UsageError("--by requires --plot.")
    rows, plots = common.open_rows(new), result.plot
    table = result.score_predictions(rows, group=group)
    if plot:
        write_figure(
            plots.actual_expected(by, rows, group=group) if by else plots.lift(rows, group=group), plot
        )
    return table
