"""P-values and interval levels that allow for a family of comparisons."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special
lazy from scipy.stats import studentized_range

from ratefit.arrays import Array
from ratefit.results.joint_test import JointTest

ADJUSTMENTS = ("holm", "tukey")


def adjust_family(
    tests: Sequence[JointTest], method: str | None, level_count: int, level: float
) -> tuple[Array, float]:
    """Return the adjusted p-values, and the level of each interval at which all cover with `level`.

    Holm's (1979) step-down p-values have no intervals of their own, so Bonferroni's are used. Tukey's
    method refers sqrt(2) |t| to the studentized range of `level_count` means. Undefined tests do not count.
    """
    p = np.array([test.p for test in tests])
    defined = np.flatnonzero(np.isfinite(p))
    if method is None or len(defined) < 2:
        return p, level
    if method == "holm":
        order = defined[np.argsort(p[defined])]
        p[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
        return p, 1 - (1 - level) / len(order)
    df = np.array([test.denominator_df or math.inf for test in tests])[defined]
    t = -special.stdtrit(df, p[defined] / 2)
    # The quadrature has an absolute error of about 1e-11, so small p-values are held within exact bounds.
    bonferroni = p[defined] * math.comb(level_count, 2)
    p[defined] = np.clip(studentized_range.sf(math.sqrt(2) * t, level_count, df), p[defined], bonferroni)
    median_df = float(np.median(df))
    quantile = studentized_range.ppf(level, level_count, median_df) / math.sqrt(2)
    return p, float(2 * special.stdtr(median_df, quantile) - 1)
