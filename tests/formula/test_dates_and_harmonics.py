import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from model_matrices import EncodedFormula
from numpy.testing import assert_allclose, assert_array_equal

import ratefit as rf
from ratefit.data.decimal_years import convert_days_to_years, convert_years_to_days

TEXT = ["2003-12-31", "2004-01-01", "2004-07-02", "1969-01-01"]
YEARS = [2003 + 364 / 365, 2004, 2004.5, 1969]


@pytest.mark.parametrize(
    "column",
    [
        TEXT,
        [f" {text}T00:00:00.000Z" for text in TEXT],
        [f"{text} 00:00" for text in TEXT],
        [dt.date.fromisoformat(text) for text in TEXT],
        pd.to_datetime(pd.Series(TEXT)),
        pd.to_datetime(pd.Series(TEXT)).dt.tz_localize("Asia/Tokyo"),
        np.array(TEXT, "datetime64[D]"),
    ],
)
def test_every_kind_of_date_is_a_decimal_year(column):
    encoded = EncodedFormula("y ~ 0 + day", {"y": 1, "day": column})
    assert_allclose(encoded.matrix[:, 0], YEARS, rtol=1e-15)
    assert_allclose(encoded.encode_rows({"day": TEXT[::-1]})[:, 0], YEARS[::-1], rtol=1e-15)


def test_decimal_years_convert_back_to_days():
    days = np.arange(-40_000, 40_000, 13.25)
    assert_array_equal(convert_years_to_days(convert_days_to_years(days)), days)


def test_a_date_literal_compares_exactly():
    encoded = EncodedFormula('y ~ 0 + I(day >= "2004-01-01") + I(day >= 2004)', {"y": 1, "day": TEXT})
    assert_array_equal(encoded.matrix.T, [[0, 1, 1, 0]] * 2)


def test_iso_dates_in_a_file_are_numeric_unless_declared_a_factor(tmp_path):
    path = tmp_path / "series.csv"
    pl.DataFrame({"y": [3, 5, 4, 9] * 2, "day": TEXT * 2}).write_csv(path)
    assert list(rf.fit("y ~ day", path).coef) == ["Intercept", "day"]
    assert len(rf.fit("y ~ factor(day)", path).coef) == 4


def test_year_and_month_is_a_date_only_where_a_number_is_required():
    data = {"y": 1, "season": ["2005-06", "2006-07", "2007-08"]}
    assert EncodedFormula("y ~ season", data).names[1] == "season[2006-07]"
    assert_allclose(EncodedFormula("y ~ 0 + I(season)", data).matrix[0], 2005 + 151 / 365)


@pytest.mark.parametrize(
    ("formula", "exposure", "message"),
    [
        ("y ~ bad", None, "'2004-02-30' is not a valid ISO date"),
        ("y ~ harmonic(local)", None, "'01/02/2004' is not a valid ISO date"),
        ('y ~ I(day > "2004-13-01")', None, "no date 2004-13-01"),
        ("day ~ y", None, "not numbers"),
        ("y ~ 1", "day", "not numbers"),
        ("y ~ harmonic(y, 2)", None, "needs period="),
        ("y ~ harmonic(day, 2, period=0)", None, "must be positive"),
    ],
)
def test_invalid_dates_and_periods_are_refused(formula, exposure, message):
    days = [dt.date.fromisoformat(text) for text in TEXT]
    with pytest.raises(rf.RatefitError, match=message):
        rf.fit(
            formula,
            {"y": [1, 2, 3, 4], "day": days, "local": "01/02/2004", "bad": [*TEXT[:3], "2004-02-30"]},
            exposure=exposure,
        )


def test_harmonics_are_sine_and_cosine_pairs():
    month = np.arange(1, 25)
    angle = 2 * np.pi * month / 12
    expected = np.transpose([np.sin(angle), np.cos(angle), np.sin(2 * angle), np.cos(2 * angle)])
    data = {"y": 1, "month": month, "pi": 7.0}
    assert_allclose(EncodedFormula("y ~ 0 + harmonic(month, 2, 12)", data).matrix, expected, atol=1e-13)
    written = EncodedFormula("y ~ 0 + sin(2 * pi * month / 12) + cos(pi * month / 6) + pi + sin(`pi`)", data)
    assert_allclose(written.matrix[:, :2], expected[:, :2], atol=1e-13)
    assert_allclose(written.matrix[0, 2:], [7, np.sin(7)])


def test_the_period_of_a_date_is_a_year_and_is_saved(tmp_path):
    days = pl.date_range(dt.date(2001, 1, 1), dt.date(2004, 12, 1), "1mo", eager=True)
    data = {"y": np.random.default_rng(1).poisson(20, 48), "day": days}
    rf.fit("y ~ harmonic(day)", data).save(tmp_path / "fit.json")
    rates = rf.load(tmp_path / "fit.json").predict_rate({"day": ["2001-03-01", "2003-03-01", "2003-09-01"]})
    assert rates["estimate"][0] == pytest.approx(rates["estimate"][1])
    assert rates["estimate"][0] != pytest.approx(rates["estimate"][2])


def test_the_sine_that_vanishes_at_every_month_is_not_estimated():
    data = {"y": np.random.default_rng(2).poisson(20, 48), "month": np.arange(48)}
    fit = rf.fit("y ~ harmonic(month, 6, period=12)", data)
    assert np.flatnonzero(np.isnan(list(fit.coef.values()))).tolist() == [11]
    assert fit.deviance == pytest.approx(rf.fit("y ~ factor(m)", data | {"m": data["month"] % 12}).deviance)
