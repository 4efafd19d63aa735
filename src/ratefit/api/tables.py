"""The public `write_table` function."""

from collections.abc import Sequence

import polars as pl

from ratefit.errors import RatefitError
from ratefit.presentation import table_files
from ratefit.presentation.journal import AnnotatedTable
from ratefit.writing import OutputPath


def write_table(
    table: pl.DataFrame, path: OutputPath, *, title: str | None = None, notes: str | Sequence[str] = ()
) -> None:
    """Write any table that ratefit returns, in the format that the extension of `path` selects.

    Args:
        table: A polars DataFrame.
        path: A .docx, .xlsx, .csv, .tex, .md, .html, .json or .txt file. It is replaced atomically.
        title: A caption above the table. CSV and JSON have none.
        notes: Footnotes. CSV and JSON have none.

    Raises:
        RatefitError: If the extension is unknown, or the table is too large for the format.
    """
    if not isinstance(table, pl.DataFrame) or not table.width:
        raise RatefitError(
            f"table must be a polars DataFrame with columns, not a {type(table).__name__}. For a journal's "
            "layout, use result.write_paper_table() or write_comparison()."
        )
    listed = [notes] if isinstance(notes, str) else list(map(str, notes))
    table_files.write_table(AnnotatedTable(table, listed, title), path)
