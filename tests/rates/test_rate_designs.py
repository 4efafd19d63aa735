"""Clusters, weights and survey designs in `rates`."""

from pathlib import Path

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import ratefit as rf
from ratefit.cli import main
from ratefit.data import sources

pytestmark = pytest.mark.filterwarnings("ignore:.*(over twice as wide|have one sampling unit)")

SURVEY_PATH = Path(__file__).parent / "survey.csv"
SURVEY = pl.read_csv(SURVEY_PATH)
DESIGNS = {
    "clustered": {"strata": "stratum", "cluster": "unit"},
    "subpopulation": {"strata": "stratum", "cluster": "unit", "subpopulation": "adult"},
    "stratified": {"strata": "stratum"},
    "unstratified": {"cluster": "stratum:unit", "se": "survey"},
}
LIMITS = ["rate", "lower", "upper"]


def tabulate_rates(data, by="g", **options):
    return rf.rates(data, events="y", exposure="t", by=by, **options)


@pytest.mark.parametrize("design", DESIGNS)
def test_survey_rates_equal_those_of_r(design):
    expected = pl.read_csv(SURVEY_PATH.with_name("survey_answers.csv")).filter(design=design).drop("design")
    actual = tabulate_rates(SURVEY, weights="w", **DESIGNS[design])
    assert_frame_equal(actual.select(expected.columns), expected, rel_tol=1e-7)


@pytest.mark.parametrize("options", [*DESIGNS.values(), {"cluster": "stratum:unit"}, {}])
@pytest.mark.parametrize("source_kind", ["spooled", "dask"])
def test_partitions_give_the_same_limits(options, source_kind, monkeypatch):
    expected = tabulate_rates(SURVEY, weights="w", **options)
    monkeypatch.setattr(sources, "PART_ROWS", 20)
    monkeypatch.setattr(sources, "LOADED_ROWS", 10)
    data = SURVEY.lazy() if source_kind == "spooled" else dd.from_pandas(SURVEY.to_pandas(), 3)
    assert_frame_equal(tabulate_rates(data, weights="w", **options), expected, rel_tol=1e-10)


def test_survey_cells_without_events_or_with_one_unit():
    data = {"y": [0, 0, 0, 4], "t": [1, 2, 2, 1], "w": 30, "g": list("aaab")}
    with pytest.warns(rf.RatefitWarning, match="under 6 sampling units"):
        table = tabulate_rates(data, weights="w", se="survey")
    assert table[LIMITS].rows() == [pytest.approx((0, 0, -np.log(0.025) / 5)), (4, None, None)]


@pytest.mark.parametrize("options", [{}, {"se": "model"}, {"cluster": "stratum:unit"}])
def test_frequency_weights_equal_the_expanded_rows(options):
    data = SURVEY.with_columns(copies=(pl.col("w") // 40).cast(int) + 1)
    expanded = data[np.repeat(np.arange(data.height), data["copies"])]
    actual = tabulate_rates(data, weights="copies", weight_type="frequency", **options)
    assert_frame_equal(actual, tabulate_rates(expanded, **options), rel_tol=1e-10)


def test_rates_with_precision_weights_equal_the_counts():
    data = SURVEY.with_columns(y=pl.col("y") / pl.col("t"), w="t", t=1)
    actual = tabulate_rates(data, weights="w", weight_type="precision")
    assert_allclose(actual[LIMITS], tabulate_rates(SURVEY)[LIMITS])


@pytest.mark.parametrize("options", [{}, {"se": "model"}, {"cluster": "stratum:unit"}])
def test_sampling_weights_have_no_scale(options):
    expected = tabulate_rates(SURVEY, weights="w", **options)[LIMITS]
    assert_allclose(
        tabulate_rates(SURVEY.with_columns(pl.col("w") / 977), weights="w", **options)[LIMITS], expected
    )
    constant = tabulate_rates(SURVEY.with_columns(w=500), weights="w", weight_type="sampling", **options)
    assert_allclose(constant[LIMITS], tabulate_rates(SURVEY, **options)[LIMITS])


def test_clusters_equal_their_totals():
    totals = SURVEY.group_by("g", "stratum", "unit").agg(pl.sum("y", "t"))
    assert_allclose(tabulate_rates(SURVEY, cluster="stratum:unit")[LIMITS], tabulate_rates(totals)[LIMITS])


def test_few_clusters_are_reported():
    with pytest.warns(rf.RatefitWarning, match="2 of 2 cells have under 6 clusters of 'unit'"):
        tabulate_rates(SURVEY, cluster="unit")
    with pytest.warns(rf.RatefitWarning, match="A cell in one cluster"):
        actual = tabulate_rates(SURVEY, cluster="g")
    assert_frame_equal(actual, tabulate_rates(SURVEY))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "unit"}, "weight_type="),
        ({"weights": "w", "weight_type": "frequency"}, "not whole numbers"),
        ({"weight_type": "sampling"}, "needs weights="),
        ({"strata": "stratum", "se": "model"}, "would ignore strata"),
        ({"cluster": "unit", "se": "model"}, "would ignore cluster"),
        ({"cluster": ["unit", "stratum"]}, "one column"),
        ({"cluster": "site"}, "letter case"),
        ({"subpopulation": "unit"}, "not 0 or 1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(rf.RatefitError, match=message):
        tabulate_rates(SURVEY.with_columns(site=pl.Series(["A", "a", "b"] * 80)), **options)


def test_command_takes_the_design():
    options = DESIGNS["subpopulation"] | {"weights": "w", "weight_type": "sampling", "se": "survey"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    arguments = ["rates", str(SURVEY_PATH), "--events=y", "--exposure=t", "--by=g", "--format=csv", *flags]
    actual = pl.read_csv(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout_bytes)
    assert_frame_equal(actual, tabulate_rates(SURVEY, **options), rel_tol=1e-12)
