"""Parsing of --prior NAME=ratio(0.5, 3, 0.9). The text is never evaluated as Python."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from ratefit import priors
from ratefit.errors import RatefitError, suggest_name
from ratefit.formula.arithmetic import evaluate_boolean, evaluate_constant, evaluate_constants
from ratefit.formula.syntax import Node, parse_expression

_CONSTRUCTORS: dict[str, Callable[..., priors.Prior]] = {
    constructor.__name__: constructor
    for constructor in (
        priors.ratio,
        priors.rate,
        priors.normal,
        priors.student_t,
        priors.mvnormal,
        priors.exponential,
        priors.beta,
        priors.lkj,
    )
}
# The last "=" that a prior's name follows, since a coefficient's own name may hold one.
_ASSIGNMENT = re.compile(rf"=\s*(?:{'|'.join(_CONSTRUCTORS)})\s*\(")
_EXAMPLE = 'as in --prior "smoke=ratio(0.5, 3, 0.9)"'


def read_priors(texts: Iterable[str]) -> dict[str | tuple[str, ...], priors.Prior]:
    parsed: dict[str | tuple[str, ...], priors.Prior] = {}
    for text in texts:
        separator_index = max((match.start() for match in _ASSIGNMENT.finditer(text)), default=text.find("="))
        names = tuple(name.strip() for name in text[:separator_index].split(" + "))
        if separator_index < 0 or not all(names):
            raise RatefitError(f"A prior is a name, =, and a distribution, {_EXAMPLE}.")
        if (key := names if len(names) > 1 else names[0]) in parsed:
            raise RatefitError(f"{key!r} is given two priors. Keep one.")
        parsed[key] = _parse_prior(parse_expression(text[separator_index + 1 :]))
    return parsed


def _parse_prior(node: Node) -> priors.Prior:
    if node.kind != "call":
        raise node.make_error(f"A distribution is needed here, {_EXAMPLE}.")
    if node.value not in _CONSTRUCTORS:
        raise node.make_error(f"There is no prior {node.value}(). {suggest_name(node.value, _CONSTRUCTORS)}")
    parameters = inspect.signature(_CONSTRUCTORS[node.value]).parameters
    required = sum(parameter.default is parameter.empty for parameter in parameters.values())
    arguments = node.match_arguments(tuple(parameters), required)
    return _CONSTRUCTORS[node.value](
        **{name: _parse_argument(node.value, name, value) for name, value in arguments.items()}
    )


def _parse_argument(constructor: str, name: str, node: Node) -> Any:
    if name == "centered":
        return evaluate_boolean(node)
    if name == "cov":
        return [evaluate_constants(row) for row in (node.children if node.is_call("c") else (node,))]
    return evaluate_constants(node) if constructor == "mvnormal" else evaluate_constant(node)
