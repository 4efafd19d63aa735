"""The effective degrees of freedom of a posterior's smooth curves, and the check of their k."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ratefit.api.fitting import compute_estimate
from ratefit.covariance.kinds import CovarianceOptions
from ratefit.covariance.smoothing import SmoothCovarianceEstimator
from ratefit.errors import RatefitError
from ratefit.findings import Finding
from ratefit.latent.smoothness_prior import SmoothnessPrior
from ratefit.optimization.smoothness import QuadraticModel
from ratefit.postestimation.basis_size import check_basis_sizes
from ratefit.results.curves import CurveEstimate
from ratefit.results.fit.options import Options
from ratefit.results.model import Model
from ratefit.sampling.chains import Chains


def summarize_sampled_curves(
    model: Model, prior: SmoothnessPrior, likelihood: QuadraticModel, chains: Chains
) -> tuple[CurveEstimate, ...]:
    """At the posterior medians of the sds."""
    assert chains.smoothing is not None
    penalty = prior.build_penalty(np.median(chains.smoothing, axis=(0, 1)), len(likelihood.score))
    covariance, pairs = (
        likelihood.compute_covariance(penalty),
        zip(model.curves, penalty.smoothing, strict=True),
    )
    return tuple(CurveEstimate.from_covariance(curve, smoothing, covariance) for curve, smoothing in pairs)


def check_sampled_curves(model: Model, curves: tuple[CurveEstimate, ...]) -> Iterator[Finding]:
    """Test the residuals of a likelihood fit at the same smoothness, if the data allow one."""
    if not curves:
        return
    errors, frame = CovarianceOptions("quasi"), model.require_source("A check").frame
    with suppress(RatefitError):
        estimate = compute_estimate(model, Options(errors), tuple(curve.smoothing for curve in curves))
        if estimate.residual_df >= 1:
            yield from check_basis_sizes(model, SmoothCovarianceEstimator(estimate, errors, frame, False))
