"""Checks on the options that several public calls share."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real

from ratefit.errors import RatefitError


def check_probability(name: str, value: float) -> float:
    if not isinstance(value, Real) or not 0 < value < 1:
        raise RatefitError(f"{name} must be a probability between 0 and 1, such as 0.95, not {value!r}.")
    return float(value)


def check_positive(name: str, value: float) -> float:
    if not isinstance(value, Real) or not 0 < value < math.inf:
        raise RatefitError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def check_finite(name: str, value: float) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise RatefitError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def check_integer(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise RatefitError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """The choice that `value` spells, in any letter case."""
    for choice in choices:
        if isinstance(value, str) and choice.casefold() == value.casefold():
            return choice
    raise RatefitError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_column(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise RatefitError(
            f"{name}= takes the name of a column, not a {type(value).__name__}. "
            "Add the values to the data as a column, so that they stay in line with the rows."
        )
    return value


def check_columns(name: str, value: str | Sequence[str] | None) -> tuple[str, ...]:
    """No column, one, or a list of them."""
    if value is None:
        return ()
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(check_column(name, item) for item in values))
