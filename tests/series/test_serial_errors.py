import datetime as dt

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import ratefit as rf
from ratefit.api.serial_terms import add_serial_terms
from ratefit.cli import main
from ratefit.covariance import autoregression, serial_model
from ratefit.covariance.autoregression import Autocovariance, CellMoments, evaluate_likelihood
from ratefit.formula.model_frame import build_model_frame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.terms import read_formula


def simulate_series(seed, count=72, rho=0.8, sd=0.15, mean=200):
    random, time = np.random.default_rng(seed), np.arange(count)
    effects = lfilter([sd * np.sqrt(1 - rho**2)], [1, -rho], random.normal(size=count + 50))[50:]
    post = (time >= count // 2).astype(int)
    return pl.DataFrame({"y": random.poisson(mean * np.exp(effects - 0.2 * post)), "t": time, "post": post})


def simulate_regions(count):
    regions = [simulate_series(k, 40).with_columns(region=pl.lit(f"r{k}")) for k in range(count)]
    return pl.concat(regions).with_columns(post=pl.col("post") * (pl.col("region") == "r0"))


def list_codes(fit):
    return [finding.code for finding in fit.findings]


@pytest.mark.parametrize("series_count", [1, 3])
def test_banded_likelihood_and_covariance_match_dense_algebra(series_count):
    random, times = np.random.default_rng(0), np.array([0, 1, 2, 4.5, 5, 9, 10])
    size = len(times) * series_count
    means, precisions = random.normal(size=(size, 3)), random.uniform(1, 5, size)
    precisions[2] = 0
    cells = CellMoments(means, precisions, np.diff(times), np.zeros((3, 3)), size - 3)
    effects = np.kron(0.7 ** np.abs(times[:, None] - times), 0.6 * np.eye(series_count) + 0.4)
    kept = np.flatnonzero(precisions)
    x, z, expected = means[kept, :2], means[kept, 2], []
    for ratio in (0, 0.5, 30):
        inverse = np.linalg.inv(np.diag(1 / precisions[kept]) + ratio * effects[np.ix_(kept, kept)])
        residuals = z - x @ np.linalg.solve(x.T @ inverse @ x, x.T @ inverse @ z)
        squares = residuals @ inverse @ residuals
        determinants = np.linalg.slogdet(x.T @ inverse @ x)[1] - np.linalg.slogdet(inverse)[1]
        value = -(determinants + np.log(precisions[kept]).sum() + (size - 3) * np.log(squares)) / 2
        expected.append([value, squares / (size - 3)])
    assert_allclose(evaluate_likelihood(cells, 0.7, 0.4, np.array([0, 0.5, 30])).T, expected, rtol=1e-10)
    model = Autocovariance(np.array([0.7]), np.array([0.6]), np.array([0.4]), 1.0, duration=1e9)
    actual = model.compute_covariance(np.diff(times), means.reshape(len(times), series_count, 3))
    assert_allclose(actual, means.T @ effects @ means, rtol=1e-10)
    contrasts = means.reshape(len(times), series_count, 3) - means.reshape(len(times), series_count, 3).mean(
        axis=0
    )
    actual = model._replace(duration=10.0).compute_covariance(np.diff(times), contrasts)
    assert_allclose(actual, model.compute_covariance(np.diff(times), contrasts), rtol=1e-10)


@pytest.mark.parametrize(("count", "rho"), [(72, 0), (72, 0.8), (1000, 0.9)])
def test_a_finer_grid_gives_the_same_errors(monkeypatch, count, rho):
    data = simulate_series(3, count, rho)
    actual = rf.fit("y ~ t + post", data, time="t").se["post"]
    monkeypatch.setattr(autoregression, "_GRID_SHAPE", (30, 4, 30))
    assert actual == pytest.approx(rf.fit("y ~ t + post", data, time="t").se["post"], rel=0.03)


def test_a_long_series_has_the_true_variance():
    count, data = 4000, simulate_series(1, 4000, 0.6)
    variance = 2 / (count / 2) * 0.15**2 * 1.6 / 0.4 + (1 / 200 + 1 / 164) / (count / 2)
    assert rf.fit("y ~ post", data, time="t").se["post"] == pytest.approx(np.sqrt(variance), rel=0.1)


def test_a_model_too_large_for_the_likelihood_uses_a_long_bandwidth(monkeypatch):
    data = simulate_series(1, 4000, 0.6)
    expected = rf.fit("y ~ post", data, time="t").se["post"]
    monkeypatch.setattr(serial_model, "MAX_OPERATION_COUNT", 10)
    fit = rf.fit("y ~ post", data, time="t")
    assert "bandwidth of 82" in fit.method and fit.se["post"] == pytest.approx(expected, rel=0.2)
    with pytest.raises(rf.RatefitError, match="too many coefficients"):
        rf.fit("y ~ post", data[1950:2050], time="t")


def test_a_level_change_is_covered_where_independent_errors_fail():
    def count_covered(**options):
        fits = (rf.fit("y ~ t + post", simulate_series(seed), **options) for seed in range(80))
        return sum(fit.coefficients.lower[2] < -0.2 < fit.coefficients.upper[2] for fit in fits)

    assert count_covered(time="t") >= 71
    assert count_covered() <= 62


@pytest.mark.parametrize("family", ["poisson", "negbin", "linear"])
def test_errors_ignore_row_order_and_the_unit_of_time(family):
    data = simulate_series(2).filter(pl.col("t") % 7 != 3)
    expected = rf.fit("y ~ post", data, family=family, time="t")
    data = data.sample(fraction=1, shuffle=True, seed=1).with_columns(
        seconds=pl.col("t") * 3600 + 1e9, day=pl.date(2001, 1, 1) + pl.duration(days=pl.col("t"))
    )
    for time in ("t", "seconds", "day"):
        assert_allclose(rf.fit("y ~ post", data, family=family, time=time).vcov, expected.vcov, rtol=1e-4)
    assert expected.se["post"] > 1.5 * expected.with_se(time=None).se["post"]


@pytest.mark.parametrize("options", [{}, {"se": "HAC", "lags": 2}])
def test_frequency_weights_equal_the_expanded_rows(options):
    data = simulate_series(4).with_columns(copies=pl.col("t") % 3 + 1)
    expanded = data[np.repeat(np.arange(72), data["copies"])]
    actual = rf.fit("y ~ post", data, time="t", weights="copies", weight_type="frequency", **options)
    assert_allclose(actual.vcov, rf.fit("y ~ post", expanded, time="t", **options).vcov, rtol=1e-5)


def test_series_are_the_clusters_or_are_inferred_and_may_be_absorbed():
    data = simulate_regions(3)
    expected = rf.fit("y ~ post + t + region", data, time="t", cluster="region")
    assert "in 3 series by region" in expected.method and "few_clusters" not in list_codes(expected)
    for formula in ("y ~ post + t + region", "y ~ post + t | region"):
        fit = rf.fit(formula, data, time="t")
        assert fit.se["post"] == pytest.approx(expected.se["post"], rel=1e-4)
        assert_allclose(fit.predict_rate(data[:2]), expected.predict_rate(data[:2]), rtol=1e-4)


@pytest.mark.parametrize(("formula", "count"), [("y ~ post + t", 8), ("y ~ t | region", 21)])
def test_cluster_robust_errors_stay_for_many_series_or_unmodelled_levels(formula, count):
    fit = rf.fit(formula, simulate_regions(count), cluster="region")
    assert_allclose(fit.with_se(time="t").vcov, fit.vcov)


@pytest.mark.parametrize("cluster", [None, "region"])
def test_newey_west_keeps_gaps_and_series_apart(cluster):
    data = simulate_regions(2).sample(fraction=0.7, shuffle=True, seed=2)
    fit = rf.fit("y ~ post", data, time="t", se="HAC", lags=3, cluster=cluster)
    x, time, region = np.column_stack([np.ones(len(data)), data["post"]]), *data["t", "region"].to_numpy().T
    mean = np.exp(x @ list(fit.coef.values()))
    influence = np.linalg.solve(x.T * mean @ x, x.T * (data["y"].to_numpy() - mean))
    weights = (1 - np.abs(time[:, None] - time).astype(float) / 4).clip(0)
    weights *= (region[:, None] == region) | (cluster is None)
    assert_allclose(fit.vcov, influence @ weights @ influence.T, rtol=1e-5)


def test_a_lag_of_monthly_dates_is_a_month():
    months = pl.date_range(dt.date(2001, 1, 1), dt.date(2006, 12, 1), "1mo", eager=True)
    data = simulate_series(5).with_columns(month=months).filter(~pl.col("t").is_between(10, 12))
    for lags in (None, 4):
        actual, expected = (rf.fit("y ~ post", data, time=t, se="HAC", lags=lags) for t in ("month", "t"))
        assert_allclose(actual.vcov, expected.vcov)


def test_the_finding_says_whether_the_errors_allow_for_the_correlation():
    def get_remedy(data, **options):
        findings = rf.fit("y ~ t + post", data, **options).findings
        return next((finding.remedy for finding in findings if finding.code == "serial_correlation"), None)

    data = simulate_series(6, 120)
    assert "errors allow for that" in get_remedy(data, time="t")
    assert "too small" in get_remedy(data, time="t", se="HC0")
    assert 'time="t"' in get_remedy(data)
    assert get_remedy(simulate_series(6, 120, rho=0), time="t") is None


@pytest.mark.parametrize("y", [[5] * 20, [0] * 10 + [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]])
def test_an_exact_fit_and_separation_give_errors(y):
    fit = rf.fit("y ~ post + t", {"y": y, "t": range(20), "post": np.arange(20) // 10}, time="t")
    assert np.isfinite(fit.se["t"]) and "serial_correlation" not in list_codes(fit)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ post", {"time": "gap"}, "time column 'gap' is missing"),
        ("y ~ post", {"time": "post"}, "from 2 times"),
        ("y ~ post", {"time": "region"}, "must hold numbers"),
        ("y ~ post", {"time": "t", "strata": "region"}, "time= does not apply"),
        ("y ~ post + (1 | region)", {"time": "t"}, r"add ar1\(t\)"),
        ("y ~ post", {"time": "t", "se": "HAC", "lags": 39}, "fewer lags"),
    ],
)
def test_unusable_times_are_refused(formula, options, message):
    data = simulate_regions(3).with_columns(gap=pl.when(pl.col("t") != 5).then("t"))
    with pytest.raises(rf.RatefitError, match=message):
        rf.fit(formula, data, **options)


def test_the_command_line_takes_time_and_saves_the_model(tmp_path):
    data, paths = simulate_series(7), [str(tmp_path / name) for name in ("series.csv", "fit.json")]
    data.write_csv(paths[0])
    result = CliRunner().invoke(main, ["fit", paths[0], "y ~ post", "--time", "t", "--save", paths[1]])
    assert "serial correlation" in result.output
    loaded, expected = rf.load(paths[1]), rf.fit("y ~ post", data, time="t")
    assert_allclose(loaded.with_data(data).with_se().vcov, expected.vcov)
    np.testing.assert_equal(loaded.contents.serial, expected.contents.serial)


def test_time_gives_a_posterior_the_serial_terms(tmp_path):
    data = simulate_series(8)
    posterior = rf.bayes("y ~ post", data, time="t", seed=1)
    assert posterior.formula == "y ~ post + ar1(t)"
    assert posterior.se["post"] > 1.7 * rf.fit("y ~ post", data).se["post"]
    posterior.save(tmp_path / "posterior.json")
    new = {"y": [150, 170], "t": [72, 73], "post": 1}
    assert rf.load(tmp_path / "posterior.json").estimate_excess(new).equals(posterior.estimate_excess(new))


@pytest.mark.parametrize(
    ("formula", "added"),
    [("y ~ post + region", " + ar1(t) + ar1(t | region)"), ("y ~ post + ar1(t | region)", "")],
)
def test_serial_terms_follow_the_series(formula, added):
    frame = build_model_frame(ModelSpec(read_formula(formula), time="t"), simulate_regions(2))
    assert add_serial_terms(frame).formula.text == formula + added
