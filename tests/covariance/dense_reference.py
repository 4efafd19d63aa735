"""The equations of docs/methods.md with dense matrices, and synthetic data for them."""

import numpy as np
import polars as pl
from scipy import stats


def simulate_rows(seed, row_count=60, mean=3.0, alpha=0.5, cluster_count=9):
    random = np.random.default_rng(seed)
    x, t = random.normal(size=row_count), random.lognormal(0, 0.6, row_count)
    b, g = 1.0 * (random.random(row_count) < 0.3), np.arange(row_count) % cluster_count
    rate = mean * t * np.exp(0.3 * x + 0.4 * b)
    y = random.poisson(rate * random.gamma(1 / alpha, alpha, row_count) if alpha else rate)
    factors = {"g": g, "f": random.choice(list("abc"), row_count), "h": random.integers(4, size=row_count)}
    return pl.DataFrame({"y": y, "x": x, "b": b, "t": t, "w": random.uniform(0.5, 3, row_count), **factors})


def fit_poisson(design, y, exposure, weights):
    coefficients = np.linalg.lstsq(design, np.log((y + 0.5) / exposure))[0]
    for _ in range(50):
        mean = exposure * np.exp(design @ coefficients)
        bread = np.linalg.inv(design.T * weights * mean @ design)
        coefficients += bread @ design.T @ (weights * (y - mean))
    return coefficients, mean, bread


def compute_row_method(design, y, exposure, weights):
    """Return the coefficients, the covariance, each row's A_i and N, and the function that limits df."""
    coefficients, mean, bread = fit_poisson(design, y, exposure, weights)
    row_count, df = len(y), len(y) - design.shape[1]
    leverage = weights * mean * np.diag(design @ bread @ design.T)
    w, squares = 1 / (1 + mean), (y - mean) ** 2 * row_count / df
    estimated = w @ squares / (w @ mean)
    dispersion = max(estimated, min(1, estimated + 2 * np.sqrt(2 / df)))
    working = mean * min(dispersion, 1) + max(dispersion - 1, 0) * (w @ mean) / (w @ mean**1.5) * mean**1.5
    terms = (
        (1 + leverage) * (y - mean) ** 2
        + leverage * working
        + (1 - leverage) * (dispersion - estimated) * mean
    )
    influence = weights[:, None] * design @ bread
    excess = np.maximum(working - mean, 0)
    kurtosis = 1 + np.minimum(3 * excess / mean**2, 3) * (excess / working) ** 2
    is_counted = kurtosis * leverage * weights > 0.01 * (w * mean @ weights**2) / (w * mean @ weights)
    scale = is_counted * mean * np.sqrt(kurtosis * (1 - leverage))
    multiplier = 1 / max(1 - dispersion**-2, 0.5)
    return (
        coefficients,
        influence.T * terms @ influence,
        np.einsum("i,ij,ik->ijk", scale, influence, influence),
        influence.T * mean @ influence,
        lambda value: multiplier * np.clip(value, 3, max(df, 3)),
    )


def compute_cluster_method(design, y, exposure, weights, cluster):
    coefficients, mean, bread = fit_poisson(design, y, exposure, weights)
    members = [cluster == label for label in np.unique(cluster)]
    blocks = np.array([design[rows].T * (weights * mean)[rows] @ design[rows] for rows in members])
    scores = np.array([design[rows].T @ (weights * (y - mean))[rows] for rows in members])
    changes = np.linalg.solve(np.linalg.inv(bread) - blocks, scores[..., None])[..., 0]
    covariance = changes.T @ changes * (1 - 1 / len(members))
    return (
        coefficients,
        covariance,
        bread @ blocks @ bread,
        bread,
        lambda df: np.clip(df, 2, len(members) - 1),
    )


def compute_half_width(method, contrast):
    _, covariance, blocks, working, limit_df = method
    df = (contrast @ working @ contrast) ** 2 / np.square(blocks @ contrast @ contrast).sum()
    return stats.t.ppf(0.975, limit_df(df)) * np.sqrt(contrast @ covariance @ contrast)


def compute_joint_p(method, restrictions):
    coefficients, covariance, blocks, working, limit_df = method
    count, values = len(restrictions), restrictions @ coefficients
    shares = np.linalg.solve(restrictions @ working @ restrictions.T, restrictions @ blocks @ restrictions.T)
    noise = sum(np.trace(share) ** 2 + np.trace(share @ share) for share in shares)
    df = limit_df(count * (count + 1) / noise)
    statistic = values @ np.linalg.solve(restrictions @ covariance @ restrictions.T, values)
    return stats.f.sf(statistic * (df - count + 1) / df / count, count, df - count + 1)
