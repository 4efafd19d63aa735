import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ratefit as rf
from ratefit.cli.priors import read_priors
from ratefit.priors import Prior, exponential, mvnormal, normal, rate, ratio, student_t


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(1)
    columns = {
        "x": random.normal(size=300),
        "g": random.choice(list("abc"), 300),
        "t": random.uniform(1, 4, 300),
    }
    columns["year"] = random.integers(2000, 2020, 300).astype(float)
    trend = 0.05 * (columns["year"] - 2010) * (columns["g"] == "b")
    return columns | {"y": random.poisson(columns["t"] * np.exp(0.5 + 0.3 * columns["x"] + trend))}


def get_finding_codes(result):
    return {finding.code for finding in result.findings}


def test_limits_become_a_normal_on_the_log_scale():
    prior = ratio(0.5, 3, 0.9)
    assert stats.lognorm.cdf([0.5, 3], prior.sd, scale=np.exp(prior.mean)) == pytest.approx([0.05, 0.95])
    prior = rate(1, 100, 0.8, per=1000)
    assert stats.lognorm.cdf([0.001, 0.1], prior.sd, scale=np.exp(prior.mean)) == pytest.approx([0.1, 0.9])


@pytest.mark.parametrize(
    ("make_prior", "message"),
    [
        (lambda: ratio(3, 0.5), "less than"),
        (lambda: ratio(-1, 1), "positive"),
        (lambda: ratio(0.5, 2, 90), "probability"),
        (lambda: normal(0, 0), "sd"),
        (lambda: normal(np.nan, 1), "mean"),
        (lambda: normal(0, 1, "yes"), "centered"),
        (lambda: student_t(0, 0, 1), "df"),
        (lambda: mvnormal([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: mvnormal([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: mvnormal([0, 0], [1, 1]), "shapes"),
        (lambda: exponential(1e300), "between"),
    ],
)
def test_impossible_priors(make_prior, message):
    with pytest.raises(rf.RatefitError, match=message):
        make_prior()


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"intercept": normal(0, 1)}, "Did you mean 'Intercept'"),
        ({"g[a]": normal(0, 1)}, "no such parameter"),
        ({"cv": exponential(1)}, "negbin"),
        ({"x": exponential(1)}, "cannot have"),
        ({"x": rate(1, 2)}, "not a rate"),
        ({"x": normal(0, 1, centered=True)}, "only to the intercept"),
        ({"g": mvnormal([0], [[1]])}, "2 coefficients"),
        ({"g": mvnormal([0, 0], np.eye(2)), "g[b]": normal(0, 1)}, "two priors"),
        ({("x", "x"): mvnormal([0, 0], np.eye(2))}, "two priors"),
        ({"x": (0, 1)}, "ratefit.priors"),
        ({3: normal(0, 1)}, "keyed"),
        ([normal(0, 1)], "maps names"),
    ],
)
def test_priors_that_do_not_match_the_model(data, priors, message):
    with pytest.raises(rf.RatefitError, match=message):
        rf.bayes("y ~ x + g", data, family="poisson", priors=priors)


def test_summary_and_draws_show_the_resolved_priors(data):
    priors = {"g[c]": student_t(5, 0, 0.2), "g": ratio(0.5, 2, 0.9), "Intercept": rate(1, 10, 0.9)}
    posterior = rf.bayes("y ~ x + g", data, exposure="t", priors=priors, level=0.9, seed=1)
    summary, draws = posterior.prior_summary(), posterior.prior_draws(100_000)
    assert summary["term"].to_list() == ["Intercept", "x", "g[b]", "g[c]", "cv"]
    assert summary["default"].to_list() == [False, True, False, False, True]
    assert summary["scale"][1] == pytest.approx(2.5 / data["x"].std())
    assert summary["upper"].to_numpy()[[0, 2, 3]] == pytest.approx(
        [10, 2, np.exp(stats.t.ppf(0.95, 5) * 0.2)]
    )
    for term, lower, upper in summary.select("term", "lower", "upper").rows():
        values = draws[term] if term == "cv" else np.exp(draws[term])
        assert [(values < lower).mean(), (values > upper).mean()] == pytest.approx([0.05, 0.05], abs=0.004)


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ 0 + g + x"])
def test_the_defaults_ignore_units_and_origins(data, formula):
    new = {"x": np.array([-1.0, 2]), "g": ["a", "c"]}
    subset = {name: column[:15] for name, column in data.items()}
    plain = rf.bayes(formula, subset, exposure="t", seed=1).predict_rate(new)
    changed = rf.bayes(
        formula, subset | {"x": 1e6 * subset["x"] + 1e9, "t": subset["t"] * 365}, exposure="t", seed=1
    )
    rates = changed.predict_rate(new | {"x": 1e6 * new["x"] + 1e9}, per=365)
    assert rates.to_numpy() == pytest.approx(plain.to_numpy(), rel=1e-3)


@pytest.mark.parametrize("formula", ["y ~ x + g * year", "y ~ x + year + I(year^2) + I(year^3)"])
def test_default_priors_do_not_shrink_raw_year_terms(data, formula):
    posterior = rf.bayes(formula, data, exposure="t", family="poisson", seed=1)
    fit = rf.fit(formula, data, exposure="t", se="model")
    for name, se in fit.se.items():
        assert posterior.coef[name] == pytest.approx(fit.coef[name], abs=0.15 * se)
        assert posterior.se[name] == pytest.approx(se, rel=0.07)


def test_collinear_columns_share_their_effect(data):
    options = {"exposure": "t", "family": "poisson", "seed": 1}
    both = rf.bayes("y ~ x + I(2 * x)", data, **options)
    alone, total = rf.bayes("y ~ x", data, **options), both.draws["x"] + 2 * both.draws["I(2 * x)"]
    assert total.mean() == pytest.approx(alone.coef["x"], abs=0.1 * alone.se["x"])
    assert total.std() == pytest.approx(alone.se["x"], rel=0.07)
    assert "prior_driven" in get_finding_codes(both)


@pytest.mark.parametrize(
    ("prior", "conflicts"),
    [
        (normal(-0.3, 0.05), True),
        (student_t(4, -1, 0.05), True),
        (normal(0.3, 0.005), False),
        (normal(0, 1), False),
    ],
)
def test_prior_conflict(data, prior, conflicts):
    assert (
        "prior_conflict"
        in get_finding_codes(rf.bayes("y ~ x", data, exposure="t", priors={"x": prior}, seed=1))
    ) == conflicts


def test_the_likelihood_curve_is_that_of_the_fit(data):
    posterior = rf.bayes(
        "y ~ x", data, exposure="t", family="poisson", priors={"x": normal(0.2, 0.03)}, seed=1
    )
    fit, curves = rf.fit("y ~ x", data, exposure="t", se="model"), posterior.densities("x")
    value, prior, likelihood, density = curves.to_numpy().T
    assert prior == pytest.approx(stats.norm.pdf(value, 0.2, 0.03))
    assert np.trapezoid(value * likelihood, value) == pytest.approx(fit.coef["x"], abs=0.1 * fit.se["x"])
    assert np.trapezoid(density, value) == pytest.approx(1, abs=0.01)


def test_priors_are_parsed_from_text():
    typed = [
        "I(x>=2)=ratio(1/2, 3, prob=.9)",
        "sd(g) = exponential(2)",
        "Intercept=normal(-2, sd=1, centered=TRUE)",
    ]
    assert read_priors([*typed, "a + b=mvnormal(c(0, 1), c(c(1, 0.5), c(0.5, 2)))"]) == {
        "I(x>=2)": ratio(0.5, 3, 0.9),
        "sd(g)": exponential(2),
        "Intercept": normal(-2, 1, centered=True),
        ("a", "b"): mvnormal([0, 1], [[1, 0.5], [0.5, 2]]),
    }


ATOMS = st.sampled_from(
    ["0", "1", "-1", "0.5", "3", "1e308", "1e-320", "1/0", "x", "TRUE", "'a'", "c()", "sd=2"]
)
CALLS = st.recursive(
    ATOMS,
    lambda inner: st.builds(
        lambda name, arguments: f"{name}({', '.join(arguments)})",
        st.sampled_from(
            ["normal", "ratio", "rate", "student_t", "mvnormal", "exponential", "c", "log", "open"]
        ),
        st.lists(inner, max_size=4),
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(st.one_of(CALLS.map("x={}".format), st.text("x=normal(),+-1.e `'", max_size=20), st.text(max_size=12)))
def test_any_text_is_a_prior_or_a_refusal(text):
    with contextlib.suppress(rf.RatefitError):
        (prior,) = read_priors([text]).values()
        assert isinstance(prior, Prior)
