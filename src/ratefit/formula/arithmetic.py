"""Evaluation of formula expressions: a fixed set of operations, in float64."""

from collections.abc import Callable, Mapping

import numpy as np

from ratefit.arrays import Array
from ratefit.data.decimal_years import is_iso_date, parse_decimal_year
from ratefit.errors import suggest_name
from ratefit.formula.syntax import COMPARISONS, Node

_ANGLE_TOLERANCE = 1e-14  # relative rounding error of an angle


def compute_sine(angle: Array) -> Array:
    """Return exactly 0 at multiples of pi, where rounding error would pass for a column with variation."""
    values = np.sin(angle)
    return np.where(np.abs(values) < _ANGLE_TOLERANCE * np.abs(angle), 0.0, values)


def compute_cosine(angle: Array) -> Array:
    return compute_sine(angle + np.pi / 2)


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "I": np.asarray,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sin": compute_sine,
    "cos": compute_cosine,
}
_BINARY_FUNCTIONS = {"pmin": np.minimum, "pmax": np.maximum}
_TERM_FUNCTIONS = ("factor", "ns", "bs", "poly", "harmonic", "bands", "s", "te", "offset")
_OPERATORS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
}
# Equivalents of other packages' functions, for error messages.
_REPLACEMENT_HINTS = {
    name: remedy
    for names, remedy in {
        "C as.factor ordered relevel strata i": 'Write factor(x), or factor(x, ref="B").',
        "cut qcut ntile": "Write bands(x, 4) for quartiles, or bands(x, c(25, 30)) for given breaks.",
        "cr rcs pspline lo": "For a smooth curve, write s(x), or ns(x, 4) without a penalty.",
        "ti t2": "For a smooth surface, write te(x, z).",
        "scale center standardize": "Give the numbers, as in I((age - 60) / 10).",
        "min max": "Row by row, write pmin(x, 0) or pmax(x, 0).",
        "ifelse": "A condition is already 0 or 1, as in I(age >= 65).",
        "fourier": "Write harmonic(month, 2, period=12).",
        "ln": "Write log().",
        "Q": "Put `backticks` around an unusual column name.",
        "c seq": "A list of numbers is valid only as knots or breaks.",
        "interaction": "Write a:b.",
        "cluster": "Name the column with cluster=.",
        "Surv cbind exposure": "Put the events on the left, and name the denominator with exposure=.",
    }.items()
    for name in names.split()
}
_MAX_SEQUENCE_STEPS = 1_000
_BOOLEAN_LITERALS = {"TRUE": True, "True": True, "true": True, "FALSE": False, "False": False, "false": False}


def list_columns(node: Node) -> tuple[str, ...]:
    """Return the columns that `node` reads, and raise if it is not an arithmetic expression."""
    if node.kind == "name":
        return (node.value,)
    if node.kind == "text" and is_iso_date(node.value):
        if np.isnan(parse_decimal_year(node.value)):
            raise node.make_error(f"There is no date {node.value}.")
        return ()
    if node.kind == "text":
        raise node.make_error(
            "Quoted text cannot be used here. Put `backticks` around a column name. To single out "
            'a label, add a 0/1 column to the data, or make it the reference with factor(x, ref="B").'
        )
    if node.kind == "call":
        if node.value in _TERM_FUNCTIONS:
            raise node.make_error(f"{node.value}() cannot be nested inside another function.")
        if node.value not in FUNCTIONS | _BINARY_FUNCTIONS:
            function_names = [*_TERM_FUNCTIONS, *FUNCTIONS, *_BINARY_FUNCTIONS]
            hint = _REPLACEMENT_HINTS.get(node.value) or suggest_name(
                node.value.removeprefix("np."), function_names
            )
            raise node.make_error(f"There is no function {node.value}() in formulas. {hint}")
        names = ("x", "y") if node.value in _BINARY_FUNCTIONS else ("x",)
        node.match_arguments(names, len(names))
    if node.is_chain(*COMPARISONS) and len(node.tags) > 1:
        raise node.make_error(
            "Comparisons cannot be chained. Join them with &, as in I(age >= 18 & age < 65)."
        )
    if node.kind == "chain" and node.tags[0] not in _OPERATORS:
        raise node.make_error(f"{node.tags[0]!r} is not an arithmetic operator.")
    return tuple(dict.fromkeys(name for child in node.children for name in list_columns(child)))


def evaluate_expression(node: Node, columns: Mapping[str, Array]) -> Array:
    if node.kind == "name":
        return columns[node.value]
    with np.errstate(all="ignore"):  # callers reject non-finite values and report their rows
        if node.kind == "number":
            return np.asarray(float(node.value))
        if node.kind == "text":
            return np.asarray(parse_decimal_year(node.value))
        result = evaluate_expression(node.children[0], columns)
        if node.is_call(*_BINARY_FUNCTIONS):
            return np.asarray(
                _BINARY_FUNCTIONS[node.value](result, evaluate_expression(node.children[1], columns))
            )
        if node.kind == "call":
            return FUNCTIONS[node.value](result)
        if node.kind == "chain":
            for operator, child in zip(node.tags, node.children[1:], strict=True):
                operand = evaluate_expression(child, columns)
                combined = _OPERATORS[operator](result, operand)
                is_comparison = combined.dtype == bool
                result = np.where(np.isnan(result - operand), np.nan, combined) if is_comparison else combined
        return -result if node.value == "-" else result


def evaluate_constant(node: Node) -> float:
    value = np.nan if list_columns(node) else float(evaluate_expression(node, {}))
    if not np.isfinite(value):
        raise node.make_error(f"Expected a finite constant, not {node.typed}.")
    return value


def evaluate_constants(node: Node) -> tuple[float, ...]:
    """Evaluate one number, or several written as `c(1, 2)` or `seq(40, 80, 10)`."""
    if node.is_call("seq"):
        arguments = node.match_arguments(("from", "to", "by"), 3)
        first, last, step = (evaluate_constant(arguments[name]) for name in ("from", "to", "by"))
        if not (step > 0 and 0 <= (last - first) / step < _MAX_SEQUENCE_STEPS):
            raise node.make_error(
                f"seq(from={first:g}, to={last:g}, by={step:g}) must increase, "
                f"in fewer than {_MAX_SEQUENCE_STEPS:,} steps."
            )
        # Rounded, so that a value of 0.3 lies on the break 3 × 0.1 and not just under it.
        return tuple(float(f"{first + i * step:.15g}") for i in range(int((last - first) / step + 1e-10) + 1))
    return tuple(evaluate_constant(child) for child in (node.children if node.is_call("c") else (node,)))


def evaluate_integer(node: Node, minimum: int, maximum: int, remedy: str = "") -> int:
    value = evaluate_constant(node)
    if not (value.is_integer() and minimum <= value <= maximum):
        raise node.make_error(
            f"Expected an integer from {minimum} to {maximum:,}, not {value:g}. {remedy}".strip()
        )
    return int(value)


def evaluate_boolean(node: Node) -> bool:
    if node.kind != "name" or node.value not in _BOOLEAN_LITERALS:
        raise node.make_error(f"Expected TRUE or FALSE, not {node.typed}.")
    return _BOOLEAN_LITERALS[node.value]
