"""The result of a test that one or more quantities are all zero."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import special

from ratefit.arrays import Array

RANK_TOLERANCE = 1e-8  # relative singular value, below which a restriction repeats the others


class JointTest(NamedTuple):
    statistic: float
    df: int
    p: float
    distribution: str | None  # of `statistic`: "chi-squared" or "F"; "posterior" if `p` is a tail probability
    denominator_df: float | None = None

    @staticmethod
    def from_wald(statistic: float, df: int, denominator_df: float = math.inf) -> JointTest:
        """Refer a Wald statistic to chi-squared, or divide it by `df` and refer it to F."""
        if math.isinf(denominator_df):
            return JointTest(statistic, df, float(special.chdtrc(df, statistic)), "chi-squared")
        p = float(special.fdtrc(df, denominator_df, statistic / df))
        return JointTest(statistic / df, df, p, "F", float(denominator_df))


UNDEFINED_TEST = JointTest(math.nan, 0, math.nan, None)


def tabulate_tests(tests: Sequence[JointTest]) -> pl.DataFrame:
    dtypes = (pl.Float64, pl.Int64, pl.Float64, pl.String, pl.Float64)
    return pl.DataFrame(list(tests), dict(zip(JointTest._fields, dtypes, strict=True)), orient="row")


def find_independent_combinations(rows: Array) -> Array:
    """Return C, of shape (rank, len(rows)), such that C @ rows is an orthonormal basis of the row space."""
    vectors, values, _ = np.linalg.svd(rows, full_matrices=False)
    is_kept = values > RANK_TOLERANCE * values[0]
    return np.asarray((vectors[:, is_kept] / values[is_kept]).T)


def compute_posterior_test(draws: Array) -> JointTest:
    """Test that the quantities in `draws`, of shape (count, draw_count), are zero.

    One quantity has twice its smaller tail probability. Several have the squared Mahalanobis distance of
    zero from the posterior mean, which is chi-squared if their posterior is normal.
    """
    if not np.isfinite(draws).all():
        return UNDEFINED_TEST
    mean, draw_count = draws.mean(axis=1), draws.shape[1]
    whitening = find_independent_combinations((draws - mean[:, None]) / math.sqrt(draw_count - 1))
    statistic = float(np.square(whitening @ mean).sum())
    if len(whitening) != 1:
        return JointTest.from_wald(statistic, len(whitening)) if len(whitening) else UNDEFINED_TEST
    values = whitening[0] @ draws
    tail_count = min((values >= 0).sum(), (values <= 0).sum())
    # Counting one more draw in the tail keeps p above zero (Phipson and Smyth 2010).
    return JointTest(statistic, 1, min(float(2 * (tail_count + 1) / (draw_count + 1)), 1.0), "posterior")
