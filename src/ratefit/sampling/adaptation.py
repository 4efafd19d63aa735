"""Runs of Hamiltonian Monte Carlo: a warm-up that tunes the step and the bijector, then fixed sampling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.progress import track_progress
from ratefit.sampling.bijector import Bijector
from ratefit.sampling.chains import Chains, SamplerConfig, join_segments
from ratefit.sampling.density import DifferentiableDensity, Mode
from ratefit.sampling.hmc import Kernel, State, advance_chains, compute_state

WARMUP = 250
_WINDOW_ENDS = (0.1, 0.35, 0.8)  # the first window is discarded, and each of the others refits the bijector
_MIN_WINDOW_DRAWS = 60  # draws
_MAX_STEP_SIZE = 1.2


class Run(NamedTuple):
    chains: Chains
    kernel: Kernel
    z: Array
    step_count: int


@np.errstate(all="ignore")
def initialize_chains(
    density: DifferentiableDensity,
    bijector: Bijector,
    modes: Sequence[Mode],
    chains: int,
    random: np.random.Generator,
) -> tuple[Kernel, Array]:
    """Distribute the chains over the modes, so that R-hat shows whether they pass between them."""
    centres = np.zeros((chains, bijector.size))
    if len(modes) > 1:
        centres = bijector.invert_points(np.array([modes[i % len(modes)].location for i in range(chains)]))
    min_value = compute_state(density, bijector, centres).value - bijector.size - 5
    noise = random.standard_normal(centres.shape)
    for _ in range(30):  # a start where the gradient is exponentially large could never move
        is_improbable = ~(compute_state(density, bijector, centres + noise).value > min_value)
        if not is_improbable.any():
            break
        noise[is_improbable] /= 2
    return Kernel(density, bijector, 0.9 * bijector.size**-0.25), centres + noise


@np.errstate(all="ignore")
def run_hmc(
    kernel: Kernel, z: Array, config: SamplerConfig, random: np.random.Generator, acceptance: float = 0.82
) -> Run:
    """`z` has a row for each segment of each chain."""
    kernel, state, warmup, steps = _run_warmup(kernel, z, config.get_warmup(WARMUP), acceptance, random)
    segment_count = len(z) // config.chains
    length = math.ceil(config.draws / segment_count)
    draws = np.empty((len(z), length, z.shape[1]))
    accepted, diverging = np.empty((len(z), length)), np.empty((len(z), length), bool)
    for i in track_progress(range(length), "Sampling", length):
        state, outcome = advance_chains(kernel, state, random)
        draws[:, i], diverging[:, i] = state.points, outcome.diverging
        accepted[:, i] = outcome.acceptance
        steps += outcome.step_count
    draws, accepted, diverging = (join_segments(values, config) for values in (draws, accepted, diverging))
    chains = Chains("hmc", draws, warmup[::segment_count], accepted.mean(axis=1), diverging)
    return Run(chains, kernel, state.z, steps * segment_count)


class HamiltonianRunner:
    """Each run continues from the last."""

    def __init__(self, kernel: Kernel, z: Array, random: np.random.Generator) -> None:
        self._kernel, self._z, self._random, self.size = kernel, z, random, z.shape[1]

    def run_chains(
        self, config: SamplerConfig, acceptance: float, duration_factor: float
    ) -> tuple[Chains, int]:
        kernel = replace(self._kernel, duration_factor=duration_factor)
        chains, self._kernel, self._z, step_count = run_hmc(kernel, self._z, config, self._random, acceptance)
        return chains, step_count


def _run_warmup(
    kernel: Kernel, z: Array, length: int, acceptance: float, random: np.random.Generator
) -> tuple[Kernel, State, Array, int]:
    dense, state = len(kernel.bijector.centre), compute_state(kernel.density, kernel.bijector, z)
    trace, ends = np.empty((len(z), length, dense)), [round(share * length) for share in _WINDOW_ENDS]
    window: list[Array] = []
    log_steps, steps = [math.log(kernel.step_size)], 0
    for i in track_progress(range(length), "Warming up", length):
        state, outcome = advance_chains(kernel, state, random)
        trace[:, i], steps = state.points[:, :dense], steps + outcome.step_count
        window.append(state.z)
        # Robbins-Monro, with a gain that starts afresh in each window.
        change = 1.5 * (float(outcome.acceptance.mean()) - acceptance) / (len(window) + 2) ** 0.6
        log_steps.append(min(log_steps[-1] + change, math.log(_MAX_STEP_SIZE)))
        kernel = replace(kernel, step_size=math.exp(log_steps[-1]))
        if i + 1 in ends:
            if i + 1 > ends[0] and len(sample := np.concatenate(window)) >= _MIN_WINDOW_DRAWS:
                bijector = kernel.bijector.refit_sample(sample, np.ones(len(sample)), len(sample) / 1.5)
                state = compute_state(
                    kernel.density, bijector, bijector.convert_coordinates(kernel.bijector, state.z)
                )
                kernel = replace(kernel, bijector=bijector)
            window = []
    mean_log_step = np.mean(log_steps[-max(2 * len(window) // 3, 1) :])
    return replace(kernel, step_size=math.exp(mean_log_step)), state, trace, steps
