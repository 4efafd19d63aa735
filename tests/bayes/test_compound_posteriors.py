"""Posteriors of models of the zeros and of the dispersion, against SciPy's densities."""

import warnings
from functools import cache

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from scipy import special, stats

import ratefit as rf
from ratefit.cli import main
from ratefit.data import sources
from ratefit.data.files import reading
from ratefit.families.negative_binomial import NegativeBinomial

MODELS = {
    "inflated poisson": {"family": "poisson", "zero_inflation": "~ z"},
    "inflated negbin": {"family": "negbin", "zero_inflation": "~ z"},
    "hurdle negbin": {"family": "negbin", "hurdle": "~ z"},
    "truncated negbin": {"family": "negbin", "truncated": True},
    "negbin1": {"family": "negbin1"},
    "dispersion": {"family": "negbin", "dispersion": "~ z"},
    "inflated dispersion": {"family": "negbin1", "zero_inflation": "~ 1", "dispersion": "~ z"},
}


def make_data(name, row_count=120):
    random = np.random.default_rng(3)
    x, z, t = random.normal(size=row_count), np.arange(row_count) % 2, random.uniform(0.5, 2, row_count)
    y = random.poisson(
        t * np.exp(1.5 + 0.4 * x) * (1 if "poisson" in name else random.gamma(3, 1 / 3, row_count))
    )
    data = pl.DataFrame({"y": y * (random.random(row_count) > 0.15 + 0.2 * z), "x": x, "z": z, "t": t})
    return data.filter(pl.col("y") > 0) if "truncated" in name else data


@cache
def sample_posterior(name, sampler="auto"):
    return rf.bayes("y ~ x", make_data(name), exposure="t", sampler=sampler, seed=1, **MODELS[name])


def compute_reference(name, values, data, y=None):
    """Return each draw's and row's log probability of `y`, and its mean."""
    options, (x, z, t) = MODELS[name], data.select("x", "z", "t").to_numpy().T
    y = data["y"].to_numpy() if y is None else y
    values = {key: np.reshape(value, (-1, 1)) for key, value in values.items()}

    def predict_part(part):
        return values[f"{part}(Intercept)"] + values.get(f"{part}(z)", 0) * z

    mu = t * np.exp(values["Intercept"] + values["x"] * x)
    if options["family"] == "poisson":
        counts = stats.poisson(mu)
    else:
        scale = values.get("cv", values.get("root_alpha"))
        alpha = np.exp(predict_part("log_alpha")) if "dispersion" in options else scale**2
        size = mu / alpha if options["family"] == "negbin1" else 1 / alpha
        counts = stats.nbinom(size, size / (size + mu))
    log_count = counts.logpmf(y)
    if "zero_inflation" in options:
        structural = special.expit(predict_part("zero"))
        return np.log(structural * (y == 0) + (1 - structural) * np.exp(log_count)), (1 - structural) * mu
    if "hurdle" in options or "truncated" in options:
        positive = -np.expm1(-t * np.exp(predict_part("positive"))) if "hurdle" in options else 1.0
        factor = positive / -np.expm1(counts.logpmf(0))
        with np.errstate(divide="ignore"):
            return np.where(y > 0, log_count + np.log(factor), np.log1p(-positive)), factor * mu
    return log_count, mu


@pytest.mark.parametrize(
    ("name", "sampler"), [*((name, "auto") for name in MODELS), ("hurdle negbin", "hmc")]
)
def test_draws_match_importance_sampling(name, sampler):
    posterior, data = sample_posterior(name, sampler), make_data(name)
    priors = posterior.prior_summary().rows_by_key("term", named=True, unique=True)
    draws = np.array([posterior.draws[term].ravel() for term in posterior.parameters])
    proposal = stats.multivariate_t(draws.mean(axis=1), 1.5 * np.cov(draws), df=5, seed=1)
    points = proposal.rvs(6000)
    values, log_weights = dict(zip(posterior.parameters, points.T, strict=True)), -proposal.logpdf(points)
    for term, prior in priors.items():
        subject = values[term]
        if "Intercept" in term:  # the prior is at the means of the predictor's columns
            for column in "xz":
                subject = subject + values.get(term.replace("Intercept", column), 0) * data[column].mean()
        is_scale = term in ("cv", "root_alpha")
        log_weights += (stats.expon(0, 1) if is_scale else stats.norm(prior["mean"], prior["scale"])).logpdf(
            subject
        )
    log_weights += np.nan_to_num(compute_reference(name, values, data)[0].sum(axis=1), nan=-np.inf)
    weights = special.softmax(log_weights)
    mean = weights @ points
    sd = np.sqrt(weights @ (points - mean) ** 2)
    np.testing.assert_allclose((draws.mean(axis=1) - mean) / sd, 0, atol=0.13)
    np.testing.assert_allclose(draws.std(axis=1), sd, rtol=0.1)
    assert "narrow_posterior" not in [finding.code for finding in posterior.findings]


@pytest.mark.parametrize("name", MODELS)
def test_estimands_and_checks_use_the_family(name, tmp_path):
    posterior, data = sample_posterior(name), make_data(name)
    log_probabilities, means = compute_reference(name, posterior.draws, data)
    expected = np.quantile(means, [0.5, 0.025, 0.975], axis=0).T
    posterior.save(tmp_path / "posterior.json")
    for result in (posterior, rf.load(tmp_path / "posterior.json")):
        np.testing.assert_allclose(result.predict_count(data).to_numpy(), expected, rtol=1e-4)
    totals = [compute_reference(name, posterior.draws, data.with_columns(x=x))[1].sum(axis=1) for x in (1, 0)]
    ratio = posterior.contrast({"x": 1}, {"x": 0})["estimate"][0]
    assert ratio == pytest.approx(np.median(totals[0] / totals[1]), rel=1e-4)
    np.testing.assert_allclose(
        posterior.compute_log_likelihood(posterior.draws).ravel(), log_probabilities.sum(axis=1)
    )
    pointwise = posterior.loo().pointwise
    log_predictive = special.logsumexp(log_probabilities, axis=0) - np.log(len(means))
    np.testing.assert_allclose(pointwise["elpd"] + pointwise["p_loo"], log_predictive, atol=1e-8)
    zeros = np.exp(compute_reference(name, posterior.draws, data, np.zeros(len(data)))[0]).sum(axis=1).mean()
    simulated = posterior.predictive_draws(500)
    assert (simulated == 0).sum(axis=1).mean() == pytest.approx(zeros, rel=0.04)
    assert posterior.predictive_checks()["estimate"][2] == pytest.approx(zeros, abs=1.5)
    assert posterior.mean_PPD == pytest.approx(means.mean(), rel=0.02)
    assert posterior.compute_diagnostics()["mean"][-2] == pytest.approx(means.mean(), rel=0.02)
    frequencies = posterior.get_fitted_values("A test").compute_frequencies()
    assert frequencies.expected[0] == pytest.approx(zeros, rel=0.05)
    assert posterior.residuals("quantile").std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("option", ["zero_inflation", "hurdle", "dispersion"])
def test_default_priors_do_not_depend_on_units_or_origins(option):
    data, options = (
        make_data(""),
        {"exposure": "t", "sampler": "laplace", "draws": 10, "seed": 1, option: "~ z"},
    )
    moved = data.with_columns(z=2e6 + 10 * pl.col("z"), t=pl.col("t") * 1e4)
    with warnings.catch_warnings(action="ignore"):
        expected, actual = (rf.bayes("y ~ x", d, **options).predict_count(d) for d in (data, moved))
    np.testing.assert_allclose(actual.to_numpy(), expected.to_numpy(), rtol=1e-3)


def test_frequency_weights_give_the_checks_of_the_expanded_rows():
    data = {"y": [0, 1, 2, 3, 4, 5], "w": [5000, 900, 1300, 1300, 900, 600]}
    posterior = rf.bayes(
        "y ~ 1", data, family="poisson", hurdle="~ 1", weights="w", weight_type="frequency", seed=1
    )
    zeros = posterior.predictive_checks().row(2, named=True)
    assert zeros["estimate"] == pytest.approx(5000, abs=15)
    assert zeros["upper"] - zeros["lower"] == pytest.approx(3.92 * np.sqrt(2 * 2500), rel=0.12)


def test_random_intercepts_are_averaged_on_the_scale_of_the_mean():
    random, group = np.random.default_rng(0), np.arange(240) % 12
    y = random.poisson(np.exp(0.7 + random.normal(0, 0.6, 12)[group])) * (random.random(240) > 0.3)
    posterior = rf.bayes(
        "y ~ (1 | g)", {"y": y, "g": group}, family="poisson", hurdle="~ 1", draws=250, seed=1
    )
    intercept, positive, sd = (
        posterior.draws[n].reshape(-1, 1) for n in ("Intercept", "positive(Intercept)", "sd(g)")
    )
    mu = np.exp(intercept + sd * stats.norm.ppf((np.arange(1000) + 0.5) / 1000))
    expected = np.median((special.expit(positive) * mu / -np.expm1(-mu)).mean(axis=1))
    assert posterior.predict_count({"g": [0]}, group="average")["estimate"][0] == pytest.approx(
        expected, rel=0.003
    )
    assert np.median(special.expit(positive)) == pytest.approx((y > 0).mean(), abs=0.01)


def test_a_narrow_inflated_poisson_posterior_warns():
    random = np.random.default_rng(0)
    data = {
        "y": random.poisson(random.gamma(2, 10, 400)) * (random.random(400) > 0.3),
        "x": random.normal(size=400),
    }
    with pytest.warns(rf.RatefitWarning, match='sandwich.*family="negbin"'):
        rf.bayes("y ~ x", data, family="poisson", zero_inflation="~ 1", seed=1)


def test_normalizer_with_an_alpha_for_each_draw_and_row():
    y = np.array([3, 0, 1, 32, 33, 500, 2, 7, 0.0])
    alpha = np.exp(np.random.default_rng(0).uniform(-30, 15, (50, len(y))))
    expected = [
        [np.log1p(a * np.arange(count)).sum() for a, count in zip(row, y, strict=True)] for row in alpha
    ]
    np.testing.assert_allclose(NegativeBinomial(alpha).compute_normalizer(y), expected, 1e-12, 1e-12)


def test_random_intercepts_of_a_hurdle_match_numerical_integration():
    random, group = np.random.default_rng(5), np.arange(200) % 10
    is_positive = random.random(200) < special.expit(random.normal(0, 1.2, 10))[group]
    data = {"y": is_positive * (1 + random.poisson(2, 200)), "g": group}
    priors = {"positive(Intercept)": rf.priors.normal(0, 1)}
    posterior = rf.bayes("y ~ 1", data, family="poisson", hurdle="~ (1 | g)", priors=priors, seed=1)
    intercept, sd = np.meshgrid(np.linspace(-3, 3, 41), np.linspace(0.02, 4, 60))
    nodes = stats.norm.ppf((np.arange(100) + 0.5) / 100)
    probabilities = special.expit(intercept[..., None] + sd[..., None] * nodes)
    likelihoods = [
        stats.binom.pmf(k, 20, probabilities).mean(axis=-1) for k in np.bincount(group, is_positive)
    ]
    weights = np.prod(likelihoods, axis=0) * np.exp(-(intercept**2) / 2 - sd)
    for name, grid in (("positive(Intercept)", intercept), ("sd(positive(g))", sd)):
        mean = np.average(grid, weights=weights)
        spread = np.average((grid - mean) ** 2, weights=weights) ** 0.5
        assert posterior.draws[name].mean() == pytest.approx(mean, abs=0.12 * spread)
        assert posterior.draws[name].std() == pytest.approx(spread, rel=0.1)
    mu, logit, sd = (posterior.draws[name].reshape(-1, 1) for name in posterior.parameters)
    positive_mean = np.exp(mu) / -np.expm1(-np.exp(mu))
    known = positive_mean * special.expit(logit + posterior.draws["effect(positive(g))[3]"].reshape(-1, 1))
    average = (positive_mean * special.expit(logit + sd * nodes)).mean(axis=1)
    for choice, expected in (("known", known), ("average", average)):
        actual = posterior.predict_count({"g": [3]}, group=choice)["estimate"][0]
        assert actual == pytest.approx(np.median(expected), rel=1e-3)
    assert not posterior.findings


def test_command_line_and_streamed_rows_give_the_same_posterior(tmp_path, monkeypatch):
    path, expected = tmp_path / "rows.parquet", sample_posterior("inflated poisson")
    make_data("inflated poisson").write_parquet(path)
    for module, name in [(reading, "LARGE_ROWS"), (reading, "BATCH_ROWS"), (sources, "LOADED_ROWS")]:
        monkeypatch.setattr(module, name, 50)
    streamed = rf.bayes("y ~ x", path, exposure="t", seed=1, **MODELS["inflated poisson"])
    assert not streamed.model.source.is_in_memory
    assert streamed.coef == pytest.approx(expected.coef, abs=1e-3)
    assert streamed.predictive_checks()["estimate"][2] == pytest.approx(
        expected.predictive_checks()["estimate"][2], abs=1.5
    )
    command = [
        "bayes",
        str(path),
        "y ~ x",
        "--exposure",
        "t",
        "--family",
        "poisson",
        "--zero-inflation",
        "~ z",
    ]
    saved = tmp_path / "posterior.json"
    result = CliRunner().invoke(main, [*command, "--prior", "zero(z)=normal(2, 0.01)", "--save", str(saved)])
    assert result.exit_code == 0, result.output
    assert rf.load(saved).coef["zero(z)"] == pytest.approx(2, abs=0.01)
