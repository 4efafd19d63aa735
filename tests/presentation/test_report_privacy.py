"""The default report discloses no row's values and no identifier."""

import base64
import html
import re

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import ratefit as rf
from ratefit.cli import main
from ratefit.findings import Finding
from ratefit.postestimation.observed import Axis
from ratefit.presentation.binning import MIN_BIN_SIZE, compute_binned_rates, find_bin_starts
from ratefit.presentation.report.disclosure import DisclosurePolicy
from ratefit.presentation.report.identifiers import find_identifier_columns

MAX_AGE = 117.31


@pytest.fixture(scope="module")
def cohort():
    """20 subjects with 6 rows each. Row 1 has an extreme age, and subject 3 has no events."""
    generator, subject = np.random.default_rng(3), np.repeat(np.arange(20), 6)
    age, t = np.append(MAX_AGE, generator.uniform(30, 90, 119)), generator.uniform(1, 3, 120)
    y = generator.poisson(t * np.exp(0.02 * age + generator.normal(0, 0.4, 20)[subject])) * (subject != 3)
    labels = [f"secret{chr(97 + index)}" for index in subject]
    return pl.DataFrame({"y": y, "age": age, "t": t, "unit": labels, "arm": ["a", "b"] * 60})


def read_report(path):
    """Return the page's text, followed by the source of its images."""
    page = path.read_text("utf-8")
    images = [base64.b64decode(data).decode() for data in re.findall('base64,([^"]+)', page)]
    return html.unescape(re.sub('base64,[^"]+', "", page)) + "".join(images)


@pytest.fixture
def render_report(tmp_path, monkeypatch):
    """A function that returns a report's full text and the axes of its figures."""
    save_figure, axes = Figure.savefig, []

    def record_figure(figure, *arguments, **options):
        axes.extend(figure.axes)
        save_figure(figure, *arguments, **options)

    def render_page(result, **options):
        axes.clear()
        result.report(tmp_path / "report.html", **options)
        return read_report(tmp_path / "report.html"), list(axes)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return render_page


def list_plotted_values(axes):
    points = [line.get_xydata() for ax in axes for line in ax.lines]
    points += [collection.get_offsets() for ax in axes for collection in ax.collections]
    return np.concatenate(points).ravel()


@pytest.mark.parametrize(
    "formula", ["y ~ age + (1 | unit)", 'y ~ ns(age, 2) + factor(unit, ref="secretq")', "y ~ unit * arm"]
)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_identifiers_and_extremes_are_absent(render_report, cohort, round_trip, formula, is_loaded):
    fit = rf.fit(formula, cohort, exposure="t")
    text, axes = render_report(round_trip(fit) if is_loaded else fit)
    assert "secret" not in text and "could not be computed" not in text
    assert not np.isin(list_plotted_values(axes), cohort["age"]).any()
    assert all(ax.dataLim.x1 <= 110 for ax in axes if ax.get_xlabel() == "age")


@pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")
def test_a_posterior_omits_the_coefficients_and_priors_of_an_identifier(render_report, cohort):
    priors = {"unit[secretb]": rf.priors.normal(9, 0.01)}
    posterior = rf.bayes("y ~ arm + unit", cohort, family="poisson", priors=priors, sampler="laplace", seed=1)
    assert any("secret" in finding.message for finding in posterior.findings)
    text, _ = render_report(posterior)
    assert "secret" not in text and "19 coefficients of unit" in text and "Posterior densities" in text


def test_rows_and_identifiers_appear_only_on_request(render_report, cohort):
    fit = rf.fit("y ~ age + (1 | unit)", cohort, exposure="t")
    row_values = np.concatenate(
        [cohort["y"] / cohort["t"], fit.residuals("quantile"), fit.group_effects()["estimate"]]
    )
    row_values = row_values[row_values != 0]

    def count_disclosed(axes):
        return np.isclose(list_plotted_values(axes)[:, None], row_values, 1e-9, 0).any(axis=0).sum()

    assert count_disclosed(render_report(fit)[1]) == 0
    text, axes = render_report(fit, include_rows=True)
    assert count_disclosed(axes) == len(row_values) and "secretq" in text
    with pytest.raises(rf.RatefitError, match="include_rows must be True or False"):
        render_report(fit, include_rows="no")


def test_the_command_line_opts_in(cohort, tmp_path):
    cohort.write_csv(tmp_path / "cohort.csv")
    command, path = ["fit", str(tmp_path / "cohort.csv"), "y ~ 1 + (1 | unit)"], tmp_path / "report.html"
    for flags in ([], ["--include-rows"]):
        assert CliRunner().invoke(main, [*command, "--report", str(path), *flags]).exit_code == 0
        assert ("secret" in read_report(path)) == bool(flags)
    assert "requires --report" in CliRunner().invoke(main, [*command, "--include-rows"]).stderr


def test_a_single_row_level_cannot_be_recovered_by_subtraction(render_report):
    data = {"y": [731, *[3] * 10, *[4] * 20], "t": [987.0, *[2.0] * 30], "f": ["a", *"b" * 10, *"c" * 20]}
    text, _ = render_report(rf.fit("y ~ f", data, exposure="t"))
    cells = re.findall("<td[^>]*>([^<]*)</td>", text)
    assert "80" in cells and not {"731", "30"} & set(cells)


def test_findings_of_a_fit_give_counts(render_report, cohort):
    data = cohort.with_columns(
        y=pl.Series([900, *cohort["y"][1:]]), age=pl.Series([*cohort["age"][:-1], None])
    )
    fit = rf.fit("y ~ age + offset(t)", data, se="model")
    assert {"influential_row", "dropped_missing", "offset_not_logged"} <= {
        finding.code for finding in fit.findings
    }
    text, _ = render_report(fit)
    assert "influential row" in text and "age is missing in 1 row." in text and "its values could be" in text
    assert not re.search(r"\brow \d|losing|details may identify", text)


@pytest.mark.parametrize(
    ("code", "message", "expected"),
    [
        (
            "vanished_level",
            "No rows remain for 2 levels of ward: A: 1, B.",
            "No rows remain for 2 levels of ward.",
        ),
        (
            "influential_row",
            "Leaving out row 7 of a.csv would move x by about 1.5 standard errors. Also influential: "
            "row 1, row 2, row 3, row 4, row 5 and 2 more.",
            "The fit has 8 influential rows. Leaving out the most influential would move x by about 1.5 "
            "standard errors.",
        ),
        (
            "dropped_missing",
            "Left out 1,002 rows with missing values, losing 90 events: x is missing in 1,001 rows with 73 "
            "events; z is missing in 1 row with 17 events.",
            "Left out 1,002 rows with missing values: x is missing in 1,001 rows; z is missing in 1 row.",
        ),
    ],
)
def test_findings_saved_by_release_0_1_are_reduced_to_counts(fit, code, message, expected):
    assert DisclosurePolicy(fit.model, False).redact_finding(Finding(code, message)).message == expected


@pytest.mark.parametrize("code", ["unknown", "vanished_level", "influential_row", "offset_not_logged"])
def test_an_unrecognized_message_is_withheld(fit, code):
    message = DisclosurePolicy(fit.model, False).redact_finding(Finding(code, "secret")).message
    assert "secret" not in message and code in message


@pytest.mark.parametrize(
    ("name", "labels", "is_identifier"),
    [
        ("f", range(1, 16), True),
        ("f", ["NHS007", "NHS012", "NHS013"], True),
        ("f", [f"{index}-{3 * index}" for index in range(20)], True),
        ("PatientID", ["Ann", "Bo"], True),
        ("subject", range(2001, 2005), True),
        ("covid", ["no", "yes"], False),
        ("f", ["Q1", "Q2", "Q3"], False),
        ("f", range(1990, 2020), False),
        ("f", [0, 1, *range(5, 90, 5)], False),
        ("f", ["<1", "1-4", *(f"{age}-{age + 4}" for age in range(5, 85, 5)), "85+"], False),
    ],
)
def test_identifiers_are_distinguished_from_categories(name, labels, is_identifier):
    fit = rf.fit(f"y ~ factor({name})", {name: list(labels) * 2, "y": [1] * len(labels) + [2] * len(labels)})
    assert (name in find_identifier_columns(fit.model)) == is_identifier


@given(st.lists(st.integers(0, 8), max_size=30))
def test_merged_bins_reach_the_minimum_size_and_lose_no_rows(sizes):
    merged = np.add.reduceat(np.array(sizes, int), find_bin_starts(np.array(sizes)))
    assert (merged >= MIN_BIN_SIZE).all()
    assert merged.sum() == (sum(sizes) if sum(sizes) >= MIN_BIN_SIZE else 0)


def test_binned_rates_are_the_crude_rates_of_all_partitions(fit_model, visits, out_of_core_data):
    (actual,) = compute_binned_rates(fit_model("y ~ dose", out_of_core_data).model, Axis("dose", None))
    expected = visits.group_by("dose").agg(rate=pl.sum("y") / pl.sum("t")).sort("dose")
    assert pytest.approx(expected.to_numpy()) == np.array(actual).T


def test_a_subject_with_many_rows_is_not_a_bin():
    ages = np.array([31.7, 44.2, 52.9, 60.1, 68.4, 93.6])
    data = {"age": ages.repeat(20), "unit": np.arange(6).repeat(20), "y": np.arange(120) % 4}
    (bins,) = compute_binned_rates(rf.fit("y ~ age", data, cluster="unit").model, Axis("age", None))
    assert len(bins.x) and not np.isclose(bins.x[:, None], ages).any()
