"""Maximization of a likelihood that may be flat, not concave, or highest in a limit at infinity.

A compound family's predictor diverges where rows have no inflation, no overdispersion or no events. No test
on the design finds all such cases, so Newton's method follows the divergence until nothing is left to gain.
The directions that then have no information are those without an estimate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, qr, solve_triangular

from ratefit.arrays import Array
from ratefit.model.identification import Identification
from ratefit.model.log_density import Derivatives
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.newton import Optimum, maximize_objective

# On a step, in standard errors or in units of a predictor. The gain that is left is about its square.
LIMIT_TOLERANCE = 1e-5
# Where rounding error hides the curvature, steps that each gain under 1e-8 can go on indefinitely.
_MAX_STALLED_STEP, _MAX_STALLS = 1e-4, 20
# Along an eigenvector, a step changes no predictor by more than this, plus a share of its present size.
_MAX_STEP, _MAX_RELATIVE_STEP = 3.0, 0.5
# A divergent direction loses a factor e of its information in each Newton step. From LIMIT_TOLERANCE², this
# many more steps leave only rounding error.
_EXTRAPOLATED_STEPS = 20
_MAX_EXTRAPOLATIONS = 4
_MAX_WEAK_INFORMATION = 1e-6  # relative to `Geometry.information_scale`; only weaker directions can diverge
_ROUNDING_ERROR = 1e-14  # of an eigenvalue of the information, relative to the terms that it sums
_FLAT_FACTOR = 30  # an eigenvalue within this many rounding errors is zero
NULL_TOLERANCE = 1e-5  # a change in a predictor, relative to the largest, that is an eigenvector's error

type Objective = Callable[[Array, int], Derivatives[Any]]


@dataclass(frozen=True, eq=False)
class Geometry:
    """The scales of a search. Parameters are the coefficients, and then any constant predictors."""

    whitening: Array  # (size, free_count): each column changes the predictors by a root mean square of 1
    probes: Array  # (probe_count, size): rows of the predictors' designs, which include the extreme ones
    total_weight: float
    information_scale: float  # of a typical row, per unit of weight
    row_weight: float  # the mean

    @staticmethod
    def from_identification(identified: Identification, constant_count: int) -> Geometry:
        sample = identified.subsample or identified.problem
        weight, positive_weight, probes = sample.partitions.map_reduce(_summarize_rows)
        root = identified.initial_hessian.factor / math.sqrt(weight)
        whitening = block_diag(
            solve_triangular(root, np.eye(len(root)), lower=True).T, np.eye(constant_count)
        )
        scale = max(positive_weight / weight, 1 / identified.problem.row_count)
        row_weight = weight / sample.row_count
        probes = block_diag(np.vstack(probes), np.eye(constant_count))
        return Geometry(whitening, probes, row_weight * identified.problem.row_count, scale, row_weight)

    def restrict_directions(self, whitening: Array) -> Geometry:
        return replace(self, whitening=whitening)

    def measure_directions(self, directions: Array) -> Array:
        """Compute the largest change in a predictor for each column of `directions`."""
        return np.asarray(np.abs(self.probes @ directions).max(axis=0, initial=0))


def _summarize_rows(partition: EncodedPartition) -> tuple[float, float, list[Array]]:
    assert partition.parts is not None
    probes = []
    for design, columns in zip(partition.designs, partition.parts.slices, strict=True):
        if partition.row_count:
            indexes = [design.dense.argmin(axis=1), design.dense.argmax(axis=1)]
            for block in design.categorical_blocks:
                examples = np.zeros(block.cell_count, np.intp)
                examples[block.codes] = np.arange(partition.row_count)
                indexes.append(examples)
            rows = design.select_rows(np.unique(np.concatenate(indexes))).to_dense().T
            probes.append(np.zeros((len(rows), partition.design.column_count)))
            probes[-1][:, columns] = rows
    weights = partition.apply_weights(np.ones(partition.row_count))
    return float(weights.sum()), float(weights @ (partition.y > 0)), probes


class SpectralSolver:
    """Newton steps from the absolute eigenvalues of the information, each limited in length."""

    is_repaired = False  # its steps ascend, and vanish only where the gradient does

    def __init__(self, information: Array, geometry: Geometry, parameters: Array) -> None:
        basis = geometry.whitening
        matrix = basis.T @ information @ basis
        typical = geometry.information_scale * geometry.total_weight
        # Equilibration keeps large counts from hiding the information of a binary part in rounding error.
        scales = np.maximum(np.abs(matrix.diagonal()), typical) ** -0.5
        values, vectors = np.linalg.eigh(np.nan_to_num(matrix * scales * scales[:, None]))
        self.vectors = (basis * scales) @ vectors
        terms = np.sqrt(np.abs(information.diagonal())) @ np.abs(self.vectors)
        floors = _ROUNDING_ERROR * (1 + terms**2)
        self.is_flat, self.curvatures = (
            np.abs(values) < _FLAT_FACTOR * floors,
            np.maximum(np.abs(values), floors),
        )
        self.is_weak = np.abs(values) < _MAX_WEAK_INFORMATION * typical * (scales**2 @ vectors**2)
        size = geometry.measure_directions(parameters * basis.any(axis=1))
        self.max_steps = (_MAX_STEP + _MAX_RELATIVE_STEP * size) / np.maximum(
            geometry.measure_directions(self.vectors), 1e-300
        )
        self.information = information

    def solve_system(self, right_hand_side: Array) -> Array:
        steps = right_hand_side @ self.vectors / self.curvatures
        return np.asarray(self.vectors @ np.clip(steps, -self.max_steps, self.max_steps))

    def compute_divergence(self, gradient: Array) -> Array:
        """Compute the Newton step within the directions that have almost no information."""
        return np.asarray(self.vectors @ (self.is_weak * (gradient @ self.vectors) / self.curvatures))


class Limit(NamedTuple):
    optimum: Optimum[Any]
    null: Array  # (size, k): the directions without information, scaled by 1 / NULL_TOLERANCE


def maximize_locally(
    objective: Objective,
    start: Array,
    geometry: Geometry,
    tolerance: float = LIMIT_TOLERANCE,
    information: Array | None = None,
) -> Optimum[Derivatives[Any]]:
    """The detail of the result is the objective's own. An approximate `information` allows cheaper steps."""
    solver = None if information is None else SpectralSolver(information, geometry, start)
    gradient, stall_count = np.zeros_like(start), 0

    def compute_derivatives(parameters: Array, order: int) -> Derivatives[Derivatives[Any]]:
        nonlocal gradient
        own, spectral = objective(parameters, order), None
        gradient = own.gradient
        if own.factorization is not None and math.isfinite(own.value):
            spectral = SpectralSolver(own.factorization.information.dense, geometry, parameters)
        return Derivatives(own.value, gradient, spectral, own, own.rounding_error)

    def measure_step(_: Array, step: Array) -> float:
        nonlocal stall_count
        standard_errors = math.sqrt(abs(step @ gradient) / (geometry.row_weight * geometry.information_scale))
        stall_count += standard_errors < _MAX_STALLED_STEP
        if stall_count > _MAX_STALLS:
            return 0.0
        return min(standard_errors, float(geometry.measure_directions(step)))

    return maximize_objective(compute_derivatives, start, measure_step, solver, solver is not None, tolerance)


def maximize_to_limit(
    objective: Objective, start: Array, geometry: Geometry, information: Array | None = None
) -> Limit:
    """Maximize, and extrapolate any divergence until it is indistinguishable from its limit."""
    optimum = maximize_locally(objective, start, geometry, information=information)
    for _ in range(_MAX_EXTRAPOLATIONS):
        solver = optimum.derivatives.factorization
        if not (solver.is_weak & ~solver.is_flat).any():
            break
        trial = optimum.parameters + _EXTRAPOLATED_STEPS * solver.compute_divergence(
            optimum.derivatives.gradient
        )
        tolerance = optimum.derivatives.rounding_error + 1e-13 * abs(optimum.value)
        if not objective(trial, 1).value >= optimum.value - tolerance:
            break
        optimum = maximize_locally(objective, trial, geometry)
    solver = optimum.derivatives.factorization
    null = solver.vectors[:, solver.is_flat]
    optimum = optimum._replace(derivatives=optimum.derivatives.detail)
    return Limit(optimum, null / (NULL_TOLERANCE * geometry.measure_directions(null)))


def fix_null_directions(
    identified: Identification, geometry: Geometry, coefficients: Array, null: Array
) -> tuple[Identification, Array]:
    """Move the coefficients' component along `null` into the offsets, and drop one column for each vector.

    Returns the reduced problem and its coefficients. Rows of `null` past the coefficients are auxiliary.
    """
    problem, count = identified.problem, len(coefficients)
    scales = np.abs(geometry.probes).max(axis=0)[: len(null)]
    dropped = np.sort(qr(null[:count].T * scales[:count], mode="r", pivoting=True)[1][: null.shape[1]])
    null = np.linalg.lstsq(null[dropped].T, null.T)[0].T  # now each vector moves one dropped column
    null /= NULL_TOLERANCE * np.abs(geometry.probes[:, : len(null)] @ null).max(axis=0)
    null[np.abs(null) * scales[:, None] < NULL_TOLERANCE] = 0
    origin = null[:count] @ np.linalg.solve(null[dropped], coefficients[dropped])
    selection = np.delete(np.eye(count), dropped, axis=1)
    effect_count, earlier = sum(problem.level_counts), identified.prepare

    def reduce_partition(partition: EncodedPartition) -> EncodedPartition:
        return partition.move_to_offsets(np.pad(origin, (0, effect_count))).transform_columns(selection)

    basis = np.eye(count + effect_count, count) if identified.basis is None else identified.basis
    diverging, collinear = basis @ null[:count], identified.null
    collinear = np.empty((len(basis), 0)) if collinear is None else collinear
    gram = identified.initial_hessian
    reduced = replace(
        identified,
        problem=replace(
            problem,
            partitions=problem.partitions.map_partitions(reduce_partition),
            column_count=selection.shape[1],
            has_intercept=problem.has_intercept and 0 not in dropped,
            penalty=problem.penalty and problem.penalty.change_basis(selection),
        ),
        column_scales=identified.column_scales @ selection,
        initial_hessian=type(gram)(
            gram.information._replace(dense=selection.T @ gram.schur_complement @ selection)
        ),
        subsample=None,
        basis=basis @ selection,
        encoded_scales=identified.column_scales
        if identified.encoded_scales is None
        else identified.encoded_scales,
        null=np.hstack([collinear, diverging]),
        diverging=diverging,
        prepare=lambda partition: reduce_partition(partition if earlier is None else earlier(partition)),
        origin=basis @ origin,
        auxiliary_null=np.pad(null[count:], ((0, 0), (collinear.shape[1], 0))),
    )
    return reduced, (coefficients - origin) @ selection
