"""The symbolic analysis of a sparse Cholesky factorization, as index arrays that NumPy can run.

Each round eliminates, all at once, a set of nodes of low degree of which no two are adjacent (multiple
minimum degree; Liu 1985, ACM TOMS 11:141). That takes one round for each effect of a random slope's level,
and a logarithmic number for a series. What remains, such as a lattice, is factorized in dense blocks.

Values are stored in slots: the diagonal, then the matrix's entries below it, then the fill.
"""

import math
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.linalg.block_tridiagonal import MIN_BLOCK_SIZE, BlockLayout

_LOW_DEGREE = 4
# A node of degree d costs about d² indexed operations in a round, and w² in BLAS in a block of size w. The
# square root of the ratio of their measured speeds is this.
_BLOCK_SIZE_PER_DEGREE = 12
_MIN_ROUND_SAVING = 1e6  # in BLAS operations; a round's calls take as long as these
_SELECTION_PASSES = 3


class Round(NamedTuple):
    """An entry joins a pivot to a neighbor. A pair is two entries of one pivot, and updates one slot."""

    pivots: Array
    starts: Array  # of each pivot's entries, and their end
    owners: Array  # for each entry, the index of its pivot in `pivots`
    slots: Array  # for each entry
    neighbors: Array  # distinct
    neighbor_indexes: Array  # for each entry
    first_entries: Array  # for each pair
    second_entries: Array
    targets: Array  # the distinct slots that pairs update
    target_indexes: Array  # for each pair


class EliminationPlan:
    """`keys` are `row * size + column` of the distinct entries below the diagonal, in ascending order.

    The rounds stop before they would have over `max_pair_count` pairs.
    """

    def __init__(self, size: int, keys: Array, max_pair_count: float = math.inf) -> None:
        self.size, self.entry_count, self.slot_count = size, size + len(keys), size + len(keys)
        self.rounds: list[Round] = []
        self._keys, self._slots = keys, np.arange(size, self.slot_count)
        self._is_active, self._pair_budget = np.ones(size, bool), max_pair_count
        self._tie_breakers = np.random.default_rng(0).permutation(size)
        while self._add_round(_LOW_DEGREE, self._is_active.sum() / 50):
            pass
        self._lay_out_remainder()
        block_size, round_count = math.sqrt(self.layout.cost / max(len(self.remainder), 1)), len(self.rounds)
        while block_size > _LOW_DEGREE * _BLOCK_SIZE_PER_DEGREE and self._add_round(
            block_size / _BLOCK_SIZE_PER_DEGREE, _MIN_ROUND_SAVING / block_size**2
        ):
            block_size = min(block_size, int(self._is_active.sum()))
        if len(self.rounds) > round_count:
            self._lay_out_remainder()

    def _lay_out_remainder(self) -> None:
        self.remainder, index = np.flatnonzero(self._is_active), np.cumsum(self._is_active) - 1
        self.remainder_slots = np.append(self.remainder, self._slots)
        self.layout = BlockLayout(len(self.remainder), *(index[i] for i in np.divmod(self._keys, self.size)))

    def _select_pivots(self, rows: Array, columns: Array, degrees: Array, is_candidate: Array) -> Array:
        """Find an independent set that prefers low degrees (Luby 1986, SIAM J. Comput. 15:1036)."""
        priority, is_pivot = degrees * self.size + self._tie_breakers, np.zeros(self.size, bool)
        for _ in range(_SELECTION_PASSES):
            is_contested = is_candidate[rows] & is_candidate[columns]
            rows, columns, is_selected = rows[is_contested], columns[is_contested], is_candidate.copy()
            is_selected[np.where(priority[rows] > priority[columns], rows, columns)] = False
            is_pivot |= is_selected
            is_candidate = is_candidate & ~is_selected
            is_candidate[rows[is_selected[columns]]] = is_candidate[columns[is_selected[rows]]] = False
        return is_pivot

    def _add_round(self, max_degree: float, min_pivot_count: float) -> bool:
        rows, columns = np.divmod(self._keys, self.size)
        degrees = np.bincount(rows, minlength=self.size) + np.bincount(columns, minlength=self.size)
        is_candidate = self._is_active & (degrees <= max_degree)
        is_small = self._is_active.sum() < 2 * MIN_BLOCK_SIZE and len(rows) > 0
        # About half of the candidates are eliminated at their present degree or a higher one.
        if is_small or not is_candidate.any() or (degrees[is_candidate] ** 2).sum() / 4 > self._pair_budget:
            return False
        is_pivot = self._select_pivots(rows, columns, degrees, is_candidate)
        pivots = np.flatnonzero(is_pivot)
        if len(pivots) < min_pivot_count:
            return False
        is_row = is_pivot[rows]
        is_incident = is_row | is_pivot[columns]
        incident = np.flatnonzero(is_incident)
        # A stable sort leaves each pivot's neighbors in ascending order.
        incident = incident[np.argsort(np.where(is_row, rows, columns)[incident], kind="stable")]
        neighbors = np.where(is_row, columns, rows)[incident]
        starts, owners = (
            np.append(0, degrees[pivots].cumsum()),
            np.arange(len(pivots)).repeat(degrees[pivots]),
        )
        earlier_counts = np.arange(len(owners)) - starts[owners]
        first = np.arange(len(owners)).repeat(earlier_counts)
        second = np.arange(len(first)) + (starts[owners] + earlier_counts - earlier_counts.cumsum())[first]
        keys, target_indexes = np.unique(
            neighbors[first] * self.size + neighbors[second], return_inverse=True
        )
        slots, self._keys, self._slots = (
            self._slots[incident],
            self._keys[~is_incident],
            self._slots[~is_incident],
        )
        targets, distinct = self._insert_fill(keys), np.unique(neighbors, return_inverse=True)
        self.rounds.append(
            Round(
                pivots,
                starts,
                owners,
                slots,
                distinct[0],
                distinct[1],
                first,
                second,
                targets,
                target_indexes,
            )
        )
        self._is_active &= ~is_pivot
        self._pair_budget -= len(first)
        return True

    def _insert_fill(self, keys: Array) -> Array:
        """Return the slots of `keys`, after allocating those that are new."""
        indexes = np.searchsorted(self._keys, keys)
        is_new, slots = np.append(self._keys, -1)[indexes] != keys, np.append(self._slots, -1)[indexes]
        slots[is_new] = self.slot_count + np.arange(is_new.sum())
        self.slot_count += int(is_new.sum())
        self._keys = np.insert(self._keys, indexes[is_new], keys[is_new])
        self._slots = np.insert(self._slots, indexes[is_new], slots[is_new])
        return np.asarray(slots)
