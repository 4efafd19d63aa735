"""A column of text cells as integers, decimals, booleans or labels."""

import re
from collections.abc import Callable, Collection

import polars as pl

from ratefit.data.dtypes import normalize_dtype
from ratefit.data.files.numbers import NumberParser

# Letter case counts: Nan is a province and Na an element.
QUOTABLE_MARKERS = ["NA", "N/A", "n/a", "NULL", "null", "NaN", "nan"]  # labels, if quoted among labels
QUOTED_PREFIX = "\x01"
_QUOTED_MARKERS = [QUOTED_PREFIX + marker for marker in QUOTABLE_MARKERS]
MISSING = ["", ".", "#N/A", "#NA", "<NA>", "\\N", *QUOTABLE_MARKERS, *_QUOTED_MARKERS]

_PADDING = r"[\s\x00\x{200b}\x{feff}]"
_PROBE_ROWS, _REPETITION_ROWS = 32, 1000


def convert_cells(cells: pl.Series, parser: NumberParser, describe: Callable[[int], str]) -> pl.Series:
    """Return the column's values. `describe` gives the location of a row's cell, for error messages."""
    if cells.dtype == pl.Float64:
        return normalize_dtype(cells)
    is_text = cells.name in parser.options.text
    if not is_text and (values := _cast_plain_numbers(cells, parser)) is not None:
        is_text = _has_colliding_labels(cells, values, parser.options.labels)
        if not is_text:
            return values
    distinct = cells.unique(maintain_order=True).drop_nulls()
    labels = strip_cells(distinct)
    is_present = ~labels.is_in(MISSING)
    keys, values = distinct.filter(is_present), labels.filter(is_present)
    if not is_text:
        values = _convert_labels(values, parser, lambda i: describe(cells.index_of(keys[i]) or 0))
    if values.dtype == pl.String and labels.str.contains(QUOTED_PREFIX, literal=True).any():
        is_present |= labels.is_in(_QUOTED_MARKERS) & values.str.contains(r"^\pL").any()
        keys = distinct.filter(is_present)
        values = labels.filter(is_present).str.replace_all(QUOTED_PREFIX, "")
    if values.dtype == pl.String and values.equals(distinct):
        return cells
    if keys.is_empty():
        return pl.Series(cells.name, dtype=values.dtype).extend_constant(None, len(cells))
    return cells.replace_strict(keys, values, default=None, return_dtype=values.dtype)


def _has_colliding_labels(cells: pl.Series, values: pl.Series, labels: Collection[str] | None) -> bool:
    """Return whether the column holds labels such as 250.1 and 250.10, which are one number."""
    if values.dtype != pl.Float64 or (labels is not None and cells.name not in labels):
        return False
    head = values.head(_REPETITION_ROWS)
    if labels is None and 2 * head.n_unique() > len(head):  # the use is unknown, and labels would repeat
        return False
    spellings = cells.unique()
    spellings = spellings.filter(spellings.str.contains(r"^\d+\.\d+$"))
    return spellings.cast(pl.Float64).n_unique() < len(spellings)


def strip_cells(cells: pl.Series) -> pl.Series:
    if not cells.str.contains(r"^[^!-~]|[^ -~]| $").any():
        return cells
    # After a space, polars takes quotes for part of the cell.
    unquoted = cells.str.replace(r'^ +"(.*)" *$', "$1")
    return unquoted.str.replace_all(f"^{_PADDING}+|{_PADDING}+$", "").str.normalize("NFC")


def is_code(cells: pl.Series) -> pl.Series:
    """Which cells begin with a needless zero, as 007 does. As numbers they would merge with 7."""
    return (cells >= "00") & (cells < "0:")


def _cast_plain_numbers(cells: pl.Series, parser: NumberParser) -> pl.Series | None:
    """The fast path, for numbers as programs write them."""
    probe = [cell for cell in cells.head(_PROBE_ROWS).to_list() if cell is not None and cell not in MISSING]
    if all(cell.lstrip("-").isdigit() for cell in probe):
        values = cells.cast(pl.Int64, strict=False)
    elif parser.detect_decimal_point(cells.name, probe):
        values = normalize_dtype(cells.cast(pl.Float64, strict=False))
    else:
        return None
    if values.null_count() > cells.null_count() and not cells.filter(values.is_null()).is_in(MISSING).all():
        return None
    return None if is_code(cells).any() else values


def _convert_labels(labels: pl.Series, parser: NumberParser, describe: Callable[[int], str]) -> pl.Series:
    if len(labels) and labels[0].lower() in ("true", "false"):
        lower = labels.str.to_lowercase()
        return lower == "true" if lower.is_in(["true", "false"]).all() else labels
    if len(labels) and labels[0].isascii() and not re.search(r"(?i)\d|inf", labels[0]):
        return labels
    if is_code(labels).any() or (plain := parser.normalize_numbers(labels, describe)) is None:
        return labels
    if plain.str.contains("[.ei]").any():
        return plain.cast(pl.Float64)
    integers = plain.cast(pl.Int64, strict=False)
    return labels if integers.has_nulls() else integers  # an id too long for an integer keeps its digits
