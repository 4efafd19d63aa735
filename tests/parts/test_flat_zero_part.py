"""The default errors where the zero part is barely identified."""

import numpy as np
import pytest

import ratefit as rf


@pytest.mark.parametrize("seed", [4, 5, 10, 11])
def test_a_flat_zero_part_does_not_inflate_the_default_errors(seed):
    """The pooled term is at most the model's variance, and the rest of the meat is close to HC3's."""
    random = np.random.default_rng(seed)
    x = random.poisson(0.5, 900)
    data = {"y": random.negative_binomial(2, 2 / (2 + 1.7 * 0.9**x)), "x": x}
    fit = rf.fit("y ~ x", data, family="negbin", zero_inflation="~ x")
    robust, model = fit.with_se("HC3").se, fit.with_se("model").se
    for name, error in fit.se.items():
        assert error < 1.1 * np.hypot(robust[name], model[name])
