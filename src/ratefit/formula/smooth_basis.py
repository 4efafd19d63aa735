"""Cubic regression splines and their tensor products (Wood 2017, Generalized Additive Models, 5.3 and 5.6).

A margin is parameterized by its values at the knots, rotated to the eigenvectors of its roughness, the
integral of the squared second derivative. The first eigenvector is the constant, and the second is the
straight line unless the margin is cyclic. The constant is dropped and the other columns are centred, so a
smooth sums to zero over the fitted rows.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from scipy.linalg import solve_triangular

from ratefit.arrays import Array
from ratefit.data.distinct import sample_distinct_values
from ratefit.data.partitions import add_results, sum_results
from ratefit.errors import RatefitError
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame
from ratefit.formula.smooth_syntax import MIN_KNOT_COUNT, Margin, Smooth
from ratefit.parallel import split_range

_BLOCK_VALUES = 300_000  # entries of the basis that are evaluated at once
_PHASE_DECIMALS = 9  # of a fraction of the period, so that rounding error makes no new distinct values
_MIN_RELATIVE_SPACING = 1e-9  # of the knots; closer ones leave the roughness matrix no correct digit


@dataclass(frozen=True, eq=False)
class SplineMargin:
    knots: Array
    roughness: Array  # of each basis function; under this precision, a curve's rms at the knots is 1
    values: Array  # (function_count, function_count): each column is one function at the knots, with rms 1

    @property
    def is_cyclic(self) -> bool:
        return len(self.values) < len(self.knots)

    @staticmethod
    def from_knots(knots: Array, is_cyclic: bool) -> SplineMargin:
        differences, band = _build_spline_equations(np.diff(knots) / np.ptp(knots), is_cyclic)
        count, null_count = differences.shape[1], 1 if is_cyclic else 2
        root = solve_triangular(np.linalg.cholesky(band), differences, lower=True)
        null = np.column_stack([np.ones(count), knots[:count] - knots[0]])[:, :null_count]
        rotation = np.linalg.qr(null, "complete")[0]
        _, singular_values, vectors = np.linalg.svd(root @ rotation[:, null_count:], full_matrices=False)
        rotation[:, null_count:] = rotation[:, null_count:] @ vectors[::-1].T
        roughness = singular_values[::-1] ** 2
        roughness = np.append(np.zeros(null_count), roughness * (1 / roughness).sum())
        return SplineMargin(knots, roughness, rotation * np.where(rotation[-1] < 0, -1, 1) * np.sqrt(count))

    @cached_property
    def _nodes(self) -> Array:
        """The knots, rescaled to run from 0 to 1."""
        return np.asarray((self.knots - self.knots[0]) / np.ptp(self.knots))

    @cached_property
    def _polynomials(self) -> Array:
        """Shape (piece_count, function_count, 4): cubics in the distance from each piece's first knot.

        The first and last pieces are the straight lines beyond the knots.
        """
        differences, band = _build_spline_equations(np.diff(self._nodes), self.is_cyclic)
        values, widths = self.values, np.diff(self._nodes)[:, None]
        # A line has no curvature, not even from rounding, so that it is exactly collinear with its column.
        curvatures = np.linalg.solve(band, differences @ values) * (self.roughness > 0)
        if self.is_cyclic:
            values, curvatures = (np.vstack([rows, rows[:1]]) for rows in (values, curvatures))
        else:
            curvatures = np.pad(curvatures, ((1, 1), (0, 0)))
        left, right = curvatures[:-1], curvatures[1:]
        slopes = np.diff(values, axis=0) / widths - widths * (2 * left + right) / 6
        last_slope = slopes[-1] + widths[-1] * (left[-1] + right[-1]) / 2
        linear = np.vstack([values[0], values]), np.vstack([slopes[0], slopes, last_slope])
        curved = (np.pad(terms, ((1, 1), (0, 0))) for terms in (left / 2, (right - left) / widths / 6))
        return np.stack([*linear, *curved], axis=-1)

    def _rescale_values(self, x: Array) -> Array:
        scaled: Array = (x - self.knots[0]) / (self.knots[-1] - self.knots[0])
        return scaled - np.floor(scaled) if self.is_cyclic else scaled

    def locate_values(self, x: Array) -> tuple[Array, Array]:
        """Return each value's interval, and its position there, which is in [0, 1] within the knots."""
        scaled = self._rescale_values(x)
        intervals = self._nodes[1:-1].searchsorted(scaled, "right")
        return intervals, (scaled - self._nodes[intervals]) / np.diff(self._nodes)[intervals]

    def _sort_by_piece(self, x: Array) -> tuple[Array, Array, Iterator[tuple[Array, slice]]]:
        """Return the order, the sorted distances' powers 0 to 3, and each piece's polynomials and span."""
        scaled, nodes = self._rescale_values(x), self._nodes
        pieces = (scaled >= nodes[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)
        order = pieces.argsort(kind="stable")  # a radix sort
        stops = pieces.take(order).searchsorted(np.arange(len(nodes) + 1, dtype=np.uint8), "right").tolist()
        spans, powers = [slice(*ends) for ends in pairwise([0, *stops])], np.empty((4, len(x)))
        powers[0], distances = 1, scaled.take(order, out=powers[1], mode="wrap")
        for node, span in zip(nodes.tolist(), spans[1:], strict=True):
            distances[span] -= node
        np.multiply(np.square(distances, out=powers[2]), distances, out=powers[3])
        return order, powers, zip(self._polynomials, spans, strict=True)

    def evaluate_functions(self, x: Array) -> Array:
        """Return shape (function_count, len(x))."""
        order, powers, pieces = self._sort_by_piece(x)
        values, ranks = np.empty((len(self.values), len(x))), np.empty_like(order)
        for polynomials, span in pieces:
            np.matmul(polynomials, powers[:, span], out=values[:, span])
        ranks[order] = np.arange(len(x))
        return values.take(ranks, axis=1, mode="wrap")

    def sum_products(self, x: Array, factors: Array) -> Array:
        """Compute `evaluate_functions(x) @ factors`, for `factors` of shape (len(x), count)."""
        order, powers, pieces = self._sort_by_piece(x)
        factors = factors.take(order, axis=0)
        return sum_results(
            polynomials @ np.dot(powers[:, span], factors[span]) for polynomials, span in pieces
        )


def _build_spline_equations(widths: Array, is_cyclic: bool) -> tuple[Array, Array]:
    """Return D and B, where B (second derivatives) = D (values), and the roughness is D'B⁻¹D."""
    count = len(widths) + (not is_cyclic)
    differences, band = np.zeros((2, count, count))
    for left, width in enumerate(widths):
        ends = np.ix_(*[[left, (left + 1) % count]] * 2)
        differences[ends] += np.array([[-1, 1], [1, -1]]) / width
        band[ends] += np.array([[2, 1], [1, 2]]) * width / 6
    return (differences, band) if is_cyclic else (differences[1:-1], band[1:-1, 1:-1])


@dataclass(frozen=True, eq=False)
class SmoothBasis:
    """The last margin changes fastest from column to column."""

    margins: tuple[SplineMargin, ...]
    means: Array

    @property
    def roughness(self) -> Array:
        """Shape (margin_count, column_count)."""
        grids = np.meshgrid(*(margin.roughness for margin in self.margins), indexing="ij")
        return np.array([grid.ravel()[1:] for grid in grids])

    def split_rows(self, row_count: int) -> list[slice]:
        return split_range(row_count, max(_BLOCK_VALUES // len(self.means), 2048)) if row_count else []

    def evaluate_columns(self, coordinates: Sequence[Array]) -> Array:
        """Return shape (column_count, row_count), for one array of `coordinates` for each margin."""
        columns = np.empty((len(self.means), len(coordinates[0])))
        for span in self.split_rows(columns.shape[1]):
            block, *others = (
                margin.evaluate_functions(x[span])
                for margin, x in zip(self.margins, coordinates, strict=True)
            )
            for other in others:
                block = (block[:, None] * other).reshape(-1, block.shape[1])
            np.subtract(block[1:], self.means[:, None], out=columns[:, span])
        return columns

    def pack_parameters(self) -> tuple[float, ...]:
        """The eigenvectors are included, since another LAPACK may rotate those of a cycle differently."""
        arrays = [([len(m.knots)], m.knots, m.roughness, m.values.ravel()) for m in self.margins]
        return tuple(np.concatenate([*sum(arrays, ()), self.means]).tolist())


@functools.lru_cache(64)
def unpack_basis(smooth: Smooth, parameters: tuple[float, ...]) -> SmoothBasis:
    """Invert `SmoothBasis.pack_parameters`."""
    margins, rest = [], np.array(parameters)
    for margin in smooth.margins:
        count = int(rest[0]) - bool(margin.period)
        knots, roughness, values, rest = np.split(rest[1:], np.cumsum([int(rest[0]), count, count**2]))
        margins.append(SplineMargin(knots, roughness, values.reshape(count, count)))
    return SmoothBasis(tuple(margins), rest)


def evaluate_coordinates(smooth: Smooth, chunk: Chunk) -> list[Array]:
    return [chunk.evaluate_node(margin.argument) for margin in smooth.margins]


def learn_basis(smooth: Smooth, frame: ModelFrame) -> SmoothBasis:
    margins = tuple(SplineMargin.from_knots(_compute_knots(m, frame), bool(m.period)) for m in smooth.margins)
    uncentred = SmoothBasis(margins, np.zeros(np.prod([len(margin.values) for margin in margins]) - 1))
    frequency_column = frame.spec.frequency_column

    def sum_columns(chunk: Chunk) -> Array | None:
        first, *others = evaluate_coordinates(smooth, chunk)
        copies = np.ones(chunk.row_count) if frequency_column is None else chunk.numbers[frequency_column]
        total = None
        for span in uncentred.split_rows(chunk.row_count):
            factors = copies[span, None]
            if others:
                factors = factors * margins[1].evaluate_functions(others[0][span]).T
            total = add_results(total, margins[0].sum_products(first[span], factors).ravel()[1:])
        return total

    totals = frame.chunks.map_reduce(sum_columns)
    assert totals is not None
    return SmoothBasis(margins, totals / frame.observation_count)


def _compute_knots(margin: Margin, frame: ModelFrame) -> Array:
    """Place knots at quantiles of the distinct values, with at most one knot for each of those."""
    get_values: Callable[[Chunk], Array] = partial(Chunk.evaluate_node, node=margin.argument)
    values = sample_distinct_values(frame.chunks, get_values, frame.observation_count)
    if margin.period:
        phases = ((values - values[0]) / margin.period % 1).round(_PHASE_DECIMALS)
        values = values[0] + margin.period * np.union1d(phases, [1])
    name, distinct_count = margin.argument.typed, len(values) - bool(margin.period)
    if distinct_count < MIN_KNOT_COUNT:
        raise RatefitError(
            f"A smooth needs at least {MIN_KNOT_COUNT} distinct values, but {name} has {distinct_count}"
            + (
                f" within period={margin.period:g}. Check the period."
                if margin.period
                else ". Write it bare."
            )
        )
    knots = np.quantile(values, np.linspace(0, 1, min(margin.knot_count, len(values))))
    if np.diff(knots).min() < _MIN_RELATIVE_SPACING * np.ptp(knots):
        raise RatefitError(
            f"The knots for {name} are too unevenly spaced: it ranges from {knots[0]:g} to {knots[-1]:g}, "
            f"with knots {np.diff(knots).min():g} apart. Smooth its logarithm, or correct any outliers."
        )
    return knots
