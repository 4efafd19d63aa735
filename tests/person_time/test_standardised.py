import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import stats

import ratefit as rf
from ratefit.epidemiology.poisson_limits import compute_exact_limits

DATA = {"g": list("aabb"), "age": [40, 50, 40, 50], "d": [2, 12, 9, 30], "t": [100.0, 200, 300, 150]}
COLUMNS = {"events": "d", "exposure": "t", "strata": "age", "by": "g"}
RATES = {40: 0.01, 50: 0.1}


def standardize_rates(standard, change=None, **options):
    return rf.standardize(DATA | (change or {}), standard=standard, **COLUMNS | options)


def compute_smr(reference, change=None, **options):
    return rf.smr(DATA | (change or {}), reference=reference, **COLUMNS | options)


def test_fay_feuer_limits_on_the_doctors(shared_data):
    standard = {"40": 14, "50": 14, "60": 12.5, "70": 10.5, "80": 6.5}
    columns = {"events": "deaths", "exposure": "pyears", "by": "smoke", "strata": "age"}
    table = rf.standardize(shared_data("doctors.csv"), standard=standard, per=100_000, **columns)
    assert table.row(0) == pytest.approx((0, 574.060440242, 460.736723344, 708.361745428), rel=1e-10)


@pytest.mark.parametrize("r", pl.read_csv(Path(__file__).parent / "poisson_test.csv").to_dicts())
def test_limits_are_exact_when_the_standard_matches_the_exposure(r):
    data = {"d": [r["a"], 0, 0, r["b"]], "t": [10, 30, 6.25, 18.75]}
    first = standardize_rates({40: 1, 50: 3}, data, versus="b", level=0.9).row(0, named=True)
    for name in ("lower", "upper", "ratio_lower", "ratio_upper"):
        assert first[name] == pytest.approx(float(r[name]), rel=1e-10)
    ratio = compute_smr({40: 1, 50: 1}, data, level=0.9).row(0, named=True)
    assert (ratio["lower"], ratio["upper"]) == pytest.approx((r["lower"], r["upper"]), rel=1e-10)


def test_limits_for_counts_that_are_not_whole():
    lower, upper = compute_exact_limits(np.array([0, 2.5]), 0.95)
    assert lower == pytest.approx([0, stats.chi2.ppf(0.025, 5) / 2])
    assert upper == pytest.approx(stats.chi2.ppf(0.975, [2, 7]) / 2)


def test_ratio_limits_cover_with_uneven_weights():
    replicate_count, time = 2000, np.array([400, 20, 50, 300])
    data = {name: np.tile(DATA[name], replicate_count) for name in ("g", "age")} | {
        "t": np.tile(time, replicate_count)
    }
    data |= {
        "run": np.arange(replicate_count).repeat(4),
        "d": np.random.default_rng(1).poisson(time * [0.2, 0.4, 0.1, 0.2], (replicate_count, 4)).ravel(),
    }
    table = standardize_rates({40: 1, 50: 1}, data, by=["g", "run"], versus="b").filter(g="a")
    assert 0.95 <= ((table["ratio_lower"] < 2) & (table["ratio_upper"] > 2)).mean() < 0.985


@pytest.mark.parametrize(
    "standard",
    [
        {40: 1, 50: 3},
        {"50": 75.0, "40.0": 25},
        {"age": [40, 50], "people": [1, 3]},
        pl.DataFrame({"Age": ["40", "50"], "note": ["x", "y"], "Weight": [1, 3]}),
        pd.DataFrame({"age": [40.0, 50.0], "population": [1, 3]}),
        pd.Series({40: 1, 50: 3}),
    ],
)
def test_forms_of_a_standard(standard):
    assert standardize_rates(standard, per=1000)["rate"].to_list() == pytest.approx([50, 157.5])


def test_several_strata_and_no_groups():
    standard = {(40, "a"): 1, (50, "a"): 1, (40, "b"): 1, (50, "b"): 1}
    assert standardize_rates(standard, strata=["age", "g"], by=None)["rate"].item() == pytest.approx(0.31 / 4)


def test_the_shipped_standards():
    assert rf.standard_population("who")["weight"].sum() == 100_035
    assert rf.standard_population("European", [0, 15, 65]).rows() == [(0, 16_000), (15, 64_500), (65, 19_500)]


@pytest.mark.parametrize("labels", [["0-64", "65+"], ["<65", "65 and over"], ["[0,65)", "[65,Inf)"]])
def test_a_shipped_standard_is_pooled_to_the_bands(labels):
    assert standardize_rates("european", {"age": labels * 2})["rate"][0] == pytest.approx(
        0.805 * 0.02 + 0.195 * 0.06
    )


def test_pooling_and_truncation_are_reported():
    with pytest.warns(rf.RatefitWarning) as caught:
        assert standardize_rates("european")["rate"][0] == pytest.approx((14 * 0.02 + 39 * 0.06) / 53)
    assert "40-49, 50+" in str(caught[0].message)
    assert "47% of the standard" in str(caught[1].message)
    with pytest.warns(rf.RatefitWarning, match="no exposure for age 60"):
        assert standardize_rates({40: 1, 50: 3, 60: 4})["rate"][0] == pytest.approx(0.05)


def test_a_group_without_a_stratum_has_no_rate():
    with pytest.warns(rf.RatefitWarning, match="g b has no exposure for age 50"):
        rates = standardize_rates({40: 1, 50: 3}, {"age": [40, 50, 40, 40]}, versus="a")["rate"]
    assert rates[0] == pytest.approx(0.05)
    assert math.isnan(rates[1])


@pytest.mark.parametrize(
    ("reference", "per"),
    [
        (RATES, 1),
        ({"age": [50, 40, 60], "rate": [100, 10, 500]}, 1000),
        ({"age": [40, 50, 50], "d": [1, 4, 6], "t": [100, 50, 50]}, 1),
        ({"age": [40, 50], "events": [1, 10], "exposure": [100, 100], "rate": [10, 100]}, 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.*which the data does not use")
def test_forms_of_a_reference(reference, per):
    table = compute_smr(reference, per=per)
    assert table["observed"].to_list() == [14, 39]
    assert table["smr"].to_list() == pytest.approx([14 / 21, 39 / 18])
    by_row = rf.expected_counts(DATA, events="d", exposure="t", strata="age", reference=reference, per=per)
    assert by_row.to_list() == pytest.approx([1, 20, 3, 15])


@pytest.mark.parametrize("above", ["", "National rates\n\n", "Details,Values\n"])
def test_a_reference_file_is_read_from_the_row_that_names_the_strata(above, tmp_path):
    (tmp_path / "rates.csv").write_text(above + "Age,Rate\n40,0.01\n50,0.1\n")
    assert compute_smr(tmp_path / "rates.csv")["smr"].to_list() == pytest.approx([14 / 21, 39 / 18])


def test_an_internal_reference_expects_what_was_observed():
    assert compute_smr("internal")["expected"].to_list() == pytest.approx([2.75 + 24, 8.25 + 18])


def test_implausible_expected_counts_are_reported():
    with pytest.warns(rf.RatefitWarning, match="per="):
        compute_smr({40: 1000, 50: 10_000})
    with pytest.warns(rf.RatefitWarning, match="No events are expected for age 40"):
        assert math.isnan(compute_smr({40: 0, 50: 0.1}, by="age")["smr"][0])


@pytest.mark.parametrize("call", [standardize_rates, compute_smr])
@pytest.mark.parametrize(
    ("values", "change", "message"),
    [
        ({40: 1}, {}, "no value for age 50"),
        ({40: 1, "40": 2, 50: 1}, {}, "more than one value for age 40"),
        ({40: 1, 50: -1}, {}, "In the .* negative in row 2"),
        ({40: 1, 50: None}, {}, "In the .* missing in row 2"),
        ({"age": [40, 50], "x": [1, 1], "y": [1, 1]}, {}, "found x, y"),
        ([1, 3], {}, "mapping"),
        (RATES, {"age": [40, None, 40, 50]}, "'age' is missing in row 2"),
        (RATES, {"d": [2, 12, -9, 30]}, "'d' is negative in row 3"),
        (RATES, {"t": [0, 1, 1, 1]}, "'t' is zero in row 1"),
    ],
)
def test_refusals(call, values, change, message):
    with pytest.raises(rf.RatefitError, match=message):
        call(values, change)


@pytest.mark.parametrize(
    ("ages", "message"), [([40, 52], "age 52"), (["40-54", "50-59"], "overlaps"), (["young", "old"], "'old'")]
)
def test_bands_that_a_shipped_standard_cannot_fit(ages, message):
    with pytest.raises(rf.RatefitError, match=message):
        standardize_rates("who", {"age": ages * 2})


def test_versus_must_be_a_level():
    with pytest.raises(rf.RatefitError, match="not a level of 'g'"):
        standardize_rates(RATES, versus="z")


def test_funnel_shows_every_group_and_names_the_outliers():
    table = compute_smr(RATES, {"g": ["none", "usual", r"$\bad{$", r"$\bad{$"], "d": [0, 20, 9, 30]})
    figure = rf.plot.funnel(table)
    (ax,) = figure.axes
    assert sum(len(points.get_offsets()) for points in ax.collections) == 3
    assert [text.get_text() for text in ax.texts] == [r"\$\bad{\$"]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.canvas.manager is None


def test_funnel_draws_on_given_axes():
    figure = Figure()
    assert rf.plot.funnel(compute_smr(RATES), ax=figure.subfigures(1, 2)[0].add_subplot()) is figure
    figure.savefig(io.BytesIO())
