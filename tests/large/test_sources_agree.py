"""Streamed, Dask and in-memory data give the same answers."""

import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from polars.testing import assert_frame_equal

import ratefit as rf
from ratefit.cli import main
from ratefit.data import spool
from ratefit.data.distributed import DaskPartitions

pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")

MODELS = [
    ("y ~ ns(age, 4) + region", {}),
    ("y ~ bands(age, 3) * region", {"se": "HC3", "weights": "w"}),
    ("y ~ poly(age, 2) + factor(plan)", {"se": "quasi"}),
    ("y ~ s(age, k=5) + region", {}),
    ("y ~ age + region", {"family": "negbin", "se": "model"}),
    ("y ~ age + region", {"cluster": "clinic"}),
    ("y ~ age + region | clinic + plan", {"se": "HC0", "cluster": ["clinic", "plan"]}),
    ("y ~ age + region | clinic", {}),
    ("y ~ age + rare + I(age / 2) + region", {"se": "HC0"}),
    ("y ~ age + region + (1 | clinic)", {}),
    ("y ~ age + region", {"cluster": "clinic", "correlation": "exchangeable"}),
]


@pytest.fixture(params=["parquet", "csv", "lazy", "dask"])
def large_source(request, data_directory, partitions):
    if request.param == "dask":
        with dask.config.set(scheduler="synchronous"):
            yield dd.from_map(pl.DataFrame.to_pandas, partitions, meta=partitions[1].to_pandas().iloc[:0])
        return
    request.getfixturevalue("streaming")
    yield (
        pl.scan_parquet(data_directory / "*.parquet")
        if request.param == "lazy"
        else data_directory / f"*.{request.param}"
    )


@pytest.mark.parametrize(("formula", "options"), MODELS)
def test_fits_agree(claims, large_source, formula, options):
    actual, expected = (rf.fit(formula, data, exposure="t", **options) for data in (large_source, claims))
    assert not actual.model.source.is_in_memory
    assert list(actual.coef) == list(expected.coef)
    for column in ("estimate", "se", "lower"):
        errors = ((actual.table()[column] - expected.table()[column]) / expected.table()["se"]).to_numpy()
        np.testing.assert_allclose(errors, 0 * expected.table()["se"].to_numpy(), atol=1e-6)
    assert (actual.nobs, actual.deviance) == pytest.approx((expected.nobs, expected.deviance), rel=1e-8)
    assert sorted(f.code for f in actual.findings) == sorted(f.code for f in expected.findings)


def test_estimands_and_rates_agree(claims, large_source):
    actual, expected = (rf.fit("y ~ age * region", data, exposure="t") for data in (large_source, claims))
    assert_frame_equal(actual.adjusted_rates("region"), expected.adjusted_rates("region"), rel_tol=1e-6)
    assert_frame_equal(actual.with_se(cluster="clinic").table(), expected.with_se(cluster="clinic").table())
    tables = [
        rf.rates(data, events="y", exposure="t", by=["region", "bands(age, 3)"])
        for data in (large_source, claims)
    ]
    assert_frame_equal(*tables, rel_tol=1e-9)


@pytest.mark.parametrize("sampler", ["laplace", "auto"])
def test_posteriors_agree(claims, large_source, sampler):
    options = {"exposure": "t", "sampler": sampler, "seed": 1, "draws": 400}
    actual, expected = (
        rf.bayes("y ~ age + region", data, **options).table() for data in (large_source, claims)
    )
    assert ((actual["estimate"] - expected["estimate"]) / expected["se"]).abs().max() < 0.2
    np.testing.assert_allclose(actual["se"], expected["se"], rtol=0.12)


def test_what_needs_all_the_rows_is_refused(large_source):
    fit = rf.fit("y ~ age", large_source, exposure="t")
    for call in (fit.residuals, fit.influence, lambda: fit.with_se("HAC"), lambda: fit.with_se("bootstrap")):
        with pytest.raises(rf.RatefitError, match="streamed or distributed"):
            call()


def test_a_report_is_written(streaming, data_directory, tmp_path):
    rf.fit("y ~ age + region", data_directory / "*.parquet", exposure="t").report(tmp_path / "report.html")
    assert "region[west]" in (tmp_path / "report.html").read_text()


def test_a_bad_value_is_named_by_its_row(streaming, claims, tmp_path):
    claims.with_columns(t=pl.when(pl.int_range(6_000) == 4_999).then(-1).otherwise("t")).write_csv(
        tmp_path / "a.csv"
    )
    with pytest.raises(rf.RatefitError, match="'t' is negative in row 5000"):
        rf.fit("y ~ age", tmp_path / "a.csv", exposure="t")


@pytest.mark.parametrize("fault", ["corrupt", "columns"])
def test_a_bad_file_is_named(streaming, claims, tmp_path, fault):
    claims.write_parquet(tmp_path / "first.parquet")
    claims.drop("age" if fault == "columns" else "w").write_parquet(bad := tmp_path / "second.parquet")
    if fault == "corrupt":
        bad.write_bytes(bad.read_bytes()[:-300])
    with pytest.raises(rf.RatefitError, match=r"second\.parquet"):
        rf.fit("y ~ age", tmp_path / "*.parquet", exposure="t")


def test_a_csv_is_parsed_once_and_passes_are_few(streaming, data_directory, monkeypatch):
    from ratefit.data.files import reading

    read_calls, read_batches = [], reading.read_batches
    monkeypatch.setattr(
        reading, "read_batches", lambda *a, **k: read_calls.append(a) or read_batches(*a, **k)
    )
    rows = rf.fit("y ~ age + region", data_directory / "*.csv", exposure="t").model.source.partitions
    assert isinstance(rows, spool.SpooledPartitions)
    assert len(read_calls) == 1 and rows.spool.passes <= 8


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_no_temporary_file_survives_an_interrupt(tmp_path):
    script = (
        "import numpy as np, time; from ratefit.data.spool import Spool\n"
        "spool = Spool([np.ones(100_000)]); print(flush=True); time.sleep(60)"
    )
    command = [sys.executable, "-c", f"import tempfile; tempfile.tempdir = {str(tmp_path)!r}\n{script}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predictions_stream_from_file_to_file(
    streaming, claims, data_directory, tmp_path, monkeypatch, suffix
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, output = tmp_path / "model.json", tmp_path / f"out.{suffix}"
    for rows, status in ((claims.filter(pl.col("region") != "west"), 2), (claims, 0)):
        fit = rf.fit("y ~ age + region", rows, exposure="t")
        fit.save(model)
        result = CliRunner().invoke(
            main, ["predict", str(model), str(data_directory / "*.parquet"), "--output", str(output)]
        )
        assert result.exit_code == status
        assert ("'west'" in result.stderr) == bool(status)
        assert set(tmp_path.iterdir()) == ({model} if status else {model, output})
    written = pl.read_csv(output) if suffix == "csv" else pl.read_parquet(output)
    assert_frame_equal(written, fit.predict_rate(claims))


def test_profiles_quadrature_and_log_likelihoods_agree(claims, large_source):
    options = {"exposure": "t", "quadrature": 5}
    actual, expected = (rf.fit("y ~ age + (1 | clinic)", data, **options) for data in (large_source, claims))
    point = expected.coef | {"sd(clinic)": [0.1, 1]}
    assert actual.compute_log_likelihood(point) == pytest.approx(expected.compute_log_likelihood(point))
    actual, expected = (rf.fit("y ~ age", data, exposure="t") for data in (large_source, claims))
    assert_frame_equal(actual.rate_ratios(interval="profile"), expected.rate_ratios(interval="profile"))


def test_a_task_may_use_a_lazy_import_that_the_client_has_not_resolved():
    lazy_globals = runpy.run_path(Path(__file__).with_name("lazy_task.py"))
    partitions = DaskPartitions([dask.delayed(0.25), dask.delayed(0.5)], dask.get)
    assert partitions.map_reduce(lazy_globals["count_parts"]) == 6
