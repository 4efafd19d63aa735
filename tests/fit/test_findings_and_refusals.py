import numpy as np
import polars as pl
import pytest
from brute_force import get_finding_codes, get_finding_message, simulate_data

import ratefit as rf

DATA = simulate_data(1)
ROW, Y = pl.int_range(pl.len()), pl.col("y")
GEE = {"cluster": "g", "correlation": "exchangeable"}


def fit_model(formula="y ~ x + b", data=DATA, **options):
    return rf.fit(formula, data, **{"exposure": "t"} | options)


def replace_third_row(**columns):
    return DATA.with_columns(
        pl.when(ROW == 2).then(pl.lit(v)).otherwise(name).alias(name) for name, v in columns.items()
    )


@pytest.mark.parametrize(
    ("formula", "options", "simulation"),
    [
        ("y ~ x + b", {}, {}),
        ("y ~ x + b", {}, {"mean": 0.2}),
        ("y ~ x + b", {"family": "negbin"}, {"alpha": 0.5}),
        ("y ~ x + b", {"weights": "w", "cluster": "g"}, {}),
        ("y ~ x + b | g", {}, {"sd": 0.5}),
        ("y ~ x + b + (1 | g)", {}, {"sd": 0.5}),
    ],
)
def test_clean_data_seldom_have_findings(formula, options, simulation):
    assert (
        sum(
            bool(fit_model(formula, simulate_data(seed, 400, **simulation), **options).findings)
            for seed in range(20)
        )
        <= 2
    )


FINDINGS = {
    "overdispersion": ({"data": simulate_data(1, alpha=1), "se": "model"}, "too narrow"),
    "excess_zeros": ({"data": DATA.with_columns(Y * (ROW % 4 > 0))}, "never at risk"),
    "influential_row": ({"data": replace_third_row(y=200)}, "row 3"),
    "not_counts": ({"data": DATA.with_columns(Y / 3)}, "whole numbers"),
    "binary_outcome": ({"data": DATA.with_columns(Y > 2), "exposure": None, "se": "model"}, "too wide"),
    "dropped_missing": ({"data": replace_third_row(x=None, y=9)}, "x is missing in 1 row with 9 events"),
    "dropped_no_exposure": ({"data": replace_third_row(t=0, y=0)}, "1 row"),
    "dropped_no_weight": ({"data": replace_third_row(w=0), "weights": "w"}, "1 row"),
    "vanished_level": ({"formula": "y ~ x + f", "data": replace_third_row(x=None, f="z")}, "f: z"),
    "offset_not_logged": (
        {"formula": "y ~ x + offset(v)", "data": DATA.with_columns(v=1 + ROW % 2 / 10)},
        "offset(log(v))",
    ),
    "exposure_twice": (
        {"formula": "y ~ x + offset(log(e))", "data": DATA.with_columns(e=pl.col("t") * pl.col("w"))},
        "keep only one",
    ),
    "id_as_factor": ({"formula": "y ~ factor(id)", "data": DATA.with_columns(id=ROW // 2)}, "100 levels"),
    "few_clusters": ({"cluster": "g", "se": "HC0"}, "12 clusters"),
    "many_effects": (
        {"formula": "y ~ x | g", "data": simulate_data(1, groups=50), "family": "negbin"},
        "alpha",
    ),
}


@pytest.mark.parametrize("code", FINDINGS)
def test_finding_is_reported_only_for_its_cause(code):
    options, expected_message = FINDINGS[code]
    assert expected_message in get_finding_message(fit_model(**options), code)
    assert code not in get_finding_codes(fit_model())


def test_scaled_gee_errors_are_not_called_too_narrow():
    assert "allow for that" in get_finding_message(
        fit_model(data=simulate_data(1, alpha=1), se="model", **GEE), "overdispersion"
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"data": replace_third_row(y=-1)}, "'y' is negative in row 3"),
        ({"data": replace_third_row(y=np.inf)}, "'y' is infinite.* row 3"),
        ({"data": replace_third_row(t=-1)}, "'t' is negative in row 3"),
        ({"data": replace_third_row(t=np.inf)}, "'t' is infinite.* row 3"),
        ({"data": replace_third_row(t=0, y=1)}, "'t' is zero in row 3"),
        ({"data": replace_third_row(w=-1), "weights": "w"}, "'w' are negative in row 3"),
        ({"data": replace_third_row(w=0), "formula": "y ~ log(w)"}, r"log\(w\).* row 3"),
        ({"data": replace_third_row(g=None), "cluster": "g"}, "'g' is missing in row 3"),
        ({"data": DATA.with_columns(g=1), "cluster": "g"}, "single cluster"),
        ({"data": DATA.with_columns(y=0)}, "no events"),
        ({"data": DATA[:0]}, "no usable rows"),
        ({"data": DATA[:2], "formula": "y ~ x", "family": "linear"}, "no residuals"),
        ({"data": DATA.with_columns(g=ROW), **GEE}, "one row"),
        ({"exposure": DATA["t"]}, "name of a column"),
        ({"family": "gamma"}, "family must be"),
        ({"se": "HC9"}, "se must be"),
        ({"level": 95}, "level must be"),
        ({"lags": 2}, "only to"),
        ({"replicates": 100}, "only to"),
        ({"se": "HAC", "lags": 500}, "fewer lags"),
        ({"se": "HAC", "cluster": "g"}, "one series"),
        ({"se": "model", "cluster": "g"}, "would ignore"),
        ({"se": "bootstrap", "cluster": ["g", "h"]}, "not two"),
        ({"cluster": ["g", "h", "k"]}, "two-way"),
        ({"correlation": "exchangeable"}, "needs cluster"),
        ({**GEE, "correlation": "ar1"}, "correlation must be"),
        ({**GEE, "family": "negbin"}, "poisson family"),
        ({**GEE, "se": "bootstrap"}, "own robust errors"),
        ({**GEE, "formula": "y ~ x | h"}, "absorbed"),
        ({"formula": "y ~ x + (1 | g)", "cluster": "g"}, "not both"),
        ({"formula": "y ~ x + (1 | g)", "se": "HC0"}, "random intercepts"),
        ({"formula": "y ~ x + (1 | g)", "family": "linear"}, "poisson or negbin"),
        ({"formula": "y ~ x + (1 | g) | h"}, "cannot be combined"),
        ({"formula": "y ~ x + offset(x)", "family": "linear"}, "no offset"),
    ],
)
def test_a_fit_is_refused(options, expected_message):
    with pytest.raises(rf.RatefitError, match=expected_message):
        fit_model(**options)


@pytest.mark.parametrize(
    ("method", "arguments", "expected_message"),
    [
        ("predict_rate", [{"x": [0], "f": ["z"]}], "level 'z'"),
        ("predict_count", [{"x": [0], "f": ["a"]}], "'t'"),
        ("predict_count", [{"x": [0], "f": ["a"], "t": [-1]}], "negative"),
        ("adjusted_rates", ["x"], "List the values"),
        ("adjusted_rates", [{"x": object()}], "'x'"),
        ("contrast", [{"t": 1}, {"t": 2}], "does not depend"),
        ("contrast", [{"x": [1, 2]}, {"x": 0}], "one value"),
        ("test", ["age"], "no term"),
        ("test_linearity", ["x"], "no curved part"),
        ("residuals", ["working"], "kind must be"),
        ("group_effects", [], "no groups"),
        ("with_terms", ["b"], "not a subset"),
    ],
)
def test_a_method_call_is_refused(method, arguments, expected_message):
    with pytest.raises(rf.RatefitError, match=expected_message):
        getattr(fit_model("y ~ x + f"), method)(*arguments)


def test_a_fit_that_has_not_converged_is_an_error(monkeypatch):
    monkeypatch.setattr("ratefit.optimization.newton._MAX_ITERATIONS", 2)
    with pytest.raises(rf.RatefitError, match="did not converge"):
        fit_model()
