"""The change in the coefficients when a cluster is omitted, for all clusters at once.

That is (I − A)⁻¹ z, where A is the cluster's share of the information and z its score, both whitened.
The matrices are never formed: the Lanczos method needs only products with them, one pass for all.
"""

from collections.abc import Callable

import numpy as np

from ratefit.arrays import Array
from ratefit.covariance.scores import UNIT_LEVERAGE_THRESHOLD

_MAX_STEPS = 40
_BREAKDOWN_NORM = 1e-9  # a smaller Lanczos residual is rounding error


def apply_inverse_power(
    scores: Array, multiply: Callable[[Array], Array], power: float, tolerance: float
) -> Array:
    """Compute (I − A_g) ** -power z_g for each column of `scores`. Directions with A = 1 have no score."""
    norms = np.linalg.norm(scores, axis=0)
    basis, diagonal, off_diagonal = [_normalize_columns(scores, norms, 0)], [], []
    error = np.ones(len(norms))
    while True:
        product = multiply(basis[-1])
        diagonal.append(np.einsum("jg,jg->g", product, basis[-1]))
        for earlier in basis[::-1]:
            product -= np.einsum("jg,jg->g", product, earlier) * earlier
        residual_norms = np.linalg.norm(product, axis=0)
        error *= residual_norms / np.maximum(1 - diagonal[-1], 1e-3)
        if error.max() < tolerance or len(basis) >= min(len(scores), _MAX_STEPS):
            break
        off_diagonal.append(residual_norms * (residual_norms > _BREAKDOWN_NORM))
        basis.append(_normalize_columns(product, residual_norms, _BREAKDOWN_NORM))
    steps = np.arange(len(basis))
    tridiagonal = np.zeros((len(norms), len(basis), len(basis)))
    tridiagonal[:, steps, steps] = np.transpose(diagonal)
    tridiagonal[:, steps[1:], steps[:-1]] = np.transpose(off_diagonal)
    values, vectors = np.linalg.eigh(tridiagonal)
    factors = np.where(values < UNIT_LEVERAGE_THRESHOLD, 1 - values, np.inf) ** -power
    coordinates = np.einsum("gkm,gm,gm->kg", vectors, factors, vectors[:, 0]) * norms
    return np.asarray(sum(weight * vector for weight, vector in zip(coordinates, basis, strict=True)))


def _normalize_columns(vectors: Array, norms: Array, minimum: float) -> Array:
    return np.divide(vectors, norms, out=np.zeros_like(vectors), where=norms > minimum)
