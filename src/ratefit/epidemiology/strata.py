"""Strata, and the weights or rates that a mapping or a table gives them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.files import read
from ratefit.data.frames import to_frame
from ratefit.data.labels import format_label, normalize_label
from ratefit.epidemiology.records import group_rows, index_combinations, reject_rows, to_amounts
from ratefit.errors import RatefitError, format_list

type StratumKey = tuple[str, ...]


@dataclass(frozen=True)
class Strata:
    """Each row's stratum, and the strata's keys, which are equal for spellings of one label."""

    names: tuple[str, ...]
    code: Array
    keys: list[StratumKey]

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, names: Sequence[str]) -> Self:
        if not names:
            raise RatefitError("strata= must name at least one column, such as the age band.")
        code, levels = group_rows(frame, names)
        for column in levels:
            if column.has_nulls():
                reject_rows(column.is_null().to_numpy()[code], f"Column {column.name!r} is missing")
        indexes: dict[StratumKey, int] = {}
        merged = [indexes.setdefault(tuple(map(normalize_label, row)), len(indexes)) for row in levels.rows()]
        return cls(
            tuple(names), code if len(indexes) == len(merged) else np.take(merged, code), list(indexes)
        )

    def sum_values(self, values: Array) -> Array:
        return np.bincount(self.code, values, len(self.keys))

    def index_cells(self, group: Array) -> tuple[Array, Array, Array]:
        """Return each row's cell, and each cell's group and stratum, for the combinations that occur."""
        level_counts = [int(group.max()) + 1, len(self.keys)]
        cell, (cell_groups, cell_strata) = index_combinations([group, self.code], level_counts)
        return cell, cell_groups, cell_strata

    def describe_keys(self, keys: Sequence[StratumKey]) -> str:
        return f"{'/'.join(self.names)} {format_list(['/'.join(key) for key in keys])}"

    def match_values(self, values: Mapping[StratumKey, float], role: str) -> Array:
        """Return a value for each stratum."""
        if absent := [key for key in self.keys if key not in values]:
            raise RatefitError(
                f"The {role} has no value for {self.describe_keys(absent)}. "
                f"It has {self.describe_keys(list(values))}."
            )
        return np.array([values[key] for key in self.keys])


@contextmanager
def prefix_errors(role: str) -> Iterator[None]:
    """Name `role` in errors, whose columns and rows would otherwise be read as the data's."""
    try:
        yield
    except RatefitError as error:
        raise RatefitError(f"In the {role}: {error}") from None


def to_stratum_table(source: Any, strata: Sequence[str], value: str) -> pl.DataFrame:
    """Read every column of a table or file, or tabulate a mapping with its values in the column `value`."""
    if isinstance(source, str | os.PathLike):
        source = read(source, optional=strata)
    if isinstance(source, pl.LazyFrame):
        source = source.collect()
    names = getattr(source, "column_names", getattr(source, "columns", None))
    if names is not None or (isinstance(source, Mapping) and source.keys() >= set(strata)):
        table = to_frame(source, (), list(source if names is None else names))
        # Published tables seldom capitalise their headings as the data does.
        spelling = {name.casefold(): name for name in table.columns}
        table = table.rename(
            {spelling.get(n.casefold(), n): n for n in strata if n not in table}, strict=False
        )
        return to_frame(table, strata, table.columns)
    if not hasattr(source, "items"):
        raise RatefitError(f"Expected a mapping from stratum to {value}, or a table, not {source!r}.")
    pairs = [(key if isinstance(key, tuple) else (key,), item) for key, item in source.items()]
    for key, item in pairs:
        if len(key) != len(strata) or np.ndim(item):
            raise RatefitError(f"Expected one {value} for each {'/'.join(strata)}, not {key!r}: {item!r}.")
    labels = {name: [format_label(key[i]) for key, _ in pairs] for i, name in enumerate(strata)}
    values = [None if item is None else format_label(item) for _, item in pairs]
    return pl.DataFrame(labels | {value: pl.Series(values, dtype=pl.String)})


def index_by_stratum(
    table: pl.DataFrame, strata: Sequence[str], default_names: Sequence[str]
) -> dict[StratumKey, float]:
    """Map each stratum to its value in one of `default_names`, or in the only column besides the strata."""
    others = [name for name in table.columns if name not in strata]
    candidates = [name for name in others if name.casefold() in default_names] or others
    if len(candidates) != 1:
        raise RatefitError(
            f"Expected a column {default_names[0]!r} beside the strata, "
            f"but found {format_list(others) or 'none'}."
        )
    values, table_strata = to_amounts(table[candidates[0]]), Strata.from_frame(table, strata)
    repeated = np.bincount(table_strata.code) > 1
    duplicates = [key for key, is_repeated in zip(table_strata.keys, repeated, strict=True) if is_repeated]
    reject_rows(
        repeated[table_strata.code],
        f"There is more than one value for {table_strata.describe_keys(duplicates)},",
    )
    return dict(zip(table_strata.keys, table_strata.sum_values(values), strict=True))
