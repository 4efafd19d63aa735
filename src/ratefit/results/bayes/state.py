"""The numbers that a `Posterior` reports."""

from dataclasses import dataclass

import numpy as np

from ratefit.arrays import Array
from ratefit.families import CountFamily
from ratefit.findings import Finding
from ratefit.lazy import LazyField, Record
from ratefit.results.bayes.draws import Draws
from ratefit.results.bayes.predictive import Replicates
from ratefit.results.bayes.resolution import ResolvedPriors
from ratefit.results.curves import CurveEstimate
from ratefit.results.model import Model
from ratefit.sampling.chains import Chains
from ratefit.sampling.diagnostics import Diagnostics


@dataclass(frozen=True, eq=False)
class PosteriorState(Record):
    """The parameters of `chains` follow `Model.layout`, with the coefficients of the encoded columns."""

    priors: ResolvedPriors
    chains: Chains
    diagnostics: Diagnostics | None
    likelihoods: Array  # what the data alone say of each prior's subject: a row of means, and one of sds
    sampling_findings: tuple[Finding, ...]
    findings: LazyField[tuple[Finding, ...]] = LazyField()  # noqa: RUF009
    predictive_statistics: LazyField[Replicates] = LazyField()  # noqa: RUF009
    curves: tuple[CurveEstimate, ...] = ()  # at the posterior median of their sds


def constrain_hyperparameters(model: Model, theta: Array) -> Array:
    """Map the last axis of `theta` to the sds, correlations, fractions and scales that are reported."""
    with np.errstate(over="ignore"):
        values: Array = np.exp(theta / 2)
        if (latent := model.latent_prior) is not None:
            count = model.layout.latent_count
            values[..., :count] = latent.constrain_parameters(theta[..., :count])
    return values


def to_reported_scale(model: Model, draws: Array, smoothing: Array | None = None) -> Array:
    """Convert to the parameters as they are named, and move their axis first. The effects may be absent."""
    layout, latent = model.layout, model.latent_prior
    blocks = [
        draws[..., layout.coefficients] @ model.as_written.T,
        constrain_hyperparameters(model, draws[..., layout.hyperparameters]),
    ]
    if smoothing is not None:
        blocks.append(np.exp(smoothing / 2))
    if latent is None or draws.shape[-1] == layout.dense_count:
        return np.ascontiguousarray(np.moveaxis(np.concatenate(blocks, axis=-1), -1, 0))
    # A view, since transposing many effects would take longer than sampling them.
    return np.moveaxis(
        np.concatenate([*blocks, latent.to_written_effects(draws[..., layout.effects])], -1), -1, 0
    )


def build_draws(model: Model, chains: Chains) -> Draws:
    layout, points = model.layout, chains.draws.reshape(-1, chains.draws.shape[-1])
    assert issubclass(model.family_type, CountFamily)
    return Draws(
        np.ascontiguousarray(points[:, layout.coefficients]),
        points[:, layout.latent],
        model.family_type,
        np.exp(points[:, layout.auxiliary] / 2),
        points[:, layout.effects],
        layout.level_counts,
        model.latent_prior,
    )
