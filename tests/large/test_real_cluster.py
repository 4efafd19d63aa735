"""Two worker processes on loopback."""

import json
import os

import dask
import dask.dataframe as dd
import numpy as np
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster

import ratefit as rf
from ratefit.cli import main
from ratefit.data.distributed import DaskPartitions

FORMULA, OPTIONS = "y ~ ns(age, 3) + region | plan", {"exposure": "t", "cluster": "clinic"}


@pytest.fixture(scope="module")
def client():
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**settings) as cluster, Client(cluster) as connected:
        yield connected


def assert_tables_close(table, expected):
    for column in ("estimate", "se"):
        assert (
            np.abs((np.array(table[column]) - expected[column].to_numpy()) / expected["se"].to_numpy()).max()
            < 1e-6
        )


def test_fit_recovers_from_a_killed_worker(client, claims, data_directory, monkeypatch):
    map_reduce, passes = DaskPartitions.map_reduce, []

    def reduce_and_kill_worker(self, function):
        passes.append(function)
        if len(passes) == 7:
            keys_by_worker = client.has_what()
            busiest_worker = max(keys_by_worker, key=lambda worker: len(keys_by_worker[worker]))
            os.kill(client.run(os.getpid, workers=[busiest_worker])[busiest_worker], 9)
        return map_reduce(self, function)

    before = set(client.run(os.getpid).values())
    monkeypatch.setattr(DaskPartitions, "map_reduce", reduce_and_kill_worker)
    fit = rf.fit(FORMULA, dd.read_parquet(data_directory / "*.parquet"), **OPTIONS)
    assert len(passes) > 7 and set(client.run(os.getpid).values()) != before
    assert_tables_close(fit.table(), rf.fit(FORMULA, claims, **OPTIONS).table())


def test_only_sums_are_transferred(client, claims, monkeypatch):
    import pickle

    map_reduce, sizes = DaskPartitions.map_reduce, []

    def reduce_and_record_size(self, function):
        sizes.append(len(pickle.dumps(actual := map_reduce(self, function))))
        return actual

    monkeypatch.setattr(DaskPartitions, "map_reduce", reduce_and_record_size)
    resampled = claims.sample(120_000, with_replacement=True, seed=1)
    fit = rf.fit("y ~ age + region", dd.from_pandas(resampled.to_pandas(), npartitions=3), exposure="t")
    assert max(sizes) < 20_000
    assert_tables_close(fit.table(), rf.fit("y ~ age + region", resampled, exposure="t").table())


def test_no_task_changes_what_another_worker_may_fetch(client):
    """Mutating a cache while a worker serializes its owner would deadlock the cluster."""
    cache = {}

    def fill_cache(part):
        cache[part] = True
        return len(cache)

    assert DaskPartitions([dask.delayed(number) for number in range(12)]).map_reduce(fill_cache) == 12


def test_frequency_weights_on_a_cluster(client, claims):
    table = claims.with_columns(claims["w"].ceil())
    frame = dd.from_pandas(table.to_pandas(), npartitions=2)
    options = {"exposure": "t", "weights": "w", "weight_type": "frequency"}
    for function, extra in ((rf.fit, {}), (rf.bayes, {"sampler": "laplace", "seed": 1, "draws": 10})):
        actual, expected = (function("y ~ ns(age, 2)", data, **options, **extra) for data in (frame, table))
        assert actual.nobs == expected.nobs
        assert actual.se == pytest.approx(expected.se, rel=1e-5)


def test_a_refusal_on_a_worker_reaches_the_user(client, claims):
    frame = dd.from_pandas(claims.to_pandas(), npartitions=3)
    with pytest.raises(rf.RatefitError, match=r"'y' is negative in rows .* of partition"):
        rf.fit("y ~ age", frame.assign(y=frame["y"] - 1), exposure="t")


def test_the_command_line_takes_a_scheduler(client, claims, data_directory):
    arguments = [
        str(data_directory / "*.parquet"),
        "--exposure",
        "t",
        "--scheduler",
        client.scheduler.address,
        "--format",
        "json",
    ]
    result = CliRunner().invoke(main, ["fit", arguments[0], FORMULA, *arguments[1:], "--cluster", "clinic"])
    rows = json.loads(result.stdout)["table"]
    assert_tables_close(
        {key: [row[key] for row in rows] for key in rows[0]}, rf.fit(FORMULA, claims, **OPTIONS).table()
    )
    result = CliRunner().invoke(main, ["rates", *arguments, "--events", "y"])
    assert json.loads(result.stdout)["table"][0]["events"] == claims["y"].sum()


@pytest.mark.parametrize("fault", ["cut short", "overwritten", "lacks a column", "absent"])
def test_a_bad_file_on_a_cluster_is_named(client, claims, tmp_path, fault):
    claims.write_parquet(tmp_path / "first.parquet")
    claims.drop(["age"] if fault == "lacks a column" else []).write_parquet(
        bad := tmp_path / "second.parquet"
    )
    content = bad.read_bytes()
    damaged = {
        "cut short": content[:-300],
        "overwritten": content[:4] + bytes(len(content) // 2) + content[4 + len(content) // 2 :],
    }
    bad.write_bytes(damaged.get(fault, content))
    files = tmp_path / ("second.parquet?" if fault == "absent" else "*.parquet")
    result = CliRunner().invoke(main, ["fit", str(files), FORMULA, "--scheduler", client.scheduler.address])
    assert result.exit_code == 2 and "second.parquet" in result.stderr
