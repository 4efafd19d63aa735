"""Sums over the partitions of a model frame, by the cells of a rate table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from ratefit.data.partitions import ConcatenationBuffer
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame
from ratefit.formula.model_spec import ModelSpec

# Grouping keys: a level code for each variable, and the labels of the sampling design.
CELL_KEYS = pl.col("^key_cell.*$")
STRATUM_KEY, UNIT_KEY = "key_stratum", "key_unit"
_ALL_KEYS = pl.col("^key_.*$")


@dataclass(frozen=True)
class RateSpec(ModelSpec):
    """A specification whose chunks keep `variance_column`, which a rate table needs for each cell."""

    @cached_property
    def numeric(self) -> frozenset[str]:
        return super().numeric | {name for name in [self.variance_column] if name is not None}


def sum_by_keys(frame: ModelFrame, tabulate_rows: Callable[[Chunk], pl.DataFrame]) -> pl.DataFrame:
    """Sum the other columns of `tabulate_rows` by its key columns, in one pass. The keys are sorted."""

    def sum_chunk(chunk: Chunk) -> pl.DataFrame:
        return _merge_sums([tabulate_rows(chunk).with_columns(pl.exclude("^key_.*$").cast(pl.Float64))])[0]

    return merge_chunk_sums(frame, sum_chunk)


def merge_chunk_sums(frame: ModelFrame, sum_chunk: Callable[[Chunk], pl.DataFrame]) -> pl.DataFrame:
    """Like `sum_by_keys`, where `sum_chunk` returns one row for each combination of keys in its chunk."""

    def buffer_sums(chunk: Chunk) -> ConcatenationBuffer[pl.DataFrame] | None:
        if not chunk.row_count:
            return None
        sums = sum_chunk(chunk)
        return ConcatenationBuffer([sums], sums.height, _merge_sums)

    buffer = frame.chunks.map_reduce(buffer_sums)
    if buffer is None:
        raise AssertionError("a model frame has rows")
    sums = buffer.pieces[0] if len(buffer.pieces) == 1 else buffer.concatenate_pieces()
    return sums.sort(_ALL_KEYS)


def _merge_sums(pieces: Sequence[pl.DataFrame]) -> tuple[pl.DataFrame, int]:
    sums = pl.concat(pieces, how="vertical_relaxed").group_by(_ALL_KEYS).sum()
    return sums, sums.height


def join_cells(rows: pl.DataFrame, cells: pl.DataFrame) -> pl.DataFrame:
    """Add the columns of its cell to each row."""
    return rows.join(cells, on=cells.select(CELL_KEYS).columns, maintain_order="left")


def get_design_keys(spec: ModelSpec, chunk: Chunk) -> dict[str, pl.Series]:
    """Return each row's stratum, and its cluster if there are clusters."""
    names = {STRATUM_KEY: spec.strata, UNIT_KEY: spec.clusterings[0].name if spec.clusters else None}
    factors = {key: chunk.factors[name] for key, name in names.items() if name is not None}
    single_stratum = {STRATUM_KEY: pl.Series(np.zeros(chunk.row_count, np.int8))}
    return single_stratum | {key: factor.levels.gather(factor.codes) for key, factor in factors.items()}
