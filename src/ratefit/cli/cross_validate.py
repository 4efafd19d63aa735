"""The `ratefit cross-validate` command."""

import inspect
from pathlib import Path
from typing import Any

import click

from ratefit.api.bayes import bayes
from ratefit.api.cross_validation import METHODS, cross_validate
from ratefit.api.fit import fit
from ratefit.cli import bayes as bayes_command
from ratefit.cli import common
from ratefit.cli import fit as fit_command
from ratefit.cli.priors import read_priors
from ratefit.cli.table_output import add_output_options, emit_table

_ARGUMENTS = {
    "fit": {*inspect.signature(fit).parameters},
    "bayes": {*inspect.signature(bayes).parameters, "prior"},
}


@click.command("cross-validate", short_help="Score a model's predictions for held-out folds.")
@common.add_file_argument
@click.argument("formula")
@click.option("--folds", default="5", show_default=True, metavar="N|COLUMN", help="Or a column of folds.")
@click.option("--by", metavar="COLUMN", help="Hold out whole groups.  [default: --cluster]")
@click.option("--method", type=click.Choice(METHODS), default="fit", show_default=True)
@click.option("--seed", default=0, show_default=True, help="For the assignment to folds.")
@add_output_options
def run_command(
    file: common.DataFile, formula: str, folds: str, by: str | None, method: str, seed: int,
    format: str, output: Path | None, **options: Any,
) -> None:  # fmt: skip
    """Fit FORMULA to FILE without each fold in turn, and score its predictions for that fold.

    \b
    Example:
      ratefit cross-validate policies.csv "claims ~ area + ns(age, 4)" --exposure years --folds 10
    """
    get_source = click.get_current_context().get_parameter_source
    given = {k: v for k, v in options.items() if get_source(k) is not click.ParameterSource.DEFAULT}
    if unknown := sorted(given.keys() - _ARGUMENTS[method]):
        raise click.UsageError(f"--{unknown[0].replace('_', '-')} does not apply to --method {method}.")
    if "prior" in given:
        given["priors"] = read_priors(given.pop("prior"))
    common.check_outputs([output], [file.path, *filter(None, [given.get("neighbors")])])
    given |= {"folds": int(folds) if folds.isdecimal() else folds, "by": by, "method": method, "seed": seed}
    with common.collect_findings() as findings:
        table = cross_validate(formula, file.to_source(), **given)
    emit_table(table, format, output, table["rows"][-1], list(dict.fromkeys(findings)))


def _list_model_options() -> list[click.Parameter]:
    """Take the options of `fit` and `bayes` that describe a model, and not its presentation."""
    names = (_ARGUMENTS["fit"] | _ARGUMENTS["bayes"]) - {"formula", "seed", "level", "focus", "per"}
    options: dict[str | None, click.Parameter] = {}
    for parameter in (*fit_command.run_command.params, *bayes_command.run_command.params):
        options.setdefault(parameter.name, parameter)
    return [parameter for name, parameter in options.items() if name in names]


run_command.params += _list_model_options()
