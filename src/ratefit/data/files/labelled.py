"""Stata, SPSS and SAS files, with their value labels and date formats."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
lazy import pyreadstat

from ratefit.data.dtypes import convert_epoch_offsets, normalize_dtype, widen_float
from ratefit.data.files.options import ReadOptions
from ratefit.data.files.sources import OpenFile, make_corruption_error
from ratefit.data.files.values import strip_cells
from ratefit.data.value_labels import apply_value_labels

_SAS_DATETIME = r"DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]+|NLDATM[A-Z]*|[A-Z]{3}DFDT|(E|B|IS)8601(D[TZNX]|LX)"
_SAS_DATE = (
    r"DATE|DAY|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(E|B|IS)8601DA|NLDATE[A-Z]*|[A-Z]{3}DF[A-Z]+"
    r"|JUL(IAN|DAY)|MON(YY|TH|NAME)|YYMON|YEAR|QTRR?|DOWNAME|WEEK(DAT[EX]|DAY|[UVW])|WORDDAT[EX]"
)
# By file format: the display format, the epoch, and the unit of the stored number.
_TIME_FORMATS = {
    "dta": [(r"%-?t?d.*", "1960-01-01", "1d"), (r"%-?t[cC].*", "1960-01-01", "1ms")]
    + [(f"%-?t{code}.*", "1960-01-01", unit) for code, unit in [("m", "1mo"), ("q", "3mo"), ("h", "6mo")]]
    + [(r"%-?tw.*", "1960-01-01", "week")],
    "sav": [
        (r"[AEJS]?DATE|MOYR|QYR|WKYR", "1582-10-14", "day_seconds"),
        ("DATETIME|YMDHMS", "1582-10-14", "1s"),
    ],
    "sas": [(_SAS_DATETIME, "1960-01-01", "1s"), (_SAS_DATE, "1960-01-01", "1d")],
}


def read_labelled(file: OpenFile, options: ReadOptions) -> Iterator[pl.DataFrame]:
    read_file = partial(getattr(pyreadstat, f"read_{file.format}"), output_format="polars")
    read_file = partial(read_file, encoding=options.encoding, disable_datetime_conversion=True)
    contents = file.to_seekable()
    size = contents.stat().st_size if isinstance(contents, Path) else contents.getbuffer().nbytes
    if file.format == "xport" and size % 80:  # the format states no row count, so this is the only sign
        raise make_corruption_error("its last 80-byte record is incomplete")
    try:
        header = read_file(contents, metadataonly=True)[1].column_names
        stored_names = {name: header[index] for name, index in options.locate_columns(header).items()}
        if not isinstance(contents, Path):
            contents.seek(0)
        frame, metadata = read_file(contents, usecols=list(set(stored_names.values())))
        label_sets = _read_catalog(file) or metadata.value_labels
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError) as error:
        raise make_corruption_error(error) from error
    columns = []
    for name, stored in stored_names.items():
        column = frame[stored].alias(name)
        if metadata.readstat_variable_types[stored] == "float":
            column = widen_float(column.cast(pl.Float32))
        column = normalize_stored(column)
        if name not in options.codes:
            column = _convert_times(column, file.format, metadata.original_variable_types[stored] or "")
            column = apply_value_labels(column, label_sets.get(metadata.variable_to_label.get(stored), {}))
        columns.append(column)
    yield pl.DataFrame(columns)


def _read_catalog(file: OpenFile) -> dict[str, Any]:
    """SAS keeps value labels in a second file, named after the data or else "formats"."""
    if file.format == "sas7bdat" and file.path:
        for path in (file.path.with_suffix(".sas7bcat"), file.path.with_name("formats.sas7bcat")):
            if path.is_file():
                return dict(pyreadstat.read_sas7bcat(path, output_format="polars")[1].value_labels)
    return {}


def _convert_times(column: pl.Series, file_format: str, display_format: str) -> pl.Series:
    for pattern, epoch, unit in _TIME_FORMATS.get(file_format, _TIME_FORMATS["sas"]):
        if column.dtype.is_numeric() and re.fullmatch(rf"({pattern})[\d.]*", display_format, re.I):
            return convert_epoch_offsets(column, epoch, unit)
    return column


def normalize_stored(column: pl.Series) -> pl.Series:
    """These formats have no null for text, and SPSS and SAS have no integers."""
    if column.dtype == pl.String:
        return strip_cells(column).replace("", None)
    column = normalize_dtype(column)
    if column.dtype == pl.Float64 and ((column == column.round()) & (column.abs() <= 2**53)).all():
        return column.cast(pl.Int64)
    return column
