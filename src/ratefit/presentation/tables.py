"""Table rendering in each output format, with user text escaped."""

import html
import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from ratefit.arguments import check_choice
from ratefit.presentation.numbers import format_floats
from ratefit.presentation.numbers import format_number as format_number

# Control characters, line separators, marks that reverse the direction of text, and what XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_PLAIN_TEXT = r"^[A-Za-z0-9 .,]*(?:-[A-Za-z0-9 .,]+)*$"  # which no format escapes
# An underscore inside a word is never emphasis.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_SPECIAL = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    # After the \\ that ends a row, a bare [ or * would be read as its argument.
    | {char: "{" + char + "}" for char in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "χ": r"$\chi$",
    }
)
_SPREADSHEET_FORMULA = r"^(?:\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER = r"^[+-](?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?$"


def render(table: pl.DataFrame, format: str, notes: Sequence[str] = (), title: str | None = None) -> str:
    """Render a table as text, without a final newline. Only CSV and JSON keep every digit.

    Args:
        table: A polars DataFrame.
        format: "text", "markdown", "latex", "html", "csv" or "json".
        notes: Footnotes. CSV and JSON have none.
        title: A caption above the table. CSV and JSON have none.

    Returns:
        The formatted text.

    Raises:
        RatefitError: If `format` is unknown.
    """
    format = check_choice("format", format, FORMATS)
    text = _RENDERERS[format](table)
    if title and format in _TITLE_RENDERERS:
        text = f"{_TITLE_RENDERERS[format](escape_control_characters(title))}\n\n{text}"
    if not notes or format not in _NOTE_RENDERERS:
        return text
    return (
        text
        + "\n\n"
        + "\n".join(_NOTE_RENDERERS[format](escape_control_characters(note)) for note in notes).rstrip()
    )


def escape_control_characters(text: str) -> str:
    """Replace control and bidirectional characters with escape sequences, such as \\x1b."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def to_json_value(obj: Any) -> Any:
    """Convert to built-in lists, dicts and scalars, with None for NaN and infinity."""
    if isinstance(obj, pl.DataFrame):
        obj = obj.to_dicts()
    if isinstance(obj, np.ndarray | np.generic):
        obj = obj.tolist()
    if isinstance(obj, Mapping):
        return {key: to_json_value(value) for key, value in obj.items()}
    if isinstance(obj, list | tuple):
        return [to_json_value(item) for item in obj]
    return None if isinstance(obj, float) and not math.isfinite(obj) else obj


def _format_cells(column: pl.Series, escape: Callable[[str], str]) -> pl.Series:
    """Return the header and the formatted, escaped values of `column`."""
    if column.dtype.is_float():
        cells = format_floats(column)
    elif column.dtype.is_integer():
        cells = column.cast(pl.String)
    else:
        is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Date)
        cells = (column if is_text else pl.Series([v if v is None else str(v) for v in column])).cast(
            pl.String
        )
        special = cells.filter(~cells.str.contains(_PLAIN_TEXT)).unique().to_list()
        cells = cells.replace(special, [escape(escape_control_characters(text)) for text in special])
    return pl.Series([escape(escape_control_characters(column.name))]).append(cells.fill_null("").alias(""))


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def _pad_cells(cells: pl.Series, is_right_aligned: bool) -> pl.Series:
    lengths = cells.str.len_chars().cast(pl.Int64)
    non_ascii = (cells.str.len_bytes() != lengths).arg_true()
    widths = lengths.clone().scatter(
        non_ascii, pl.Series(map(_measure_width, cells[non_ascii]), dtype=pl.Int64)
    )
    padded_lengths = pl.lit(lengths - widths + widths.max())
    return cells.str.pad_start(padded_lengths) if is_right_aligned else cells.str.pad_end(padded_lengths)


def _align_rows(table: pl.DataFrame, escape: Callable[[str], str], separator: str) -> pl.Series:
    """Return the header and rows as lines, padded to right-align numbers and left-align text."""
    columns = [_pad_cells(_format_cells(column, escape), column.dtype.is_numeric()) for column in table]
    return pl.select(pl.concat_str(columns or pl.lit(""), separator=separator)).to_series()


def _render_text(table: pl.DataFrame) -> str:
    return "\n".join(_align_rows(table, str, "  ").str.strip_chars_end().to_list())


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX_SPECIAL))


def escape_html(text: str) -> str:
    # A notebook typesets whatever lies between two dollar signs within one run of text.
    return html.escape(text).replace("$", "<span>$</span>")


def _render_markdown(table: pl.DataFrame) -> str:
    header, *rows = _align_rows(table, _escape_markdown, " | ").to_list()
    rule = [
        "-" * max(_measure_width(cell) - 1, 1) + (":" if dtype.is_numeric() else "-")
        for cell, dtype in zip(header.split(" | "), table.dtypes, strict=False)
    ]
    return "\n".join(f"| {row} |" for row in (header, " | ".join(rule), *rows))


def _render_latex(table: pl.DataFrame) -> str:
    header, *rows = (_align_rows(table, _escape_latex, " & ") + r" \\").to_list()
    alignments = "".join("r" if dtype.is_numeric() else "l" for dtype in table.dtypes)
    rule = r"\hline"
    return "\n".join(
        [rf"\begin{{tabular}}{{{alignments}}}", rule, header, rule, *rows, rule, r"\end{tabular}"]
    )


def _render_html(table: pl.DataFrame) -> str:
    styles = [f' style="text-align: {"right" if dtype.is_numeric() else "left"}"' for dtype in table.dtypes]

    def render_row(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(styles, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{style}>{cell}</{tag}>" for style, cell in pairs) + "</tr>"

    columns = [_format_cells(column, escape_html).to_list() for column in table]
    header, *rows = list(zip(*columns, strict=True)) or [()]
    body = [render_row("td", cells) for cells in rows]
    return "\n".join(
        ["<table>", f"<thead>{render_row('th', header)}</thead>", "<tbody>", *body, "</tbody></table>"]
    )


def _escape_spreadsheet_formulas(column: pl.Series) -> pl.Series:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    text = column.cast(pl.String)
    is_formula = text.str.contains(_SPREADSHEET_FORMULA) & ~text.str.contains(_SIGNED_NUMBER)
    return ("'" + text).zip_with(is_formula, text).alias(column.name) if is_formula.any() else column


def _render_csv(table: pl.DataFrame) -> str:
    header = pl.DataFrame(
        [[name] for name in _escape_spreadsheet_formulas(pl.Series(table.columns, dtype=pl.String))]
    )
    return (header.write_csv(include_header=False) + format_csv_rows(table)).removesuffix("\n")


def format_csv_rows(table: pl.DataFrame) -> str:
    return pl.DataFrame([_escape_spreadsheet_formulas(column) for column in table]).write_csv(
        include_header=False
    )


def _render_json(table: pl.DataFrame) -> str:
    return table.write_json()


_RENDERERS = {
    "text": _render_text,
    "json": _render_json,
    "csv": _render_csv,
    "markdown": _render_markdown,
    "latex": _render_latex,
    "html": _render_html,
}
_NOTE_RENDERERS: dict[str, Callable[[str], str]] = {
    "text": lambda note: textwrap.fill(note, 100, break_on_hyphens=False),
    "markdown": lambda note: _escape_markdown(note) + "\n",
    "latex": lambda note: rf"{{\footnotesize {_escape_latex(note)}\par}}",
    "html": lambda note: f"<p><small>{escape_html(note)}</small></p>",
}
_TITLE_RENDERERS: dict[str, Callable[[str], str]] = {
    "text": str,
    "markdown": lambda title: f"**{_escape_markdown(title.strip())}**",
    "latex": lambda title: rf"\noindent\textbf{{{_escape_latex(title)}}}",
    "html": lambda title: f"<p><b>{escape_html(title)}</b></p>",
}
FORMATS = tuple(_RENDERERS)
