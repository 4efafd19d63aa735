"""Linear hypotheses about coefficients, from text such as "a = 2 * b" to a matrix of restrictions."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError, suggest_name
from ratefit.formula.arithmetic import evaluate_expression, list_columns
from ratefit.formula.syntax import parse_expression
from ratefit.results.joint_test import RANK_TOLERANCE

_EXAMPLE = 'Write an equation of coefficients, as in "a = b", "a + b = 0" or "a = log(2)".'
_PLACEHOLDER = "\0"  # prefixes a coefficient's index, and is refused in a hypothesis
_UNKNOWN_NAME = re.compile(r"(?<![\w.\0])[^\W\d][\w.]*(?:\[[^\]]*\]|(?![\w.(]))")


def parse_hypotheses(names: Sequence[str], hypotheses: str | Sequence[str]) -> tuple[Array, Array]:
    """Return R, of shape (count, len(names)) and full row rank, and r, such that they say R b = r."""
    texts = (
        [hypotheses] if isinstance(hypotheses, str) or not isinstance(hypotheses, Sequence) else hypotheses
    )
    if not texts or not all(isinstance(text, str) and _PLACEHOLDER not in text for text in texts):
        raise RatefitError(f"A hypothesis is text, or a list of texts, not {hypotheses!r}. {_EXAMPLE}")
    kept = np.empty((0, len(names) + 1))
    for text in texts:
        for row in _parse_equations(names, text):
            stacked = np.vstack([kept, row / (np.abs(row[:-1]).max(initial=0) or 1)])
            if np.linalg.matrix_rank(stacked[:, :-1], RANK_TOLERANCE) > len(kept):
                kept = stacked
            elif np.linalg.matrix_rank(stacked, RANK_TOLERANCE) > len(kept):
                raise RatefitError(f"The hypothesis {text!r} contradicts itself or an earlier one.")
    if not len(kept):
        raise RatefitError(f"The hypothesis {texts[0]!r} restricts no coefficient. {_EXAMPLE}")
    return kept[:, :-1], -kept[:, -1]


def _parse_equations(names: Sequence[str], text: str) -> list[Array]:
    """Return the coefficients and then the constant of each equation's left side less its right."""
    # Names may hold any character, so they are matched whole, the longest first, before parsing.
    indexes = {name: index for index, name in enumerate(names)}
    alternatives = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    substituted = re.sub(
        rf"(?<![\w.])`?({alternatives})`?(?![\w.\[(])",
        lambda match: f"`{_PLACEHOLDER}{indexes[match[1]]}`",
        text,
    )
    if unknown := _UNKNOWN_NAME.search(substituted):
        raise RatefitError(
            f"The model has no coefficient {unknown[0]!r}; a reference level has none. "
            f"{suggest_name(unknown[0], names)}"
        )
    sides = re.split("==?", substituted)
    if len(sides) < 2 or re.search("[<>!]", substituted):
        raise RatefitError(f"The hypothesis {text!r} is not an equation. {_EXAMPLE}")
    return [
        left - right for left, right in pairwise(_linearize_side(len(names), side, text) for side in sides)
    ]


def _linearize_side(coefficient_count: int, side: str, text: str) -> Array:
    """Evaluate the expression at 0 and at unit vectors, and check at two other points that it is linear."""
    try:
        node = parse_expression(side)
        used = list_columns(node)
        indexes = [int(name.removeprefix(_PLACEHOLDER)) for name in used]
    except ValueError:  # the message of a syntax error would quote the placeholders
        raise RatefitError(f"The hypothesis {text!r} cannot be parsed. {_EXAMPLE}") from None
    probe = np.random.default_rng(0).uniform(2, 3, (len(used), 1)) * [1, -1]
    points = np.hstack([np.zeros((len(used), 1)), np.eye(len(used)), probe])
    values = evaluate_expression(node, dict(zip(used, points, strict=True))) + np.zeros(points.shape[1])
    if not np.isfinite(values).all() or not np.allclose(
        (values[1:-2] - values[0]) @ probe, values[-2:] - values[0], rtol=1e-9, atol=0
    ):
        raise RatefitError(f"The hypothesis {text!r} is not linear in the coefficients. {_EXAMPLE}")
    row = np.zeros(coefficient_count + 1)
    row[indexes], row[-1] = values[1:-2] - values[0], values[0]
    return row
