"""The `ratefit estimate` command, and the `--estimate` option of the commands that fit a model."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ratefit.api.load import load
from ratefit.api.presented import Presented
from ratefit.cli import PARAMETERS_KEY, common, part_estimands, series_estimands  # noqa: F401 (it registers its estimands)
from ratefit.cli.estimands import ESTIMANDS
from ratefit.cli.table_output import add_output_options, emit_table


def run_estimand(result: Presented, name: str, format: str, output: Path | None, **options: Any) -> None:
    callback = ESTIMANDS[name].callback
    assert callback is not None
    with common.collect_findings() as findings:
        table = callback(result, **options)
    emit_table(table, format, output, result.nobs, [*result.findings, *findings], level=result.level)


def list_output_paths(parameters: Sequence[click.Parameter], options: Mapping[str, Any]) -> list[Path | None]:
    return [options[str(parameter.name)] for parameter in parameters if parameter.type is common.OUTPUT_PATH]


def list_input_names(parameters: Sequence[click.Parameter], options: Mapping[str, Any]) -> list[str]:
    """List the files that an estimand reads: its parameters of type `INPUT_PATH`."""
    names = [options[str(parameter.name)] for parameter in parameters if parameter.type is common.INPUT_PATH]
    return [name for name in names if name is not None]


def _build_command(name: str, function: Callable[..., None]) -> click.Command:
    """Build a command with the parameters of `function`, then the estimand's, then those of the output."""
    estimand, command = ESTIMANDS[name], click.command(name, help=ESTIMANDS[name].help)(function)
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    command.params = [*arguments, *estimand.params, *(p for p in command.params if p not in arguments)]
    return command


def parse_estimand(parent: click.Context, arguments: Sequence[str]) -> click.Context:
    """Parse what follows --estimate, so that a mistake is reported before the model is fitted."""
    if not arguments or arguments[0] not in ESTIMANDS:
        raise click.UsageError(f"--estimate takes one of {', '.join(ESTIMANDS)}, then its options.", parent)
    name, *rest = arguments
    command = _build_command(name, add_output_options(lambda **_: None))
    parent.meta.setdefault(PARAMETERS_KEY, []).extend(command.params)
    inherited = {key: value for key in ("format", "per") if (value := parent.params[key]) is not None}
    return command.make_context(f"--estimate {name}", rest, parent, default_map=inherited)


def _build_saved_command(name: str) -> click.Command:
    @click.argument("model")
    @common.add_data_option
    @add_output_options
    def run_on_saved_model(model: str, file: common.DataFile | None, **options: Any) -> None:
        parameters = click.get_current_context().command.params
        inputs = [model, *([file.path] if file else []), *list_input_names(parameters, options)]
        common.check_outputs(list_output_paths(parameters, options), inputs)
        result = load(model)
        run_estimand(result.with_data(file.to_source()) if file else result, name, **options)

    return _build_command(name, run_on_saved_model)


@click.group(
    "estimate",
    commands=[_build_saved_command(name) for name in ESTIMANDS],
    short_help="Comparisons, tests and tables from a saved result.",
)
def run_command() -> None:
    """Compute an estimand from MODEL, which --save wrote. One that averages over rows needs --data.

    For a fresh fit, end `ratefit fit` or `ratefit bayes` with --estimate and the same words, without MODEL.

    \b
    Examples:
      ratefit estimate compare-levels model.json smoke --by sex --plot forest.png
      ratefit estimate marginal-effects model.json age --data cohort.csv
      ratefit fit cohort.csv "deaths ~ smoke * sex" --exposure pyears --estimate test-terms
    """
