import numpy as np
import polars as pl
import pytest

import ratefit as rf
from ratefit.formula.model_frame import build_model_frame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.terms import read_formula
from ratefit.validation.misspecification import reject_misspecification

T = pl.col("t")


def simulate_data(seed=0, row_count=400, low=1.0, high=5.0, mean=3.0, alpha=0.0, group_sd=0.0):
    """Simulate counts proportional to t, which is correlated with x and nearly constant within g."""
    rng = np.random.default_rng(seed)
    g = rng.integers(20, size=row_count)
    quantile = (g + rng.random(row_count)) / 20
    t, x = low * (high / low) ** quantile, rng.normal(size=row_count) + 2 * quantile
    mu = t * np.exp(-0.5 * x + rng.normal(0, group_sd, 20)[g])
    mu *= mean / mu.mean() * (rng.gamma(1 / alpha, alpha, row_count) if alpha else 1)
    return pl.DataFrame(
        {"y": rng.poisson(mu), "x": x, "t": t, "g": g, "d": rng.uniform(0.5, 2, row_count)}
    ).with_columns(days=(T * 365.25).round(), v=T.log(), rate=pl.col("y") / T, expected=T * pl.col("d"))


DATA = simulate_data()


def check_model(formula, data=DATA, family="poisson", **options):
    reject_misspecification(build_model_frame(ModelSpec(read_formula(formula), **options), data), family)


@pytest.mark.parametrize(
    ("offsets", "options"),
    [
        *(
            (f"offset({offset})", {"exposure": "t"})
            for offset in ("log(t)", "log(days)", "v", "I(v)", "log10(t)", "log(t/12)", "t", "log(t*d)")
        ),
        ("offset(days/1000)", {"exposure": "t"}),
        ("offset(log(t)) + offset(log(days))", {}),
        ("offset(v) + offset(log(d)) + offset(log(t))", {}),
        ("1", {"exposure": "t", "weights": "t"}),
        ("1", {"exposure": "t", "weights": "days"}),
        ("offset(v)", {"weights": "t"}),
    ],
)
def test_duplicate_exposure_is_refused(offsets, options):
    with pytest.raises(rf.RatefitError, match="exposure is given twice"):
        check_model(f"y ~ x + {offsets}", **options)


def test_duplicate_constant_exposure_is_refused():
    with pytest.raises(rf.RatefitError, match="exposure is given twice"):
        check_model("y ~ x + offset(log(t))", DATA.with_columns(t=2.5), exposure="t")


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + offset(log(d))", {"exposure": "t"}),
        ("y ~ x + offset(log(d)) + offset(log(t))", {}),
        ("y ~ x + offset(log(expected/t))", {"exposure": "t"}),
        ("y ~ x + offset(log(days)) + offset(-log(t))", {"exposure": "t"}),
        ("y ~ x", {"exposure": "t", "weights": "d"}),
        ("rate ~ x", {"weights": "t"}),
        ("y ~ x", {"exposure": "t", "weights": "t", "family": "linear"}),
        ("y ~ x + offset(I(t))", {}),
        ("y ~ x + t + log(t) + offset(t)", {}),
    ],
)
def test_valid_specification_is_accepted(formula, options):
    assert rf.fit(formula, DATA, se="HC0", **options).coef["x"] < 0
    check_model(formula, **options)


@pytest.mark.parametrize("terms", ["", "+ (1 | g)", "| h"])
@pytest.mark.parametrize(
    "simulation",
    [{}, {"alpha": 1}, {"low": 0.01, "high": 1}, {"high": 600}, {"high": 60, "mean": 0.2}, {"high": 1e5}],
)
def test_unlogged_offset_is_refused(terms, simulation):
    data = simulate_data(**simulation).with_columns(h=pl.int_range(pl.len()) % 7)
    with pytest.raises(rf.RatefitError, match=r"offset\(log\("):
        check_model(f"y ~ x + offset(t) {terms}", data)


def test_unlogged_offset_with_zeros_is_refused():
    data = pl.concat([DATA, DATA[:20].with_columns(t=0.0, y=pl.lit(0, pl.Int64))])
    with pytest.raises(rf.RatefitError, match=r"offset\(I\(t\)\)"):
        check_model("y ~ x + offset(t)", data)


@pytest.mark.parametrize(
    ("simulation", "options"),
    [
        ({"low": 2, "high": 4}, {}),
        ({"low": 3, "high": 20, "alpha": 3, "mean": 100}, {}),
        ({"low": 100, "high": 1e5, "alpha": 2, "mean": 50, "row_count": 30}, {}),
        ({"low": 1.1, "high": 5, "mean": 0.05}, {}),
        ({"low": 3, "high": 9, "group_sd": 1, "mean": 30}, {"clusters": ("g",)}),
    ],
)
def test_positive_log_offset_is_accepted(simulation, options):
    for seed in range(25):
        check_model("y ~ x + offset(v)", simulate_data(seed, **simulation), **options)


def test_offset_scale_is_tested_in_large_data():
    data = simulate_data(row_count=70_000)
    check_model("y ~ x + offset(v)", data)
    with pytest.raises(rf.RatefitError, match="lowers the deviance"):
        check_model("y ~ x + offset(t)", data)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize("variant", ["Ward 3", "ward 3 ", " ward 3", "ward  3"])
def test_cluster_id_variants_are_refused_without_the_ids(variant, dtype):
    ids = [f"ward {g}" for g in DATA["g"]]
    check_model("y ~ x", DATA.with_columns(id=pl.Series(ids, dtype=dtype)), clusters=("id",))
    data = DATA.with_columns(id=pl.Series([variant, *ids[1:]], dtype=dtype))
    with pytest.raises(rf.RatefitError, match="'id' has 2 ids") as error:
        check_model("y ~ x", data, clusters=("g", "id"))
    assert "ward" not in str(error.value).lower()


@pytest.mark.parametrize("estimate", [rf.fit, rf.bayes])
def test_fit_and_bayes_refuse_a_misspecified_exposure(estimate):
    with pytest.raises(rf.RatefitError, match="exposure is given twice"):
        estimate("y ~ x + offset(log(days))", DATA, exposure="t")
    with pytest.raises(rf.RatefitError, match=r"offset\(I\(t\)\)"):
        estimate("y ~ x + offset(t)", DATA)


def test_with_se_refuses_cluster_id_variants():
    data = DATA.with_columns(id=pl.Series(["Ward 3", *(f"ward {g}" for g in DATA["g"][1:])]))
    with pytest.raises(rf.RatefitError, match="letter case"):
        rf.fit("y ~ x", data, exposure="t").with_se(cluster="id")


def test_offset_that_includes_the_exposure_has_a_finding():
    def list_codes(offset):
        return [f.code for f in rf.fit(f"y ~ x + offset(log({offset}))", DATA, exposure="t").findings]

    assert "exposure_twice" in list_codes("expected")
    assert "exposure_twice" not in list_codes("d")
