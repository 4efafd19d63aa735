import numpy as np
import polars as pl
import pytest

import ratefit as rf

pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")


def simulate_people(seed, counts, rates, alpha=1.0):
    random, x = np.random.default_rng(seed), np.repeat([0, 1], counts)
    years = random.uniform(0.5, 2, len(x))
    y = random.poisson(years * np.take(rates, x) * random.gamma(1 / alpha, alpha, len(x)))
    age, site = random.uniform(40, 80, len(x)), random.integers(20, size=len(x))
    return pl.DataFrame({"y": y, "years": years, "x": x, "age": age, "site": site})


def tabulate_people(people, by):
    return rf.person_time(people, duration="years", event="y", scales={"age": [40, 60, 70]}, by=by)


@pytest.mark.parametrize(
    ("counts", "rates", "by"),
    [((3000, 100), (0.2, 2), ["x"]), ((70, 70), (1, 0.5), ["x"]), ((70, 70), (1, 0.5), ["x", "site"])],
)
def test_a_table_has_the_width_of_the_people_rows(counts, rates, by):
    ratios = []
    for seed in range(20):
        people = simulate_people(seed, counts, rates)
        fits = (
            rf.fit("events ~ x", tabulate_people(people, by), exposure="exposure"),
            rf.fit("y ~ x", people, exposure="years"),
        )
        actual, expected = (fit.table()["upper"][1] - fit.table()["lower"][1] for fit in fits)
        ratios.append(actual / expected)
    assert 0.9 < np.median(ratios) < 1.1


def test_default_bayes_refuses_a_table_of_overdispersed_people():
    table = tabulate_people(simulate_people(0, (500, 500), (1, 1)), "x")
    with pytest.raises(rf.RatefitError, match="events_variance"):
        rf.bayes("events ~ x", table, exposure="exposure")
