"""The fixed-point update that starts the latent terms' variances, for likelihoods and posteriors."""

import numpy as np

from ratefit.arrays import Array
from ratefit.linalg.factorization import HessianFactorization
from ratefit.model.log_density import LogDensity

INITIAL_SD = 0.5
_MAX_SD_REDUCTION = 4.0  # for one update, since an sd of zero is a fixed point


def update_latent_sds(
    density: LogDensity, factorization: HessianFactorization, effects: Array
) -> tuple[Array, Array]:
    """Set each variance to u'Ru over the term's effective degrees of freedom (MacKay 1992, Neural Comput. 4).

    `factorization` and `effects` are at the mode of `density`, whose latent variances are fixed. Under a
    prior, the coefficients are integrated out too. Returns the sds and the information in each log variance.
    """
    latent, log_variances, block = density.problem.latent, density.fixed_latent, factorization.block
    assert latent is not None and log_variances is not None and block is not None
    sds, df = np.exp(log_variances / 2), block.compute_effective_df()
    squares = latent.sum_by_term(latent.multiply_precision(log_variances, effects) * effects)
    if density.prior is None:
        factors = np.fmax(np.sqrt(squares / latent.sum_by_term(df)), 1 / _MAX_SD_REDUCTION)
    else:
        rows = factorization.elimination_coefficients
        shares = np.einsum(
            "jg,jg->g", factorization.covariance @ rows, latent.multiply_precision(log_variances, rows)
        )
        df = np.clip(df - shares, 0, 1)
        means = density.prior.scale_means[: latent.term_count]
        factors = np.sqrt((squares + 1) / (latent.sum_by_term(df) + sds / means))
    return sds * factors, latent.sum_by_term(df**2) / 2 + 0.25
