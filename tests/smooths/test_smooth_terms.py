"""Smooth terms: their syntax, bases, identification, smoothness, tests and storage."""

import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from scipy.interpolate import CubicSpline

import ratefit as rf
from ratefit.cli import main
from ratefit.data.distinct import MAX_DISTINCT_VALUES, sample_distinct_values
from ratefit.data.partitions import InMemoryPartitions
from ratefit.formula.smooth_basis import SplineMargin

PATH = Path(__file__).parent / "curves.csv"
ROWS = pl.read_csv(PATH)
NEW = ROWS.head(8)


def predict_log_rates(fit, new=NEW):
    return np.log(fit.predict_rate(new).select("estimate", "lower", "upper").to_numpy())


def list_codes(fit):
    return [finding.code for finding in fit.findings]


@pytest.mark.parametrize("is_cyclic", [False, True])
@pytest.mark.parametrize("knot_count", [4, 9, 60])
def test_basis_functions_are_splines_with_diagonal_roughness(is_cyclic, knot_count):
    knots = 2000 + np.random.default_rng(knot_count).uniform(0.1, 1, knot_count).cumsum()
    margin, x = SplineMargin.from_knots(knots, is_cyclic), np.linspace(knots[0], knots[-1], 20_001)
    values = np.vstack([margin.values, margin.values[:1]]) if is_cyclic else margin.values
    spline = CubicSpline(knots, values, bc_type="periodic" if is_cyclic else "natural")
    assert margin.evaluate_functions(x[::50]) == pytest.approx(spline(x[::50]).T, abs=1e-9)
    beyond = margin.evaluate_functions(knots[-1:] + 0.3)[:, 0]
    expected = spline(knots[0] + 0.3) if is_cyclic else spline(knots[-1]) + 0.3 * spline(knots[-1], 1)
    assert beyond == pytest.approx(expected, abs=1e-9)
    curvatures = spline((x[1:] + x[:-1]) / 2, 2)
    gram = curvatures.T @ curvatures
    assert gram / gram.max() == pytest.approx(np.diag(margin.roughness / margin.roughness.max()), abs=1e-3)


@pytest.mark.parametrize("distinct_count", [50, 20_000, 150_000])
def test_distinct_values_do_not_depend_on_order_or_partitions(distinct_count):
    random = np.random.default_rng(0)
    values = random.permutation(np.arange(300_000.0) % distinct_count)
    samples = [
        sample_distinct_values(InMemoryPartitions(parts), np.asarray, len(values))
        for parts in (np.array_split(values, 7), [np.sort(values), np.empty(0)])
    ]
    assert np.array_equal(*samples)
    assert len(samples[0]) < 1.1 * MAX_DISTINCT_VALUES
    probabilities = np.linspace(0, 1, 10)
    assert np.quantile(samples[0], probabilities) / (distinct_count - 1) == pytest.approx(
        probabilities, abs=0.01
    )


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(x, z)", "te\\(x, z\\)"),
        ("s(x, k=2)", "from 3 to 200"),
        ("s(x, k=4.5)", "whole number"),
        ("te(x, z, k=c(3, 4, 5))", "one for each"),
        ("te(x, x)", "two different"),
        ("te(x, 4)", "Expected a column"),
        ("s(x, period=-1)", "positive"),
        ("s(month, period=1)", "Check the period"),
        ('s(x, bs="tp")', "cubic regression spline"),
        ("s(x, by=factor(dose))", "the limits are 60"),
        ("te(x, z, k=30, by=f)", "the limits are 60"),
        ("s(x):f", "by=f"),
        ("s(x) * s(z)", "interaction"),
        ("s(x, by=ns(z, 2))", "one factor"),
        ("s(x) + s(x, k=5)", "twice"),
        ("s(x > 0.5)", "at least 3 distinct"),
        ("s(f)", "'f'"),
        ("log(s(x))", "nested"),
        ("s(exp(60 * x))", "unevenly spaced"),
    ],
)
def test_invalid_smooths_are_refused(terms, message):
    with pytest.raises(rf.RatefitError, match=message):
        rf.fit(f"y ~ {terms}", ROWS)


def test_gee_is_refused():
    with pytest.raises(rf.RatefitError, match="GEE"):
        rf.fit("y ~ s(x)", ROWS, cluster="g", correlation="exchangeable")


def test_curves_are_named_by_their_columns():
    fit = rf.fit("y ~ s(z, period=3) + s(z, k=5) + s(x, by=f) + te(x, dose, k=3)", ROWS)
    expected = ["s(z, period=3)", "s(z)", "te(x, dose)", "s(x):f[a]", "s(x):f[b]", "s(x):f[c]"]
    assert list(fit.edf) == expected == fit.test_smooths()["curve"].to_list()
    assert "f[b]" in fit.coef and "[1]" not in str(fit).split("Findings")[0]


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("over ~ s(I(2000 + 1e3 * x))", {}),
        ("over ~ x + s(x)", {}),
        ("over ~ s(x)", {"weights": "constant", "weight_type": "sampling"}),
    ],
)
def test_the_curve_does_not_depend_on_units_or_redundant_lines(formula, options):
    rows = ROWS.with_columns(constant=1e4)
    expected = predict_log_rates(rf.fit("over ~ s(x)", rows))
    assert predict_log_rates(rf.fit(formula, rows, **options)) == pytest.approx(expected, abs=2e-3)


def test_frequency_weights_equal_expanded_rows():
    expanded = ROWS[np.repeat(np.arange(ROWS.height), ROWS["w"])]
    weighted = rf.fit("over ~ s(x) + te(z, dose, k=3)", ROWS, weights="w", weight_type="frequency")
    plain = rf.fit("over ~ s(x) + te(z, dose, k=3)", expanded)
    assert weighted.coef == pytest.approx(plain.coef, abs=1e-5)
    assert predict_log_rates(weighted) == pytest.approx(predict_log_rates(plain), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"cluster": "g", "se": "HC0"}, {"se": "model"}])
def test_absorbed_effects_equal_dummies(options):
    absorbed, dummies = (rf.fit(f"over ~ s(x) {terms}", ROWS, **options) for terms in ("| f", "+ f"))
    assert absorbed.edf == pytest.approx(dummies.edf, abs=0.02)
    assert predict_log_rates(absorbed) == pytest.approx(predict_log_rates(dummies), abs=3e-3)


def test_a_range_without_events_is_not_separation():
    fit = rf.fit("y ~ s(x)", ROWS.with_columns(pl.col("y") * (pl.col("x") > 0.4)))
    assert "separation" not in list_codes(fit)
    assert np.isfinite(rates := predict_log_rates(fit, {"x": [0.1, 0.7]})).all()
    assert rates[0, 2] < rates[1, 1]


def test_a_level_without_events_leaves_the_other_curves():
    rows = ROWS.with_columns(pl.col("y") * (pl.col("f") != "c"))
    fit, others = rf.fit("y ~ s(x, by=f)", rows, se="model"), NEW.filter(pl.col("f") != "c")
    assert "separation" in list_codes(fit) and np.isnan(fit.coef["f[c]"])
    assert np.isnan(fit.test_smooths()["p"][2])
    expected = predict_log_rates(rf.fit("y ~ s(x, by=f)", ROWS, se="model"), others)
    assert predict_log_rates(fit, others) == pytest.approx(expected, abs=2e-3)


def test_the_default_smoothness_is_that_of_the_counts_before_scaling():
    """Counts times 100 have 100 times the Poisson variance, and no more information."""
    rows = ROWS.with_columns(scaled=100 * pl.col("over"))
    plain, scaled = (rf.fit(f"{name} ~ s(x)", rows).edf for name in ("over", "scaled"))
    assert scaled == pytest.approx(plain, abs=0.05)
    assert rf.fit("scaled ~ s(x)", rows, se="model").edf["s(x)"] > 8.5 > plain["s(x)"] + 3


def test_copies_in_a_cluster_add_no_flexibility():
    rows = ROWS.with_row_index("person")
    copies, expected = pl.concat([rows] * 10), rf.fit("over ~ s(x)", rows).edf
    assert rf.fit("over ~ s(x)", copies, cluster="person").edf == pytest.approx(expected, abs=0.05)
    assert rf.fit("over ~ s(x)", copies).edf["s(x)"] > expected["s(x)"] + 2


@pytest.mark.parametrize("alpha", [1e-9, 0.5])
def test_default_bands_cover_and_tests_keep_their_size(alpha):
    random, grid, covered, rejected = np.random.default_rng(5), np.linspace(0.05, 0.95, 19), [], []
    for _ in range(60):
        x, noise = random.uniform(size=(2, 300))
        y = random.poisson(10 * random.gamma(1 / alpha, alpha, 300) * np.exp(np.exp(-25 * (x - 0.4) ** 2)))
        fit = rf.fit("y ~ s(x) + s(noise, k=5)", {"x": x, "y": y, "noise": noise})
        _, lower, upper = predict_log_rates(fit, {"x": grid, "noise": grid}).T - np.log(10)
        covered.append((lower < (truth := np.exp(-25 * (grid - 0.4) ** 2))) & (truth < upper))
        rejected.append(fit.test_smooths()["p"].to_numpy() < 0.05)
    assert 0.93 < np.mean(covered) < 0.98
    assert np.mean(rejected, axis=0)[0] == 1 and np.mean(rejected, axis=0)[1] < 0.12


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("s(x, k=5)", "s(x, k=30)"),
        ("s(x, k=5, by=f)", "s(x, k=30, by=f)"),
        ("te(x, z, k=4)", "te(x, z, k=c(20, 3))"),
    ],
)
def test_a_small_basis_is_reported(small, large):
    random = np.random.default_rng(3)
    x, z = random.uniform(size=(2, 3000))
    y = random.negative_binomial(3, 3 / (3 + 5 * np.exp(0.4 * np.sin(16 * x))))
    data = {"x": x, "z": z, "y": y, "f": random.choice(["a", "b"], 3000)}
    assert "small_basis" in list_codes(rf.fit(f"y ~ {small}", data))
    assert "small_basis" not in list_codes(rf.fit(f"y ~ {large}", data))


def test_tests_agree_across_calls():
    fit = rf.fit("y ~ s(x, k=8) + s(dose) + s(z, by=f)", ROWS, exposure="time")
    table, terms = fit.test_smooths(), fit.test_terms()
    assert fit.test("s(x)")["p"][0] == table["p"][0] == terms["p"][0] < 1e-10
    assert fit.test("s(z):f[b]")["p"][0] == table["p"][3]
    assert fit.test("s(z, by=f)")["df"][0] == table["df"][2:].sum()
    assert fit.test_linearity("x")["p"][0] == table["linearity_p"][0] < 1e-10
    assert fit.test_linearity("s(dose)")["p"][0] > 0.05
    assert terms.filter(term="f")["p"][0] == pytest.approx(fit.test("f")["p"][0])


def test_profile_limits_are_near_wald_limits():
    fit = rf.fit("y ~ s(x) + s(z) + dose", ROWS, exposure="time", se="model")
    profile = fit.compute_profile_intervals(["Intercept", "dose"]).select("lower", "upper").to_numpy()
    wald = fit.table().filter(pl.col("term").is_in(["Intercept", "dose"])).select("lower", "upper")
    assert profile == pytest.approx(wald.to_numpy(), abs=3e-3)


@pytest.mark.parametrize("formula", ["over ~ s(x, by=f) + s(month, period=12)", "over ~ te(x, z) | g"])
def test_saved_and_pickled_fits_are_whole(formula, tmp_path):
    fit = rf.fit(formula, ROWS, exposure="time")
    fit.save(tmp_path / "fit.json")
    for restored in (
        rf.load(tmp_path / "fit.json").with_data(ROWS.reverse()),
        pickle.loads(pickle.dumps(fit)),
    ):
        assert str(restored) == str(fit) and restored.edf == fit.edf
        assert restored.test_smooths().equals(fit.test_smooths())
        assert predict_log_rates(restored) == pytest.approx(predict_log_rates(fit), abs=1e-12)
        assert np.sort(restored.residuals()) == pytest.approx(np.sort(fit.residuals()), abs=1e-5)


def test_the_command_line_fits_smooths():
    done = CliRunner().invoke(main, ["fit", str(PATH), "over ~ s(x) + f", "--exposure", "time"])
    edf = rf.fit("over ~ s(x) + f", ROWS, exposure="time").edf["s(x)"]
    assert f"s(x), {edf:.1f} effective df" in done.output


def test_the_paper_table_shows_a_smooth_at_round_values():
    fit = rf.fit("over ~ s(z) + s(x, by=f)", ROWS, exposure="time")
    table = fit.paper_table(at={"f": "b"})
    lines = table.filter(variable="x")
    assert lines["level"].to_list() == ["0.2", "0.4", "0.6", "0.8"] and lines["reference"][1]
    expected = fit.ratio_curve("x", [0.2, 0.6, 0.8], 0.4, {"f": "b"})["lower"]
    assert lines["adjusted_lower"].drop_nulls().to_numpy() == pytest.approx(expected.to_numpy())
    crude = table.filter(variable="z", level="8")["crude"][0]
    alone = rf.fit("over ~ s(z)", ROWS, exposure="time")
    assert crude == pytest.approx(alone.ratio_curve("z", [8], 4)["estimate"][0])


@pytest.mark.parametrize(("family", "outlier"), [("poisson", 0), ("poisson", 1e4), ("negbin", 0)])
def test_starting_from_a_subsample_gives_the_same_curves(family, outlier, monkeypatch):
    random = np.random.default_rng(4)
    x, z, dose = random.uniform(size=(3, 100_000))
    y = random.negative_binomial(2, 2 / (2 + np.exp(0.1 * np.sin(5 * x) + 0.2 * dose)))
    dose[7], y[7] = outlier, 0
    data, new = {"x": x, "z": z, "dose": dose, "y": y}, {"x": x[:50], "z": z[:50], "dose": z[:50]}
    actual = rf.fit("y ~ s(x, k=6) + s(z, k=4) + dose", data, family=family)
    monkeypatch.setattr("ratefit.api.smoothing._MIN_APPROACHED_ROWS", np.inf)
    expected = rf.fit(actual.formula, data, family=family)
    assert actual.edf == pytest.approx(expected.edf, abs=0.1)
    limits = predict_log_rates(expected, new)
    assert np.abs((predict_log_rates(actual, new) - limits) / np.ptp(limits, axis=1)[:, None]).max() < 0.02


@pytest.mark.parametrize("part", ["zero_inflation", "dispersion"])
def test_a_smooth_in_another_part_recovers_its_curve(part):
    random = np.random.default_rng(6)
    x, z = random.uniform(size=(2, 3000))
    predictor, mean = np.sin(12 * z) - 1, 8 * np.exp(0.5 * np.sin(5 * x))
    if part == "dispersion":
        y = random.poisson(mean * random.gamma(np.exp(-predictor), np.exp(predictor)))
    else:
        y = random.negative_binomial(5, 5 / (5 + mean)) * (random.logistic(size=3000) > predictor)
    fit, small = (
        rf.fit("y ~ s(x)", {"x": x, "z": z, "y": y}, family="negbin", **{part: f"~ s(z, k={k})"})
        for k in (14, 3)
    )
    curve, coefficients = fit.model.curves[1], np.array(list(fit.coef.values()))
    estimate = coefficients[curve.columns] @ curve.basis.evaluate_columns([z])
    assert (estimate - predictor).std() < 0.2 and 6 < fit.edf[curve.name] < 12
    assert "small_basis" in list_codes(small) and "small_basis" not in list_codes(fit)


def test_smooths_combine_with_latent_terms():
    """The clinics differ in x, so a fit that ignored them would give the curve their noise."""
    random, clinic = np.random.default_rng(7), np.arange(1200) % 40
    x, dose, year = (
        (clinic + 10 * random.uniform(size=1200)) / 50,
        random.normal(size=1200),
        np.arange(1200) // 60,
    )
    effects = random.normal(0, (0.5, 0.2), (40, 2))[clinic]
    eta = 2 + np.sin(5 * x) + effects[:, 0] + effects[:, 1] * dose + 0.2 * np.sin(year / 2)
    data = {"x": x, "dose": dose, "year": year, "clinic": clinic, "y": random.poisson(np.exp(eta))}
    fit = rf.fit("y ~ s(x) + ar1(year) + (1 + dose | clinic)", data)
    grid = np.linspace(0.1, 0.9, 9)
    _, lower, upper = np.log(
        fit.ratio_curve("x", grid, 0.45).select("estimate", "lower", "upper").to_numpy().T
    )
    assert ((lower < (truth := np.sin(5 * grid) - np.sin(2.25))) & (truth < upper)).all()
    assert (fit.group_sd["clinic"], fit.group_sd["dose | clinic"]) == pytest.approx(
        effects.std(axis=0), rel=0.15
    )


def test_a_straight_smooth_of_time_leaves_the_serial_errors_near_those_of_a_line():
    """If its basis counted as free columns, no slow variation would be left to estimate the errors from."""
    time = np.arange(120)
    data = {"t": time, "step": (time >= 80) * 1, "y": np.random.default_rng(0).poisson(50, 120)}
    smooth, line = (rf.fit(f"y ~ {trend} + step", data, time="t") for trend in ("s(t)", "t"))
    assert smooth.edf["s(t)"] < 1.01
    assert 1 < smooth.se["step"] / line.se["step"] < 1.4


def test_the_report_and_comparisons_show_curves_and_not_their_coefficients(tmp_path):
    fit, line = (rf.fit(f"over ~ {term} + f", ROWS, family="negbin") for term in ("s(x)", "x"))
    fit.report(tmp_path / "report.html")
    page, comparison = (tmp_path / "report.html").read_text("utf-8"), rf.compare({"s": fit, "line": line})
    assert "Rate ratio along x" in page and "against straight" in page and "s(x)[2]" not in page
    assert "s(x)[2]" not in comparison["term"].to_list()
    assert comparison.filter(statistic="parameters")["s"][0] == pytest.approx(fit.edf["s(x)"] + 4)
    assert "smoothness is estimated" in comparison.filter(statistic="lr_p")["note"][0]


@pytest.mark.parametrize("seed", range(6))
def test_a_planar_surface_has_errors_that_ignore_row_order(seed):
    random = np.random.default_rng(seed)
    x, z = random.uniform(size=(2, 150))
    data = pl.DataFrame({"y": random.poisson(np.exp(1 + x - z)), "x": x, "z": z})
    forward, backward = (rf.fit("y ~ te(x, z, k=4)", rows).table()["se"] for rows in (data, data.reverse()))
    assert backward.to_numpy() == pytest.approx(forward.to_numpy(), rel=1e-4)
