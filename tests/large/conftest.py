from itertools import pairwise

import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def claims():
    """Sorted by a factor whose last level, like the last clinics, appears only at the end."""
    random, row_count = np.random.default_rng(3), 6_000
    region = np.sort(random.choice(["east", "north", "south", "west"], row_count, p=[0.4, 0.3, 0.29, 0.01]))
    age, exposure, clinic = (
        random.uniform(20, 80, row_count),
        random.lognormal(0, 0.5, row_count),
        random.integers(60, size=row_count),
    )
    clinic[-40:], plan = 60, random.integers(5, size=row_count)
    rate = np.exp(-1.5 + age / 60 + 0.3 * (region == "north") + random.normal(0, 0.3, 61)[clinic])
    events = random.poisson(exposure * rate * random.gamma(2, 0.5, row_count)) * (clinic != 7)
    rare = np.where((events == 0) & (random.random(row_count) < 0.01), "yes", "no")
    columns = {
        "y": events,
        "t": exposure,
        "age": age,
        "region": region,
        "clinic": clinic,
        "plan": plan,
        "rare": rare,
    }
    return pl.DataFrame(columns).with_columns(
        pl.when(pl.int_range(row_count) % 500 != 3).then("age"),
        w=pl.Series(random.uniform(0.5, 2, row_count)),
    )


@pytest.fixture(scope="session")
def partitions(claims):
    edges = [0, 0, 10, 2_500, 2_500, 2_501, 5_900, 6_000, 6_000]
    return [claims[start:stop] for start, stop in pairwise(edges)]


@pytest.fixture(scope="session")
def data_directory(partitions, tmp_path_factory):
    path = tmp_path_factory.mktemp("claims")
    for index, partition in enumerate(partitions):
        partition.write_parquet(path / f"part{index}.parquet")
        partition.write_csv(path / f"part{index}.csv")
    return path


@pytest.fixture
def streaming(monkeypatch):
    """Makes these few rows count as large."""
    from ratefit.data import sources
    from ratefit.data.files import reading

    for module, name in [(reading, "LARGE_ROWS"), (reading, "LARGE_BYTES"), (sources, "LOADED_ROWS")]:
        monkeypatch.setattr(module, name, 100)
    monkeypatch.setattr(reading, "BATCH_ROWS", 700)
    monkeypatch.setattr(sources, "PART_ROWS", 400)
