"""Error messages and findings of the Python interface, reworded to name a command's options."""

import re
from collections.abc import Iterable

import click

from ratefit.cli import PARAMETERS_KEY
from ratefit.findings import Finding

_MODEL_COMMANDS = ("demo", "fit", "bayes", "summary", "estimate", "compare", "predict")
# Python arguments whose option has another name.
_OPTION_NAMES = {"priors": "prior", "increments": "increment", "labels": "label"}
_CALLS = {
    "fit()": "`ratefit fit`",
    "bayes()": "`ratefit bayes`",
    "compare()": "`ratefit compare`",
    "rates()": "`ratefit rates`",
    "adjusted_rates()": "`ratefit estimate adjusted-rates`",
    "contrast()": "`ratefit estimate contrast`",
    "ratio_curve()": "`ratefit estimate ratio-curve`",
    "test()": "`ratefit estimate test-terms`",
    "predict_rate()": "`ratefit predict --kind rate`",
    "plot.autocorrelation()": "Python's plot.autocorrelation()",
    "result.with_data(data)": "--data FILE",
}
_QUOTED = r"""(?:"[^"\n]*"|'[^'\n]*')"""
_TOKEN = re.compile(
    rf"""
      ^[ \t].*                                    # an indented line quotes the formula
    | (?<![\w./\\-])(?:
        {_QUOTED} | `[^`\n]*`                     # the user's own text
      | [\w.]+\((?:[^()\n]|\([^()\n]*\))*\)       # a call, whose keywords are not options
      | (?P<name>[a-z_]+)=(?P<value>{_QUOTED} | \[[^]\n]*\] | \{{[^}}\n]*\}} | -?\w+(?:[.,+-]\w+)*)?
      | ^(?P<subject>[a-z_]+)(?=\ must\ be\ (?:one\ of|a\ (?:positive|whole|finite|probability)))
    )""",
    re.VERBOSE | re.MULTILINE,
)


def rewrite_message(message: str, parameters: Iterable[click.Parameter]) -> str:
    """Replace `se="HC0"` by `--se HC0`, and so on, for those of `parameters` that are options."""
    options = {flag for parameter in parameters for flag in parameter.opts}

    def rewrite_token(match: re.Match[str]) -> str:
        if (name := match["name"] or match["subject"]) is None:
            return _CALLS.get(match[0], match[0])
        option = "--" + _OPTION_NAMES.get(name, name).replace("_", "-")
        if option not in options:
            return match[0]
        value = match["value"]
        return option if value in (None, "True") else f"{option} {_rewrite_value(value)}"

    return _TOKEN.sub(rewrite_token, message)


def rewrite_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Reword findings for the running command. A remedy may also name the options of a refit."""
    if not (findings := tuple(findings)):
        return ()
    context = click.get_current_context().find_root()
    assert isinstance(context.command, click.Group)
    parameters = list(context.meta.get(PARAMETERS_KEY, ()))
    if context.invoked_subcommand in _MODEL_COMMANDS:
        for name in ("fit", "bayes"):
            command = context.command.get_command(context, name)
            parameters += command.params if command else ()
    return tuple(
        Finding(f.code, rewrite_message(f.message, parameters), rewrite_message(f.remedy, parameters))
        for f in findings
    )


def _rewrite_value(value: str) -> str:
    """Write a Python literal as it is typed in a shell: ["a", "b"] as a,b and {"a": [1, 2]} as a=1,2."""
    if value[0] in "[{":
        return re.sub(r"""[][{}"']""", "", value).replace(", ", ",").replace(": ", "=")
    return value[1:-1] if re.fullmatch(r"""["'][\w.-]+["']""", value) else value
