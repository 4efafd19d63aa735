"""Every kind of frame gives the same design."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from model_matrices import EncodedFormula
from numpy.testing import assert_array_equal

import ratefit as rf
from ratefit.formula.model_frame import build_model_frame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.terms import read_formula

COLUMNS = {
    "y": [0, 1, 2, 3, None, 5, 6, 7, 8],
    "x": [0.5, None, 2.5, 1.0, 3.0, 4.0, 0.25, 8.0, 6.0],
    "g": ["b", "a", None, "a", "b", "c", "c", "b", "a"],
    "flag": [True, False, True, None, True, False, True, False, True],
    "year": [65, 60, 65, 60, 60, 60, 65, 65, None],
}
FORMULA = "y ~ x + g + flag + factor(year)"
NAMES = ["Intercept", "x", "g[c]", "flag", "year[65]"]
MATRIX = [[1, 0.5, 0, 1, 1], [1, 4, 1, 0, 0], [1, 0.25, 1, 1, 1], [1, 8, 0, 0, 1]]


def replace_missing(missing_value):
    return {name: [missing_value if v is None else v for v in values] for name, values in COLUMNS.items()}


def mask_missing(values):
    fill_value = next(v for v in values if v is not None)
    return np.ma.array([fill_value if v is None else v for v in values], mask=[v is None for v in values])


PANDAS = pd.DataFrame(COLUMNS)
SOURCES = {
    "dict": lambda: COLUMNS,
    "dict with NaN": lambda: replace_missing(np.nan),
    "dict with NA": lambda: replace_missing(pd.NA),
    "dict of object arrays": lambda: {name: np.array(v, object) for name, v in COLUMNS.items()},
    "dict of masked arrays": lambda: {name: mask_missing(v) for name, v in COLUMNS.items()},
    "dict of pandas series": lambda: dict(PANDAS.items()),
    "dict of pandas arrays": lambda: {name: pd.array(v) for name, v in COLUMNS.items()},
    "dict with a categorical": lambda: COLUMNS | {"g": pd.Categorical(COLUMNS["g"])},
    "dict of Arrow arrays": lambda: {name: pa.array(v) for name, v in COLUMNS.items()},
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars, narrow": lambda: pl.DataFrame(COLUMNS).cast(
        {"y": pl.UInt8, "x": pl.Float32, "g": pl.Categorical, "year": pl.Int8}
    ),
    "polars, decimal": lambda: pl.DataFrame(COLUMNS).cast({"x": pl.Decimal(9, 2), "year": pl.Decimal(9, 1)}),
    "polars, lazy": lambda: pl.LazyFrame(COLUMNS),
    "Arrow": lambda: pa.table(COLUMNS),
    "Arrow, dictionary": lambda: pa.table(COLUMNS | {"g": pa.array(COLUMNS["g"]).dictionary_encode()}),
    "Arrow, chunked": lambda: pa.concat_tables([pa.table(COLUMNS)[:4], pa.table(COLUMNS)[4:]]),
    "pandas": lambda: PANDAS,
    "pandas, objects": lambda: PANDAS.astype(object),
    "pandas, objects with NA": lambda: pd.DataFrame(replace_missing(pd.NA)),
    "pandas, nullable": lambda: PANDAS.convert_dtypes(),
    "pandas, Arrow-backed": lambda: PANDAS.convert_dtypes(dtype_backend="pyarrow"),
    "pandas, categorical": lambda: PANDAS.astype({"g": "category", "year": "category"}),
    "pandas, sparse": lambda: PANDAS.astype({"x": pd.SparseDtype(float)}),
    "pandas, repeated index": lambda: PANDAS.set_axis([3, 3, 1, 9, 9, 0, 2, 2, 2]),
    "pandas, two-level index": lambda: PANDAS.set_index(["g", "year"], drop=False),
    "pandas, other column names": lambda: PANDAS.join(pd.DataFrame({0: range(9), (1, 2): 1, None: 2})),
}


@pytest.mark.parametrize("source", SOURCES)
def test_same_design(source):
    encoded = EncodedFormula(FORMULA, SOURCES[source]())
    assert encoded.names == NAMES
    assert_array_equal(encoded.matrix, MATRIX)
    assert encoded.frame.dropped_count == 5


@pytest.mark.parametrize("constructor", [dict, pd.DataFrame])
def test_a_column_name_that_is_a_number_is_named_in_backticks(constructor):
    encoded = EncodedFormula("`0` ~ `2020`", constructor({0: [1, 2, 3], 2020: [4, 5, 7]}))
    assert encoded.names == ["Intercept", "2020"]
    assert_array_equal(encoded.matrix[:, 1], [4, 5, 7])


def test_declared_orders_are_kept():
    values, order = ["mid", "high", "low"], ["none", "low", "mid", "high"]
    categorical = pd.DataFrame({"y": 1, "g": pd.Categorical(values, order, ordered=True)})
    enum = pl.DataFrame({"y": 1, "g": pl.Series(values, dtype=pl.Enum(order))})
    for data in (categorical, enum, pa.Table.from_pandas(categorical)):
        assert EncodedFormula("y ~ g", data).names == ["Intercept", "g[mid]", "g[high]"]


def test_intervals_from_pandas_cut():
    data = pd.DataFrame({"y": 1, "age": pd.cut([3, 7, 12], [0, 5, 10, 15])})
    assert EncodedFormula("y ~ age", data).names == ["Intercept", "age[(5, 10]]", "age[(10, 15]]"]


def test_new_rows_may_store_a_level_another_way():
    encoded = EncodedFormula(FORMULA, COLUMNS)
    for year in (65, 65.0, "65"):
        assert_array_equal(encoded.encode_rows({"x": 0.5, "g": "b", "flag": 1, "year": year}), MATRIX[:1])


def test_integer_arithmetic_does_not_wrap_or_truncate():
    encoded = EncodedFormula("y ~ 0 + I(x^2) + I(1/x)", {"y": [1, 1], "x": np.array([100, 120], np.int8)})
    assert_array_equal(encoded.matrix, [[10000, 1 / 100], [14400, 1 / 120]])


def test_durations_are_refused_as_numbers():
    with pytest.raises(rf.RatefitError, match="Convert it to a number"):
        EncodedFormula("y ~ day", pd.DataFrame({"y": 1, "day": pd.timedelta_range("1D", periods=3)}))


@pytest.mark.parametrize(
    "labels",
    [
        pd.period_range("2020-11", periods=3, freq="M"),
        pd.interval_range(0, 15, 3),
        pd.to_timedelta([2, 10, 30], unit="D"),
    ],
    ids=["periods", "intervals", "durations"],
)
def test_pandas_time_and_interval_types_are_labels_in_their_order(labels):
    data = pd.DataFrame({"y": [8, 8, 4, 4, 2, 2], "g": labels.repeat(2)[::-1]})
    fit = rf.fit("y ~ factor(g)", data, se="model")
    assert np.exp(list(fit.coef.values())) == pytest.approx([2, 2, 4])
    assert fit.predict_rate(data)["estimate"].to_list() == pytest.approx(data["y"].tolist())
    assert rf.rates(data.assign(t=1), events="y", exposure="t", by="g")["events"].to_list() == [4, 8, 16]


@pytest.mark.parametrize(
    ("formula", "clusters"),
    [("y ~ x", ("id",)), ("y ~ x", ("id:g",)), ("y ~ x | id", ()), ("y ~ x + (1 | id)", ())],
)
def test_vanished_groups_are_counted_not_named(formula, clusters):
    data = {"y": [1, 2, 3], "x": [1, 2, None], "id": ["p1", "p2", "p3"], "g": ["a"] * 3}
    findings = build_model_frame(ModelSpec(read_formula(formula), clusters=clusters), data).list_findings()
    assert "No rows remain for 1 level of id." in [finding.message for finding in findings]
    assert "p3" not in str(findings)


@pytest.mark.parametrize("variant", ["not stated", "Not stated.", "Ｎｏｔ stated", "Not  stated"])
def test_spellings_of_one_label_are_refused(variant):
    with pytest.raises(rf.RatefitError, match="differ only in"):
        rf.fit("y ~ g", {"y": [1, 2, 4], "g": ["Not stated", variant, "Other"]})
