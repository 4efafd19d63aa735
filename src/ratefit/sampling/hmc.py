"""Hamiltonian Monte Carlo in a bijector's coordinates, with all the chains in one array."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.sampling.bijector import Bijector
from ratefit.sampling.density import DifferentiableDensity

MAX_STEP_COUNT = 128
MAX_ENERGY_ERROR = 1000.0  # energy error, as in Stan
# A standard normal forgets its start after π/2, and a little more makes successive draws antithetic.
# The jitter keeps other scales from resonating.
_DURATIONS = (1.4, 2.6)


@dataclass(frozen=True, eq=False)
class Kernel:
    density: DifferentiableDensity
    bijector: Bijector
    step_size: float
    duration_factor: float = 1.0  # lengthens trajectories, for a posterior that the bijector fits poorly


class State(NamedTuple):
    z: Array
    value: Array
    gradient: Array
    points: Array


class Outcome(NamedTuple):
    acceptance: Array
    diverging: Array
    step_count: int


def compute_state(density: DifferentiableDensity, bijector: Bijector, z: Array) -> State:
    image = bijector.transform_points(z)
    value, gradient = density.compute_gradients(image.points, True)
    assert value is not None
    return State(z, value + image.compute_log_jacobian(), image.transform_gradient(gradient), image.points)


def integrate_trajectory(
    kernel: Kernel, state: State, momentum: Array, step_size: Array, step_count: int
) -> tuple[State, Array]:
    momentum = momentum + step_size / 2 * state.gradient
    z = state.z + step_size * momentum
    for _ in range(step_count - 1):
        image = kernel.bijector.transform_points(z)
        momentum += step_size * image.transform_gradient(
            kernel.density.compute_gradients(image.points, False)[1]
        )
        z += step_size * momentum
    end = compute_state(kernel.density, kernel.bijector, z)
    return end, momentum + step_size / 2 * end.gradient


def advance_chains(kernel: Kernel, state: State, random: np.random.Generator) -> tuple[State, Outcome]:
    chain_count = len(state.z)
    step_count = min(
        max(round(random.uniform(*_DURATIONS) * kernel.duration_factor / kernel.step_size), 1), MAX_STEP_COUNT
    )
    momentum = random.standard_normal(state.z.shape)
    # An occasional short step lets a chain leave a region of high curvature.
    step_size = kernel.step_size * random.triangular(0.5, 1.1, 1.3, (chain_count, 1))
    end, final = integrate_trajectory(kernel, state, momentum, step_size, step_count)
    error = np.fmin(state.value - end.value + 0.5 * (final * final - momentum * momentum).sum(axis=1), np.inf)
    error[np.isinf(error)] = np.inf
    rejected = error > random.standard_exponential(chain_count)
    if rejected.any():
        for new, old in zip(end, state, strict=True):
            new[rejected] = old[rejected]
    return end, Outcome(np.exp(-np.maximum(error, 0)), error > MAX_ENERGY_ERROR, step_count)
