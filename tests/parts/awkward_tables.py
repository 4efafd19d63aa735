"""Seeded small tables on which compound likelihoods are flat, separated or have several maxima."""

import numpy as np
from scipy import special


def generate_table(seed):
    random = np.random.default_rng(seed)
    count = int(random.choice([12, 25, 60, 200]))
    x = [random.normal(size=count), random.lognormal(0, 1.5, count), random.integers(1990, 2020, count)][
        seed % 3
    ]
    g = random.choice(3, count, p=random.choice([[1 / 3] * 3, [0.05, 0.15, 0.8]]))
    g[:3] = range(3)
    standardized, t = (x - x.mean()) / x.std(), random.lognormal(0, random.choice([0, 1]), count)
    eta = random.choice([-2, -0.5, 1, 3, 8]) + random.normal(0, 0.5) * standardized + random.normal(size=3)[g]
    alpha = random.choice([1e-9, 0.1, 1, 8]) * random.choice([1, 1, 0.01], 3)[g]
    logit = (
        random.choice([-50, -2, 0, 2])
        + random.choice([0, 1, 10]) * standardized
        + random.choice([0, 0, -9, 5], 3)[g]
    )
    y = random.poisson(t * np.exp(eta) * random.gamma(1 / alpha, alpha)) * (
        random.random(count) > special.expit(logit)
    )
    y[random.integers(count)] += random.choice([1, 1, 1, 500])
    return {"y": y, "x": x, "g": np.array(list("abc"))[g], "t": t}


def list_nested_pairs(seed):
    """Return the options of one model, and those of the models nested in it."""
    family, terms = ("negbin", "negbin1")[seed // 3 % 2], ("~ x", "~ g", "~ x + g")[seed // 6 % 3]
    match seed // 18 % 5:
        case 0:
            return {"zero_inflation": terms}, [{}, {"zero_inflation": "~ 1"}]
        case 1:
            nested = [
                {"family": family},
                {"zero_inflation": terms},
                {"family": family, "zero_inflation": "~ 1"},
            ]
            return {"family": family, "zero_inflation": terms}, nested
        case 2:
            return {"family": family, "hurdle": terms}, [
                {"hurdle": terms},
                {"family": family, "hurdle": "~ 1"},
            ]
        case 3:
            return {"family": family, "dispersion": terms}, [{"family": family}, {}]
    nested = [{"family": family, "zero_inflation": terms}, {"family": family, "dispersion": "~ g"}]
    return {"family": family, "zero_inflation": terms, "dispersion": "~ g"}, nested
