import warnings

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import ratefit as rf
from ratefit.cli import main

AGE = np.linspace(20, 80, 40)
DATA = {"y": np.arange(40) % 5, "age": AGE, "f": np.where(np.arange(40) % 10, "a", "b")}


@pytest.fixture(scope="module")
def fit():
    return rf.fit("y ~ age + f", DATA)


@pytest.mark.parametrize("method", ["predict_rate", "predict_count", "prediction_interval"])
@pytest.mark.parametrize(
    ("age", "level", "message"),
    [
        (None, "a", "1 row with a missing"),
        (50, "b", "1 row that"),
        (999, "a", "1 value of age"),
        (-11, "a", "20 to 80"),
    ],
)
def test_a_prediction_warns_once_at_the_caller(fit, method, age, level, message):
    with pytest.warns(rf.RatefitWarning, match=message) as records:
        getattr(fit, method)({"age": [50, age], "f": ["a", level]})
    assert [record.filename for record in records] == [__file__]


def test_a_short_extrapolation_does_not_warn(fit):
    with warnings.catch_warnings(action="error"):
        assert fit.predict_rate({"age": [0, 105], "f": "a"})["estimate"].is_finite().all()


def test_settings_and_posteriors_warn(fit):
    posterior = rf.bayes("y ~ age", DATA, seed=1)
    for call in (
        lambda: fit.adjusted_rates({"age": [600]}),
        lambda: fit.contrast({"age": 600}, {"age": 50}),
        lambda: fit.ratio_curve("age", [600]),
        lambda: posterior.predict_rate({"age": [600]}),
    ):
        with pytest.warns(rf.RatefitWarning, match="far outside"):
            call()


@pytest.mark.parametrize("options", [[], ["--output", "out.csv"], ["--output", "out.parquet"]])
def test_the_command_prints_the_warning(fit, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit.save("fit.json")
    pl.DataFrame({"age": [600], "f": ["a"]}).write_csv("new.csv")
    result = CliRunner().invoke(main, ["predict", "fit.json", "new.csv", *options])
    assert result.exit_code == 0 and "Note: The prediction extrapolates" in result.output
