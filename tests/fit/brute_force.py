"""Simulated data, and dense reference implementations."""

import numpy as np
import polars as pl
from scipy import linalg, optimize, stats


def simulate_data(seed=0, rows=200, mean=3.0, alpha=0.0, groups=12, sd=0.0):
    """Simulate counts y in exposure t, with slopes 0.3 for x and 0.4 for b, and crossed f, g, h and k."""
    rng = np.random.default_rng(seed)
    x, b, t = rng.normal(size=rows), rng.random(rows) < 0.4, rng.lognormal(0, 0.5, rows)
    g = rng.integers(groups, size=rows)
    mu = mean * t * np.exp(0.3 * x + 0.4 * b + rng.normal(0, sd, groups)[g])
    y = rng.poisson(mu * rng.gamma(1 / alpha, alpha, rows) if alpha else mu)
    factors = {"f": rng.choice(list("abc"), rows), "g": g, "h": rng.integers(7, size=rows)}
    others = {"k": rng.integers(4, size=rows), "w": rng.choice([0.5, 1, 2, 3], rows)}
    return pl.DataFrame({"y": y, "x": x, "b": b * 1.0, "t": t, **factors, **others})


def get_values(mapping):
    return np.array(list(mapping.values()))


def get_finding_codes(fit):
    return {finding.code for finding in fit.findings}


def get_finding_message(fit, code):
    return next(str(finding) for finding in fit.findings if finding.code == code)


def build_matrix(data, *names):
    return np.column_stack([np.ones(len(data)), *(data[name].to_numpy() for name in names)])


def build_indicators(column):
    return (np.asarray(column)[:, None] == np.unique(column)) * 1.0


def fit_poisson(design, y, t, weights=1.0):
    """Compute the minimum-norm Poisson coefficients by iteratively reweighted least squares."""
    y, t = np.asarray(y, float), np.asarray(t, float)
    mu = y + 0.5
    for _ in range(200):
        root_weights = np.sqrt(weights * mu)
        working = np.log(mu / t) + (y - mu) / mu
        coefficients = np.linalg.lstsq(design * root_weights[:, None], working * root_weights, rcond=1e-11)[0]
        previous_mu, mu = mu, np.maximum(t * np.exp(design @ coefficients), 1e-100)
        if np.allclose(mu, previous_mu, rtol=1e-11, atol=1e-14):
            break
    return coefficients


def find_separated_rows(design, y):
    """Solve the defining linear program: maximize the number of rows that one direction lowers."""
    is_zero = np.asarray(y) == 0
    zero_count, column_count = is_zero.sum(), design.shape[1]
    solution = optimize.linprog(
        np.r_[np.zeros(column_count), -np.ones(zero_count)],
        np.c_[design[is_zero], np.eye(zero_count)],
        np.zeros(zero_count),
        np.c_[design[~is_zero], np.zeros(((~is_zero).sum(), zero_count))],
        np.zeros((~is_zero).sum()),
        [(None, None)] * column_count + [(0, 1)] * zero_count,
    )
    is_separated = np.zeros(len(is_zero), bool)
    is_separated[is_zero] = solution.x[column_count:] > 0.5
    return is_separated


def is_estimable(rows, design):
    return np.abs(rows @ linalg.null_space(design, rcond=1e-10)).max(axis=1, initial=0) < 1e-7


def compute_negbin_logliks(parameters, design, y, t):
    """Compute each row's log-likelihood. The last parameter is log alpha."""
    mu, size = t * np.exp(design @ parameters[:-1]), np.exp(-parameters[-1])
    return stats.nbinom.logpmf(y, size, size / (size + mu))


def compute_jacobian(function, at, step=1e-4):
    steps = np.eye(len(at)) * step
    return np.stack([(function(at + s) - function(at - s)) / (2 * step) for s in steps], axis=-1)
