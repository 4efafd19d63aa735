"""Smoothing parameters by REML, in an outer iteration around any fit at a fixed penalty.

About a fit, the log-likelihood is nearly quadratic in the coefficients, with information H once any group
effects are eliminated. For that Gaussian model and a dispersion phi, twice the restricted log-likelihood is

    beta'(H + S) beta / phi - log|H + S| + log|S|₊,

where S is the penalty and beta the penalized estimate. It is maximized for one curve at a time, each with its
own phi, and the model is refitted until S settles (Breslow and Clayton 1993, JASA 88:9; Wood, Goude and Shaw
2015, JRSS C 64:139).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from ratefit.arrays import Array
from ratefit.families import Family
from ratefit.latent.penalty import Penalty, PenaltyBlock
from ratefit.linalg.factorization import HessianFactorization
from ratefit.linalg.information import Information
from ratefit.model.identification import Identification
from ratefit.model.log_density import LogDensity
from ratefit.optimization.maximum_likelihood import (
    Estimate,
    compute_response_scale,
    compute_step_scale,
    maximize_likelihood,
)
from ratefit.optimization.newton import ConvergenceError

# The change in any curve's effective degrees of freedom at which iteration stops. A change of d moves the
# curve by about d / 2 standard errors. The second limit is for data on which a refit is slow.
EDF_TOLERANCE, LARGE_DATA_EDF_TOLERANCE = 2e-3, 0.05
_APPROACH_STEPS = 2
_MAX_APPROACH_STEP = 1.0  # in eta; a subsample that missed an outlier proposes more
_MIN_CURVATURE_EDF = 1e-4  # at the largest smoothing parameter, where a curve is straight
_GRID_STEP = 0.25
_LOG_GRID = _GRID_STEP * np.arange(-180, 1)  # of a smoothing parameter, relative to the largest
_MAX_SWEEPS = 50
_UNDAMPED_ITERATIONS, _MAX_ITERATIONS = 8, 40
# A dispersion is measured again after the fit has moved by this squared distance, in standard errors, for
# each independent unit. That is about the relative change in the dispersion.
_DISPERSION_TOLERANCE = 2e-3


class QuadraticModel(NamedTuple):
    """The log-likelihood is about score' beta - beta' information beta / 2."""

    information: Array
    score: Array

    @staticmethod
    def from_estimate(estimate: Estimate) -> QuadraticModel:
        """Its parameters are `estimate.dense_parameters`, of which the coefficients come first."""
        parameters, penalty = estimate.dense_parameters, estimate.problem.penalty
        assert penalty is not None
        hessian = estimate.factorization.schur_complement[: len(parameters), : len(parameters)]
        information = penalty.scale_precision(-1).add_information(hessian.copy())
        if estimate.family.is_compound:  # only the penalty may make its likelihood concave
            root = HessianFactorization(Information(hessian)).factor
            values, vectors = np.linalg.eigh(
                solve_triangular(root, solve_triangular(root, information, lower=True).T, lower=True)
            )
            convex = root @ vectors[:, values < 0]
            information -= 2 * (convex * values[values < 0]) @ convex.T
        return QuadraticModel(information, penalty.add_information(information.copy()) @ parameters)

    def compute_covariance(self, penalty: Penalty) -> Array:
        return HessianFactorization(Information(penalty.add_information(self.information.copy()))).covariance

    def marginalize_block(self, covariance: Array, mean: Array, columns: Array) -> QuadraticModel:
        """Integrate out the other coefficients, given `covariance` = (H + S)⁻¹ and the `mean` under S."""
        right = np.column_stack([covariance[columns] @ self.information[:, columns], mean[columns]])
        # (V_cc)⁻¹ (V H)_cc equals (V_cc)⁻¹ - S_c, without the cancellation.
        solution = np.linalg.solve(covariance[np.ix_(columns, columns)], right)
        return QuadraticModel((solution[:, :-1] + solution[:, :-1].T) / 2, solution[:, -1])


def compute_block_edfs(penalty: Penalty, covariance: Array) -> Array:
    """Sum the diagonal of (H + S)⁻¹ H over each block's penalized columns."""
    shares = (1 - penalty.precision * covariance.diagonal()[: penalty.column_count]).clip(0, 1)
    return np.array([shares[block.columns].sum() for block in penalty.blocks])


class SmoothingProfile(NamedTuple):
    """One smoothing parameter's REML criterion, in the basis that diagonalizes its block."""

    information: Array
    score: Array
    other_precision: Array  # of the other margin, on each column

    @staticmethod
    def from_block(
        model: QuadraticModel, block: PenaltyBlock, smoothing: Array, margin: int
    ) -> SmoothingProfile:
        other = np.delete(smoothing, margin) @ np.delete(block.roughness, margin, axis=0)
        own, hessian = block.roughness[margin] > 0, model.information + np.diag(other)
        regression = np.linalg.solve(hessian[np.ix_(~own, ~own)], hessian[np.ix_(~own, own)])
        hessian = hessian[np.ix_(own, own)] - hessian[np.ix_(own, ~own)] @ regression
        scale = block.roughness[margin, own] ** -0.5
        values, vectors = np.linalg.eigh(hessian * scale * scale[:, None])
        score = (model.score[own] - model.score[~own] @ regression) * scale
        return SmoothingProfile(values.clip(0), score @ vectors, other[own] * scale**2)

    def compute_criterion(self, smoothing: Array, dispersion: float) -> Array:
        total = self.information + smoothing[:, None]
        terms = self.score**2 / (dispersion * total) + np.log(
            (self.other_precision + smoothing[:, None]) / total
        )
        return np.asarray(terms.sum(axis=1) / 2)

    def maximize_criterion(self, dispersion: float) -> float:
        """Search a grid, since there may be two maxima, and then ever finer ones about the best point."""
        # Exclude the other margin's penalty, or the two margins raise each other's bound in every sweep.
        largest = _find_largest_smoothing(self.information - self.other_precision, dispersion)
        grid = _LOG_GRID
        for _ in range(3):
            values = self.compute_criterion(largest * np.exp(grid), dispersion)
            best = len(grid) - 1 - int(values[::-1].argmax())
            optimum, grid = (
                grid[best],
                np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 41),
            )
        return float(largest * np.exp(optimum))

    def compute_quantiles(self, dispersion: float, probabilities: Array) -> Array:
        """Of the smoothing parameter's posterior, under a prior that is flat in the root of the edf.

        That prior has no units and is proper. Near a straight line it is flat in the curve's sd.
        """
        grid = _find_largest_smoothing(self.information, dispersion) * np.exp(_LOG_GRID[::-1])
        roots = np.sqrt((self.information / (self.information + grid[:, None])).sum(axis=1))
        values = self.compute_criterion(grid, dispersion)
        masses = np.cumsum(np.exp(values - values.max()) * (np.gradient(roots) + 1e-300))
        return np.asarray(
            np.exp(np.interp(probabilities * masses[-1], masses, np.log(grid) - _GRID_STEP / 2))
        )


def _find_largest_smoothing(information: Array, dispersion: float) -> float:
    """The second term makes a curve without any information straight."""
    return float(max(information.sum(), 0) / _MIN_CURVATURE_EDF + dispersion)


def maximize_restricted_likelihood(model: QuadraticModel, penalty: Penalty, dispersions: Array) -> Penalty:
    """Run coordinate ascent over the smoothing parameters, from those of `penalty`."""
    smoothing, edfs = [values.copy() for values in penalty.smoothing], np.inf
    for _ in range(_MAX_SWEEPS):
        covariance = model.compute_covariance(penalty)
        previous, edfs, mean = edfs, compute_block_edfs(penalty, covariance), covariance @ model.score
        if np.abs(edfs - previous).max() < EDF_TOLERANCE / 10:
            break
        for block, values, dispersion in zip(penalty.blocks, smoothing, dispersions, strict=True):
            columns = block.columns
            marginal = model.marginalize_block(covariance, mean, columns)
            for margin in range(len(values)):
                profile = SmoothingProfile.from_block(marginal, block, values, margin)
                values[margin] = profile.maximize_criterion(dispersion)
            before = covariance[np.ix_(columns, columns)]
            after = np.linalg.inv(marginal.information + np.diag(values @ block.roughness))
            regression = np.linalg.solve(before, covariance[columns])
            mean = mean + (after @ marginal.score - mean[columns]) @ regression
            covariance = covariance + regression.T @ (after - before) @ regression
        penalty = replace(penalty, smoothing=tuple(values.copy() for values in smoothing))
    return penalty


def can_continue(estimate: Estimate, family_type: type[Family]) -> bool:
    """Whether Newton's method suffices for a refit. A variance or a part needs a global search."""
    return estimate.problem.latent is None and not (family_type.auxiliary_specs or family_type.is_compound)


def continue_fit(estimate: Estimate, penalty: Penalty) -> Estimate:
    """Refit under `penalty`, starting from `estimate` and its Hessian."""
    assert estimate.problem.penalty is not None
    problem, family = replace(estimate.problem, penalty=penalty), estimate.family
    identified = replace(estimate.identification, problem=problem, subsample=None)
    hessian = estimate.factorization.add_diagonal(penalty.precision - estimate.problem.penalty.precision)
    scale = compute_step_scale(identified) if family.is_count else compute_response_scale(identified)
    optimum = maximize_likelihood(problem, family, estimate.parameters, scale, hessian)
    return Estimate.from_optimum(identified, family, optimum)


def approach_smoothness(identified: Identification, subsample: Estimate, dispersion: float) -> Estimate:
    """Approximate the estimate and its penalty from a fit of `identified.subsample`, without a Hessian pass.

    Each step takes the exact gradient, and the subsample's information in place of that of all the rows.
    """
    problem, family, coefficients = identified.problem, subsample.family, subsample.coefficients
    information = QuadraticModel.from_estimate(subsample).information
    information *= problem.row_count / subsample.problem.row_count
    likelihood, penalty = LogDensity.from_family(replace(problem, penalty=None), family), problem.penalty
    assert penalty is not None
    for _ in range(_APPROACH_STEPS):
        gradient = likelihood.compute_derivatives(coefficients, 1).gradient
        model = QuadraticModel(information, information @ coefficients + gradient)
        step = model.compute_covariance(penalty) @ model.score - coefficients
        if not np.abs(step * identified.column_scales).max() < _MAX_APPROACH_STEP:
            raise ConvergenceError("The subsample does not represent the rows.")
        penalty = maximize_restricted_likelihood(model, penalty, np.full(len(penalty.blocks), dispersion))
        coefficients = model.compute_covariance(penalty) @ model.score
    return replace(
        subsample,
        identification=replace(identified, problem=replace(problem, penalty=penalty)),
        parameters=coefficients,
        factorization=HessianFactorization(Information(penalty.add_information(information))),
    )


def select_smoothness(
    estimate: Estimate,
    refit: Callable[[Estimate, Penalty], Estimate],
    compute_dispersions: Callable[[Estimate], Array],
    unit_count: int,
    is_approached: bool,
) -> Estimate:
    """Iterate from `estimate`. `compute_dispersions` gives phi for each block, from `unit_count` units.

    If `is_approached`, its penalty is from `approach_smoothness`. Later steps are damped,
    which ends any cycle. The fit is a valid one at every penalty.
    """
    reference, dispersions = estimate.dense_parameters, compute_dispersions(estimate)
    for iteration in range(_MAX_ITERATIONS):
        model, current = QuadraticModel.from_estimate(estimate), estimate.problem.penalty
        assert current is not None
        parameters = estimate.dense_parameters  # a limit that is reached or left changes their number
        distance = (
            np.inf
            if len(parameters) != len(reference)
            else (parameters - reference) @ model.information @ (parameters - reference)
        )
        if distance > _DISPERSION_TOLERANCE * unit_count * dispersions.min():
            reference, dispersions = parameters, compute_dispersions(estimate)
        proposed = maximize_restricted_likelihood(model, current, dispersions)
        step = 0.7 ** max(iteration - _UNDAMPED_ITERATIONS, 0)
        pairs = zip(current.smoothing, proposed.smoothing, strict=True)
        proposed = replace(current, smoothing=tuple(old * (new / old) ** step for old, new in pairs))
        before, after = (compute_block_edfs(p, model.compute_covariance(p)) for p in (current, proposed))
        tolerance = LARGE_DATA_EDF_TOLERANCE if is_approached else EDF_TOLERANCE
        if (iteration or is_approached) and np.abs(after - before).max() < tolerance:
            break
        estimate = refit(estimate, proposed)
    return estimate
