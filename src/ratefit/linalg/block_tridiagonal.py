"""The Cholesky factorization of a sparse matrix, ordered to be block tridiagonal with dense blocks.

With D_k the Schur complement of diagonal block k, B_k the block below it and E_k = B_k D_k^-1, the blocks of
the inverse S follow backward (Takahashi, Fagan and Chin 1973):

    S[k + 1, k] = -S[k + 1, k + 1] E_k,    S[k, k] = D_k^-1 - E_k' S[k + 1, k].
"""

from itertools import pairwise

import numpy as np
from scipy.linalg import lapack
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import reverse_cuthill_mckee

from ratefit.arrays import Array

MIN_BLOCK_SIZE = 48  # below this, a block costs more in calls than in arithmetic


class BlockLayout:
    """The reverse Cuthill-McKee order of a pattern, its blocks, and each entry's position in their storage.

    Panel k holds diagonal block k and the block below it. `rows` and `columns` are the entries off the
    diagonal, in one triangle. `positions` has those of the diagonal first.
    """

    def __init__(self, size: int, rows: Array, columns: Array) -> None:
        self.order = np.arange(size)
        if size > 2 * MIN_BLOCK_SIZE:
            graph = csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
            self.order = reverse_cuthill_mckee(graph).astype(np.intp)
        rank = np.argsort(self.order)
        low, high = (np.append(rank, pick(rank[rows], rank[columns])) for pick in (np.minimum, np.maximum))
        reach = np.arange(size)
        np.maximum.at(reach, low, high)
        reach, edges = np.maximum.accumulate(reach), [0]
        while (start := edges[-1]) < size:
            stop = max(start + MIN_BLOCK_SIZE, int(reach[start - 1]) + 1 if start else 0)
            edges.append(size if stop + MIN_BLOCK_SIZE > size else stop)
        self.edges, self.sizes = np.array(edges), np.diff(edges)
        self.spans = [slice(*bounds) for bounds in pairwise([*edges, size])]  # the last is empty
        heights = self.sizes + np.append(self.sizes[1:], 0)[: len(self.sizes)]
        self.offsets = np.append(0, np.cumsum(heights * self.sizes)).astype(np.intp)
        block = np.searchsorted(self.edges, low, "right") - 1
        first = self.edges[block]
        self.positions = self.offsets[block] + (high - first) * self.sizes[block] + low - first
        self.cost = float((self.sizes.astype(float) ** 3).sum())

    def split_panels(self, storage: Array) -> list[Array]:
        spans = zip(self.offsets[:-1], self.offsets[1:], self.sizes, strict=True)
        return [storage[start:stop].reshape(-1, size) for start, stop, size in spans]


class BlockTridiagonalCholesky:
    """The factor L of L L'. Raises `np.linalg.LinAlgError` unless the matrix is positive definite."""

    def __init__(self, layout: BlockLayout, values: Array) -> None:
        self._layout, storage = layout, np.zeros(layout.offsets[-1])
        storage[layout.positions] = values
        self._inverse_roots: list[Array] = []
        self._lower_blocks: list[Array] = []
        self.log_determinant = 0.0
        for panel in layout.split_panels(storage):
            block, below = panel[: panel.shape[1]], panel[panel.shape[1] :]
            if self._lower_blocks:
                block -= self._lower_blocks[-1] @ self._lower_blocks[-1].T
            root, failed = lapack.dpotrf(block, lower=1)
            if failed:
                raise np.linalg.LinAlgError
            self.log_determinant += 2 * float(np.log(root.diagonal()).sum())
            self._inverse_roots.append(lapack.dtrtri(root, lower=1, overwrite_c=1)[0])
            self._lower_blocks.append(below @ self._inverse_roots[-1].T)

    def solve_forward(self, right: Array) -> Array:
        """Compute L^-1 `right`, for shape (size, count). The result's rows are in block order."""
        result = right[self._layout.order]
        blocks = [result[span] for span in self._layout.spans]
        for k, (root, lower) in enumerate(zip(self._inverse_roots, self._lower_blocks, strict=True)):
            blocks[k][...] = root @ blocks[k]
            blocks[k + 1] -= lower @ blocks[k]
        return result

    def solve_backward(self, right: Array) -> Array:
        """Compute L'^-1 `right`, whose rows are in block order and are overwritten."""
        blocks = [right[span] for span in self._layout.spans]
        for k in reversed(range(len(self._inverse_roots))):
            blocks[k][...] = self._inverse_roots[k].T @ (blocks[k] - self._lower_blocks[k].T @ blocks[k + 1])
        result = np.empty_like(right)
        result[self._layout.order] = right
        return result

    def compute_inverse_values(self) -> Array:
        """Compute the inverse at the entries of the matrix."""
        storage, following = np.empty(self._layout.offsets[-1]), np.empty((0, 0))
        panels = zip(self._layout.split_panels(storage), self._inverse_roots, self._lower_blocks, strict=True)
        for panel, root, lower in reversed(list(panels)):
            multipliers = lower @ root
            panel[len(root) :] = -following @ multipliers
            following = panel[: len(root)] = root.T @ root - multipliers.T @ panel[len(root) :]
        return storage[self._layout.positions]
