"""Predictions with latent terms, against dense algebra."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import ratefit as rf
from ratefit.cli import main

DATA = pl.read_csv(Path(__file__).parent / "panel.csv")
pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")


@pytest.fixture(scope="module")
def fit():
    return rf.fit("y ~ x + (1 + x | g) + ar1(t)", DATA, exposure="e")


def compute_log_se(table):
    return np.log(table["upper"] / table["lower"]).to_numpy() / (2 * 1.959964)


def test_known_groups_have_the_joint_covariance_of_the_effects():
    """Each row has a large count, so the terms' effects are far better known together than apart."""
    random, count = np.random.default_rng(0), 60
    g = np.arange(count).repeat(4)
    h, x = np.arange(len(g)) // 2, random.normal(size=len(g))
    eta = 6 + random.normal(0, 0.4, count)[g] + random.normal(0, 0.3, count)[g] * x
    data = {"y": random.poisson(np.exp(eta + random.normal(0, 0.4, 2 * count)[h])), "x": x, "g": g, "h": h}
    fit = rf.fit("y ~ x + (1 + x | g) + (1 | h)", data, se="model")
    (a, b, c), (correlation,) = fit.group_sd.values(), fit.group_correlation.values()
    precision = np.zeros((2 + 4 * count,) * 2)
    block = np.linalg.inv([[a * a, a * b * correlation], [a * b * correlation, b * b]])
    precision[2 : 2 + 2 * count, 2 : 2 + 2 * count] = np.kron(block, np.eye(count))
    precision[-2 * count :, -2 * count :] = np.eye(2 * count) / c**2

    def build_rows(rows):
        own = np.eye(count)[rows["g"]]
        return np.column_stack([x**0, rows["x"], own, own * rows["x"][:, None], np.eye(2 * count)[rows["h"]]])

    fitted, design = fit.predict_rate(data)["estimate"].to_numpy(), build_rows(data)
    covariance = np.linalg.inv(design.T * fitted @ design + precision)
    for rows in (data, data | {"h": h[::-1], "x": x + 1}):
        expected = np.sqrt((build_rows(rows) @ covariance * build_rows(rows)).sum(axis=1))
        ratios = compute_log_se(fit.predict_rate(rows)) / expected
        assert ratios.min() > 0.97 and ratios.max() < 1.1
    gradient = fitted @ design / fitted.sum()
    ratio = compute_log_se(fit.predict_total(data))[0] / np.sqrt(gradient @ covariance @ gradient)
    assert 0.97 < ratio < 1.1


def test_an_average_integrates_over_the_slopes(fit):
    x = np.array([-2.0, 0, 1.5])
    (a, b, c), correlation = fit.group_sd.values(), fit.group_correlation["Intercept, x | g"]
    variance = a**2 + 2 * correlation * a * b * x + (b * x) ** 2 + c**2
    average, typical = (
        fit.predict_rate({"x": x}, group=group)["estimate"] for group in ("average", "typical")
    )
    assert_allclose(average / typical, np.exp(variance / 2))


def test_group_effects_are_for_the_columns_as_written(fit):
    effects = {(row[0], row[1]): row[2] for row in fit.group_effects().iter_rows()}
    new = {"x": [1.5], "g": [3], "t": [2]}
    known, typical = (fit.predict_rate(new, group=group)["estimate"][0] for group in ("known", "typical"))
    assert known / typical == pytest.approx(
        effects["g", "3"] * effects["x | g", "3"] ** 1.5 * effects["ar1(t)", "2"]
    )


NEW = pl.DataFrame(
    {"x": [0.5, 1.0, None, -1.0, 0.2], "g": [3, 99, 99, 4, 99], "t": [2, 2, 2, 40, 40], "e": 3.0}
)


@pytest.mark.parametrize("method", ["predict_rate", "predict_count", "prediction_interval"])
def test_known_and_new_groups_are_scored_in_one_batch(fit, method):
    predict = getattr(fit, method)
    with pytest.raises(rf.RatefitError, match='unseen="average"'):
        predict(NEW)
    table = predict(NEW, unseen="average")
    assert np.isnan(table["estimate"][2])
    for index, dropped in {0: [], 1: ["g"], 3: ["t"], 4: ["g", "t"]}.items():
        assert_frame_equal(table[index], predict(NEW[index].drop(dropped)))
    total = fit.predict_total(NEW.drop_nulls(), unseen="average")["estimate"][0]
    assert total == pytest.approx(fit.predict_count(NEW.drop_nulls(), unseen="average")["estimate"].sum())


def test_probabilities_and_parts_accept_new_groups(fit):
    for predict in (fit.predict_probabilities, fit.predict_parts):
        assert_frame_equal(predict(NEW[1], unseen="average"), predict(NEW[1].drop("g")))


def test_unseen_needs_random_effects():
    with pytest.raises(rf.RatefitError, match="random effects"):
        rf.fit("y ~ x | g", DATA).predict_rate(NEW, unseen="average")


def test_averages_name_their_groups(fit):
    values = {"x": [0, 1]}
    assert fit.adjusted_rates(values)["group"].to_list() == ["known g, known t"] * 2
    assert fit.adjusted_rates(values, data=DATA.drop("t"))["group"][0] == "known g, average over t"
    assert fit.contrast({"x": 1}, {"x": 0}, group="typical")["group"][0] == "typical g, typical t"


def test_a_saved_fit_predicts_alike(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    loaded = rf.load(tmp_path / "fit.json")
    assert (str(loaded), loaded.group_correlation) == (str(fit), fit.group_correlation)
    assert_frame_equal(loaded.group_effects(), fit.group_effects())
    assert_frame_equal(loaded.with_data(DATA).adjusted_rates({"x": [1]}), fit.adjusted_rates({"x": [1]}))
    NEW.drop_nulls().write_csv(tmp_path / "new.csv")
    paths = [str(tmp_path / name) for name in ("fit.json", "new.csv", "out.parquet")]
    result = CliRunner().invoke(main, ["predict", *paths[:2], "--unseen", "average", "--output", paths[2]])
    assert result.exit_code == 0, result.output
    assert_frame_equal(pl.read_parquet(paths[2]), fit.predict_rate(NEW.drop_nulls(), unseen="average"))
