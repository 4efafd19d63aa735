"""The variables of a formula and their transforms, parsed independently of the data."""

from dataclasses import dataclass, field

from ratefit.data.labels import format_label
from ratefit.formula.arithmetic import (
    evaluate_boolean,
    evaluate_constant,
    evaluate_constants,
    evaluate_integer,
    list_columns,
)
from ratefit.formula.syntax import Node
lazy from ratefit.formula.smooth_syntax import SMOOTH_ARGUMENTS, Smooth, parse_smooth

_MAX_INTERVALS = 200  # of a spline, or bands
MAX_DEGREE = 20

_ARGUMENTS = {
    "factor": ("x", "ref"),
    "ns": ("x", "df", "knots", "Boundary.knots"),
    "bs": ("x", "df", "knots", "degree", "Boundary.knots"),
    "poly": ("x", "degree", "raw"),
    "harmonic": ("x", "pairs", "period"),
    "bands": ("x", "breaks", "ref"),
}


@dataclass(frozen=True)
class Variable:
    function: str  # factor, ns, bs, poly, harmonic or bands; empty for a column or plain arithmetic
    argument: Node
    typed: str = field(compare=False)
    columns: tuple[str, ...] = field(compare=False)
    size: int | None = None  # columns of a spline, or number of bands
    degree: int = 3
    points: tuple[float, ...] | None = None  # knots or breaks
    boundary: tuple[float, ...] | None = None
    reference: str | None = None
    raw: bool = False
    smooth: Smooth | None = None

    @property
    def name(self) -> str:
        return self.smooth.name if self.smooth else self.column or self.typed

    @property
    def quoted(self) -> str:
        """Its text in a formula. A column's name has backticks unless it is a plain word."""
        is_name = self.argument.kind == "name" and not self.function
        return (
            f"`{self.typed}`"
            if is_name and not (self.typed.isascii() and self.typed.isidentifier())
            else self.typed
        )

    @property
    def is_periodic(self) -> bool:
        if self.smooth:
            return self.smooth.by is None and all(margin.period for margin in self.smooth.margins)
        return self.function == "harmonic"

    @property
    def is_basis(self) -> bool:
        """Whether its columns are basis functions, whose coefficients have no meaning one by one."""
        return self.function not in ("", "factor", "bands")

    @property
    def column(self) -> str | None:
        """The name of the column, if its values are not transformed."""
        is_column = self.argument.kind == "name" and self.function in ("", "factor")
        return self.argument.value if is_column else None


def parse_variable(node: Node) -> Variable:
    if node.is_call(*SMOOTH_ARGUMENTS):
        x = (smooth := parse_smooth(node)).argument
        return Variable(node.value, x, node.typed, require_columns(x), smooth=smooth)
    if not node.is_call(*_ARGUMENTS):
        return Variable("", node, node.typed, require_columns(node))
    arguments = node.match_arguments(_ARGUMENTS[node.value], 2 if node.value == "bands" else 1)
    if node.value == "harmonic":
        return _parse_harmonic(node, arguments)
    degree = 1 if node.value == "poly" else 3
    if "degree" in arguments:
        degree = evaluate_integer(arguments["degree"], 1, MAX_DEGREE)
    size, points = _parse_size_and_points(node, arguments, degree)
    boundary = evaluate_constants(arguments["Boundary.knots"]) if "Boundary.knots" in arguments else None
    if boundary is not None and not (len(boundary) == 2 and boundary[0] < boundary[1]):
        raise arguments["Boundary.knots"].make_error("Boundary.knots takes two numbers, as in c(0, 100).")
    reference = _parse_level(arguments["ref"]) if "ref" in arguments else None
    raw = "raw" in arguments and evaluate_boolean(arguments["raw"])
    x = arguments["x"]
    return Variable(
        node.value, x, node.typed, require_columns(x), size, degree, points, boundary, reference, raw
    )


def _parse_harmonic(node: Node, arguments: dict[str, Node]) -> Variable:
    """`size` is the number of pairs, and `points` holds the period if one is given."""
    pair_count = evaluate_integer(arguments["pairs"], 1, _MAX_INTERVALS // 2) if "pairs" in arguments else 1
    period = (evaluate_constant(arguments["period"]),) if "period" in arguments else None
    if period is not None and period[0] <= 0:
        raise arguments["period"].make_error(f"period must be positive, not {period[0]:g}.")
    x = arguments["x"]
    return Variable("harmonic", x, node.typed, require_columns(x), pair_count, points=period)


def require_columns(node: Node) -> tuple[str, ...]:
    columns = list_columns(node)
    if not columns:
        raise node.make_error(
            "Expected a column. The only numbers that are terms are 0 and 1; for arithmetic, use I()."
        )
    if "." in columns:
        raise node.make_error("Name the columns: '.' for all other columns is not supported.")
    return columns


def _parse_size_and_points(
    node: Node, arguments: dict[str, Node], degree: int
) -> tuple[int | None, tuple[float, ...] | None]:
    if "df" in arguments and "knots" in arguments:
        raise node.make_error("Give df or knots, not both.")
    if "df" in arguments:
        return evaluate_integer(arguments["df"], 1 if node.value == "ns" else degree, _MAX_INTERVALS), None
    if "breaks" in arguments and not arguments["breaks"].is_call("c", "seq"):
        return evaluate_integer(
            arguments["breaks"], 2, _MAX_INTERVALS, "It counts the bands; for a break, write c(25)."
        ), None
    if points_node := arguments.get("knots") or arguments.get("breaks"):
        points = tuple(sorted(evaluate_constants(points_node)))
        if not 0 < len(set(points)) == len(points) <= _MAX_INTERVALS:
            raise points_node.make_error(f"Expected 1 to {_MAX_INTERVALS} distinct numbers.")
        return None, points
    return None, None


def _parse_level(node: Node) -> str:
    return node.value if node.kind in ("text", "name") else format_label(evaluate_constant(node))
