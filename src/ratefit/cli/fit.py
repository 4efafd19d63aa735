"""The `ratefit fit` command."""

from typing import Any

import click

from ratefit.api.fit import Fit, fit
from ratefit.cli import common, modelling
from ratefit.covariance.kinds import KINDS
from ratefit.families import FAMILIES
from ratefit.results.result import INTERVALS


@click.command(
    "fit", cls=modelling.ModelCommand, short_help="Fit a rate model by likelihood, with robust errors."
)
@modelling.add_model_options
@click.option(
    "--family", default="poisson", show_default=True, metavar="NAME", help=", ".join(FAMILIES) + "."
)
@modelling.add_part_options
@click.option("--se", default="auto", show_default=True, metavar="KIND", help=", ".join(KINDS) + ".")
@common.make_columns_option(
    "--cluster", "Rows may be correlated within the groups of this column, or of two."
)
@click.option("--strata", metavar="COLUMN", help="A survey's strata. --cluster is its sampling unit.")
@click.option("--subpopulation", metavar="COLUMN", help="Fit the rows of a survey where this column is 1.")
@click.option("--correlation", metavar="KIND", help="exchangeable fits by GEE within the clusters.")
@click.option(
    "--quadrature", type=int, help="Nodes for one random intercept; 1 is the Laplace approximation."
)
@click.option("--time", metavar="COLUMN", help="Orders the rows. The errors allow for serial correlation.")
@click.option("--lags", type=int, help="For --se HAC: units of --time, or else rows in their order.")
@click.option("--replicates", type=int, help="For --se bootstrap.  [default: 1000]")
@click.option(
    "--interval",
    type=click.Choice(INTERVALS, case_sensitive=False),
    help="Print the rate ratios with this kind of limits. exact compares the levels of one factor.",
)
@click.option("--profile", is_flag=True, help="Print profile limits for the coefficients, sds and alpha.")
def run_command(
    file: common.DataFile, formula: str, interval: str | None, profile: bool, **options: Any
) -> None:
    """Fit FORMULA to FILE (a path, a quoted glob, or - for standard input).

    \b
    Examples:
      ratefit fit cohort.csv "deaths ~ smoke + ns(age, 4)" --exposure pyears
      ratefit fit visits.dta "falls ~ drug + (1 | ward)" --exposure days --family negbin
      ratefit fit "claims/*.parquet" "n ~ age | region" --exposure years --format csv --ratios
    """
    output = modelling.extract_output_options(options)
    modelling.run_model_command(
        lambda data: fit(formula, data, **options),
        file,
        interval=interval,
        build_table=Fit.compute_profile_intervals if profile else None,
        **output,
    )
