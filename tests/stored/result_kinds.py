"""One result of each kind. Running this adds the missing examples of the installed release's format."""

import json
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import ratefit as rf

HERE = Path(__file__).parent
NEW = {
    "age": [35.0, 52.5, 90.0],
    "arm": ["=placebo", "drug $1", "drug $1"],
    "clinic": [1, 2, 3],
    "year": [2020, 2021, 2020],
    "rare": ["no", "yes", "no"],
    "t": [1.0, 2.0, 30.0],
    "dose": [0.5, 2.25, 0.5],
    "is_urban": [True, False, True],
}


def make_cohort():
    """Computed without a random generator, so that it is the same under every version of NumPy."""
    row = np.arange(120)
    age, exposure = 30 + (row * 37 % 101) / 2.03, 0.5 + (row * 53 % 97) / 41.7
    events = np.floor(exposure * np.exp(age / 40 + (row % 6) / 4) * (row * 29 % 11) / 9) * (row % 17 > 0)
    return pl.DataFrame(
        {
            "y": events,
            "age": age,
            "arm": np.where(row % 5 < 2, "=placebo", "drug $1"),
            "clinic": row % 6,
            "year": 2020 + row // 40,
            "rare": np.where(row % 17, "no", "yes"),
            "t": exposure,
            "w": 0.5 + (row * 13 % 7) / 3.1,
            "dose": np.where(row % 7 < 3, 0.5, 2.25),
            "is_urban": row % 11 < 5,
            "site:id": row % 15,
        }
    )


PRIORS = {"arm": rf.priors.student_t(3, 0, 1), "Intercept": rf.priors.rate(0.1, 10, prob=0.9)}
JOINT_PRIORS = {
    ("age", "arm"): rf.priors.mvnormal([0, 0], [[1, 0.2], [0.2, 1]]),
    "cv": rf.priors.exponential(0.5),
}
SAMPLING = {"seed": 1, "chains": 2, "draws": 50}
KINDS = {
    "poisson": (rf.fit, "y ~ ns(age, 3) * arm + factor(year)", {}),
    "negbin": (rf.fit, "y ~ poly(age, 2) + bands(year, c(2021))", {"family": "negbin", "se": "model"}),
    "linear": (rf.fit, "y ~ age + arm", {"family": "linear", "se": "HC3"}),
    "separated": (rf.fit, "y ~ age + I(2 * age) + rare", {"se": "quasi"}),
    "absorbed": (rf.fit, "y ~ age + arm | clinic + year", {"cluster": "clinic"}),
    "mixed": (rf.fit, "y ~ age + (1 | clinic)", {}),
    "gee": (rf.fit, "y ~ age + arm", {"cluster": "clinic", "correlation": "exchangeable"}),
    "laplace": (rf.bayes, "y ~ age + arm", {"priors": PRIORS, "sampler": "laplace", **SAMPLING}),
    "posterior": (rf.bayes, "y ~ age + arm", {"priors": PRIORS, **SAMPLING}),
    "posterior_mixed": (
        rf.bayes,
        "y ~ age + (1 | clinic)",
        {"family": "poisson", "sampler": "hmc", **SAMPLING},
    ),
    "weighted": (rf.fit, "y ~ bs(age, 4) + factor(dose) + factor(is_urban)", {"weights": "w"}),
    "two_way": (
        rf.fit,
        "y ~ age + offset(dose / 10)",
        {"cluster": ["clinic", "`site:id`"]},
    ),  # no backticks in 0.1
    "hac": (rf.fit, "y ~ age + is_urban", {"se": "HAC", "lags": 3}),
    "bootstrap": (rf.fit, "y ~ age", {"se": "bootstrap", "replicates": 50, "seed": 4}),
    "no_coefficients": (rf.fit, "y ~ 1 | arm:year", {}),
    "crossed": (rf.fit, "y ~ age + (1 | clinic) + (1 | dose)", {"family": "negbin"}),
    "metropolis": (
        rf.bayes,
        "y ~ age + arm",
        {
            "priors": JOINT_PRIORS,
            "sampler": "metropolis",
            "warmup": 20,
            "weights": "w",
            "weight_type": "precision",
            **SAMPLING,
        },
    ),
    "posterior_crossed": (
        rf.bayes,
        "y ~ age + (1 | clinic) + (1 | year)",
        {"sampler": "hmc", "warmup": 30, **SAMPLING},
    ),
}


def build_result(kind):
    call, formula, options = KINDS[kind]
    return call(formula, make_cohort(), exposure="t", **options)


def collect_answers(result):
    tables = {
        "table": result.table(),
        "counts": result.predict_count(NEW),
        "limits": result.predict_rate(NEW),
    }
    numbers = {name: table.select(pl.col(pl.Float64)).to_numpy().tolist() for name, table in tables.items()}
    return numbers | {"terms": list(result.coef), "findings": [finding.code for finding in result.findings]}


def write_examples():
    for kind in KINDS:
        result = build_result(kind)
        with tempfile.TemporaryDirectory() as temporary_directory:
            result.save(path := Path(temporary_directory, "result.json"))
            text = path.read_text()
        directory = HERE / f"version_{json.loads(text)['version']}"
        directory.mkdir(exist_ok=True)
        if not (example := directory / f"{kind}.json").exists():
            example.write_text(text)
            path = directory / "answers.txt"
            answers = json.loads(path.read_text()) if path.exists() else {}
            path.write_text(json.dumps(answers | {kind: collect_answers(result)}))


if __name__ == "__main__":
    write_examples()
