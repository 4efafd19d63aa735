"""Degrees of freedom as format 1 stores them: one for each coefficient, with the intercept at the means."""

from dataclasses import dataclass

import numpy as np

from ratefit.arrays import Array
from ratefit.linalg.design import Design

_STEP_COUNT = 200  # format 1 rounds the log of df down to a multiple of 1/200


@dataclass(frozen=True, eq=False)
class PerCoefficientDf:
    """A contrast has the harmonic mean of `values`, weighted by each coefficient's part of its variance."""

    values: Array
    column_means: Array
    covariance: Array

    def compute_contrast_df(self, contrasts: Design, variance_share: Array | float = 1.0) -> Array:
        means, variances = self.column_means, self.covariance.diagonal().copy()
        variances[:1] += means @ (2 * self.covariance[:, :1] + self.covariance @ means[:, None])
        shares = np.array([variances / self.values, variances])
        intercept, *cross = contrasts.multiply_coefficients(
            np.vstack([np.eye(1, len(variances)), shares * means])
        )
        centering = intercept * (np.outer(shares @ means**2, intercept) - 2 * np.array(cross))
        weighted, total = contrasts.with_squared_entries().multiply_coefficients(shares) + centering
        inverse = np.divide(weighted, total, out=np.full(len(total), 1 / self.values.max()), where=total > 0)
        steps = np.floor(-np.log(np.maximum(inverse, 1e-9)) * _STEP_COUNT + 1e-6)
        return np.asarray(np.exp(steps / _STEP_COUNT))

    def compute_joint_df(self, restrictions: Array) -> float:
        mean = float(self.compute_contrast_df(Design.from_dense(restrictions.T)).mean())
        return max(mean - len(restrictions) + 1, 1)
