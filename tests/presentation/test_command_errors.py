"""An error on the command line names options, and leaves the user's own text alone."""

import shlex

import pytest
from click.testing import CliRunner

from ratefit.cli import fit as fit_command
from ratefit.cli import main
from ratefit.cli.messages import rewrite_message


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("fit DATA y~x --level 95", "--level must be a probability"),
        ("fit DATA y~x --weights dose", "Set --weight-type to"),
        ("fit DATA y~x --correlation exchangeable", "--cluster"),
        ("fit DATA y~x --focus q", "--focus q is not"),
        ("bayes DATA y~x --chains 0", "--chains must be"),
        ("fit DATA y~f --estimate compare-levels f --adjust tukey", "--adjust tukey needs --pairs all."),
        ("estimate marginal-effects MODEL", "Attach them with --data FILE."),
    ],
)
def test_errors_name_options(fit, visits, tmp_path, words, expected):
    paths = {"DATA": tmp_path / "visits.parquet", "MODEL": tmp_path / "fit.json"}
    visits.write_parquet(paths["DATA"])
    fit.save(paths["MODEL"])
    done = CliRunner().invoke(main, [str(paths.get(word, word)) for word in shlex.split(words)])
    assert done.exit_code == 2 and expected in done.stderr and "=" not in done.stderr


@pytest.mark.parametrize(
    "message",
    [
        "There is no column 'se=1' in the data.",
        "Write factor(x, level=2), or `time=3`.",
        "Expected a column.\n  y ~ x + seed=1\n          ^",
        "It stopped with tolerance=2e-07.",
        "Cannot read data/strata=1/part.parquet.",
    ],
)
def test_other_text_is_unchanged(message):
    assert rewrite_message(message, fit_command.run_command.params) == message
