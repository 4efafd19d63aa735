"""What is learned from the rows does not depend on how they are partitioned."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_matrices import EncodedFormula
from numpy.testing import assert_allclose, assert_array_equal

import ratefit as rf
from ratefit.data import sources
from ratefit.data.partitions import InMemoryPartitions
from ratefit.data.quantiles import compute_quantiles

SHAPES = {
    "smooth": lambda rng, n: rng.normal(size=n),
    "tied": lambda rng, n: rng.poisson(1, n).astype(float),
    "sorted": lambda rng, n: np.sort(rng.lognormal(0, 3, n)),
    "constant": lambda rng, n: np.full(n, 0.1),
}


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([0, 1, 2, 7, 511, 512, 513, 1025, 6000]), min_size=1, max_size=6).filter(sum),
    st.sampled_from(list(SHAPES)),
    st.integers(0, 1000),
)
def test_quantiles_match_numpy(sizes, shape, seed):
    rng = np.random.default_rng(seed)
    values = SHAPES[shape](rng, sum(sizes))
    probabilities = np.r_[0, 1e-4, 0.25, 0.5, 0.9999, 1, rng.random(4)]
    actual = compute_quantiles(
        InMemoryPartitions(np.split(values, np.cumsum(sizes)[:-1])), np.asarray, probabilities
    )
    assert_allclose(actual, np.quantile(values, probabilities), rtol=1e-12, atol=1e-14)


def test_a_quantile_that_falls_on_a_value_is_that_value():
    values = np.arange(26.0)
    assert_array_equal(
        compute_quantiles(InMemoryPartitions([values]), np.asarray, np.arange(26) / 25), values
    )


FORMULA = "y ~ ns(x, 4) + bs(z, 5) + poly(w, 3) + bands(x, 5) + age + factor(dose) + order + factor(z > 0)"


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(5), 3000
    frame = pd.DataFrame(
        {
            "y": rng.poisson(1, n),
            "x": np.sort(rng.normal(size=n)).round(2),
            "z": rng.normal(size=n),
            "w": rng.integers(1990, 2020, n),
            "age": np.repeat(["10-14", "5-9", "<5"], n // 3),
            "dose": np.repeat([10, 2, 0.5], n // 3),  # whole numbers in the first partitions only
            "order": pd.Categorical(np.repeat(["high", "mid", "low"], n // 3), ["low", "mid", "high"]),
        }
    )
    frame.loc[:799, "z"] = np.nan  # so that whole partitions are dropped
    return frame


@pytest.mark.parametrize("backend", ["threads", "spooled", "dask"])
def test_same_design_however_partitioned(rows, backend, monkeypatch):
    expected = EncodedFormula(FORMULA, rows)
    monkeypatch.setattr(sources, "PART_ROWS", 350)
    monkeypatch.setattr(sources, "LOADED_ROWS", 100)
    if backend == "spooled":
        rows = sources.to_frame(rows, list(rows)).lazy()
    partitioned = EncodedFormula(FORMULA, dd.from_pandas(rows, npartitions=4) if backend == "dask" else rows)
    assert len(partitioned.designs) > 3
    assert partitioned.names == expected.names
    assert {"age[5-9]", "dose[2]", "dose[10]", "order[high]"} < set(partitioned.names)
    for actual_state, expected_state in zip(
        partitioned.design_spec.transforms, expected.design_spec.transforms, strict=True
    ):
        assert_allclose(actual_state.points, expected_state.points, rtol=1e-12)
    assert_allclose(partitioned.matrix, expected.matrix, atol=1e-12)
    assert partitioned.frame.list_findings() == expected.frame.list_findings()


@pytest.mark.parametrize("part_rows", [10, 1000])
def test_label_detection_uses_all_rows(part_rows, monkeypatch):
    monkeypatch.setattr(sources, "PART_ROWS", part_rows)
    stages = ["0"] * 8 + ["I"] * 11 + ["II"] * 11
    assert EncodedFormula("y ~ stage", {"y": 1, "stage": stages}).names == [
        "Intercept",
        "stage[I]",
        "stage[II]",
    ]
    with pytest.raises(rf.RatefitError, match="'unknown' in rows 21, 22"):
        EncodedFormula("y ~ age", {"y": 1, "age": [*map(str, range(20)), *["unknown"] * 10]})
    with pytest.raises(rf.RatefitError, match="numbers stored as text"):
        EncodedFormula("y ~ dose", {"y": 1, "dose": ["1"] * 10 + ["2.5"] * 10})
