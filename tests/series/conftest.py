import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def policies():
    random, count = np.random.default_rng(11), 3000
    age, area = random.uniform(18, 80, count).round(), random.choice(["a", "b", "c"], count)
    years, broker = random.uniform(0.2, 2, count), random.integers(30, size=count)
    eta = -0.5 - 0.02 * (age - 50) + 0.5 * (area == "c") + random.normal(0, 0.3, 30)[broker]
    columns = {"age": age, "area": area, "years": years, "broker": broker}
    return pl.DataFrame({"claims": random.poisson(years * np.exp(eta)), **columns})


@pytest.fixture(scope="session")
def monthly():
    random, time = np.random.default_rng(12), np.arange(72)
    people, post = np.linspace(9e4, 1e5, 72), (time >= 48).astype(int)
    drift = np.convolve(random.normal(0, 0.05, 79), 0.7 ** np.arange(8), "valid")
    y = random.poisson(people * 0.004 * np.exp(0.2 * np.cos(time * np.pi / 6) - 0.3 * post + drift))
    months = pl.date_range(pl.date(2015, 1, 1), pl.date(2020, 12, 1), "1mo", eager=True)
    return pl.DataFrame({"y": y, "month": months, "t": time, "post": post, "people": people})
