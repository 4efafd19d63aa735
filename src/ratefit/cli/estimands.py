"""The estimands of `ratefit estimate` and `--estimate`. Each is a function of a result and its options."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import polars as pl

from ratefit.api.presented import Presented
from ratefit.cli import common
from ratefit.cli.settings import (
    make_setting_option,
    parse_scores,
    parse_setting,
    parse_value_lists,
    parse_values,
)
from ratefit.postestimation.prediction_design import GROUP_CHOICES, UNSEEN_CHOICES
from ratefit.presentation.journal import AnnotatedTable
from ratefit.results.result import INTERVALS
lazy from ratefit.postestimation.paper import build_paper_table
lazy from ratefit.presentation.figure_files import write_figure
lazy from ratefit.presentation.paper import format_paper_table
lazy from ratefit.presentation.plots.comparisons import draw_comparisons

ESTIMANDS: dict[str, click.Command] = {}

type Estimand = Callable[..., pl.DataFrame | AnnotatedTable]


def register_estimand(name: str) -> Callable[[Estimand], Estimand]:
    """Register a function of a result and of its click parameters. Its docstring is the help."""

    def register_function(function: Estimand) -> Estimand:
        ESTIMANDS[name] = click.command(name)(function)
        return function

    return register_function


group_option = click.option(
    "--group", type=click.Choice(GROUP_CHOICES), help="With random effects, whom the rates are for."
)
unseen_option = click.option(
    "--unseen",
    type=click.Choice(UNSEEN_CHOICES),
    default="error",
    show_default=True,
    help="Whether to refuse or to average over a group that no fitted row has.",
)
over_option = click.option(
    "--over", type=common.INPUT_PATH, metavar="FILE", help="Use these rows, not the fitted ones."
)
values_option = click.option("--values", metavar="VALUE,...", help="The values to compare.")


@register_estimand("rate-ratios")
@make_setting_option("--increment", "Give a numeric term's ratio for this many units, as in bmi=5.")
@click.option("--interval", type=click.Choice(INTERVALS), default="wald", show_default=True)
@click.option("--baseline", is_flag=True, help="Start with the rate at typical values.")
def estimate_rate_ratios(result: Presented, increment: dict[str, str], **options: Any) -> pl.DataFrame:
    """The exponentiated coefficients."""
    return result.rate_ratios(parse_setting(None, increment), **options)


@register_estimand("paper-table")
@click.option("--per", type=float, help="Give rates per this much exposure, such as 1000.")
@make_setting_option("--increment", "Give a numeric term's ratio for this many units, as in bmi=5.")
@click.option(
    "--values", multiple=True, metavar="COLUMN=VALUE,...", help="Points on a curve, the reference first."
)
@make_setting_option("--at", "The subgroup or value of a column in an interaction.")
@common.make_columns_option("--terms", "The variables to include, in order.")
@click.option("--crude/--no-crude", default=True, help="Refit with each variable alone.")
@make_setting_option("--label", "Rename a variable, or a level written as smoke[1].", "labels")
@click.option("--title", help="A caption above the table.")
def build_paper_layout(
    result: Presented,
    per: float | None,
    increment: dict[str, str],
    values: tuple[str, ...],
    at: dict[str, str],
    terms: tuple[str, ...],
    crude: bool,
    labels: dict[str, str],
    title: str | None,
) -> AnnotatedTable:
    """Each level's events and rate, with crude and adjusted ratios."""
    settings = parse_setting(None, increment), parse_value_lists(result, values), parse_setting(result, at)
    paper = build_paper_table(result, per, *settings, terms, crude)
    return format_paper_table(result, paper, labels=labels)._replace(title=title)


@register_estimand("ratio-curve")
@click.argument("column")
@values_option
@click.option("--reference", metavar="VALUE", help="By default the mean, or the first level.")
@make_setting_option("--at", "Hold a column that modifies the effect at this value.")
def estimate_ratio_curve(
    result: Presented, column: str, values: str | None, reference: str | None, at: dict[str, str]
) -> pl.DataFrame:
    """The rate ratio along COLUMN, through splines and interactions."""
    parsed = None if reference is None else parse_setting(result, {column: reference})[column]
    return result.ratio_curve(column, parse_values(result, column, values), parsed, parse_setting(result, at))


@register_estimand("adjusted-rates")
@click.argument("by", nargs=-1, required=True, metavar="COLUMN[=VALUE,...]...")
@common.per_option
@group_option
@over_option
def estimate_adjusted_rates(
    result: Presented, by: tuple[str, ...], over: str | None, **options: Any
) -> pl.DataFrame:
    """The rate if everyone had each value of the columns."""
    return result.adjusted_rates(parse_value_lists(result, by), data=common.open_rows(over), **options)


@register_estimand("contrast")
@make_setting_option("--set", "The first setting.", "first", required=True)
@make_setting_option("--against", "The reference setting.", required=True)
@common.per_option
@group_option
@over_option
def estimate_contrast(
    result: Presented, first: dict[str, str], against: dict[str, str], over: str | None, **options: Any
) -> pl.DataFrame:
    """The ratio and the difference of two adjusted rates."""
    return result.contrast(
        parse_setting(result, first), parse_setting(result, against), data=common.open_rows(over), **options
    )


@register_estimand("compare-levels")
@click.argument("column")
@common.make_columns_option("--by", "Compare within the subgroups of these columns.")
@click.option("--pairs", default="reference", show_default=True, help="reference or all.")
@click.option("--adjust", metavar="METHOD", help="holm or tukey, for the p-values and the limits.")
@values_option
@group_option
@click.option("--plot", type=common.OUTPUT_PATH, metavar="FILE", help="Write a forest plot: png, svg or pdf.")
def compare_levels(
    result: Presented, column: str, values: str | None, plot: Path | None, **options: Any
) -> pl.DataFrame:
    """Rate ratios between the levels of COLUMN, overall or by subgroup."""
    options["values"] = parse_values(result, column, values)
    table = result.compare_levels(column, **options)
    if plot:
        write_figure(draw_comparisons(result, table, column, options["adjust"]), plot)
    return table


@register_estimand("area-risks")
@click.option(
    "--above", default=1.0, show_default=True, help="Give the probability of a relative risk above this."
)
@click.option(
    "--map", "geometry", type=common.INPUT_PATH, metavar="FILE", help="GeoJSON polygons, for --plot."
)
@click.option(
    "--value", default="estimate", show_default=True, help="To map: estimate, lower, upper or probability."
)
@click.option("--plot", type=common.OUTPUT_PATH, metavar="FILE", help="Write a choropleth: png, svg or pdf.")
def estimate_area_risks(
    result: Presented, above: float, geometry: str | None, value: str, plot: Path | None
) -> pl.DataFrame:
    """Each area's relative risk under bym2(), and the probability that it exceeds a value."""
    if (geometry is None) != (plot is None):
        raise click.UsageError("--map and --plot must be given together.")
    if plot:
        write_figure(result.plot.choropleth(geometry, value, above=above), plot)
    return result.estimate_area_risks(above)


@register_estimand("additive-interaction")
@click.argument("exposures", nargs=2, metavar="COLUMN[=VALUE,...] COLUMN[=VALUE,...]")
@group_option
def estimate_additive_interaction(
    result: Presented, exposures: tuple[str, str], **options: Any
) -> pl.DataFrame:
    """The relative excess risk due to interaction (RERI)."""
    first, second = (parse_value_lists(result, [exposure]) for exposure in exposures)
    return result.estimate_additive_interaction(first, second, **options)


@register_estimand("marginal-effects")
@click.argument("columns", nargs=-1)
@group_option
def estimate_marginal_effects(result: Presented, columns: tuple[str, ...], **options: Any) -> pl.DataFrame:
    """Average marginal effects on the expected count."""
    return result.estimate_marginal_effects(columns, **options)


@register_estimand("test-terms")
@click.argument("terms", nargs=-1)
def compute_term_tests(result: Presented, terms: tuple[str, ...]) -> pl.DataFrame:
    """A test of each term, or one joint test of TERMS."""
    return result.test(terms) if terms else result.test_terms()


@register_estimand("test-linearity")
@click.argument("term")
def compute_linearity_test(result: Presented, term: str) -> pl.DataFrame:
    """The test that a spline or polynomial is a straight line."""
    return result.test_linearity(term)


@register_estimand("test-hypothesis")
@click.argument("hypotheses", nargs=-1, required=True)
def compute_hypothesis_test(result: Presented, hypotheses: tuple[str, ...]) -> pl.DataFrame:
    """The joint test of equations of the coefficients, such as "a = b"."""
    return result.test_hypothesis(hypotheses)


@register_estimand("test-trend")
@click.argument("column")
@click.option("--scores", metavar="LEVEL[=SCORE],...", help="The levels in order, or each with its score.")
@group_option
def compute_trend_test(result: Presented, column: str, scores: str | None, **options: Any) -> pl.DataFrame:
    """The test for a linear trend over the levels of COLUMN."""
    return result.test_trend(
        column, None if scores is None else parse_scores(result, column, scores), **options
    )
