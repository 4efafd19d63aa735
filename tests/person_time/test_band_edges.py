"""Bands that are given by their lower edges, against a reference or standard with other edges."""

import warnings

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import ratefit as rf
from ratefit.cli import main

COLUMNS = {"events": "y", "exposure": "t", "strata": "age"}
AGES = pl.DataFrame({"age": np.arange(100)}).with_columns(t=1e5 * (1 - (pl.col("age") / 100) ** 4))
AGES = AGES.with_columns(y=pl.col("t") * 5e-5 * (0.09 * pl.col("age")).exp())


def pool_ages(edges, upper_age=100):
    rows = AGES.filter(pl.col("age").is_between(edges[0], upper_age, closed="left"))
    lower_edges = np.array(edges)[np.searchsorted(edges, rows["age"], "right") - 1]
    return rows.group_by(age=pl.Series(lower_edges)).agg(pl.sum("y", "t")).sort("age")


def call_with_table(function, data, table, **options):
    if function is rf.standardize:
        return rf.standardize(data, **COLUMNS, standard=table["age", "t"], **options)
    return function(data, **COLUMNS, reference=table, **options)


@pytest.mark.parametrize("function", [rf.smr, rf.expected_counts, rf.standardize])
@pytest.mark.parametrize("table_step", [1, 5])
@pytest.mark.parametrize("edges", [range(40, 90, 10), [0, 15, 65], [0, 5, 15, 25, 85]])
def test_wider_bands_are_refused(function, table_step, edges):
    with pytest.raises(rf.RatefitError, match="finer bands than the data"):
        call_with_table(function, pool_ages(edges), pool_ages(range(0, 100, table_step)), last_band="closed")


@pytest.mark.parametrize("function", [rf.smr, rf.expected_counts, rf.standardize])
@pytest.mark.parametrize(("step", "last_edge"), [(5, 50), (5, 65), (5, 85), (5, 90), (10, 80), (1, 85)])
def test_an_open_last_band_is_refused(function, step, last_edge):
    with pytest.raises(rf.RatefitError, match=f"last band of age starts at {last_edge}"):
        call_with_table(function, pool_ages(range(0, last_edge + 1, step)), pool_ages(range(0, 100, step)))


@pytest.mark.parametrize("step", [1, 5])
def test_a_young_cohort_takes_a_full_reference(step):
    data, reference = pool_ages(range(20, 60, step), upper_age=60), pool_ages(range(0, 100, step))
    with pytest.warns(rf.RatefitWarning, match="taken to be empty"):
        assert call_with_table(rf.smr, data, reference)["smr"][0] == pytest.approx(1)


def test_last_band_overrides_the_exposure():
    data, reference = pool_ages(range(20, 80, 5), upper_age=80), pool_ages(range(0, 100, 5))
    with warnings.catch_warnings(action="error"):
        assert call_with_table(rf.smr, data, reference, last_band="closed")["smr"][0] == pytest.approx(1)
    with pytest.raises(rf.RatefitError, match="If that band is open"):
        call_with_table(rf.smr, data[:4], reference, last_band="open")


def test_single_years_may_have_gaps():
    with pytest.warns(rf.RatefitWarning, match="age 33, 34, 38"):
        assert call_with_table(rf.smr, AGES[[30, 31, 32, 35, 36, 37]], AGES)["smr"][0] == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:The data has no exposure")
@pytest.mark.parametrize(
    ("edges", "step"), [(range(15, 65, 5), 5), (range(0, 75, 5), 5), (range(20, 70, 10), 10)]
)
def test_even_edges_that_stop_early_need_last_band(edges, step):
    data = pool_ages(edges, upper_age=edges[-1] + step)
    with pytest.raises(rf.RatefitError, match='last_band="closed"'):
        rf.standardize(data, **COLUMNS, standard="european")
    labels = [f"{edge}-{edge + step - 1}" for edge in edges]
    for last_band, last_label in (("closed", labels[-1]), ("open", f"{edges[-1]}+")):
        labelled = data.with_columns(age=pl.Series([*labels[:-1], last_label]))
        expected = rf.standardize(labelled, **COLUMNS, standard="european")
        actual = rf.standardize(data, **COLUMNS, standard="european", last_band=last_band)
        assert actual.row(0) == pytest.approx(expected.row(0))


def test_command_takes_last_band():
    arguments = ["standardize", "-", "--events=y", "--exposure=t", "--strata=age", "--standard=who"]
    text = pool_ages(range(15, 65, 5)).write_csv()
    assert "--last-band" in CliRunner().invoke(main, arguments, input=text).stderr
    assert CliRunner().invoke(main, [*arguments, "--last-band=open"], input=text).exit_code == 0


@pytest.mark.parametrize("options", [{"strata": "sex"}, {"by": "sex"}])
def test_labels_that_differ_in_case_are_refused_unless_declared(options):
    data = pl.DataFrame({"sex": ["Female", "FEMALE", "Male"], "age": 40, "y": 1, "t": 1})
    with pytest.raises(rf.RatefitError, match="'FEMALE' and 'Female'"):
        rf.smr(data, **COLUMNS | options, reference="internal")
    declared = data.cast({"sex": pl.Enum(data["sex"])})
    assert rf.smr(declared, **COLUMNS | options, reference="internal")["observed"].sum() == 3
