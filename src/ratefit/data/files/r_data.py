"""R's .rds and .rda files. The rdata package parses them without running R."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from ratefit.data.dtypes import build_enum, convert_epoch_offsets
from ratefit.data.files.labelled import normalize_stored
from ratefit.data.files.options import ReadOptions
from ratefit.data.files.sources import OpenFile, make_corruption_error
from ratefit.data.value_labels import apply_value_labels
from ratefit.errors import RatefitError, format_list

_CLASSES = ("data.frame", "factor", "Date", "POSIXct", "haven_labelled", "integer64")


def read_r_data(file: OpenFile, options: ReadOptions) -> Iterator[pl.DataFrame]:
    try:
        import rdata
    except ImportError:
        raise RatefitError("Reading R data needs the rdata package: pip install 'ratefit[r]'.") from None
    constructors = {name: lambda values, attributes, n=name: (n, values, attributes) for name in _CLASSES}
    try:
        with warnings.catch_warnings(action="ignore"):  # rdata warns about every other class
            parsed = rdata.parser.parse_data(file.stream.read())
            root = rdata.conversion.convert(parsed, constructors, default_encoding=options.encoding)
    except Exception as error:  # rdata has no exception type of its own
        raise make_corruption_error(repr(error)) from error
    objects = root if isinstance(root, dict) else {"": root}
    tables = {str(k): v[1] for k, v in objects.items() if isinstance(v, tuple) and v[0] == "data.frame"}
    names = [name for name in tables if options.sheet in (None, name)]
    if len(names) != 1:
        choices = f"Set sheet= to one of {format_list(list(map(repr, tables)))}." if tables else ""
        raise RatefitError(f"Expected one data frame, but found {len(names)}. {choices}".strip())
    vectors = list(tables[names[0]].values())
    indexes = options.locate_columns(list(map(str, tables[names[0]])))
    if options.is_raw:
        indexes = {
            k: i
            for k, i in indexes.items()
            if isinstance(vectors[i], tuple) or getattr(vectors[i], "ndim", 0) == 1
        }
    yield pl.DataFrame([_convert_vector(name, vectors[index], options) for name, index in indexes.items()])


def _convert_vector(name: str, vector: Any, options: ReadOptions) -> pl.Series:
    r_class, values, attributes = vector if isinstance(vector, tuple) else ("", vector, {})
    if getattr(values, "ndim", 0) != 1:
        raise RatefitError(
            f"Column {name!r} is a list or a matrix. Omit it with columns=, or unnest it in R."
        )
    data = np.asarray(values)
    if r_class == "integer64":  # the bits of an integer in a double, with the minimum for NA
        return pl.Series(name, data.astype(np.float64).view(np.int64)).replace(-(2**63), None)
    column = pl.Series(name, data.tolist() if data.dtype.kind in "OU" else data.astype(data.dtype.type))
    column = normalize_stored(column.scatter(np.flatnonzero(np.ma.getmask(values)), None))
    if not r_class or name in options.codes:
        return column
    if r_class == "factor":
        return build_enum(name, ["NA" if x is None else x for x in attributes["levels"]], column - 1)
    if r_class == "haven_labelled":
        codes = attributes.get("labels")
        labels = (
            {} if codes is None else dict(zip(codes.data.tolist(), codes.dim_0.data.tolist(), strict=True))
        )
        return apply_value_labels(column, labels)
    times = convert_epoch_offsets(column, "1970-01-01", "1d" if r_class == "Date" else "1s")
    if r_class == "POSIXct" and (zone := str(next(iter(attributes.get("tzone", [])), ""))):
        return times.dt.convert_time_zone(zone).dt.replace_time_zone(None)  # the clock time that R prints
    return times
