"""Splines, polynomials, harmonics and bands, as R defines them. The learned state is a tuple of floats."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
lazy from scipy.interpolate import BSpline

from ratefit.arrays import Array
from ratefit.data.labels import format_label
from ratefit.data.partitions import Partitions
from ratefit.errors import RatefitError
from ratefit.formula.arithmetic import compute_cosine, compute_sine
from ratefit.formula.chunk import Chunk
from ratefit.formula.variables import Variable
lazy from ratefit.data.quantiles import compute_quantiles

type Points = tuple[float, ...]
type _ValueFunction = Callable[[Chunk], Array]
type _FrequencyFunction = Callable[[Chunk], Array | None]


def learn_points(variable: Variable, chunks: Partitions[Chunk], frequency_column: str | None) -> Points:
    """Learn the state of the expanded rows, in which each row occurs `frequency_column` times."""

    def get_frequencies(chunk: Chunk) -> Array | None:
        return None if frequency_column is None else chunk.numbers[frequency_column]

    def get_values(chunk: Chunk) -> Array:
        return chunk.evaluate_node(variable.argument)

    if variable.function in ("ns", "bs"):
        return _compute_knots(variable, chunks, get_values, get_frequencies)
    if variable.function == "poly" and not variable.raw:
        return _compute_recurrence(variable, chunks, get_values, get_frequencies)
    if variable.function == "harmonic" and variable.points is None:
        name = variable.argument.typed
        if not chunks.find_first(lambda chunk: name in chunk.date_columns or None):
            raise RatefitError(
                f"{variable.typed} needs period=, since {name} is not a column of dates. For months, write "
                f"harmonic({name}, {variable.size}, period=12)."
            )
        return (1.0,)
    if variable.function == "bands" and variable.size:
        probabilities = np.arange(variable.size) / variable.size
        lowest, *breaks = compute_quantiles(chunks, get_values, probabilities, get_frequencies)
        if breaks[-1] == lowest:
            raise RatefitError(
                f"{variable.argument.typed} is {lowest:g} in so many rows that {variable.typed} would have "
                f"one band. Give the breaks, as in bands({variable.argument.typed}, c(1, 10))."
            )
        return tuple(sorted({float(point) for point in breaks if point > lowest}))
    return variable.points or ()


def count_columns(variable: Variable, points: Points) -> int:
    if variable.function == "ns":
        return len(points) - 1
    if variable.function == "bs":
        return len(points) - 2 + variable.degree
    if variable.function == "harmonic":
        return 2 * (variable.size or 1)
    return variable.degree if variable.function == "poly" else 1


def evaluate_basis(variable: Variable, points: Points, x: Array) -> list[Array]:
    if variable.function in ("ns", "bs"):
        return list(_evaluate_spline(variable, points, x).T)
    if variable.function == "poly":
        return (
            [x**power for power in range(1, variable.degree + 1)]
            if variable.raw
            else _evaluate_polynomials(points, x)[1:]
        )
    if variable.function == "harmonic":
        angles = (2 * np.pi * order * x / points[0] for order in range(1, (variable.size or 1) + 1))
        return [function(angle) for angle in angles for function in (compute_sine, compute_cosine)]
    return [x]


def format_band_labels(breaks: Points) -> list[str]:
    for digits in (6, 10, 17):
        # A break with at most 10 significant digits, such as a literal, is not rounded.
        edges = [format_label(p if float(f"{p:.10g}") == p else float(f"{p:.{digits}g}")) for p in breaks]
        if len(set(edges)) == len(edges):
            break
    return [f"<{edges[0]}", *(f"{a} to <{b}" for a, b in pairwise(edges)), f"{edges[-1]}+"]


def _make_distinct_values_error(variable: Variable) -> RatefitError:
    return RatefitError(
        f"{variable.argument.typed} has too few distinct values for {variable.typed}. "
        "Reduce df or degree, give knots=, or use factor()."
    )


def _compute_knots(
    variable: Variable,
    chunks: Partitions[Chunk],
    get_values: _ValueFunction,
    get_frequencies: _FrequencyFunction,
) -> Points:
    """Return the lower boundary knot, the interior knots, and the upper one."""
    knot_count = variable.size - (1 if variable.function == "ns" else variable.degree) if variable.size else 0
    low, high = variable.boundary or (-np.inf, np.inf)

    def select_within_boundary(chunk: Chunk) -> Array:
        x = get_values(chunk)
        return x[(x >= low) & (x <= high)] if variable.boundary else x

    def select_frequencies(chunk: Chunk) -> Array | None:
        if (frequencies := get_frequencies(chunk)) is None:
            return None
        x = get_values(chunk)
        return np.asarray(frequencies[(x >= low) & (x <= high)])

    if variable.boundary and not chunks.map_reduce(lambda chunk: len(select_within_boundary(chunk))):
        raise RatefitError(
            f"No value of {variable.argument.typed} is within the boundary of {variable.typed}."
        )
    quantiles = compute_quantiles(
        chunks, select_within_boundary, np.linspace(0, 1, knot_count + 2), select_frequencies
    )
    low, high = variable.boundary or (quantiles[0], quantiles[-1])
    knots = quantiles[1:-1] if variable.points is None else np.array(variable.points)
    interior = knots[(knots > low) & (knots < high)]
    if variable.points and len(interior) < len(knots):
        raise RatefitError(f"The knots of {variable.typed} must lie between {low:g} and {high:g}, its range.")
    if low == high or (len(knots) and not len(interior)):
        raise _make_distinct_values_error(variable)
    if len(knots):  # as in R, quantiles that are tied with a boundary move an eighth of the way inwards
        knots = np.clip(knots, low + (interior[0] - low) / 8, high - (high - interior[-1]) / 8)
    return (float(low), *knots.tolist(), float(high))


def _evaluate_spline(variable: Variable, points: Points, x: Array) -> Array:
    degree, boundary = variable.degree, np.array([points[0], points[-1]])
    knots = np.concatenate([np.repeat(boundary[0], degree), points, np.repeat(boundary[1], degree)])
    without_first = np.eye(len(knots) - degree - 1)[:, 1:]
    columns: Array
    if variable.function == "bs":
        columns = BSpline(knots, without_first, degree)(x)
        return columns
    boundary_second_derivatives = BSpline(knots, without_first, degree)(boundary, 2)
    natural = BSpline(
        knots, without_first @ np.linalg.qr(boundary_second_derivatives.T, "complete")[0][:, 2:], degree
    )
    nearest = np.clip(x, *boundary)
    columns = natural(nearest)
    outside = np.flatnonzero(x != nearest)
    columns[outside] += natural(nearest[outside], 1) * (x - nearest)[outside, None]
    return columns


def _evaluate_polynomials(points: Points, x: Array) -> list[Array]:
    """Evaluate orthonormal polynomials from degree 0, by the three-term recurrence on (norm, centre)."""
    previous, following, columns = np.zeros_like(x), np.ones_like(x), []
    for norm, centre in zip(points[::2], points[1::2], strict=True):
        columns.append(following / norm)
        previous, following = columns[-1], (x - centre) * columns[-1] - norm * previous
    return columns


def _compute_recurrence(
    variable: Variable,
    chunks: Partitions[Chunk],
    get_values: _ValueFunction,
    get_frequencies: _FrequencyFunction,
) -> Points:
    points: Points = ()

    def sum_moments(chunk: Chunk) -> tuple[float, float]:
        x, frequencies = get_values(chunk), get_frequencies(chunk)
        if not points:
            return (len(x), x.sum()) if frequencies is None else (frequencies.sum(), float(frequencies @ x))
        *_, previous, last = np.zeros_like(x), *_evaluate_polynomials(points, x)
        with np.errstate(over="ignore", invalid="ignore"):  # overflow raises below
            squared = ((x - points[-1]) * last - points[-2] * previous) ** 2
            if frequencies is not None:
                squared *= frequencies
            return squared.sum(), float(squared @ x)

    for degree in range(variable.degree + 1):
        sum_of_squares, first_moment = chunks.map_reduce(sum_moments)
        if not np.isfinite(first_moment):
            raise RatefitError(f"{variable.argument.typed} is too large for {variable.typed}. Rescale it.")
        tolerance = 1e-11 * (abs(points[1]) + sum(points[2:3])) if degree else 0
        if np.sqrt(sum_of_squares) <= tolerance:
            raise _make_distinct_values_error(variable)
        points += (float(np.sqrt(sum_of_squares)), float(first_moment / sum_of_squares))
    return points
