"""Command-line text such as sex=F or age=40,60, converted to the values of a model's columns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from ratefit.cli.common import split_commas
from ratefit.data.labels import format_label
from ratefit.results.result import Result


def make_setting_option(name: str, help: str, *aliases: str, required: bool = False) -> Callable[[Any], Any]:
    """Make a repeatable COLUMN=VALUE option, which the command receives as a dict of text."""

    def split_pairs(
        _context: click.Context, _option: click.Parameter, texts: Iterable[str]
    ) -> dict[str, str]:
        pairs = {}
        for text in texts:
            column, separator, value = text.partition("=")
            if not separator:
                raise click.BadParameter(f"expected COLUMN=VALUE, not {text!r}.")
            if column.strip() in pairs:
                raise click.BadParameter(f"{column.strip()!r} is given twice.")
            pairs[column.strip()] = value
        return pairs

    return click.option(
        name,
        *aliases,
        multiple=True,
        required=required,
        metavar="COLUMN=VALUE",
        callback=split_pairs,
        help=help,
    )


def parse_value(result: Result | None, column: str, text: str) -> Any:
    """Return the level of `column` that `text` spells, else a number, else the text for later checks."""
    extent = None if result is None else result.model.predictor_summaries.get(column)
    for level in () if extent is None else extent.levels:
        if text == format_label(level):
            return level
    try:
        return text if result and column in result.model.design_spec.string_level_columns else float(text)
    except ValueError:
        return text


def parse_setting(result: Result | None, texts: Mapping[str, str]) -> dict[str, Any]:
    return {column: parse_value(result, column, text) for column, text in texts.items()}


def parse_values(result: Result, column: str, text: str | None) -> list[Any] | None:
    return None if text is None else [parse_value(result, column, item) for item in split_commas([text])]


def parse_value_lists(result: Result, texts: Iterable[str]) -> dict[str, Any]:
    """Parse each COLUMN or COLUMN=VALUE,... A column without values maps to None."""
    triples = (text.partition("=") for text in texts)
    return {
        column: parse_values(result, column, values if separator else None)
        for column, separator, values in triples
    }


def parse_scores(result: Result, column: str, text: str) -> list[Any] | dict[Any, Any] | None:
    """Parse LEVEL,... or LEVEL=SCORE,..."""
    triples = [item.rpartition("=") for item in split_commas([text])]
    if not all(separator for _, separator, _ in triples):
        return parse_values(result, column, text)
    return {
        parse_value(result, column, level): parse_value(None, column, score) for level, _, score in triples
    }
