"""The columns that a term's random slopes multiply, and their centres and scales."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError

MAX_SLOPE_COUNT = 12  # effects for each level of one term, whose covariance then has 78 parameters
_MIN_RELATIVE_SPREAD = 1e-10  # of a column about its centre; less than this is rounding error
_MIN_EIGENVALUE = 1e-12  # of the columns' correlation matrix


class SlopeScaling(NamedTuple):
    centre: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()  # the root mean squares about `centre`


def multiply_factors(factors: Sequence[Sequence[Array]]) -> list[Array | None]:
    """List the products of one column from each factor, the first varying fastest. None stands for ones."""
    if not factors:
        return [None]
    return [np.prod(columns, axis=0, dtype=float) for columns in product(*reversed(factors))]


def sum_slope_moments(columns: Sequence[Array | None], origin: Array, weights: Array) -> Array:
    """Sum w z z', where z is 1 and then the columns less `origin`."""
    ones = np.ones(len(weights))
    rows = np.array([ones, *((ones if c is None else c) - o for c, o in zip(columns, origin, strict=True))])
    return np.asarray(rows * weights @ rows.T)


def compute_slope_scaling(
    moments: Array, origin: Array, is_centred: bool, names: Sequence[str], text: str
) -> SlopeScaling:
    """`moments` are from `sum_slope_moments`. If `is_centred`, the first column is the intercept."""
    means, products = moments[0, 1:] / moments[0, 0], moments[1:, 1:] / moments[0, 0]
    covariance, means = products - np.outer(means, means), means + origin
    centre = np.append(0, means[1:]) if is_centred else np.zeros(len(means))
    products = covariance + np.outer(means - centre, means - centre)
    scales = np.sqrt(products.diagonal().clip(0))
    for name, scale, mean in zip(names, scales, means, strict=True):
        if not _MIN_RELATIVE_SPREAD * abs(mean) < scale < np.inf:
            raise RatefitError(f"In ({text}), {name} is constant or too large in the usable rows. Remove it.")
    if np.linalg.eigvalsh(products / np.outer(scales, scales))[0] < _MIN_EIGENVALUE:
        raise RatefitError(f"The columns of ({text}) are collinear. Remove one, or centre them.")
    return SlopeScaling(tuple(centre.tolist()), tuple(scales.tolist()))
