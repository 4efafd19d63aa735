"""A family that the package lacks: the negative binomial with variance mu (1 + alpha)."""

import numpy as np
from scipy import special

from ratefit.families.base import AuxiliarySpec, CountFamily, RowDerivatives
from ratefit.families.poisson import Poisson


class LinearVariance(CountFamily):
    name = "toy"
    label = "toy"
    variance_formula = "mean + alpha mean"
    auxiliary_specs = (AuxiliarySpec("alpha", "root_alpha"),)
    boundary_family = Poisson

    def compute_derivatives(self, y, eta, order, distinct=None):
        """The kernel is sum_{j < y} log(mu + j alpha) - y log(1 + alpha) - mu log(1 + alpha) / alpha."""
        alpha, mu = self.alpha, np.maximum(np.exp(eta), 1e-300)
        log_sum, sums = np.zeros(np.shape(mu * alpha)), np.zeros((3, *np.shape(mu * alpha)))
        for j in range(int(y.max(initial=0))):
            log_sum += (y > j) * np.log(mu + j * alpha)
            share = (y > j) * mu / (mu + j * alpha)
            sums += [share, share * (1 - share), share * (1 - share) * (1 - 2 * share)]
        fraction, ratio = alpha / (1 + alpha), np.log1p(alpha) / alpha
        first = 1 - fraction - ratio  # the derivatives of `ratio` in log alpha
        second = -fraction * (1 - fraction) - first
        cross = sums[1] + mu * first
        return RowDerivatives(
            log_sum - y * np.log1p(alpha) - mu * ratio,
            [sums[0] - mu * ratio, y * (1 - fraction) - sums[0] - mu * first],
            [[mu * ratio - sums[1], cross], [cross, y * fraction * (1 - fraction) - sums[1] + mu * second]],
            [mu * ratio - sums[2], mu * first + sums[2]],
        )

    def compute_variance(self, mu):
        return mu * (1 + self.alpha)

    def compute_cdf(self, y, mu):
        return np.where(
            y < 0, 0, special.betainc(mu / self.alpha, np.maximum(y, 0) + 1, 1 / (1 + self.alpha))
        )

    def draw_counts(self, mu, random):
        return random.poisson(random.gamma(mu / self.alpha, self.alpha))


class TwoVariances(LinearVariance):
    """The variance is mu (1 + alpha + gamma mu), so K = 3. The derivatives are central differences."""

    name = "toy_with_two_variances"
    auxiliary_specs = (AuxiliarySpec("alpha", "root_alpha"), AuxiliarySpec("gamma", "root_gamma"))

    def compute_derivatives(self, y, eta, order, distinct=None):
        def compute_kernel(step):
            mu = np.exp(eta + step[0])
            excess = self.auxiliary[0] * np.exp(step[1]) + self.auxiliary[1] * np.exp(step[2]) * mu
            log_sum = sum((y > j) * np.log(mu + j * excess) for j in range(int(y.max(initial=0))))
            return log_sum - (y + mu / excess) * np.log1p(excess)

        def differentiate_kernel(*axes, origin=(0, 0, 0)):
            if not axes:
                return compute_kernel(origin)
            steps = origin + 1e-3 * np.outer([1, -1], np.eye(3)[axes[0]])
            above, below = (differentiate_kernel(*axes[1:], origin=step) for step in steps)
            return (above - below) / 2e-3

        return RowDerivatives(
            differentiate_kernel(),
            [differentiate_kernel(j) for j in range(3 * (order > 0))],
            [[-differentiate_kernel(j, k) for k in range(3)] for j in range(3 * (order > 1))],
            [-differentiate_kernel(0, 0, j) for j in range(3 * (order > 2))],
        )

    def compute_variance(self, mu):
        return mu * (1 + self.auxiliary[0] + self.auxiliary[1] * mu)

    def compute_cdf(self, y, mu):
        return LinearVariance(self.compute_variance(mu) / mu - 1).compute_cdf(y, mu)

    def draw_counts(self, mu, random):
        return LinearVariance(self.compute_variance(mu) / mu - 1).draw_counts(mu, random)
