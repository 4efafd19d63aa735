"""The arguments of the smooth terms s() and te()."""

from dataclasses import dataclass, field, replace

from ratefit.formula.arithmetic import evaluate_constants, list_columns
from ratefit.formula.syntax import Node

SMOOTH_ARGUMENTS = {"s": ("x", "k", "by", "period", "bs"), "te": ("x", "z", "k", "by", "period")}
_DEFAULT_KNOT_COUNTS = {"s": 10, "te": 5}  # for each margin, as in mgcv
_MAX_KNOT_COUNTS = {"s": 200, "te": 30}
MIN_KNOT_COUNT = 3  # and one more for a cycle, whose end knots coincide


@dataclass(frozen=True)
class Margin:
    argument: Node
    knot_count: int
    period: float  # zero unless it is cyclic


@dataclass(frozen=True)
class Smooth:
    margins: tuple[Margin, ...]
    by: Node | None
    name: str = field(compare=False)  # such as "s(x)"

    @property
    def argument(self) -> Node:
        """One expression that reads the columns of every margin."""
        first, *others = nodes = tuple(margin.argument for margin in self.margins)
        if not others:
            return first
        start, stop = min(node.start for node in nodes), max(node.stop for node in nodes)
        return replace(first, kind="chain", value="", children=nodes, tags=("+",), start=start, stop=stop)


def parse_smooth(node: Node) -> Smooth:
    names = SMOOTH_ARGUMENTS[node.value]
    margin_count = names.index("k")
    arguments = node.match_arguments(names, margin_count)
    if "k" in arguments and not arguments["k"].is_call("c") and list_columns(arguments["k"]):
        raise arguments["k"].make_error("k is the number of knots. For two columns, write te(x, z).")
    counts = _parse_numbers(arguments.get("k"), _DEFAULT_KNOT_COUNTS[node.value], margin_count)
    periods = _parse_numbers(arguments.get("period"), 0, margin_count)
    if "period" in arguments and (min(periods) < 0 or not max(periods)):
        raise arguments["period"].make_error("period must be positive, or 0 for one margin of te().")
    if "bs" in arguments and arguments["bs"].value != ("cc" if any(periods) else "cr"):
        raise arguments["bs"].make_error(
            'The basis is always a cubic regression spline, bs="cr". For a cyclic one, give period=; for '
            "random effects, write (1 | group)."
        )
    margins = []
    for name, count, period in zip(names, counts, periods, strict=False):
        minimum, maximum = MIN_KNOT_COUNT + bool(period), _MAX_KNOT_COUNTS[node.value]
        if not (minimum <= count <= maximum and count == int(count)):
            raise arguments["k"].make_error(f"k must be a whole number from {minimum} to {maximum}.")
        if not list_columns(arguments[name]):
            raise arguments[name].make_error(f"Expected a column. For the knots, write k={count:g}.")
        margins.append(Margin(arguments[name], int(count), period))
    if len({margin.argument for margin in margins}) < margin_count:
        raise node.make_error("te() takes two different columns. For one, write s(x).")
    name = f"{node.value}({', '.join(margin.argument.typed for margin in margins)})"
    return Smooth(tuple(margins), arguments.get("by"), name)


def _parse_numbers(node: Node | None, default: float, margin_count: int) -> tuple[float, ...]:
    values = (default,) if node is None else evaluate_constants(node)
    if node is not None and len(values) not in (1, margin_count):
        raise node.make_error("Expected one number, or one for each column of te().")
    return values * (margin_count // len(values))
