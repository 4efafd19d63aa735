"""The arguments that state a weight type or a sampling design."""

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import ratefit as rf
from ratefit.cli import main


@pytest.fixture
def table():
    rng = np.random.default_rng(1)
    columns = {"y": rng.poisson(2, 200), "x": rng.normal(size=200), "w": rng.integers(1, 5, 200)}
    return pl.DataFrame(columns | {name: rng.integers(0, 4, 200) for name in "ab"})


def test_cluster_interaction_equals_combined_column(table):
    expected = rf.fit("y ~ x", table.with_columns(ab=10 * pl.col("a") + pl.col("b")), cluster="ab")
    for actual in (rf.fit("y ~ x", table, cluster="a:b"), rf.fit("y ~ x", table).with_se(cluster="a:b")):
        assert actual.se == pytest.approx(expected.se)


def test_subpopulation_selects_rows(table):
    table = table.with_columns(member=pl.col("a") > 0)
    actual = rf.fit("y ~ x", table, subpopulation="member", se="HC0")
    assert actual.se == pytest.approx(rf.fit("y ~ x", table.filter("member"), se="HC0").se)


@pytest.mark.parametrize("command", ["fit", "bayes"])
def test_weight_type_option_is_saved(table, tmp_path, command):
    table.write_csv(data_path := tmp_path / "data.csv")
    options = ["--weights", "w", "--weight-type", "frequency", "--save", str(tmp_path / "result.json")]
    result = CliRunner().invoke(main, [command, str(data_path), "y ~ x", *options])
    assert result.exit_code == 0, result.output
    assert rf.load(tmp_path / "result.json").with_data(table).model.spec.weight_type == "frequency"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_type": "frequency"}, "needs weights="),
        ({"weights": "w", "weight_type": "analytic"}, "weight_type"),
        ({"weights": "x2", "weight_type": "frequency"}, "not whole numbers"),
        ({"strata": "a", "se": "HC0"}, "would ignore strata"),
        ({"strata": "a", "weights": "w", "weight_type": "precision"}, 'takes weight_type="sampling"'),
        ({"strata": "a", "cluster": ["b", "w"]}, "primary sampling unit"),
    ],
)
def test_inconsistent_arguments_are_refused(table, options, message):
    with pytest.raises(rf.RatefitError, match=message):
        rf.fit("y ~ x", table.with_columns(x2=pl.col("x") ** 2), **options)
