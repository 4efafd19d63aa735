"""The estimands of zero-inflated, hurdle and truncated models."""

import click
import polars as pl

from ratefit.api.presented import Presented
from ratefit.cli import common
from ratefit.cli.estimands import group_option, register_estimand, unseen_option
from ratefit.cli.settings import make_setting_option, parse_setting, parse_value_lists
from ratefit.postestimation.part_predictions import MAX_COUNTS

rows_argument = click.argument("rows", type=common.INPUT_PATH, metavar="FILE")


@register_estimand("overall-ratios")
@common.make_columns_option("--terms", "The variables to include, in order.")
@make_setting_option("--increment", "Give a numeric term's ratio for this many units, as in bmi=5.")
@click.option(
    "--values", multiple=True, metavar="COLUMN=VALUE,...", help="Points on a curve, the reference first."
)
def estimate_overall_ratios(
    result: Presented, terms: tuple[str, ...], increment: dict[str, str], values: tuple[str, ...]
) -> pl.DataFrame:
    """Ratios of overall rates, standardised through every part of the model."""
    increments, points = parse_setting(None, increment), parse_value_lists(result, values)
    return result.estimate_overall_ratios(terms or None, increments=increments or None, values=points or None)


@register_estimand("parts")
@rows_argument
@group_option
@unseen_option
def predict_parts(result: Presented, rows: str, group: str | None, unseen: str) -> pl.DataFrame:
    """Each part of the model, for each row of FILE."""
    return result.predict_parts(common.open_rows(rows), group=group, unseen=unseen)


@register_estimand("probabilities")
@rows_argument
@click.option(
    "--max-count", type=click.IntRange(0, MAX_COUNTS - 1), default=0, help="The largest k.  [default: 0]"
)
@group_option
@unseen_option
def predict_probabilities(
    result: Presented, rows: str, max_count: int, group: str | None, unseen: str
) -> pl.DataFrame:
    """P(y = k) from k = 0, for each row of FILE."""
    return result.predict_probabilities(
        common.open_rows(rows), range(max_count + 1), group=group, unseen=unseen
    )
