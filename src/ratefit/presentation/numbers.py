"""Numbers as text: one at a time, or a whole column at once."""

import math

import numpy as np
import polars as pl

from ratefit.arrays import Array

DIGITS = 4
_MIN_FIXED_EXPONENT, _MAX_FIXED_EXPONENT = -4, 11
_MIN_VECTORIZED_LENGTH = 500  # a shorter column is faster in Python
_TIE_TOLERANCE = 1e-3  # in units of the last digit; above the rounding error of a scaled value under 1e12


def format_number(value: float, digits: int = DIGITS) -> str:
    """`digits` significant digits, or all of the whole part; an exponent only at the extremes."""
    if isinstance(value, int | np.integer):
        return str(value)
    if not math.isfinite(value):
        return "NA" if math.isnan(value) else str(float(value))
    if value == 0:
        return "0"
    scientific = f"{value:.{digits - 1}e}"
    exponent = int(scientific.partition("e")[2])
    is_fixed = _MIN_FIXED_EXPONENT <= exponent <= _MAX_FIXED_EXPONENT
    return f"{value:.{max(digits - 1 - exponent, 0)}f}" if is_fixed else scientific


def find_exact_decimals(column: pl.Series) -> int | None:
    """Return the fewest decimals, up to 3, that represent every value exactly, or None."""
    values = column.filter(column.is_finite()).to_numpy()
    if (np.abs(values) >= 1e12).any():
        return None
    return next((decimals for decimals in range(4) if (values.round(decimals) == values).all()), None)


def format_floats(column: pl.Series) -> pl.Series:
    """Format with the column's exact decimals if it has any, or else by `format_number`. Nulls stay null."""
    decimals, values = find_exact_decimals(column), column.cast(pl.Float64).to_numpy()

    def format_value(value: float | None) -> str | None:
        if value is None:
            return None
        return (
            format_number(value) if decimals is None or not math.isfinite(value) else f"{value:z.{decimals}f}"
        )

    if len(column) < _MIN_VECTORIZED_LENGTH:
        return pl.Series(list(map(format_value, column)), dtype=pl.String)
    texts, is_uncertain = _format_array(values, decimals)
    indexes = np.flatnonzero(is_uncertain)
    return texts.scatter(indexes, pl.Series(list(map(format_value, column[indexes])), dtype=pl.String))


@np.errstate(all="ignore")
def _format_array(values: Array, exact_decimals: int | None) -> tuple[pl.Series, Array]:
    """Format by integer arithmetic. Also mark the values for which that may differ from Python's rounding."""
    sizes = np.abs(values)
    exponents = np.floor(np.log10(np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1))).astype(np.int64)
    is_scientific = (exponents < _MIN_FIXED_EXPONENT) | (exponents > _MAX_FIXED_EXPONENT)
    decimals = np.where(is_scientific, DIGITS - 1, np.maximum(DIGITS - 1 - exponents, 0)) * (sizes > 0)
    if exact_decimals is not None:
        decimals[:], is_scientific[:] = exact_decimals, False
    scaled = sizes * 10.0 ** (decimals - exponents * is_scientific)
    is_uncertain = ~(np.abs(scaled - np.rint(scaled)) < 0.5 - _TIE_TOLERANCE) | (scaled >= 1e12 - 1)
    if exact_decimals is None:
        is_uncertain |= np.rint(scaled) == 10**DIGITS  # rounding up adds a digit
    whole, fraction = np.divmod(np.rint(np.where(is_uncertain, 0, scaled)).astype(np.int64), 10**decimals)
    columns = {"whole": whole, "fraction": fraction, "decimals": decimals, "exponent": exponents}
    parts = [
        pl.when(pl.Series(values < 0)).then(pl.lit("-")),
        pl.col("whole"),
        pl.when(pl.col("decimals") > 0).then("." + pl.col("fraction").cast(pl.String).str.zfill("decimals")),
    ]
    if is_scientific.any():
        sign = pl.when(pl.col("exponent") < 0).then(pl.lit("e-")).otherwise(pl.lit("e+"))
        digits = pl.col("exponent").abs().cast(pl.String).str.zfill(2)
        parts.append(pl.when(pl.Series(is_scientific)).then(sign + digits))
    return pl.DataFrame(columns).select(pl.concat_str(parts, ignore_nulls=True)).to_series(), is_uncertain
