"""The public `compare` and `write_comparison` functions."""

from typing import cast, overload

import polars as pl

from ratefit.arguments import check_choice
from ratefit.errors import RatefitError
from ratefit.postestimation.comparison import Results, build_comparison, name_results
from ratefit.presentation.comparison import format_comparison
from ratefit.presentation.level_labels import Labels
from ratefit.presentation.table_files import find_table_format, write_table
from ratefit.presentation.tables import FORMATS
from ratefit.writing import OutputPath


@overload
def compare(*results: Results, format: None = None) -> pl.DataFrame: ...
@overload
def compare(*results: Results, format: str, scale: str = ..., labels: Labels = ...) -> str: ...
def compare(
    *results: Results, format: str | None = None, scale: str = "ratio", labels: Labels = None
) -> pl.DataFrame | str:
    """Coefficients and measures of fit, with a column for each result. A mapping gives the columns' names.

    The rows are each `term`'s `estimate`, `se`, `lower` and `upper`, as in `table()`, and then `nobs`, AIC
    for fits, LOO for posteriors, and the likelihood-ratio test of each fit against the one before it.
    Beside a zero part or truncation, the log overall ratios come first, as `overall TERM`.
    A figure that would mislead is null, and `note` says why.

    Args:
        results: Two or more results, or one list or mapping of them.
        format: "text", "markdown", "latex", "html" or "csv" gives a table to read, as a string.
        scale: With `format`: "ratio" with intervals, or "coefficient" with standard errors.
        labels: With `format`: other names for coefficients and results.

    Returns:
        A DataFrame, or with `format` a string.

    Raises:
        RatefitError: If there are under two results, or their intervals have different levels.
    """
    named_results = name_results(results[0] if len(results) == 1 else cast(Results, results))
    table = build_comparison(named_results)
    if format is None:
        if scale != "ratio" or labels is not None:
            raise RatefitError('scale= and labels= apply to a formatted table. Give format=, such as "text".')
        return table
    return format_comparison(named_results, table, scale, labels).render_table(
        check_choice("format", format, FORMATS)
    )


def write_comparison(
    path: OutputPath, *results: Results, scale: str = "ratio", labels: Labels = None, title: str | None = None
) -> None:
    """Write the formatted table of `compare`, in the format that the extension of `path` selects.

    Args:
        path: As for `write_table`.
        results: Two or more results, or one list or mapping of them.
        scale: "ratio" with intervals, or "coefficient" with standard errors.
        labels: Other names for coefficients and results.
        title: A caption above the table.

    Raises:
        RatefitError: If the extension is unknown, or `path` is a file that a result was fitted to.
    """
    find_table_format(path)
    named_results = name_results(results[0] if len(results) == 1 else cast(Results, results))
    table = format_comparison(named_results, build_comparison(named_results), scale, labels)
    input_paths = [file for result in named_results.values() for file in result.model.input_paths]
    write_table(table._replace(title=title), path, input_paths)
