"""The storage type of a column does not change a result."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ratefit as rf


def list_sources(frame, directory):
    frame.to_parquet(directory / "data.parquet", row_group_size=2)
    frame.to_feather(directory / "data.feather")
    frame.to_stata(directory / "data.dta", write_index=False)
    paths = sorted(directory.iterdir())
    return [frame, pa.Table.from_pandas(frame), *paths, *map(rf.read, paths)]


def test_float32_on_a_break_is_in_the_upper_band(tmp_path):
    frame = pd.DataFrame({"y": [1, 2, 4], "t": np.float32(0.1), "x": np.float32([0.6, 0.7, 0.9])})
    for source in list_sources(frame, tmp_path):
        table = rf.rates(source, events="y", exposure="t", by="bands(x, c(0.7, 0.9))")
        assert table["events"].to_list() == [1, 2, 4]


def test_float32_follow_up_ends_on_the_band_edge(tmp_path):
    frame = pd.DataFrame({"died": 1, "age": np.float32([59.7, 58.9]), "t": np.float32([0.3, 1.1])})
    for source in list_sources(frame, tmp_path):
        table = rf.person_time(source, duration="t", event="died", scales={"age": [50, 60]})
        assert table.select("age", "events").rows() == [(50, 2)]


@pytest.mark.parametrize("is_ordered", [True, False])
def test_category_order_is_kept(tmp_path, is_ordered):
    levels = ["never", "former", "current"]
    frame = pd.DataFrame({"y": range(6), "g": pd.Categorical(levels[::-1] * 2, levels, ordered=is_ordered)})
    for source in list_sources(frame, tmp_path):
        assert list(rf.fit("y ~ g", source).coef) == ["Intercept", "g[former]", "g[current]"]


def test_a_dictionary_in_order_of_appearance_declares_no_order(tmp_path):
    frame = pl.DataFrame({"y": [1, 2, 4, 3], "g": pl.Series([*"baba"], dtype=pl.Categorical)})
    frame.write_parquet(tmp_path / "data.parquet")
    for source in (frame, tmp_path / "data.parquet"):
        assert list(rf.fit("y ~ g", source).coef) == ["Intercept", "g[b]"]


@pytest.mark.parametrize(("start", "scale"), [(10**18, 0), (10**25, 0), (10**18, 2)])
def test_decimal_identifiers_stay_distinct(start, scale):
    identifiers = pl.Series([Decimal(start + index) for index in range(4)], dtype=pl.Decimal(38, scale))
    frame = pl.DataFrame({"id": identifiers, "y": 1, "t": 1})
    assert rf.rates(frame, events="y", exposure="t", by="id").height == 4


@pytest.mark.parametrize("first", [1, np.int64(1), np.int8(1), np.float32(1), True, Decimal(1)])
@pytest.mark.parametrize("rest", [[2.5, 300.5], [Decimal("2.5"), 300.5], [3, 300], ["2.5", 300.5]])
def test_a_mixed_list_keeps_every_value(first, rest):
    for values in ([first, *rest], np.array([first, *rest], object), pd.Series([first, *rest], dtype=object)):
        if first is not True or not isinstance(rest[0], str):
            assert rf.rates({"y": [1] * 3, "t": values}, events="y", exposure="t")["exposure"][0] == 304


def test_a_glob_reads_each_file_once(tmp_path):
    (tmp_path / "a" / "b.csv").mkdir(parents=True)
    (tmp_path / "a" / "b.csv" / "data.csv").write_text("y\n1\n")
    (tmp_path / "latest.csv").symlink_to(tmp_path / "a" / "b.csv" / "data.csv")
    assert rf.read(tmp_path / "**" / "**" / "*.csv").rows() == [(1,)]
