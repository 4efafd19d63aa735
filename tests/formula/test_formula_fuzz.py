"""Any text gives a finite design or a RatefitError, and none is run."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_matrices import EncodedFormula

import ratefit as rf
from ratefit.model import design_layout as layout

DATA = {
    "y": [0, 1, 2, 0, 4, 1, 7, 3],
    "x": [0.5, 1, 2, 3, 5, 8, 13, 21],
    "z": [-1, 0, 0, 0, 1, 2, None, 2],
    "huge": [1e130, -1e120, 1, 2, 3, 4, 5, 6],
    "tiny": [1e-300 * i for i in range(8)],
    "one": [1] * 8,
    "a": list("pqrpqrpq"),
    "b": [True, False] * 4,
}
NUMBERS = ["0", "1", "2", "3", "4", "0.5", "-1", "20", "1e308", "1e999", "1e-320"]
TOKENS = [*DATA, *NUMBERS, *"~+-*/:^|&(),=<.`'", "%in%", "ns(", "I(", "c(", "factor(", "offset(", "ref="]
ARITHMETIC = ["log({e})", "exp({e})", "sqrt({e})", "pmax({e}, {e})", "-{e}", "({e})"]
ARITHMETIC += ["{e} " + operator + " {e}" for operator in ("+", "-", "*", "/", "^", ">", "==", "&", "|")]
RULES = {
    "e": [*DATA, "x", "x", "x", "z", "{n}", "{n}", *ARITHMETIC],
    "n": NUMBERS,
    "l": ["{n}", "c({n}, {n})", "c({n})", "c()", "seq({n}, {n}, {n})"],
    "t": [
        *DATA,
        *("0", "1", "I({e})", "factor({e})", "factor({e}, ref={n})", "offset({e})", "offset(log({e}))"),
        *("ns({e}, {n})", "bs({e}, {n})", "ns({e}, knots={l})", "bs({e}, Boundary.knots={l})", "(1 | {t})"),
        *("ns({e}, 2, Boundary.knots={l})", "poly({e}, {n})", "poly({e}, 3, raw=TRUE)", "bands({e}, {l})"),
        *("{t} " + operator + " {t}" for operator in ("+", "+", "+", "-", "*", ":", "/", "%in%", "|")),
        *("({t})", "({t} + {t})^{n}"),
    ],
    "f": ["y ~ {t}"] * 5 + ["{e} ~ {t}"],
}


class Grammar:
    def __init__(self, rng, depth=0):
        self.rng, self.depth = rng, depth

    def __getitem__(self, rule):
        choices = RULES[rule][:5] if self.depth > 5 else RULES[rule]
        return self.rng.choice(choices).format_map(Grammar(self.rng, self.depth + 1))


def can_encode(text):
    try:
        encoded = EncodedFormula(text, DATA)
    except rf.RatefitError:
        return False
    assert encoded.matrix.shape == (encoded.frame.summary.row_count, len(encoded.names)), text
    assert np.isfinite(encoded.matrix).all(), text
    assert encoded.partitions.map_reduce(
        lambda rows: np.isfinite(rows.offset).all() and (rows.y >= 0).all()
    ), text
    return True


@pytest.mark.parametrize("seed", range(2))
def test_grammatical_formulas(seed, monkeypatch):
    monkeypatch.setattr(layout, "_DENSE_VALUES", 1000 * (seed % 2))
    grammar = Grammar(random.Random(seed))
    assert 300 < sum(can_encode(grammar["f"]) for _ in range(1500)) < 1200


def test_mutated_formulas():
    rng, encoded_count = random.Random(0), 0
    for _ in range(3000):
        text = Grammar(rng)["f"]
        index = rng.randrange(len(text))
        encoded_count += can_encode(text[:index] + rng.choice(TOKENS) + text[index + rng.randrange(3) :])
    assert 30 < encoded_count < 1500


@given(st.text())
def test_any_text(text):
    assert not can_encode(f"y ~ unknown + {text} + unknown")


@pytest.mark.parametrize(
    "term",
    ["open('{}', 'w')", "I(open('{}', 'w'))", "`open('{}', 'w')`", "{{open('{}', 'w')}}", "x.dump('{}')"],
)
def test_python_is_not_run(term, tmp_path):
    assert not can_encode("y ~ " + term.format(tmp_path / "made"))
    assert not list(tmp_path.iterdir())
