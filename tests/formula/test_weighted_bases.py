"""Transforms learned under frequency weights equal those of the expanded rows."""

import numpy as np
import polars as pl
import pytest

from ratefit.data.partitions import InMemoryPartitions
from ratefit.data.quantiles import compute_quantiles
from ratefit.formula.design_spec import learn_design
from ratefit.formula.model_frame import build_model_frame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.terms import read_formula


@pytest.mark.parametrize("row_count", [5, 300, 5000])
def test_quantiles_match_numpy_on_the_expanded_values(row_count):
    rng = np.random.default_rng(row_count)
    values, counts = rng.normal(size=row_count).round(2), rng.geometric(0.05, row_count).astype(float)
    partitions = InMemoryPartitions(np.split(np.arange(row_count), [0, 2, row_count // 2]))
    probabilities = np.linspace(0, 1, 14)
    actual = compute_quantiles(partitions, values.take, probabilities, counts.take)
    np.testing.assert_allclose(
        actual, np.quantile(values.repeat(counts.astype(int)), probabilities), atol=1e-12
    )


@pytest.mark.parametrize(
    "term", ["ns(x, 4)", "bs(x, 6)", "ns(x, 3, Boundary.knots = c(1, 4))", "poly(x, 3)", "bands(x, 4)"]
)
def test_transform_state_matches_the_expanded_rows(term):
    rng = np.random.default_rng(0)
    x = rng.gamma(3, size=200)
    frame = pl.DataFrame({"y": rng.poisson(2, 200), "x": x, "n": rng.poisson(x)})
    formula = read_formula(f"y ~ {term}")
    weighted = build_model_frame(ModelSpec(formula, weights="n", weight_type="frequency"), frame)
    expanded = build_model_frame(ModelSpec(formula), frame[np.arange(200).repeat(frame["n"].to_numpy())])
    actual, expected = (learn_design(rows).transforms[0].points for rows in (weighted, expanded))
    np.testing.assert_allclose(actual, expected, rtol=1e-10)
