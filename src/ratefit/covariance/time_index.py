"""Each row's time and series, for the estimators and checks of serial correlation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame

# Beyond this many clusters, cluster-robust errors have enough degrees of freedom and need no model.
MAX_SERIES_COUNT = 20
_PROBE_ROW_COUNT = 1_000
_STEP_TOLERANCE = 1.2  # months have 28 to 31 days, so gaps within this ratio are one step


@dataclass(frozen=True, eq=False)
class TimeIndex:
    column: str
    times: Array  # the distinct values, in order
    time_codes: Array  # (row_count,)
    series_codes: Array  # (row_count,)
    series_columns: tuple[str, ...]
    is_date: bool

    @cached_property
    def series_count(self) -> int:
        return int(self.series_codes.max(initial=0)) + 1

    @cached_property
    def cell_codes(self) -> Array:
        """Each row's cell, in the order of time and then series."""
        return np.asarray(self.time_codes * self.series_count + self.series_codes)

    @cached_property
    def occupied_cell_count(self) -> int:
        return len(np.unique(self.cell_codes))

    @cached_property
    def step(self) -> float:
        """The usual distance between consecutive times."""
        gaps = np.diff(self.times)
        if not len(gaps):
            return 1.0
        median = np.quantile(gaps, 0.5, method="lower")
        return float(gaps[(gaps < median * _STEP_TOLERANCE) & (gaps > median / _STEP_TOLERANCE)].mean())

    @cached_property
    def positions(self) -> Array:
        """`times` as whole numbers of steps from the first."""
        gaps = np.diff(self.times, prepend=self.times[0]) / self.step
        is_regular = gaps[1:].min(initial=1) > 1 / _STEP_TOLERANCE
        return np.asarray((gaps.round().cumsum() if is_regular else gaps.cumsum().round()).astype(np.int64))

    def sum_by_cell(self, columns: Array) -> Array:
        """Map shape (count, row_count) to (time_count, series_count, count)."""
        shape = len(self.times), self.series_count
        sums = [np.bincount(self.cell_codes, column, shape[0] * shape[1]) for column in columns]
        return np.transpose(sums).reshape(*shape, len(columns))


def encode_combinations(chunks: Sequence[Chunk], names: Sequence[str]) -> Array:
    """Number the distinct combinations of the columns `names`, in sorted order."""
    if not names:
        return np.zeros(sum(chunk.row_count for chunk in chunks), np.intp)

    frames = [pl.DataFrame({str(k): c.get_column(name) for k, name in enumerate(names)}) for c in chunks]
    ranks = pl.concat(frames, how="vertical_relaxed").select(pl.struct(pl.all()).rank("dense"))
    return ranks.to_series().to_numpy().astype(np.intp) - 1


def build_time_index(chunks: Sequence[Chunk], time: str, series_columns: Sequence[str] = ()) -> TimeIndex:
    chunks = [chunk for chunk in chunks if chunk.row_count]
    times, codes = np.unique(np.concatenate([chunk.numbers[time] for chunk in chunks]), return_inverse=True)
    series_codes = encode_combinations(chunks, series_columns)
    return TimeIndex(time, times, codes, series_codes, tuple(series_columns), time in chunks[0].date_columns)


def index_fitted_rows(frame: ModelFrame, time: str) -> TimeIndex:
    """The series are the first clustering, or else the model's few-valued columns that vary within a time."""
    spec, chunks = frame.spec, [chunk for chunk in frame.chunks.require_in_memory("time=") if chunk.row_count]
    if spec.clusterings:
        return build_time_index(chunks, time, spec.clusterings[0].columns)
    index = build_time_index(chunks, time)
    if len(index.times) == len(index.time_codes):
        return index
    probe = [chunks[0].select_rows(np.arange(min(chunks[0].row_count, _PROBE_ROW_COUNT)))]
    names = [
        name
        for name in dict.fromkeys((*spec.grouping_columns, *spec.predictors))
        if encode_combinations(probe, [name]).max() < MAX_SERIES_COUNT
    ]
    # The finest column comes first, so that region is chosen over an indicator of treatment in one region.
    for name in sorted(names, key=lambda name: -build_time_index(chunks, time, [name]).occupied_cell_count):
        candidate = build_time_index(chunks, time, (*index.series_columns, name))
        if (
            candidate.series_count <= MAX_SERIES_COUNT
            and candidate.occupied_cell_count > index.occupied_cell_count
        ):
            index = candidate
    return index
