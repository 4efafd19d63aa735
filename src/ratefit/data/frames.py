"""Conversion of any in-memory source to a polars frame of the requested columns."""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from numbers import Integral, Real
from types import NoneType
from typing import Any

import numpy as np
import polars as pl

from ratefit.data.dtypes import build_enum, has_declared_order
from ratefit.data.files import read
from ratefit.data.labels import format_label
from ratefit.errors import RatefitError, make_unknown_column_error


def to_frame(data: Any, columns: Sequence[str], optional: Sequence[str] = ()) -> pl.DataFrame:
    """The named columns of a frame, dict or file, with those of `optional` that it has."""
    if isinstance(data, str | os.PathLike):
        data = read(data, columns=columns, optional=optional)
    if isinstance(data, pl.DataFrame):
        return pl.DataFrame(
            [data.get_column(name) for name in select_present_columns(data.columns, columns, optional)]
        )
    if isinstance(data, pl.LazyFrame):
        return data.select(select_present_columns(data.collect_schema().names(), columns, optional)).collect()
    if isinstance(data, Mapping):
        keys = {str(key): key for key in data}
        return _from_mapping(
            {name: data[keys[name]] for name in select_present_columns(keys, columns, optional)}
        )
    return _from_foreign(data, columns, optional)


def select_present_columns(
    known: Collection[str], columns: Sequence[str], optional: Sequence[str] = ()
) -> list[str]:
    for name in columns:
        if name not in known:
            raise make_unknown_column_error(name, known)
    return list(dict.fromkeys([*columns, *(name for name in optional if name in known)]))


def _from_mapping(data: Mapping[str, Any]) -> pl.DataFrame:
    series = {name: _to_series(name, values) for name, values in data.items() if _is_column(values)}
    lengths = {name: len(column) for name, column in series.items()}
    if len(set(lengths.values())) > 1:
        raise RatefitError(f"The columns differ in length: {lengths}.")
    height = max(lengths.values(), default=1)
    for name in data.keys() - series.keys():
        series[name] = _to_series(name, [data[name]]).new_from_index(0, height)
    return pl.DataFrame([series[name] for name in data])


def _is_column(values: Any) -> bool:
    return hasattr(values, "__len__") and not isinstance(values, str)


def _to_series(name: str, values: Any) -> pl.Series:
    # Whoever holds a pandas object has imported pandas already.
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(values, pandas.api.extensions.ExtensionArray):
        values = pandas.Series(values)
    if hasattr(values, "iloc"):
        return _from_foreign(values.to_frame(name), [name], ()).to_series()
    if isinstance(values, np.ndarray) and values.ndim != 1:
        raise RatefitError(f"Column {name!r} must have one dimension, not the shape {values.shape}.")
    if isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object):
        # Among labels, NaN is how NumPy and pandas spell a missing value.
        missing = pandas.NA if pandas else None
        values = [
            None if v is missing or (isinstance(v, float | np.floating) and v != v) else v for v in values
        ]
        values = _unify_numbers(values)
    try:
        return pl.Series(name, values, strict=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise RatefitError(f"Column {name!r} cannot be read: {error}") from error


def _unify_numbers(values: list[Any]) -> list[Any]:
    """Give numbers of several types one type. polars would cast them to the first, truncating 2.5 to 2."""
    if len(set(map(type, values)) - {NoneType}) < 2:
        return values
    present = [value for value in values if value is not None]
    if all(isinstance(value, Integral | np.bool_) for value in present):
        return [None if value is None else int(value) for value in values]
    if all(isinstance(value, Integral | Decimal) for value in present):
        return [Decimal(int(value)) if isinstance(value, Integral) else value for value in values]
    if all(isinstance(value, Real | Decimal | np.bool_) for value in present):
        return [None if v is None else float(str(v) if isinstance(v, np.float32) else v) for v in values]
    if any(isinstance(value, str) for value in present):
        return [None if value is None else format_label(value) for value in values]
    return values


def _from_foreign(data: Any, columns: Sequence[str], optional: Sequence[str]) -> pl.DataFrame:
    import narwhals as nw

    try:
        frame = nw.from_native(data, eager_only=True)
    except TypeError:
        raise RatefitError(
            "The data must be a polars, pandas or Arrow frame, a dict of columns or the path of a file, "
            f"not a {type(data).__name__}."
        ) from None
    except nw.exceptions.DuplicateError as error:
        raise RatefitError(f"The data has repeated column names. {error}") from None
    keys = {str(key): key for key in frame.columns}  # pandas allows a heading such as the number 2020
    names = select_present_columns(keys, columns, optional)
    metadata = getattr(data.schema, "metadata", None) if frame.implementation.is_pyarrow() else None
    return pl.DataFrame(
        [_from_foreign_series(frame.get_column(keys[name]).alias(name), metadata) for name in names]
    )


def _from_foreign_series(column: Any, arrow_metadata: Mapping[bytes, bytes] | None) -> pl.Series:
    import narwhals as nw

    native = column.to_native()
    if str(getattr(native, "dtype", "")).startswith(("period", "interval")):  # pandas types that polars lacks
        native = native.astype("category")
    if hasattr(native, "cat"):
        # A pandas categorical declares the order of its levels, which conversion would lose.
        codes = pl.Series(native.cat.codes.to_numpy()).replace(-1, None)
        return build_enum(column.name, native.cat.categories, codes)
    if has_declared_order(getattr(native, "type", None), arrow_metadata):
        coded = native.combine_chunks()
        return build_enum(column.name, coded.dictionary.to_pylist(), pl.Series(coded.indices))
    if column.dtype == nw.Object:
        return _to_series(column.name, column.to_numpy())
    try:
        converted: pl.Series = column.to_polars()
    except ImportError, TypeError, ValueError:  # no pyarrow, or a column of mixed Python objects
        return _to_series(column.name, native.to_numpy(dtype=object, na_value=None))
    return converted


def prepend_labels(labels: Mapping[str, Any], table: pl.DataFrame) -> pl.DataFrame:
    """Prepend label columns. A name that `table` already has, such as `upper`, gains an underscore."""
    columns = [
        pl.Series(name + "_" * (name in table), values, strict=False) for name, values in labels.items()
    ]
    return pl.DataFrame([*columns, *table])
