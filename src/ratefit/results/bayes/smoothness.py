"""The priors of smooth terms. Their sds are parameters of a posterior, beyond those of `Model.layout`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError, format_list
from ratefit.latent.smoothness_prior import SmoothnessPrior, compute_normal_log_density
from ratefit.posterior.conditioning import Moments
from ratefit.results.bayes.defaults import DEFAULT_SCALE_PRIOR
from ratefit.results.bayes.kinds import Exponential, Normal, Prior
from ratefit.results.model import Model


def build_smoothness_prior(model: Model, scale_means: Mapping[str, float]) -> SmoothnessPrior:
    blocks = tuple(curve.penalty_block for curve in model.curves)
    return SmoothnessPrior(blocks, np.array([scale_means[name] for name in model.smoothing_names]))


def list_penalized_names(model: Model) -> list[str]:
    return [model.design_spec.names[j] for curve in model.curves for j in curve.penalty_block.columns]


def generate_smooth_defaults(
    model: Model, moments: Moments, given_means: Mapping[str, float]
) -> Iterator[tuple[str, Prior]]:
    """Yield each sd's default prior, and each penalized coefficient's prior with the sds at their means.

    The latter only hold those coefficients' rows of `PriorDensity`, which the samplers rescale.
    """
    means: dict[str, float] = {}
    for curve in model.curves:
        mean = DEFAULT_SCALE_PRIOR.mean
        if any(not part.is_factor for part in curve.term.parts[1:]):  # the curve is per unit of `by`
            mean /= float(np.sqrt(moments.gram.diagonal()[curve.columns].mean() / moments.weight)) or 1
        means |= dict.fromkeys(curve.sd_names, mean)
    yield from ((name, Exponential(mean)) for name, mean in means.items())
    if means:
        prior = build_smoothness_prior(model, means | dict(given_means))
        sds = prior.compute_precision(prior.mean_theta) ** -0.5
        yield from zip(list_penalized_names(model), (Normal(0.0, sd) for sd in sds.tolist()), strict=True)


def reject_penalized_names(model: Model, names: tuple[str, ...], subject: str) -> None:
    """`subject` begins the message."""
    for curve in model.curves:
        if not set(names).isdisjoint(model.design_spec.names[j] for j in curve.penalty_block.columns):
            raise RatefitError(
                f"{subject}, because the prior of {curve.name} is its penalty. Use "
                f"{format_list([repr(name) for name in curve.sd_names])}, which takes exponential(mean)."
            )


def draw_smoothness(prior: SmoothnessPrior, coefficients: Array, random: np.random.Generator) -> Array:
    """Draw the sds, and rescale in place `coefficients` that were drawn with the sds at their means."""
    sds = random.exponential(prior.scale_means, (len(coefficients), prior.count))
    ratios = prior.compute_precision(prior.mean_theta) / prior.compute_precision(2 * np.log(sds))
    coefficients[:, prior.columns] *= np.sqrt(ratios)
    return sds


@np.errstate(all="ignore")
def compute_prior_correction(
    model: Model,
    prior: SmoothnessPrior,
    parameters: Mapping[str, Any],
    coefficients: Array,
    shape: tuple[int, ...],
) -> Array:
    """The log density of the sds and penalized coefficients, less theirs with the sds at their means."""
    if missing := [name for name in model.smoothing_names if name not in parameters]:
        raise RatefitError(f"parameters has no value for {format_list(missing)}.")
    sds = np.column_stack(
        [np.broadcast_to(parameters[name], shape).ravel() for name in model.smoothing_names]
    )
    values = coefficients[:, prior.columns]
    joint = prior.compute_log_density(2 * np.log(sds), values) - np.log(sds / 2).sum(axis=1)
    return np.asarray(joint - compute_normal_log_density(values, prior.compute_precision(prior.mean_theta)))
