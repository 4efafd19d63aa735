"""Names, refusals and limits."""

import numpy as np
import polars as pl
import pytest
from model_matrices import EncodedFormula
from numpy.testing import assert_allclose, assert_array_equal

import ratefit as rf
from ratefit.data.columns import to_factor
from ratefit.formula.chunk import combine_factors
from ratefit.formula.terms import read_formula

DATA = {
    "y": [0, 1, 2, 3, 4, 5],
    "t": [1.0, 2, 3, 4, 5, 6],
    "bmi": [20, 25, 27, 30, 35, 22.5],
    "age": [40, 50, 60, 70, 80, 65],
    "year": [60.0, 65, 70, 60, 65, 70],
    "type": list("ABCABC"),
    "group": ["10-14", "5-9", "<5", "15+", "5-9", "<5"],
    "mixed": ["b", "A", "C", "b", "A", "C"],
    "dose (mg)": [0, 0, 0, 0, 0, 9],
    "age-group": list("aabbcc"),
    "âge.année": [1, 2, 3, 5, 8, 13],
}


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("bmi + type", ["bmi", "type[B]", "type[C]"]),
        ("factor(year)", ["year[65]", "year[70]"]),
        ("factor(year, ref=65)", ["year[60]", "year[70]"]),
        ("factor(type, ref='B')", ["type[A]", "type[C]"]),
        ("factor(age >= 65)", ["factor(age >= 65)[1]"]),
        ("ns(bmi, 2)", ["ns(bmi, 2)[1]", "ns(bmi, 2)[2]"]),
        ("bmi*type - type", ["bmi", "bmi:type[B]", "bmi:type[C]"]),
        ("I(bmi ** 2) + I( bmi^2 ) + log(age)", ["I(bmi ** 2)", "log(age)"]),
        ("group", ["group[5-9]", "group[10-14]", "group[15+]"]),
        ("mixed", ["mixed[b]", "mixed[C]"]),
        ("`dose (mg)` + âge.année", ["dose (mg)", "âge.année"]),
        ("bands(bmi, c(30, 25))", ["bands(bmi, c(30, 25))[25 to <30]", "bands(bmi, c(30, 25))[30+]"]),
        ("bands(bmi, 2, ref='26+')", ["bands(bmi, 2, ref='26+')[<26]"]),
        ("bands(bmi, c(25.000001))", ["bands(bmi, c(25.000001))[25.000001+]"]),
        ("\n bmi +\n\t offset(log(t)) + (1 | type)", ["bmi"]),
    ],
)
def test_names(terms, names):
    assert EncodedFormula("y ~ " + terms, DATA).names == ["Intercept", *names]


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I(age >= 50 & age < 70)", [0, 1, 1, 0, 0, 1]),
        ("I(age < 50 | age > 60 & bmi > 30)", [1, 0, 0, 0, 1, 0]),
        ("pmax(age - 65, 0)", [0, 0, 0, 5, 15, 0]),
        ("bands(age, c(65))", [0, 0, 0, 1, 1, 1]),
        ("bands(t/10, seq(0.1, 0.3, 0.1))", [0, 0, 1, 1, 1, 1]),
    ],
)
def test_last_column(term, values):
    assert_array_equal(EncodedFormula("y ~ " + term, DATA).matrix[:, -1], values)


@pytest.mark.parametrize("offset", ["offset(log(t/10))", "offset(log(t)) + offset(-log(10 + 0*t))"])
def test_offsets(offset):
    encoded = EncodedFormula("y ~ bmi + " + offset, DATA)
    assert_allclose(encoded.partitions.map_reduce(lambda rows: rows.offset), np.log(DATA["t"]) - np.log(10))


def test_groupings():
    assert [g.name for g in read_formula("y ~ x | unit + a:b").absorbed] == ["unit", "a:b"]
    assert [g.name for g in read_formula("y ~ x + (1 | a/b)").random] == ["a", "a:b"]


def test_combined_labels_are_unique():
    left, right = ["a:", "a", "a\\", "a:b"], ["b", ":b", ":b", ""]
    combined = combine_factors(
        [to_factor(pl.Series(left)), to_factor(pl.Series([label + "c" for label in right]))]
    )
    assert combined.levels.n_unique() == 4


# » marks the expected error position.
@pytest.mark.parametrize(
    ("marked", "expected_message"),
    [
        ("y ~ bmi + »", "a name, a number"),
        ("y ~ bmi + »* age", "a name, a number"),
        ("y ~ log(bmi»", "closing bracket"),
        ("y ~ bmi»)", "operator"),
        ("y ~ body »mass", "backticks"),
        ("y ~ »`body mass", "never closed"),
        ("y ~ »30day", "backticks"),
        ("y ~ " + "bmi + " * 30 + "»? + age", "Invalid token"),
        ("y ~\n\tbmi »; age", "Invalid token"),
        ("»y + bmi", "one ~"),
        ("»y/t ~ bmi", "exposure="),
        ("»y | t ~ bmi", "exposure="),
        ("»Surv(t, y) ~ bmi", "exposure="),
        ("»y ~ bmi + y", "both sides"),
        ("y ~ ».", "Name the columns"),
        ("y ~ »0", "nothing to estimate"),
        ("y ~ »age^2", "I(age^2)"),
        ("y ~ age/»10", "I()"),
        ("y ~ »age > 65", "I()"),
        ("y ~ I(»18 < age < 65)", "&"),
        ("y ~ age-»group", "hyphen"),
        ("y ~ -»age + bmi", "not among"),
        ("y ~ I(type == »'B')", "0/1 column"),
        ("y ~ »sqr(bmi)", "Did you mean 'sqrt'?"),
        ("y ~ »np.log(bmi)", "Did you mean 'log'?"),
        ("y ~ »C(type)", "factor(x)"),
        ("y ~ »cut(age, 4)", "bands(x, 4)"),
        ("y ~ »rcs(age, 4)", "ns(x, 4)"),
        ("y ~ splines:»:ns(age, 4)", "package"),
        ("y ~ age»#type", "a:b"),
        ("y ~ bands(bmi, »[25, 30])", "c(1, 2)"),
        ("y ~ bands(bmi, »24.7)", "c(25)"),
        ("y ~ bands(bmi, »seq(0, 1e308, 1e-308))", "steps"),
        ("y ~ factor(type, ref=»“B”)", "plain text"),
        ("y ~ factor(type, levels=»3)", "takes x, ref"),
        ("y ~ log(»ns(bmi, 2))", "inside another function"),
        ("y ~ bmi:»offset(t)", "only be added"),
        ("y ~ (»0 | type)", "no random effect"),
        ("y ~ (1 | type | »age)", "one |"),
        ("y ~ »bmi || type", "brackets"),
        ("y ~ (»s(bmi) | type)", "cannot be"),
        ("y ~ ar1(»age:type)", "ar1(time | group)"),
        ("y ~ bmi | »type^year", "a:b"),
    ],
)
def test_errors_mark_their_position(marked, expected_message):
    with pytest.raises(rf.RatefitError) as error:
        read_formula(marked.replace("»", ""))
    message, excerpt, pointer = str(error.value).split("\n")
    assert expected_message in message
    assert excerpt[pointer.index("^") :] == marked.partition("»")[2]


@pytest.mark.parametrize(
    ("terms", "expected_message"),
    [
        ("BMI", "Did you mean 'bmi'?"),
        ("ns(bim, 2)", "Did you mean 'bmi'?"),
        ("bmi | typ", "Did you mean 'type'?"),
        ("factor(group, ref='5 - 9')", "Did you mean '5-9'?"),
        ("log(`dose (mg)`)", "rows 1, 2, 3, 4, 5"),
        ("log(type)", "must hold numbers"),
        ("exp(age * 5)", "too large"),
        ("poly(exp(age), 20, raw=TRUE)", "too large"),
        ("poly(exp(age * 4), 2)", "too large"),
        ("exp(age * 4):exp(age * 3):exp(age * 2)", "too large"),
        ("poly(year, 3)", "too few distinct values"),
        ("ns(`dose (mg)`, 3)", "too few distinct values"),
        ("ns(age, knots=90)", "between 40 and 80"),
        ("bands(`dose (mg)`, 4)", "Give the breaks"),
        ("bands(age, c(10))", "single level"),
        ("type + factor(type)", "Two coefficients"),
    ],
)
def test_refusals_that_need_the_data(terms, expected_message):
    with pytest.raises(rf.RatefitError) as error:
        EncodedFormula("y ~ " + terms, DATA)
    assert expected_message in str(error.value)


def test_an_unseen_level_is_refused():
    with pytest.raises(rf.RatefitError, match="level 'D', which no fitted row has"):
        EncodedFormula("y ~ type", DATA).encode_rows({"type": ["A", "D"]})


def build_sum(count):
    return " + ".join(f"x{i}" for i in range(count))


LIMITS = {
    "length": ("x + " * 20_000 + "x", "50,000"),
    "brackets": ("(" * 5000 + "x" + ")" * 5000, "nested"),
    "calls": ("log(" * 5000 + "x" + ")" * 5000, "nested"),
    "signs": ("-" * 5000 + "x", "nested"),
    "powers": ("I(x" + "^x" * 5000 + ")", "nested"),
    "digits": ("1" * 49_000 + "x", "Invalid token"),
    "sum": (build_sum(5001), "5,000 terms"),
    "product": (build_sum(60).replace("+", "*"), "5,000 terms"),
    "power": (f"({build_sum(1000)})^50", "5,000 terms"),
    "repeats": (" + ".join([f"({build_sum(12)})^12"] * 600), "5,000 terms"),
    "spline": ("ns(x, 1e9)", "1 to 200"),
    "degree": ("poly(x, 1000)", "1 to 20"),
    "bands": ("bands(x, 100000)", "2 to 200"),
    "groupings": (f"x | {build_sum(21)}", "1 to 20 groupings"),
    "levels": ("factor(id)", "limit is 5,000"),
    "columns": ("bands(x, 200):bands(id, 200):ns(x, 200)", "limit is 5,000"),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_input_past_a_limit_is_refused(limit):
    terms, expected_message = LIMITS[limit]
    values = np.arange(20_000)
    with pytest.raises(rf.RatefitError, match=expected_message):
        EncodedFormula("y ~ " + terms, {"y": values, "x": values, "id": values})


def test_a_long_formula_within_the_limits_works():
    data = {f"x{i}": [i, 2 * i] for i in range(2000)} | {"y": [1, 2]}
    assert_array_equal(EncodedFormula("y ~ 0 + " + build_sum(2000), data).matrix[1], 2 * np.arange(2000))
