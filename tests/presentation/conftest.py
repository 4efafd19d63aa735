import numpy as np
import polars as pl
import pytest

import ratefit as rf
from ratefit.data.files import reading

SPECIAL_LABELS = ["_under", "$x^$ and $\\bad$", "<script>alert(1)</script>", "=1+1", "a&b_%#{\\input}"]


@pytest.fixture(scope="session")
def visits():
    """`y` is Poisson given x, z and f. `wide` is overdispersed, and `grouped` varies by clinic."""
    generator, row_count = np.random.default_rng(7), 600
    x, z, f = (
        generator.uniform(-2, 2, row_count),
        generator.integers(0, 2, row_count),
        generator.integers(0, 3, row_count),
    )
    clinic, t = generator.integers(0, 20, row_count), generator.uniform(1, 4, row_count)
    mean = t * np.exp(0.3 * x + 0.4 * z - 0.2 * f)
    columns = {"x": x, "z": z, "f": np.array(list("abc"))[f], "clinic": clinic, "t": t}
    return pl.DataFrame(
        columns
        | {
            "noise": generator.normal(size=row_count),
            "dose": generator.integers(1, 5, row_count),
            "y": generator.poisson(mean),
            "wide": generator.poisson(mean * generator.gamma(2, 0.5, row_count)),
            "grouped": generator.poisson(mean * np.exp(generator.normal(0, 0.5, 20))[clinic]),
        }
    )


@pytest.fixture(scope="session")
def fit_model(visits):
    def fit(formula, data=visits, **options):
        return rf.fit(formula, data, **{"exposure": "t"} | options)

    return fit


@pytest.fixture(scope="session")
def fit(fit_model):
    return fit_model("y ~ x + z + f")


@pytest.fixture(scope="session")
def posterior_result(visits):
    priors = {"z": rf.priors.ratio(0.5, 3, prob=0.9)}
    return rf.bayes("wide ~ x + z", visits, exposure="t", priors=priors, seed=1)


@pytest.fixture(scope="session")
def special_labels():
    return SPECIAL_LABELS


@pytest.fixture(scope="session")
def special_character_fit(visits):
    """A model whose columns and levels would all break something if they were not escaped."""
    levels = pl.Series([SPECIAL_LABELS[i % 5] for i in range(visits.height)], dtype=pl.Enum(SPECIAL_LABELS))
    data = visits.with_columns(levels.alias("<b>$g$")).rename({"t": "$t^$", "x": "_$x_$"})
    return rf.fit("y ~ `<b>$g$` + `_$x_$`", data, exposure="$t^$")


@pytest.fixture(params=["streamed", "dask"])
def out_of_core_data(request, visits, tmp_path, monkeypatch):
    """The same rows, in uneven partitions that are not in memory."""
    partitions = [visits[:50], visits[50:50], visits[50:]]
    if request.param == "dask":
        frames = pytest.importorskip("dask.dataframe")
        return frames.from_map(pl.DataFrame.to_pandas, partitions)
    monkeypatch.setattr(reading, "LARGE_ROWS", 1)
    for index, partition in enumerate(partitions):
        partition.write_parquet(tmp_path / f"{index}.parquet")
    return str(tmp_path / "*.parquet")


@pytest.fixture
def round_trip(tmp_path):
    def save_and_load(result):
        result.save(tmp_path / "result.json")
        return rf.load(tmp_path / "result.json")

    return save_and_load
