import io
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ratefit as rf
from ratefit.api import cross_validation
from ratefit.cli import main

FORMULA = "claims ~ age + area"


@pytest.fixture
def training_sets(monkeypatch):
    """The rows of each fit after that of the whole model."""
    recorded = []

    def record_fit(formula, data, **options):
        recorded.append(data)
        return rf.fit(formula, data, **options)

    monkeypatch.setattr(cross_validation, "fit", record_fit)
    return recorded


def test_scores_match_scikit_learn_and_the_pairwise_definition_of_gini(policies):
    fit, new = rf.fit(FORMULA, policies[:2000], exposure="years"), policies[2000:]
    scores = fit.score_predictions(new).row(0, named=True)
    y, years = new["claims"].to_numpy(), new["years"].to_numpy()
    rates = fit.predict_rate(new)["estimate"].to_numpy()
    assert scores["mean_deviance"] == pytest.approx(metrics.mean_poisson_deviance(y, rates * years))
    explained = metrics.d2_tweedie_score(y / years, rates, sample_weight=years, power=1)
    assert scores["deviance_explained"] == pytest.approx(explained)
    assert scores["actual_over_expected"] == pytest.approx(y.sum() / (rates @ years))
    assert scores["gini"] == pytest.approx(
        y @ np.sign(rates[:, None] - rates) @ years / y.sum() / years.sum()
    )
    assert rf.fit("claims ~ 1", new, exposure="years").score_predictions(new)["gini"][0] == pytest.approx(0)


def test_incomplete_rows_are_left_out_with_a_warning(policies):
    fit = rf.fit(FORMULA, policies, exposure="years")
    with pytest.warns(rf.RatefitWarning, match="leave out 1 row "):
        scores = fit.score_predictions(policies.with_columns(age=pl.col("age").shift()))
    assert scores["rows"][0] == 2999


def test_a_column_of_folds_gives_the_scores_of_separate_fits(policies):
    table = rf.cross_validate(FORMULA, policies, exposure="years", folds="broker")
    fit = rf.fit(FORMULA, policies.filter(pl.col("broker") != 12), exposure="years")
    assert_allclose(table.filter(fold="12").drop("fold"), fit.score_predictions(policies.filter(broker=12)))
    assert table.row(-1)[:3] == ("all", 3000, policies["claims"].sum())
    assert table["deviance"][-1] == pytest.approx(table["deviance"][:-1].sum())


@pytest.mark.parametrize("options", [{"cluster": "broker"}, {"by": "broker"}])
def test_clusters_are_held_out_whole(policies, training_sets, options):
    rf.cross_validate(FORMULA, policies, exposure="years", folds=3, **options)
    assert [rows["broker"].n_unique() for rows in training_sets[1:]] == [20] * 3
    assert sum(map(len, training_sets[1:])) == 2 * len(policies)


def test_a_series_is_held_out_in_consecutive_times(monthly, training_sets):
    rf.cross_validate("y ~ harmonic(month)", monthly.reverse(), time="month", folds=3)
    held_out = [sorted(set(range(72)) - set(rows["t"])) for rows in training_sets[1:]]
    assert held_out == np.arange(72).reshape(3, 24).tolist()


def test_held_out_deviance_exposes_overfitting_and_repeats_with_its_seed(policies):
    data = policies[:600].with_columns(noise=pl.int_range(600) % 40)
    small, large = (
        rf.cross_validate(formula, data, exposure="years")
        for formula in (FORMULA, FORMULA + " + factor(noise)")
    )
    assert small["deviance"][-1] < large["deviance"][-1] and small["actual"].equals(large["actual"])
    assert not small.equals(rf.cross_validate(FORMULA, data, exposure="years", seed=1))
    bayesian = rf.cross_validate(FORMULA, data, exposure="years", method="bayes", draws=200)
    assert_allclose(bayesian["deviance"], small["deviance"], rtol=0.02)


def test_the_copies_of_a_row_are_divided_among_the_folds():
    data = {"y": [0, 1, 2, 0, 1, 2], "x": [0, 0, 0, 1, 1, 1], "n": [500, 300, 100, 200, 400, 300]}
    table = rf.cross_validate("y ~ x", data, weights="n", weight_type="frequency")
    assert table["rows"][-1] == 1800 and table["rows"].min() > 300
    assert table["actual_over_expected"][-1] == pytest.approx(1, abs=0.01)


def test_a_level_in_one_fold_is_left_out_with_a_warning(policies):
    data = pl.concat([policies[:300], policies[:1].with_columns(area=pl.lit("rare"))])
    with pytest.warns(rf.RatefitWarning, match="leave out 1 row "):
        assert rf.cross_validate(FORMULA, data, exposure="years")["rows"][-1] == 300


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (FORMULA, {"folds": 1}, "folds"),
        (FORMULA, {"folds": 4, "by": "area"}, "exceeds the 3 area values"),
        (FORMULA, {"folds": "fodl"}, "fodl"),
        (FORMULA, {"folds": "area", "by": "broker"}, "does not apply"),
        ("claims ~ age | broker", {"cluster": "broker"}, "level that the other folds lack"),
    ],
)
def test_impossible_folds_are_refused(policies, formula, options, message):
    with pytest.raises(rf.RatefitError, match=message):
        rf.cross_validate(formula, policies, **options)


def test_the_command_takes_the_options_of_fit(policies, tmp_path):
    policies.write_csv(path := tmp_path / "policies.csv")
    arguments = ["cross-validate", str(path), FORMULA, "--exposure=years", "--cluster=broker", "--folds=3"]
    actual = pl.read_csv(io.StringIO(CliRunner().invoke(main, [*arguments, "--format=csv"]).stdout))
    expected = rf.cross_validate(FORMULA, policies, exposure="years", cluster="broker", folds=3)
    assert_allclose(actual.drop("fold"), expected.drop("fold"))
    assert "does not apply" in CliRunner().invoke(main, [*arguments, "--draws=10"]).output


def test_the_estimator_matches_poisson_regressor_in_a_pipeline(policies):
    x, y, weights = policies["age", "broker"].to_numpy(), policies["claims"].to_numpy(), policies["years"]
    ours = make_pipeline(StandardScaler(), rf.RateRegressor("~ x0 + x1"))
    theirs = make_pipeline(StandardScaler(), PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-10))
    assert_allclose(cross_val_score(ours, x, y), cross_val_score(theirs, x, y), rtol=1e-4)
    ours.fit(x, y, rateregressor__sample_weight=weights)
    theirs.fit(x, y, poissonregressor__sample_weight=weights)
    assert_allclose(ours.predict(x), theirs.predict(x), rtol=1e-6)
    assert ours.score(x, y, sample_weight=weights) == pytest.approx(theirs.score(x, y, sample_weight=weights))


@pytest.mark.parametrize("has_outcome", [False, True])
def test_a_search_chooses_the_formula(policies, has_outcome):
    frame = policies.to_pandas()
    arguments = (frame,) if has_outcome else (frame.drop(columns="claims"), frame["claims"])
    grid = {"formula": ["claims ~ age", FORMULA, "claims ~ area"]}
    search = GridSearchCV(rf.RateRegressor("claims ~ 1", exposure="years"), grid, cv=KFold(3)).fit(*arguments)
    assert search.best_params_ == {"formula": FORMULA}
    expected = rf.fit(FORMULA, policies, exposure="years").predict_count(policies)["estimate"]
    assert_allclose(search.predict(arguments[0]), expected)


def test_y_replaces_the_outcome_and_an_unfitted_estimator_says_so(policies):
    estimator = rf.RateRegressor(FORMULA, exposure="years")
    first, second = (clone(estimator).fit(policies, y) for y in (None, 2 * policies["claims"]))
    assert_allclose(second.predict(policies), 2 * first.predict(policies))
    with pytest.raises(NotFittedError):
        estimator.predict(policies)
    with pytest.raises(rf.RatefitError, match="2 values"):
        estimator.fit(policies, [1, 2])


def test_scikit_learn_is_optional():
    script = "import sys, inspect; sys.modules['sklearn'] = None; import ratefit as rf; from ratefit import *"
    script += "; inspect.getmembers(rf); print('imported'); rf.RateRegressor"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "imported" in result.stdout and "ratefit[sklearn]" in result.stderr


def test_the_random_effect_of_a_held_out_group_is_averaged_over(policies):
    formula, is_held_out = FORMULA + " + (1 | broker)", pl.col("broker") < 10
    data = policies.with_columns(fold=is_held_out)
    table = rf.cross_validate(formula, data, exposure="years", folds="fold")
    estimator = rf.RateRegressor(formula, exposure="years").fit(data.filter(~is_held_out))
    expected = estimator.result_.predict_count(data.filter(is_held_out), group="average")["estimate"]
    assert table["expected"][1] == pytest.approx(expected.sum())
    assert_allclose(estimator.predict(data.filter(is_held_out)), expected)
