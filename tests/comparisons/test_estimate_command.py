"""`ratefit estimate` and `--estimate` give what the methods give."""

import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import ratefit as rf
from ratefit.cli import main

DATA = str(Path(__file__).with_name("comparisons.csv"))
FORMULA = "y ~ z * g + ns(x, 2) + f"
CALLS = {
    "rate-ratios": lambda fit: fit.rate_ratios(),
    "ratio-curve x --values 1,2 --reference 1.5": lambda fit: fit.ratio_curve("x", [1.0, 2.0], 1.5),
    "ratio-curve z --at g=v": lambda fit: fit.ratio_curve("z", at={"g": "v"}),
    "adjusted-rates g z=1 --per 100": lambda fit: fit.adjusted_rates({"g": None, "z": [1]}, 100),
    "contrast --set z=1 --set g=v --against z=0": lambda fit: fit.contrast({"z": 1, "g": "v"}, {"z": 0}),
    "compare-levels z --by g": lambda fit: fit.compare_levels("z", "g"),
    "compare-levels f --pairs all --adjust holm": lambda fit: fit.compare_levels("f", None, "all", "holm"),
    "additive-interaction z g=v,u": lambda fit: fit.estimate_additive_interaction("z", {"g": ["v", "u"]}),
    "marginal-effects x": lambda fit: fit.estimate_marginal_effects("x"),
    "test-terms": lambda fit: fit.test_terms(),
    "test-terms z z:g": lambda fit: fit.test(["z", "z:g"]),
    "test-linearity x": lambda fit: fit.test_linearity("x"),
    "test-hypothesis 'f[b] = f[c]'": lambda fit: fit.test_hypothesis("f[b] = f[c]"),
    "test-trend f --scores a=0,b=1,d=5": lambda fit: fit.test_trend("f", {"a": 0, "b": 1, "d": 5}),
}


@pytest.fixture(scope="module")
def fit():
    return rf.fit(FORMULA, DATA, exposure="t")


@pytest.fixture(scope="module")
def model_path(fit, tmp_path_factory):
    fit.save(path := tmp_path_factory.mktemp("estimate") / "model.json")
    return str(path)


def run_command(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.mark.parametrize("words", CALLS)
def test_fresh_and_saved_fits_give_the_table_of_the_method(fit, model_path, words):
    expected, (name, *options) = rf.render(CALLS[words](fit), "markdown"), shlex.split(words)
    fresh = run_command(
        "fit", DATA, FORMULA, "--exposure", "t", "--format", "markdown", "--estimate", name, *options
    )
    saved = run_command("estimate", name, model_path, *options, "--data", DATA, "--format", "markdown")
    assert fresh.stdout.strip() == saved.stdout.strip() == expected


def test_outputs_are_written_and_never_replace_an_input(model_path, tmp_path):
    table, plot = tmp_path / "table.csv", tmp_path / "forest.svg"
    done = run_command(
        "estimate", "compare-levels", model_path, "z", "--by", "g", "--output", table, "--plot", plot
    )
    assert done.exit_code == 0 and table.read_text().startswith("g,level,") and plot.stat().st_size
    for command in (
        ["estimate", "test-terms", model_path, "--data", table],
        ["fit", table, "p ~ 1", "--estimate", "test-terms"],
    ):
        assert "input" in run_command(*command, "--output", table).stderr
    assert table.read_text().startswith("g,level,")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--estimate"], "takes one of"),
        (["--estimate=test-terms"], "with a space"),
        (["--estimate", "compare-levels"], "Missing argument"),
        (["--estimate", "contrast", "--set", "z"], "expected COLUMN=VALUE"),
        (["--estimate", "test-terms", "--output", "table.doc"], "must end in .docx"),
        (["--paper", "--estimate", "test-terms"], "excludes"),
    ],
)
def test_a_bad_estimand_is_refused_before_the_data_are_read(arguments, message):
    done = run_command("fit", "absent.csv", FORMULA, *arguments)
    assert done.exit_code == 2 and message in done.stderr
