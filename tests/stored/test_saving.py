import base64
import dataclasses
import json
import os
import re
from typing import is_typeddict

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from polars.testing import assert_frame_equal
from result_kinds import HERE, KINDS, NEW, build_result, collect_answers, make_cohort

import ratefit as rf
from ratefit.cli import main
from ratefit.serialization import schema
from ratefit.serialization.document import compute_checksum, encode_result
from ratefit.serialization.migrations import migrate_version_1

pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")


@pytest.fixture(scope="module", params=KINDS)
def saved(request, tmp_path_factory):
    result, path = build_result(request.param), tmp_path_factory.mktemp("saved") / "result.json"
    result.save(path)
    return result, path


@pytest.fixture
def model(tmp_path):
    build_result("poisson").save(tmp_path / "model.json")
    return tmp_path / "model.json"


def test_a_loaded_result_answers_exactly_as_the_original(saved):
    original, path = saved
    loaded = rf.load(path)
    assert type(loaded) is type(original)
    np.testing.assert_equal(collect_answers(loaded), collect_answers(original))
    np.testing.assert_equal(loaded.statistics(), original.statistics())
    assert repr(loaded) == repr(original)


def test_saving_a_loaded_result_gives_the_same_file(saved, tmp_path):
    rf.load(saved[1]).save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == saved[1].read_bytes()


def test_methods_that_need_rows_ask_for_them(saved):
    original, path = saved
    loaded, column = rf.load(path), "age" if original.coef else "t"
    by = {"age": [40, 60]} if original.coef else "year"
    with pytest.raises(rf.RatefitError, match="with_data"):
        loaded.adjusted_rates(by)
    assert_frame_equal(
        loaded.with_data(make_cohort().reverse()).adjusted_rates(by), original.adjusted_rates(by)
    )
    for other in (
        make_cohort().head(100),
        make_cohort().with_columns(pl.col(column) + 1),
        make_cohort().with_columns(pl.col(column).reverse()),
    ):
        with pytest.raises(rf.RatefitError, match="not the data"):
            loaded.with_data(other)


def test_the_file_holds_no_rows(saved):
    text = saved[1].read_text()
    arrays = b"".join(base64.b64decode(data) for data in re.findall(r'"base64": "([^"]*)"', text))
    assert arrays
    for column in ("age", "t"):
        actual = [
            v for v in make_cohort()[column].unique() if repr(v) in text or np.float64(v).tobytes() in arrays
        ]
        assert len(actual) <= 6  # the range, knots and a centre


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("version_*/*.json")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_every_released_format_still_opens(path):
    expected, actual = (
        json.loads(path.with_name("answers.txt").read_text())[path.stem],
        collect_answers(rf.load(path)),
    )
    for name in ("table", "counts", "limits"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-12)
    assert (actual["terms"], actual["findings"]) == (expected["terms"], expected["findings"])


@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
def test_there_is_an_example_of_each_kind(version):
    assert {path.stem for path in HERE.glob(f"version_{version}/*.json")} == set(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_migration_keeps_every_bit(kind):
    path = HERE / "version_1" / f"{kind}.json"
    content = json.loads(path.read_text())["result"]
    migrated = json.loads(json.dumps(migrate_version_1(content)))
    assert encode_result(rf.load(path)) == migrated
    if migrated["inference"]["kind"] == "fit":
        expected, actual = content["contents"]["fit"]["normal"]["coefficients"], migrated["inference"]
        assert actual["coefficients"]["values"]["base64"] == expected["mean"]["array"][3]
        assert actual["covariance"]["matrix"]["base64"] == expected["covariance"]["array"][3]
    else:
        expected = content["contents"]["posterior"]["chains"]["chains"]["draws"]["array"][3]
        result = rf.load(path)
        layout, draws = result.model.layout, result.contents.chains.draws
        blocks = (
            draws[..., layout.hyperparameters] / 2,
            layout.drop_hyperparameters(draws),
        )  # format 1's order
        assert np.concatenate(blocks, axis=-1).tobytes() == base64.b64decode(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_migrated_result_accepts_only_its_rows(kind):
    loaded = rf.load(HERE / "version_1" / f"{kind}.json")
    assert len(loaded.with_data(make_cohort().reverse()).residuals()) == 120
    with pytest.raises(rf.RatefitError, match="not the data"):
        loaded.with_data(make_cohort().with_columns(pl.col("y") + 1))


def assert_fields_equal(actual, expected):
    if dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            if field.name not in ("source", "input_paths", "layout"):
                assert_fields_equal(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_fields_equal(*pair)
    elif isinstance(expected, pl.Series):
        assert actual.equals(expected, check_dtypes=True)
    else:
        np.testing.assert_equal(actual, expected)


def test_every_field_is_stored(saved):
    """Fails when a class gains a field that the schema lacks."""
    assert_fields_equal(rf.load(saved[1]), saved[0])


def test_every_key_is_documented():
    manual = (HERE.parents[1] / "docs" / "saving.md").read_text("utf-8")
    keys = {key for block in vars(schema).values() if is_typeddict(block) for key in block.__annotations__}
    assert {key for key in keys if f"`{key}`" not in manual} == set()


@pytest.mark.parametrize("kind", ["poisson", "dense", "moments", "fit", "independent_clusters"])
def test_a_block_of_an_unknown_kind_asks_for_an_upgrade(tmp_path, kind):
    text = (HERE / "version_2" / "absorbed.json").read_text()
    document = json.loads(text.replace(f'"kind": "{kind}"', '"kind": "future"'))
    (path := tmp_path / "model.json").write_text(
        json.dumps(document | {"sha256": compute_checksum(document["result"])})
    )
    with pytest.raises(rf.RatefitError, match=r"newer ratefit.*'future'"):
        rf.load(path)


def test_labels_are_stored_only_for_prediction(tmp_path):
    cohort = make_cohort().with_columns(
        patient=pl.format("NHS-{}", "site:id"), age=pl.when(pl.col("site:id") != 7).then("age")
    )
    cohort.write_csv(path := tmp_path / "private_name.csv")
    rf.fit("y ~ age", path, cluster="patient").save(tmp_path / "fit.json")
    assert not re.search("NHS-|private_name", (tmp_path / "fit.json").read_text())
    posterior = rf.bayes("y ~ (1 | patient)", cohort, sampler="hmc", draws=10, warmup=10, seed=2)
    assert "not_converged" in [finding.code for finding in posterior.findings]
    assert "NHS" not in str(posterior.findings)


def test_save_refuses_to_overwrite_the_input(tmp_path):
    make_cohort().write_csv(path := tmp_path / "cohort.csv")
    before, fit = path.read_bytes(), rf.fit("y ~ age + arm", tmp_path / "*.csv")
    fit.save(tmp_path / "model.json")
    for result in (fit, fit.with_terms("age"), rf.load(tmp_path / "model.json").with_data(path)):
        assert result.model.input_paths == (path.resolve(),)
        with pytest.raises(rf.RatefitError):
            result.save(path)
    assert path.read_bytes() == before


def test_any_damage_is_refused_or_harmless(model):
    content, random = model.read_bytes(), np.random.default_rng(1)
    expected = collect_answers(rf.load(model))
    for index in random.integers(len(content) - 1, size=150):
        for damaged in (content[:index], content[:index] + b"7" + content[index + 1 :]):
            model.write_bytes(damaged)
            try:
                np.testing.assert_equal(collect_answers(rf.load(model)), expected)
            except rf.RatefitError as error:
                assert re.search("damaged|not a result|newer", str(error))


@pytest.mark.parametrize("text", ["", "[1]", '{"a": 1}', "a,b\n1,2", "[" * 100_000])
def test_other_files_are_refused(tmp_path, text):
    (tmp_path / "other").write_text(text)
    with pytest.raises(rf.RatefitError, match="not a"):
        rf.load(tmp_path / "other")


def test_a_newer_format_is_refused_and_a_reformatted_file_is_not(model):
    document, expected = json.loads(model.read_text()), rf.load(model).coef
    model.write_text(json.dumps(document, indent=2, sort_keys=True), encoding="utf-8-sig")
    assert rf.load(model).coef == expected
    model.write_text(json.dumps(document | {"version": 99}))
    with pytest.raises(rf.RatefitError, match="newer ratefit"):
        rf.load(model)


def test_a_failed_save_leaves_the_old_file(model, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    before = model.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(rf.RatefitError, match="No space"):
        build_result("linear").save(model)
    assert model.read_bytes() == before
    assert list(model.parent.iterdir()) == [model]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_command_line_saves_and_predicts_from_file_to_file(tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    make_cohort().write_csv("cohort.csv")
    pl.DataFrame(NEW | {"id": ["a", "b", "c"]}).write_csv("new.csv")
    run = CliRunner().invoke
    assert (
        run(main, ["fit", "cohort.csv", KINDS["poisson"][1], "--exposure", "t", "--save", "m.json"]).exit_code
        == 0
    )
    predict = ["predict", "m.json", "new.csv", "--kind", "count", "--keep", "id", "--output"]
    assert run(main, [*predict, f"out.{suffix}"]).exit_code == 0
    expected = build_result("poisson").predict_count(NEW).select(pl.Series("id", ["a", "b", "c"]), pl.all())
    assert_frame_equal(rf.read(f"out.{suffix}"), expected)
    refused = run(main, [*predict, "new.csv"])
    assert refused.exit_code == 2 and "overwritten" in refused.stderr
    assert pl.read_csv("new.csv").height == 3
