"""The assignment of design columns to dense or categorical storage, and the construction of designs."""

import math
from dataclasses import dataclass, field
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from ratefit.arrays import Array
from ratefit.formula.design_spec import DesignSpec, Term, Value
from ratefit.linalg.design import CategoricalBlock, Design
from ratefit.memory import allocate_array, copy_array

_DENSE_VALUES = 150_000  # below this, dummy columns cost less than blocks do to set up
_MAX_BLOCK_CELLS = 512  # so that the table of a pair of blocks stays in cache
_MAX_DENSE_TABLE_SIZE = 40_000  # entries, below which a sparse matrix costs more in overhead than it saves
_MAX_DENSE_SLOPES = 4  # a factor times a numeric column is dense up to this many levels
# A block's cross products cost a bincount for each dense column. Beside many, a few dummy columns cost less.
_MAX_EXPANDED_COLUMNS, _MIN_WIDE_COLUMNS = 12, 18

_Multiplier = tuple[tuple[int, int], ...]  # (variable, which of its columns)


@dataclass(frozen=True)
class _Piece:
    """The columns of a term that share one numeric multiplier."""

    first: int
    multiplier: _Multiplier
    factors: tuple[tuple[int, int, int], ...]  # variable, stride, levels skipped
    columns: list[int]
    predictor: int

    def find_columns(self, codes: Any) -> Array:
        """The column in which each row is not zero, or -1."""
        index, active = np.asarray(self.first), np.True_
        for variable, stride, skips in self.factors:
            index = index + stride * (codes[variable].astype(np.intp) - skips)
            active = active & (codes[variable] >= skips)
        return np.where(active, index, -1)


@dataclass
class _BlockPlan:
    multiplier: _Multiplier
    sizes: dict[int, int]  # levels of each factor
    predictor: int
    pieces: list[_Piece] = field(default_factory=list)
    table: Any = None
    column_indexes: Any = None

    def build_table(self) -> None:
        cells = math.prod(self.sizes.values())
        grid = np.indices(tuple(self.sizes.values())).reshape(len(self.sizes), cells)
        codes = dict(zip(self.sizes, grid, strict=True))
        columns = np.array([np.broadcast_to(piece.find_columns(codes), cells) for piece in self.pieces])
        self.column_indexes, compact = np.unique(columns[columns >= 0], return_inverse=True)
        ones, shape = (np.nonzero(columns >= 0)[1], compact), (cells, len(self.column_indexes))
        if math.prod(shape) <= _MAX_DENSE_TABLE_SIZE:
            self.table = np.zeros(shape)
            self.table[ones] = 1
        else:
            self.table = csr_array((np.ones(len(compact)), ones), shape)


class DesignLayout:
    def __init__(self, design_spec: DesignSpec, rows: int) -> None:
        self.column_count = len(design_spec.names)
        pieces = [piece for term in design_spec.terms for piece in _split_term(term)]
        self._blocks: list[_BlockPlan] = []
        factor_count = sum(len(piece.columns) for piece in pieces if piece.factors)
        has_few = (
            factor_count <= _MAX_EXPANDED_COLUMNS and self.column_count - factor_count >= _MIN_WIDE_COLUMNS
        )
        if rows * self.column_count > _DENSE_VALUES and factor_count and not has_few:
            pieces = self._plan_blocks(
                pieces, [0 if v.levels is None else len(v.levels) for v in design_spec.transforms]
            )
        self._dense = pieces
        self._dense_indexes = np.array(
            sorted(column for piece in pieces for column in piece.columns), np.intp
        )
        self._row = {column: row for row, column in enumerate(self._dense_indexes.tolist())}
        # The columns that are centred, which only the count part's intercept allows for.
        self.numeric = [p.first for p in pieces if p.multiplier and not p.factors and not p.predictor]

    def _plan_blocks(self, pieces: list[_Piece], levels: list[int]) -> list[_Piece]:
        """Pack the pieces with factors into few blocks, and return the others."""
        dense = []
        for piece in sorted(pieces, key=lambda piece: -len(piece.columns) - bool(piece.factors)):
            sizes = {variable: levels[variable] for variable, _, _ in piece.factors}
            if piece.multiplier and len(piece.columns) <= _MAX_DENSE_SLOPES:
                dense.append(piece)
                continue
            for block in self._blocks:
                max_cells = max(_MAX_BLOCK_CELLS, math.prod(block.sizes.values()))
                if (block.multiplier, block.predictor) == (piece.multiplier, piece.predictor) and math.prod(
                    (block.sizes | sizes).values()
                ) <= max_cells:
                    break
            else:
                self._blocks.append(block := _BlockPlan(piece.multiplier, {}, piece.predictor))
            block.sizes |= sizes
            block.pieces.append(piece)
        for block in self._blocks:
            block.build_table()
        return dense

    def build_design(self, values: list[Value], size: int, centre: Array) -> Design:
        dense = allocate_array((len(self._dense_indexes), size))
        for piece in self._dense:
            multiplier = _compute_multiplier(piece.multiplier, values)
            if piece.factors:
                indicators = piece.find_columns(values) == np.array(piece.columns)[:, None]
                rows = [self._row[column] for column in piece.columns]
                dense[rows] = indicators if multiplier is None else indicators * multiplier
            elif multiplier is None:
                dense[self._row[piece.first]] = 1
            else:
                np.subtract(multiplier, centre[piece.first], out=dense[self._row[piece.first]])
        return Design(
            self.column_count,
            dense,
            self._dense_indexes,
            tuple(_build_block(plan, values, size) for plan in self._blocks),
        )


def _build_block(plan: _BlockPlan, values: list[Value], size: int) -> CategoricalBlock:
    codes: Array = np.zeros(size, np.int16 if plan.table.shape[0] < 2**15 else np.intp)
    for variable, levels in plan.sizes.items():
        codes *= levels
        codes += values[variable]
    multiplier = _compute_multiplier(plan.multiplier, values)
    return CategoricalBlock(
        copy_array(codes, np.intp),
        None if multiplier is None else copy_array(multiplier),
        plan.table,
        plan.column_indexes,
    )


def _compute_multiplier(multiplier: _Multiplier, values: list[Value]) -> Array | None:
    return reduce(np.multiply, (values[variable][i] for variable, i in multiplier)) if multiplier else None


def _split_term(term: Term) -> list[_Piece]:
    """As in R, the first variable of a term changes fastest from column to column."""
    numeric, factors, offsets, stride = [], [], [0], 1
    for part in term.parts:
        if part.is_factor:
            factors.append((part.variable, stride, part.skipped_levels))
            offsets = [offset + stride * level for level in range(part.column_count) for offset in offsets]
        else:
            numeric.append([(part.variable, i, i * stride) for i in range(part.column_count)])
        stride *= part.column_count
    pieces = []
    for chosen in product(*numeric):
        first = term.columns.start + sum(offset for _, _, offset in chosen)
        multiplier = tuple((variable, i) for variable, i, _ in chosen)
        columns = [first + offset for offset in offsets]
        pieces.append(_Piece(first, multiplier, tuple(factors), columns, term.predictor))
    return pieces
