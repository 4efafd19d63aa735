"""The factorizations of Z'WZ + Q against dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

from ratefit.linalg import sparse_block
from ratefit.linalg.information import Precision
from ratefit.linalg.sparse_block import SparseBlock


def build_lattice(side):
    path = sparse.eye_array(side, k=-1)
    return sparse.kronsum(path, path).nonzero()


def build_crossing(random, count, entry_count):
    return count + random.integers(count, size=entry_count), random.integers(count, size=entry_count)


def build_pattern(name, random):
    """Return the level counts, and the rows and columns below the diagonal."""
    nodes = np.arange(600)
    return {
        "diagonal": ((600,), (nodes[:0], nodes[:0])),
        "series": ((600,), (nodes[1:], nodes[:-1])),
        "blocks": ((600,), sparse.kron(np.tri(6, k=-1), sparse.eye_array(100)).nonzero()),
        "lattice": ((625,), build_lattice(25)),
        "bordered": ((600, 5), (np.r_[nodes[1:], 600 + nodes % 5], np.r_[nodes[:-1], nodes])),
        "sparse crossing": ((300, 300), build_crossing(random, 300, 900)),
        "crossing": ((300, 300), build_crossing(random, 300, 9000)),
        "coupled crossing": (
            (300, 300),
            np.hstack([build_crossing(random, 300, 9000), [nodes[1:300], nodes[:299]]]),
        ),
    }[name]


def build_matrices(name, constraints=None):
    random = np.random.default_rng(2)
    level_counts, (rows, columns) = build_pattern(name, random)
    size, values = sum(level_counts), random.uniform(-1, 2, len(rows))
    lower = sparse.coo_array((values, (rows, columns)), (size, size)).toarray()
    dense = lower + lower.T
    dense += np.diag(np.abs(dense).sum(axis=1) + 0.1)
    precision = Precision(dense.diagonal(), (rows, columns, values), constraints)
    return SparseBlock.from_precision(precision, level_counts), dense


@pytest.mark.parametrize(
    "name", ["diagonal", "series", "blocks", "lattice", "bordered", "sparse crossing", "crossing"]
)
def test_the_direct_factorization_is_exact(name):
    block, dense = build_matrices(name)
    inverse, (rows, columns, _) = np.linalg.inv(dense), block.precision.lower_entries
    assert block.is_direct
    assert block.log_determinant == pytest.approx(np.linalg.slogdet(dense)[1], rel=1e-12)
    assert_allclose(block.solve_system(dense[:3]), np.eye(3, len(dense)), atol=1e-12)
    assert_allclose(block.compute_level_variances(), inverse.diagonal(), rtol=1e-11)
    assert_allclose(block.compute_prior_covariances(), inverse[rows, columns], atol=1e-12)
    rows, columns = np.arange(300, 600), np.arange(300)[::-1]
    assert_allclose(block.compute_inverse_entries(rows, columns), inverse[rows, columns], atol=1e-12)
    root = block.color_noise(np.eye(len(dense)))
    assert_allclose(root.T @ root, inverse, atol=1e-12)


def test_constraints_restrict_the_matrix_to_their_null_space():
    constraints = np.array([np.arange(625) < 200, np.arange(625) >= 300], float)
    block, dense = build_matrices("lattice", sparse.csr_array(constraints))
    basis = linalg.null_space(constraints)
    inverse = basis @ np.linalg.solve(basis.T @ dense @ basis, basis.T)
    assert block.log_determinant == pytest.approx(np.linalg.slogdet(basis.T @ dense @ basis)[1], abs=1e-5)
    assert_allclose(block.solve_system(dense[:2]), dense[:2] @ inverse, atol=1e-7)
    assert_allclose(block.compute_level_variances(), inverse.diagonal(), rtol=1e-7)
    assert_allclose(block.compute_prior_covariances(), inverse[block.precision.lower_entries[:2]], atol=1e-7)
    assert_allclose(block.compute_effective_df(), 0, atol=1e-7)  # there are no data


@pytest.mark.parametrize("name", ["sparse crossing", "crossing", "coupled crossing"])
def test_the_iterative_estimates_are_close_and_repeatable(name, monkeypatch):
    monkeypatch.setattr(sparse_block, "_MAX_DENSE_SIZE", 1)
    monkeypatch.setattr(sparse_block, "_MAX_BLOCK_SIZE", 1)
    block, dense = build_matrices(name)
    inverse, (rows, columns, _) = np.linalg.inv(dense), block.precision.lower_entries
    assert not block.is_direct
    assert_allclose(block.solve_system(dense[:3]), np.eye(3, len(dense)), atol=1e-8)
    refined = block.log_determinant - block.compute_determinant_error()
    assert refined == pytest.approx(np.linalg.slogdet(dense)[1], abs=0.5)
    ratios = block.compute_level_variances() / inverse.diagonal()
    assert abs(ratios.mean() - 1) < 0.01 and ratios.std() < 0.06
    sds = np.sqrt(inverse.diagonal())
    errors = (block.compute_prior_covariances() - inverse[rows, columns]) / (sds[rows] * sds[columns])
    assert abs(errors.mean()) < 0.003 and errors.std() < 0.08
    assert block.log_determinant == build_matrices(name)[0].log_determinant


def test_an_indefinite_matrix_gives_an_ascent_step_and_no_determinant():
    entries = np.array([1]), np.array([0]), np.array([3.0])
    block = SparseBlock.from_precision(Precision(np.ones(2), entries))
    gradient = np.array([1.0, -1.0])
    assert block.solve_system(gradient) @ gradient > 0
    assert np.isnan(block.log_determinant)
