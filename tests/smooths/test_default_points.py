"""The values at which a paper's table shows a smooth."""

import numpy as np
import pytest

import ratefit as rf


@pytest.mark.parametrize(("low", "high"), [(1, 12), (20, 90), (1, 52), (2001, 2014)])
def test_a_smooth_is_shown_at_three_or_more_values(low, high):
    x = np.resize(np.arange(low, high + 1), 300)
    fit = rf.fit("y ~ s(x)", {"x": x, "y": np.random.default_rng(0).poisson(5, 300)})
    assert 3 <= fit.paper_table().height <= 7
