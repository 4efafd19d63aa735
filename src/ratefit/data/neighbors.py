"""The argument `neighbors=`: a table of pairs, a mapping, a GAL file or a map, as one undirected graph."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.areas import Labelings, match_areas
from ratefit.data.geometry import find_touching_pairs, is_geometry, read_features, read_text_file
from ratefit.data.input_paths import resolve_input_paths
from ratefit.data.labels import format_label
from ratefit.data.sources import File, read_whole_frame
from ratefit.errors import RatefitError, format_count, format_list, suggest_name

NEIGHBOR_FORMS = (
    "a table or file of pairs, a mapping from each area to its neighbours, a GAL file or a GeoJSON map"
)

type _Pair = tuple[object, object]  # an area and a neighbour, or None if it has none


@dataclass(frozen=True, eq=False)
class NeighborGraph:
    labelings: Labelings
    edges: Array  # node indexes, of shape (2, edge_count); an edge may repeat, in either direction
    lists_islands: bool  # False for a table of pairs, which has no row for an area without neighbours
    input_paths: tuple[Path, ...] = ()

    @staticmethod
    def from_pairs(pairs: Iterable[_Pair], lists_islands: bool, source: Any = None) -> NeighborGraph:
        nodes: dict[str, int] = {}
        edges = []
        for pair in pairs:
            labels = [format_label(area) for area in pair if area is not None and area == area and area != ""]
            if len(indexes := [nodes.setdefault(label, len(nodes)) for label in labels]) == 2:
                edges.append(indexes)
        array = np.array(edges, np.intp).reshape(-1, 2).T
        return NeighborGraph({"": tuple(nodes)}, array, lists_islands, resolve_input_paths(source))

    def extend_areas(self, areas: pl.Series, column: str) -> pl.Series:
        """Append the areas that only the graph has, and sort. Refuse areas that the graph should have."""
        labels = areas.to_list()
        match = match_areas(self.labelings, labels, column)
        extra = [*dict.fromkeys(match.labels[node] for node in np.flatnonzero(match.area_indexes < 0))]
        # Without areas on both sides, an area that is absent from a table of pairs is an island.
        if (unmatched := match.list_unmatched(labels)) and (self.lists_islands or extra):
            remedy = "an empty list" if self.lists_islands else "a row whose second cell is empty"
            hint = suggest_name(format_label(unmatched[0]), extra).replace("The choices", "The unused areas")
            raise RatefitError(
                f"neighbors lacks {format_count(len(unmatched), 'area')} of {column}: "
                f"{format_list([repr(area) for area in unmatched])}. {hint + ' ' if hint else ''}Correct the "
                f"labels, or give an area without neighbours {remedy}."
            )
        if "" in extra:
            raise RatefitError(f"Feature {match.labels.index('') + 1} of the map has no value for {column}.")
        spellings = {_normalize_spelling(label): label for label in labels if isinstance(label, str)}
        for label in extra:
            if (similar := spellings.get(_normalize_spelling(label))) is not None:
                raise RatefitError(
                    f"neighbors has the area {label!r}, which differs from {similar!r} in {column} only in "
                    "case, spacing, Unicode form or a final period. Use one spelling."
                )
        converted = pl.Series(areas.name, extra, pl.String).cast(areas.dtype, strict=False)
        if converted.has_nulls():
            raise RatefitError(
                f"neighbors has the area {extra[converted.is_null().arg_true()[0]]!r}, but {column} holds "
                f"values of type {areas.dtype}."
            )
        return pl.concat([areas, converted]).unique().sort()

    def list_edges(self, areas: pl.Series, column: str) -> Array:
        """List each pair of indexes into `areas` once, the larger first. The shape is (2, edge_count)."""
        match = match_areas(self.labelings, areas.to_list(), column)
        smaller, larger = np.sort(match.area_indexes[self.edges], axis=0)
        keys = np.unique((larger * len(areas) + smaller)[(smaller >= 0) & (smaller != larger)])
        return np.array(np.divmod(keys, len(areas)))


def _normalize_spelling(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")


def read_neighbors(source: Any) -> NeighborGraph:
    """Read any form of `neighbors=`."""
    is_path = isinstance(source, str | os.PathLike)
    if is_geometry(source):
        labelings, polygons = read_features(source)
        return NeighborGraph(labelings, find_touching_pairs(polygons), True, resolve_input_paths(source))
    if is_path and Path(source).suffix.casefold() == ".gal":
        return NeighborGraph.from_pairs(_list_mapping_pairs(_parse_gal(source)), True, source)
    if isinstance(source, Mapping) and not _is_table(source):
        return NeighborGraph.from_pairs(_list_mapping_pairs(source), True)
    if isinstance(source, list | tuple | set | np.ndarray):
        pairs = np.atleast_1d(source).tolist() if isinstance(source, np.ndarray) else list(source)
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise RatefitError(
                "Each item of neighbors must be a pair of areas. Convert a matrix to its pairs."
            )
        return NeighborGraph.from_pairs(pairs, False)
    if not (is_path or isinstance(source, Mapping | File) or hasattr(source, "columns")):
        raise RatefitError(f"neighbors must be {NEIGHBOR_FORMS}, not {type(source).__name__}.")
    return NeighborGraph.from_pairs(_list_table_pairs(source, is_path), False, source)


def _is_table(mapping: Mapping[Any, Any]) -> bool:
    """Two keys that are not among the values are the names of columns, and not areas."""
    if len(mapping) != 2 or not all(map(_is_collection, mapping.values())):
        return False
    return {*map(format_label, mapping)}.isdisjoint(
        format_label(a) for areas in mapping.values() for a in areas
    )


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _list_mapping_pairs(mapping: Mapping[Any, Any]) -> Iterator[_Pair]:
    for area, neighbors in mapping.items():
        if neighbors is not None and not _is_collection(neighbors):
            raise RatefitError(f"neighbors[{area!r}] must be a list of areas, not {neighbors!r}.")
        yield area, None
        yield from ((area, neighbor) for neighbor in (() if neighbors is None else neighbors))


def _list_table_pairs(source: Any, is_file: bool) -> list[_Pair]:
    table = read_whole_frame(source)
    if table.width == 3 and table.columns[0] == "column_1":  # the row names that R and pandas write
        table = table[:, 1:]
    if table.width != 2:
        raise RatefitError(
            f"A table of neighbors needs 2 columns, with one pair of adjacent areas in each row, but it has "
            f"{table.width}: {format_list(table.columns)}."
        )
    pairs: list[Any] = table.rows()
    if is_file and not {*table.columns}.isdisjoint(area for pair in pairs for area in pair):
        raise RatefitError(
            f"The first row of {source} holds areas ({format_list(table.columns)}), not column names. Add a "
            "header row."
        )
    return pairs


def _parse_gal(path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """After a header with the number of areas, each has its label, a count, and that many neighbours."""
    header, _, body = read_text_file(path).strip().partition("\n")
    fields, tokens, mapping = header.split(), iter(body.split()), dict[str, list[str]]()
    for area in tokens:
        count = next(tokens, "")
        neighbors = list(islice(tokens, int(count))) if count.isdecimal() and len(count) < 10 else None
        if neighbors is None or len(neighbors) != int(count) or area in mapping:
            raise RatefitError(
                f"{path} is not a valid GAL file at area {area!r}: each area must appear once, followed by "
                "its number of neighbours and their labels, which cannot contain spaces."
            )
        mapping[area] = neighbors
    stated = fields[len(fields) > 1] if fields else ""
    if stated != str(len(mapping)):
        raise RatefitError(f"The header of {path} gives {stated!r} areas, but it lists {len(mapping):,}.")
    if unknown := sorted({neighbor for neighbors in mapping.values() for neighbor in neighbors} - {*mapping}):
        raise RatefitError(f"{path} has neighbours without an entry of their own: {format_list(unknown)}.")
    return mapping
