"""Model matrices against R's and formulaic's."""

import json
import re
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_matrices import EncodedFormula
from numpy.testing import assert_allclose

from ratefit.model import design_layout as layout

R = json.loads((Path(__file__).parent / "r_answers.json").read_text())
ROWS = R["rows"] | {"y": [1] * len(R["probe"])}


def to_r_name(name):
    name = re.sub(r"^z\[", "factor(z)[", name).replace("Intercept", "(Intercept)")
    name = re.sub(r"^((?:ns|poly)\(x, 1\))\[1\]", r"\1", name)  # R leaves a single column unnumbered
    return re.sub(r"[\[\] ]", "", name)


@pytest.mark.parametrize("dense_values", [0, 10**9], ids=["categorical", "dense"])
@pytest.mark.parametrize("text", R["answers"])
def test_matrix_matches_r(text, dense_values, monkeypatch):
    monkeypatch.setattr(layout, "_DENSE_VALUES", dense_values)
    encoded, answer = EncodedFormula("y ~ " + text, ROWS), R["answers"][text]
    assert [to_r_name(name) for name in encoded.names] == [n.replace(" ", "") for n in answer["names"]]
    assert_allclose(R["probe"] @ encoded.matrix, answer["sums"], rtol=1e-10, atol=1e-10)
    if "new" in answer:
        assert_allclose(encoded.encode_rows(R["new"]).ravel(), answer["new"], rtol=1e-10, atol=1e-10)


def simulate_rows(row_count=120):
    rng = np.random.default_rng(2)
    labels = {
        name: rng.choice(list(levels), row_count)
        for name, levels in (("a", "pqr"), ("b", "st"), ("c", "uvw"))
    }
    return pd.DataFrame(
        {"y": 1, "x": rng.uniform(1, 9, row_count), "z": rng.normal(size=row_count), **labels}
    )


# formulaic codes factors as R does so long as every term's margins are present, which these ensure.
HIERARCHICAL = st.recursive(
    st.sampled_from(["a", "b", "c", "x", "z", "log(x)", "I(z ** 2)"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+*"), inner),
    max_leaves=6,
)


@settings(max_examples=80)
@given(HIERARCHICAL, st.sampled_from(["", "0 + "]))
def test_matrix_matches_formulaic(terms, start):
    rows = simulate_rows()
    encoded = EncodedFormula(f"y ~ {start}{terms}", rows)
    expected = formulaic.model_matrix(start + terms, rows)

    def index_by_name(names, matrix):
        return {frozenset(n.replace("[T.", "[").split(":")): c for n, c in zip(names, matrix.T, strict=True)}

    actual_columns, expected_columns = (
        index_by_name(encoded.names, encoded.matrix),
        index_by_name(expected.columns, expected.to_numpy(float)),
    )
    assert actual_columns.keys() == expected_columns.keys()
    for name, column in actual_columns.items():
        assert_allclose(column, expected_columns[name], atol=1e-12)
