"""Sparse tables of one grouping's levels by another's, kept in the pieces that partitions gave."""

from typing import Any

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.sparse.linalg import LinearOperator

from ratefit.arrays import Array
from ratefit.data.partitions import sum_results
from ratefit.parallel import map_in_threads, split_range

Entries = tuple[Array, Array, Array]  # row, column and value


def to_sparse(pieces: list[Entries], shape: tuple[int, int] | None = None) -> Any:
    row, column, value = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
    return coo_array((value, (row, column)), shape or (row.max(initial=0) + 1, column.max(initial=0) + 1))


def merge_entries(pieces: list[Entries]) -> tuple[Entries, int]:
    merged = to_sparse(pieces).tocsr().tocoo()
    return (merged.row.astype(np.int32), merged.col.astype(np.int32), merged.data), merged.nnz


def to_operator(pieces: list[Entries], shape: tuple[int, int]) -> Any:
    """For products only, which threads share. The pieces are not copied into one matrix."""
    matrices = list(map_in_threads(lambda piece: coo_array((piece[2], piece[:2]), shape), pieces))
    transposes = [matrix.T for matrix in matrices]

    def multiply_vectors(vectors: Array, terms: list[Any] = matrices) -> Array:
        product: Array = sum_results(map_in_threads(lambda matrix: matrix @ vectors, terms))
        return product

    def multiply_transposed(vectors: Array) -> Array:
        return multiply_vectors(vectors, transposes)

    return LinearOperator(
        shape, multiply_vectors, multiply_transposed, multiply_vectors, float, multiply_transposed
    )


def find_connected_components(pieces: list[Entries], shape: tuple[int, int]) -> Array:
    """A label for each row and then each column, equal for those that positive entries link.

    The first few entries usually link everything, so the rest are looked at only while they might matter.
    """
    count, labels = sum(shape), np.arange(sum(shape))
    for row, column, value in pieces:
        for span in split_range(len(row), 4 * len(labels)):
            left, right = labels.take(row[span]), labels[shape[0] :].take(column[span])
            new = np.flatnonzero((left != right) & (value[span] > 0))
            if len(new):
                graph = to_sparse([(left[new], right[new], np.ones(len(new)))], (count, count))
                count, joined = connected_components(graph.tocsr(), directed=False)
                labels = joined.take(labels)
            if count == 1:
                return labels
    return labels
