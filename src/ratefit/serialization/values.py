"""Lossless JSON encodings of numbers, arrays, levels and findings."""

import base64
import math
from collections.abc import Iterable
from typing import Literal

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.labels import Level
from ratefit.findings import Finding
from ratefit.serialization import schema

_ARRAY_DTYPES = {"f": "float64", "i": "int64", "b": "bool"}  # by NumPy's kind
_LEVEL_DTYPES = {
    "string": pl.String(),
    "int64": pl.Int64(),
    "uint64": pl.UInt64(),
    "int128": pl.Int128(),
    "float64": pl.Float64(),
    "boolean": pl.Boolean(),
}
_LEVEL_DTYPE_NAMES = {dtype: name for name, dtype in _LEVEL_DTYPES.items()}


def encode_number(value: float) -> schema.Number:
    if not math.isfinite(value):
        return {"number": repr(float(value))}
    return int(value) if isinstance(value, int | np.integer) else float(value)


def decode_number(value: schema.Number) -> float:
    return float(value["number"]) if isinstance(value, dict) else value


def encode_label(label: Level) -> schema.Label:
    return encode_number(label) if isinstance(label, float) else label


def decode_label(label: schema.Label) -> Level:
    return decode_number(label) if isinstance(label, dict) else label


def encode_array(array: Array) -> schema.Array:
    # The memory order decides the order of summation in products, and so their last bits.
    order: Literal["C", "F"] = "F" if array.flags.f_contiguous and array.ndim > 1 else "C"
    dtype = _ARRAY_DTYPES[array.dtype.kind]
    data = array.astype(np.dtype(dtype).newbyteorder("<"), copy=False).tobytes(order)
    return {
        "dtype": dtype,
        "shape": [*array.shape],
        "order": order,
        "base64": base64.b64encode(data).decode(),
    }


def decode_array(block: schema.Array) -> Array:
    schema.check_kind(block["dtype"], *_ARRAY_DTYPES.values())
    flat = np.frombuffer(base64.b64decode(block["base64"]), np.dtype(block["dtype"]).newbyteorder("<"))
    return flat.reshape(block["shape"], order=block["order"]).copy(block["order"])


def encode_optional_array(array: Array | None) -> schema.Array | None:
    return None if array is None else encode_array(array)


def decode_optional_array(block: schema.Array | None) -> Array | None:
    return None if block is None else decode_array(block)


def encode_levels(levels: pl.Series) -> schema.Levels:
    values = [encode_label(label) for label in levels] if levels.dtype.is_float() else levels.to_list()
    return {"dtype": _LEVEL_DTYPE_NAMES[levels.dtype], "values": values}


def decode_levels(block: schema.Levels) -> pl.Series:
    schema.check_kind(block["dtype"], *_LEVEL_DTYPES)
    return pl.Series([decode_label(label) for label in block["values"]], dtype=_LEVEL_DTYPES[block["dtype"]])


def encode_findings(findings: Iterable[Finding]) -> list[schema.Finding]:
    return [{"code": item.code, "message": item.message, "remedy": item.remedy} for item in findings]


def decode_findings(blocks: list[schema.Finding]) -> tuple[Finding, ...]:
    return tuple(
        Finding(code=item["code"], message=item["message"], remedy=item["remedy"]) for item in blocks
    )
