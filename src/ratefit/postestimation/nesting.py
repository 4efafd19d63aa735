"""Whether one model is a special case of another, and which parameters it holds on a boundary."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError, format_list
from ratefit.families import PARTS
from ratefit.families.compound import DISPERSION_PART
from ratefit.families.linear import Linear
from ratefit.formula.chunk import Chunk
from ratefit.model.identification import identify_parameters
from ratefit.model.partition import EncodedPartition
from ratefit.model.problem import Problem
from ratefit.model.statistics import compute_statistics
from ratefit.optimization.maximum_likelihood import fit_least_squares
from ratefit.parallel import limit_blas_threads
from ratefit.results.model import Model

PURPOSE = "A likelihood-ratio test"
_SPAN_TOLERANCE = 1e-13  # the share of a sum of squares that may be left of a column that is in the span


class Nesting(NamedTuple):
    bounded: list[str]  # the larger model's parameters that are on a boundary in the smaller
    changed_parts: list[str]  # the parts of both models that have a formula in the larger


def find_nesting(small: Model, large: Model) -> Nesting:
    """Raise unless `small` is `large` with some parameters fixed, and all the others still identified."""
    if set(small.spec.formula.absorbed) != set(large.spec.formula.absorbed):
        raise RatefitError("They absorb different effects.")
    own, other = _list_predictors(small), _list_predictors(large)
    added = [name for name in other if name not in own]
    shared = [name for name in own if other.get(name) is not None]
    small_latent, large_latent = ({spec.name for spec in model.latent_parameters} for model in (small, large))
    if (
        small.spec.is_truncated != large.spec.is_truncated
        or (DISPERSION_PART.name in own and small.family != large.family)
        or any(name not in other or (own[name] and not other[name]) for name in own)
        or any(name in PARTS and not PARTS[name].boundary_code for name in added)
        or not small_latent <= large_latent
        or not _is_in_span(small, large, [(0, 0), *((own[name], other[name] or 0) for name in shared)])
    ):
        raise RatefitError("Neither is a special case of the other on the same columns.")
    for name in added:
        if other[name]:
            option, quantity = PARTS[name].option, PARTS[name].quantity
            raise RatefitError(
                f"The terms of {option}= have no meaning where {quantity} is 0, so the ratio has no "
                f'chi-squared distribution. Test {option}="~ 1" first, or use AIC.'
            )
    bounded = [PARTS[name].quantity if name in PARTS else name for name in added]
    for term in large.latent_prior.terms if large.latent_prior else ():
        specs = [spec for spec in term.hyperparameters if spec.name not in small_latent]
        shapes = [spec.name for spec in specs if spec.kind != "sd"]
        if shapes and len(specs) == len(term.hyperparameters):
            raise RatefitError(
                f"{format_list(shapes)} has no meaning where the sd is 0, so the ratio has no chi-squared "
                "distribution. Use AIC, or add one parameter at a time."
            )
        bounded += [spec.name for spec in specs if spec.kind != "correlation"]
    return Nesting(bounded, shared)


def _list_predictors(model: Model) -> dict[str, int | None]:
    """Map the name of each predictor beside eta to its index, or to None if it is a constant."""
    specs = model.family_type.auxiliary_specs
    names = [DISPERSION_PART.name] if len(specs) == 1 else [spec.name for spec in specs]
    predictors: dict[str, int | None] = dict.fromkeys(names)
    for index, part in enumerate(model.spec.formula.parts, 1):
        is_constant = not (part.terms or part.offsets) and PARTS[part.name].boundary_code
        predictors[part.name] = None if is_constant else index
    return predictors


def _get_offset(rows: EncodedPartition, predictor: int) -> Array:
    return rows.offset if rows.parts is None or not predictor else rows.parts.offsets[predictor - 1]


def _is_in_span(small: Model, large: Model, pairs: list[tuple[int | None, int]]) -> bool:
    """Whether the larger design can reproduce a random linear predictor of the smaller.

    Each of `pairs` is a predictor of `small`, or None for a constant, and that of `large`.
    Unlike a comparison of terms, this finds a line within a spline, and bands within finer bands.
    """
    if not set(small.spec.columns) <= set(large.spec.columns):
        return False
    small_partitions, chunks = small.require_source(PURPOSE).partitions, large.require_frame(PURPOSE).chunks
    small_encoder, large_encoder, of_rates, numeric = (
        small.encoder,
        large.encoder,
        small.is_linear,
        small.spec.numeric,
    )
    numeric |= small.spec.bare - small.design_spec.text_columns

    def encode_small(chunk: Chunk) -> EncodedPartition:
        # The larger model may have read as a factor what the smaller takes as numbers.
        factors = {name: chunk.factors[name] for name in numeric - chunk.numbers.keys()}
        numbers = {
            name: f.levels.cast(float, strict=False).to_numpy()[f.codes] for name, f in factors.items()
        }
        return small_encoder.encode_rows(replace(chunk, numbers=chunk.numbers | numbers), {}, of_rates)

    def sum_moments(rows: EncodedPartition) -> Array:
        squares = rows.design.with_squared_entries()
        return np.array(
            [squares.multiply_transposed(v) for v in (np.ones(rows.row_count), rows.y, rows.offset**2)]
        )

    expected = small_partitions.map_reduce(sum_moments)
    try:
        actual = chunks.map_reduce(lambda chunk: sum_moments(encode_small(chunk)))
    except RatefitError:
        return False
    if not np.allclose(expected, actual, rtol=1e-9, atol=0):
        return False
    coefficients = np.random.default_rng(0).uniform(1, 2, expected.shape[1]) / np.sqrt(
        expected[0] / small.totals.rows + (expected[0] == 0)
    )
    small_bounds, large_bounds = small.design_spec.predictor_bounds, large.design_spec.predictor_bounds

    def is_pair_nested(own: int | None, other: int) -> bool:
        # Absorbed effects stay, being common to both; random ones are excluded from a test of the span.
        levels = large.level_counts if large.spec.formula.absorbed else ()

        def build_span_problem(chunk: Chunk) -> EncodedPartition:
            rows, y, zero = (
                large_encoder.encode_rows(chunk, {}, of_rates),
                np.ones(chunk.row_count),
                np.zeros(chunk.row_count),
            )
            if own is not None:
                small_rows, values = (
                    encode_small(chunk),
                    coefficients[small_bounds[own] : small_bounds[own + 1]],
                )
                y = small_rows.designs[own].multiply_coefficients(values) + _get_offset(small_rows, own)
            y = y - _get_offset(rows, other)
            return EncodedPartition(y, rows.designs[other], zero, zero, groups=rows.groups[: len(levels)])

        centre = large_encoder.centre[large_bounds[other] : large_bounds[other + 1]]
        problem = Problem(chunks.map_partitions(build_span_problem), large.totals.rows, len(centre), levels)
        with limit_blas_threads(), np.errstate(all="ignore"):
            estimate = fit_least_squares(identify_parameters(problem, centre, is_count=False), Linear())
            statistics = compute_statistics(estimate.problem.partitions, estimate.family, estimate.parameters)
        return statistics.deviance <= _SPAN_TOLERANCE * large.totals.rows * max(len(coefficients), 1)

    return all(is_pair_nested(*pair) for pair in pairs)
