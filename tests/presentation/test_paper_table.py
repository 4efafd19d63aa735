import csv
import io
import json
import re

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import ratefit as rf
from ratefit.cli import main
from ratefit.presentation.journal import format_interval


def get_table_ratios(table, kind, variable):
    lines = table.filter(variable=variable, reference=False)
    return lines[kind, f"{kind}_lower", f"{kind}_upper"].to_numpy()


def get_result_ratios(result, prefix, **options):
    return (
        result.rate_ratios(**options).filter(pl.col("term").str.starts_with(prefix)).drop("term").to_numpy()
    )


def test_levels_have_their_totals_and_both_ratios(fit, fit_model, visits):
    table = fit.paper_table(1000, increments={"x": 5})
    assert table["level"].to_list() == ["per 5 units", "0", "1", "a", "b", "c"]
    assert table["reference"].to_list() == [False, True, False, True, False, False]
    for name in ("z", "f"):
        totals = visits.group_by(name).agg(pl.col("y", "t").sum()).sort(name)
        lines = table.filter(variable=name)
        assert_allclose(lines["events", "exposure"], totals["y", "t"])
        assert_allclose(lines["rate"], 1000 * totals["y"] / totals["t"])
        assert_allclose(lines["crude"][1:], lines["rate"][1:] / lines["rate"][0])
        assert_allclose(
            get_table_ratios(table, "crude", name), get_result_ratios(fit_model(f"y ~ {name}"), name)
        )
        assert_allclose(get_table_ratios(table, "adjusted", name), get_result_ratios(fit, name))
    assert_allclose(get_table_ratios(table, "adjusted", "x"), get_result_ratios(fit, "x", per={"x": 5}))


def test_crude_ratios_use_the_same_rows_weights_and_clusters(fit_model, visits):
    incomplete = visits.with_columns(pl.when(pl.col("noise") < 1).then("x"))
    options = {"cluster": "clinic", "weights": "dose", "weight_type": "sampling"}
    table = fit_model("y ~ x + z", incomplete, **options).paper_table()
    assert_allclose(
        get_table_ratios(table, "crude", "z"),
        get_result_ratios(fit_model("y ~ z", incomplete.drop_nulls(), **options), "z"),
    )
    assert table["events"].sum() == incomplete.drop_nulls().select(pl.col("y") * pl.col("dose")).sum().item()


@pytest.mark.parametrize("groups", ["| clinic", "+ (1 | clinic)"])
def test_crude_ratios_keep_the_groups(fit_model, groups):
    fit = fit_model(f"grouped ~ x + z {groups}")
    assert_allclose(
        get_table_ratios(fit.paper_table(), "crude", "z"),
        get_result_ratios(fit_model(f"grouped ~ z {groups}"), "z"),
    )
    assert "with the effects of clinic" in fit.paper_table(format="text")


def test_bands_and_a_chosen_reference_keep_their_order(fit_model):
    fit = fit_model("y ~ bands(x, c(-1, 1)) + factor(dose, ref=3)")
    table = fit.paper_table()
    assert table["level"].to_list() == ["<-1", "-1 to <1", "1+", "1", "2", "3", "4"]
    assert table.filter("reference")["level"].to_list() == ["<-1", "3"]
    assert_allclose(get_table_ratios(table, "adjusted", "x"), get_result_ratios(fit, "bands"))
    assert_allclose(get_table_ratios(table, "adjusted", "dose"), get_result_ratios(fit, "dose"))


def test_a_model_without_an_intercept_still_gives_ratios(fit_model):
    tables = [fit_model(formula, se="model").paper_table() for formula in ("y ~ 0 + f + x", "y ~ f + x")]
    assert_frame_equal(*tables)


def test_an_interaction_has_no_single_ratio_until_the_other_column_is_fixed(fit_model, visits):
    fit = fit_model("y ~ x * z + f", se="model")
    table = fit.paper_table()
    assert table["note"].to_list() == ["depends on z", "depends on x", "depends on x", None, None, None]
    assert table.filter(pl.col("note").is_not_null())["adjusted"].is_null().all()
    shifted = fit_model("y ~ x * z + f", visits.with_columns(pl.col("x") - 1.5), se="model")
    assert_allclose(
        get_table_ratios(fit.paper_table(at={"x": 1.5}), "adjusted", "z"), get_result_ratios(shifted, "z")
    )


@pytest.mark.parametrize("curve", ["ns(x, 3)", "x + I(x^2)"])
def test_a_curve_has_ratios_only_between_chosen_points(fit_model, curve):
    fit = fit_model(f"y ~ {curve} + z")
    assert fit.paper_table().select("crude", "adjusted", "note").row(0) == (None, None, "not a straight line")
    table = fit.paper_table(values={"x": [0, -1, 1.5]})
    for kind, model in (("adjusted", fit), ("crude", fit_model(f"y ~ {curve}"))):
        rates = model.predict_rate({"x": [0, -1, 1.5], "z": 0})["estimate"]
        assert_allclose(get_table_ratios(table, kind, "x")[:, 0], rates[1:] / rates[0])


def test_a_linear_model_gives_differences_in_the_same_unit(fit_model):
    fit = fit_model("y ~ x + z", family="linear")
    expected = 100 * fit.table()["estimate", "lower", "upper"].to_numpy()[2:]
    assert_allclose(get_table_ratios(fit.paper_table(100), "adjusted", "z"), expected)
    assert "0 (reference)" in fit.paper_table(format="text")


def test_a_posterior_gives_its_own_intervals(posterior_result):
    table = posterior_result.paper_table(terms="z")
    assert_allclose(get_table_ratios(table, "adjusted", "z"), get_result_ratios(posterior_result, "z"))
    assert_allclose(
        get_table_ratios(table, "crude", "z"), get_result_ratios(posterior_result.with_terms("z"), "z")
    )


def test_a_level_without_events_is_not_estimable(fit_model, visits):
    fit = fit_model("y ~ f + x", visits.with_columns(pl.col("y") * (pl.col("f") != "c")))
    assert re.search(r" c +0 .* not estimable +not estimable", fit.paper_table(format="text"))


def test_rows_may_be_out_of_core_but_are_required(fit, fit_model, out_of_core_data, round_trip):
    assert_frame_equal(fit_model(fit.formula, out_of_core_data).paper_table(), fit.paper_table())
    with pytest.raises(rf.RatefitError, match="with_data"):
        round_trip(fit).paper_table()


def test_labels_stay_text_in_every_format(special_character_fit):
    rendered = {
        name: special_character_fit.paper_table(format=name) for name in ("html", "latex", "csv", "markdown")
    }
    assert "<script" not in rendered["html"] and "<b>" not in rendered["html"]
    assert "&lt;script&gt;" in rendered["html"]
    assert r"a\&b\_\%\#\{\textbackslash{}input\}" in rendered["latex"]
    assert not re.search(r"(?<!\\)[$<]", rendered["latex"] + rendered["markdown"])
    assert "'=1+1" in [row[1] for row in csv.reader(io.StringIO(rendered["csv"]))]
    assert all(text.count("1.00 (reference)") == 2 for text in rendered.values())


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ((1.4249, 1.1, 1.83), "1.42 (1.10 to 1.83)"),
        ((1.0199, 1.0102, 1.0297), "1.020 (1.010 to 1.030)"),
        ((0.3, 0.0004, 250.2), "0.30 (0.0004 to 250)"),
        ((2, 0, np.inf), "2.00 (0.00 to inf)"),
    ],
)
def test_intervals_show_the_digits_that_matter(limits, expected):
    assert format_interval(*limits) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"increments": {"f": 2}}, "numeric terms"),
        ({"values": {"x": [1, 2]}}, "spline"),
        ({"terms": "xx"}, "Did you mean 'x'"),
        ({"at": {"q": 1}}, "does not depend"),
        ({"format": "word"}, "must be one of"),
    ],
)
def test_invalid_arguments_are_rejected(fit, options, message):
    with pytest.raises(rf.RatefitError, match=message):
        fit.paper_table(**options)


def test_the_command_line_prints_it(fit, visits, tmp_path):
    visits.write_csv(tmp_path / "visits.csv")
    command = ["fit", str(tmp_path / "visits.csv"), fit.formula, "--exposure", "t", "--per", "100"]
    stdout = CliRunner().invoke(main, [*command, "--paper", "--format", "latex"]).stdout
    assert stdout.strip() == fit.paper_table(100, format="latex")
    document = json.loads(CliRunner().invoke(main, [*command, "--paper", "--format", "json"]).stdout)
    assert_frame_equal(pl.DataFrame(document["table"]), fit.paper_table(100), check_dtypes=False)
    assert CliRunner().invoke(main, [*command, "--paper", "--ratios"]).exit_code == 2


@pytest.mark.parametrize("formula", ["y ~ s | c", "y ~ s + gappy"])
def test_rows_that_the_totals_lack_are_in_a_footnote(formula):
    data = {"y": [0, 0, 3, 5, 2, 7, 1, 4], "s": [0, 1] * 4, "c": [0, 0, 1, 1, 2, 2, 3, 3]}
    fit = rf.fit(formula, data | {"gappy": [None, None, 1, 2, 3, 1, 2, 5]})
    assert "Left out 2 rows" in fit.paper_table(format="text")


@pytest.mark.parametrize(
    ("modifier", "at", "condition"),
    [
        ("f", {"f": "b"}, pl.col("f") == "b"),
        ("bands(x, c(0))", {"x": 1}, pl.col("x") >= 0),
        ("factor(dose)", {"dose": 2}, pl.col("dose") == 2),
    ],
)
def test_at_gives_the_totals_and_crude_ratios_of_the_subgroup(fit_model, visits, modifier, at, condition):
    actual = fit_model(f"y ~ z * {modifier} + noise", se="HC0").paper_table(at=at, terms="z")
    expected = fit_model("y ~ z", visits.filter(condition), se="HC0").paper_table()
    columns = ["events", "exposure", "rate", "crude", "crude_lower", "crude_upper"]
    assert_frame_equal(actual[columns], expected[columns])


def test_totals_include_absorbed_groups_without_events(fit_model, visits):
    data = visits.with_columns(y=pl.col("y") * (pl.col("clinic") > 3))
    fit = fit_model("y ~ z * f | clinic", data)
    expected = data.filter(f="b").group_by("z").agg(pl.sum("t")).sort("z")["t"]
    assert fit.paper_table(at={"f": "b"}, terms="z")["exposure"].to_list() == pytest.approx(
        expected.to_list()
    )
    assert fit.paper_table(terms="f")["exposure"].sum() == pytest.approx(data["t"].sum())
    assert "include their exposure" in " ".join(fit.paper_table(format="text").split())


def test_subgroups_and_marginal_effects_are_the_same_out_of_core(fit_model, out_of_core_data):
    actual, expected = (fit_model("y ~ z * f + z * x", *data, se="HC0") for data in ([out_of_core_data], []))
    assert_frame_equal(actual.compare_levels("z", by="f"), expected.compare_levels("z", by="f"))
    assert_frame_equal(actual.estimate_marginal_effects(), expected.estimate_marginal_effects())
    options = {"at": {"f": "c", "x": 0}, "terms": "z"}
    assert_frame_equal(actual.paper_table(**options), expected.paper_table(**options))
