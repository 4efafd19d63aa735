"""The design as an operator, against the same sums on a matrix built without categorical blocks."""

import numpy as np
import pytest
from model_matrices import EncodedFormula
from numpy.testing import assert_allclose

from ratefit.linalg import design as design_module
from ratefit.model import design_layout as layout

ROW_COUNT = 1500
FORMULAS = [
    "a",
    "0 + a",
    "a + b + c + wide + x + z",
    "a*b + wide*c",
    "a*x + wide*z + c:x",
    "0 + a:x",
    "b:x",
    "a*ns(x, 2) + wide + a:x:z",
    "wide + wider + bands(z, 5)",
]


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, rtol=1e-10, atol=1e-9)


@pytest.fixture(scope="module", params=FORMULAS)
def design_pair(request):
    rng = np.random.default_rng(3)
    levels = {"a": 6, "b": 2, "c": 3, "wide": 30, "wider": 40}
    data = {name: rng.integers(count, size=ROW_COUNT).astype(str) for name, count in levels.items()}
    data |= {"y": np.ones(ROW_COUNT), "x": rng.normal(size=ROW_COUNT), "z": rng.normal(size=ROW_COUNT)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_DENSE_VALUES", 0)
        (design,) = EncodedFormula("y ~ " + request.param, data).designs
        patch.setattr(layout, "_DENSE_VALUES", 10**9)
        (dense,) = EncodedFormula("y ~ " + request.param, data).designs
    assert design.categorical_blocks and not dense.categorical_blocks
    return design, dense


@pytest.fixture(params=["categorical", "dense"])
def case(design_pair, request):
    return design_pair[request.param == "dense"], design_pair[1].dense.T, np.random.default_rng(4)


def test_to_dense_select_rows_and_squared_entries(case):
    design, X, rng = case
    assert_close(design.to_dense().T, X)
    assert_close(design.with_squared_entries().to_dense().T, X**2)
    for rows in (slice(10, 50), rng.integers(ROW_COUNT, size=30), slice(0, 0)):
        assert_close(design.select_rows(rows).to_dense().T, X[rows])


@pytest.mark.parametrize("batch", [(), (3,), (0,)])
def test_products(case, batch):
    design, X, rng = case
    b, r = rng.normal(size=(*batch, design.column_count)), rng.normal(size=(*batch, ROW_COUNT))
    assert_close(design.multiply_coefficients(b), b @ X.T)
    assert_close(design.multiply_transposed(r), r @ X)


@pytest.mark.parametrize("block_values", [100, 10**9])
def test_gram_and_quadratic(case, block_values, monkeypatch):
    monkeypatch.setattr(design_module, "BLOCK_VALUES", block_values)
    design, X, rng = case
    weights, M = rng.poisson(2, ROW_COUNT) / 2, rng.normal(size=(design.column_count,) * 2)
    assert_close(design.compute_gram(weights), X.T * weights @ X)
    assert_close(design.compute_quadratic_forms(M + M.T), (X @ (M + M.T) * X).sum(axis=1))


@pytest.mark.parametrize("groups", [3, 60, 7000])
def test_by_group(case, groups):
    design, X, rng = case
    codes, r = rng.integers(groups, size=ROW_COUNT).astype(np.int16), rng.normal(size=ROW_COUNT)
    expected = np.zeros((groups, design.column_count))
    np.add.at(expected, codes, X * r[:, None])
    assert_close(design.sum_by_group(codes, groups, r), expected.T)


def test_no_rows_give_zero_sums(case):
    design = case[0].select_rows(slice(0, 0))
    empty, column_count = np.empty(0), design.column_count
    assert_close(design.compute_gram(empty), np.zeros((column_count, column_count)))
    assert_close(design.multiply_transposed(empty), np.zeros(column_count))
    assert_close(design.compute_quadratic_forms(np.eye(column_count)), empty)
    assert_close(design.sum_by_group(np.empty(0, int), 2, empty), np.zeros((column_count, 2)))


def test_transform_columns(case):
    design, X, rng = case
    column_count = design.column_count
    shuffled = np.eye(column_count)[:, rng.permutation(column_count)]
    mixed = np.where(rng.random(column_count) < 0.4, rng.normal(size=(column_count, column_count)), shuffled)
    for basis in (shuffled, shuffled[:, ::2], mixed, 2 * shuffled, shuffled[:, [0, 1, 0]], mixed[:, :0]):
        transformed, expected = design.transform_columns(basis), X @ basis
        b = rng.normal(size=transformed.column_count)
        assert_close(transformed.to_dense().T, expected)
        assert_close(transformed.multiply_coefficients(b), expected @ b)
        assert_close(transformed.compute_gram(np.ones(ROW_COUNT)), expected.T @ expected)
