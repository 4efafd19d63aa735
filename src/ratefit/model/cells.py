"""A model of factors alone, collapsed to a row for each cell."""

import math
from dataclasses import replace

import numpy as np

from ratefit.arrays import Array
from ratefit.data.partitions import InMemoryPartitions
from ratefit.linalg.design import Design
from ratefit.model.partition import EncodedPartition
from ratefit.model.problem import Problem

_MIN_ROWS = 20_000
_MAX_CELLS = 1_000_000


def collapse_cells(problem: Problem) -> Problem | None:
    """A row for each cell of the factors, if nothing else varies. The Poisson likelihood is the same."""
    if problem.row_count < _MIN_ROWS or problem.level_counts:
        return None
    empty = problem.partitions.find_first(lambda part: part.design.select_rows(np.arange(0)))
    if (
        empty is None
        or len(empty.dense)
        or any(block.values is not None for block in empty.categorical_blocks)
    ):
        return None
    shape = [block.cell_count for block in empty.categorical_blocks]
    if (count := math.prod(shape)) > min(_MAX_CELLS, problem.row_count // 4):
        return None

    def sum_cells(part: EncodedPartition) -> tuple[Array, Array]:
        first, *others = part.design.categorical_blocks
        cells = first.codes
        for block in others:
            cells = block.combine_codes(cells)
        return np.bincount(cells, part.apply_weights(part.y), count), np.bincount(
            cells, part.apply_weights(np.exp(part.offset)), count
        )

    events, exposure = problem.partitions.map_reduce(sum_cells)
    used = np.flatnonzero(exposure)
    blocks = tuple(
        replace(s, codes=c)
        for s, c in zip(empty.categorical_blocks, np.unravel_index(used, shape), strict=True)
    )
    offset = np.log(exposure[used])
    rows = EncodedPartition(
        events[used],
        Design(problem.column_count, np.empty((0, len(used))), empty.dense_indexes, blocks),
        offset,
        offset,
    )
    return replace(problem, partitions=InMemoryPartitions([rows]), row_count=len(used))
