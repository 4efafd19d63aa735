"""A compound family gives one answer in memory, streamed and on Dask, with empty partitions too."""

import pickle

import pytest
from numpy.testing import assert_allclose

import ratefit as rf

OPTIONS = {"streamed": {"hurdle": "~ rare + age"}, "dask": {"zero_inflation": "~ 1"}}


@pytest.mark.parametrize("source", ["streamed", "dask"])
def test_sources_agree_for_a_compound_family(source, claims, data_directory, request):
    options = OPTIONS[source] | {"exposure": "t", "cluster": "clinic"}
    expected, data = rf.fit("y ~ region", claims, **options), str(data_directory / "part*.parquet")
    request.getfixturevalue("streaming")
    if source == "dask":
        data = pytest.importorskip("dask.dataframe").read_parquet(data).repartition(npartitions=2)
    actual = rf.fit("y ~ region", data, **options)
    assert_allclose(actual.table()[:, 1:5], expected.table()[:, 1:5], rtol=1e-4)
    assert [finding.code for finding in actual.findings] == [finding.code for finding in expected.findings]
    ratios = pickle.loads(pickle.dumps(actual)).estimate_overall_ratios()
    assert_allclose(ratios[:, 3:6], expected.estimate_overall_ratios()[:, 3:6], rtol=1e-4)
