"""Polygons from GeoJSON (RFC 7946) or an object with `__geo_interface__`, and which of them touch."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, triu
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.spatial import KDTree

from ratefit.arrays import Array
from ratefit.data.areas import Labelings
from ratefit.data.labels import format_label
from ratefit.errors import RatefitError

GEOJSON_SUFFIXES = (".geojson", ".json")
_SNAP_DISTANCE = 1e-7  # of the map's extent: half a metre across a continent

type Polygon = list[Array]  # the outer ring and then any holes, each of shape (vertex_count, 2)


class Features(NamedTuple):
    labelings: Labelings
    polygons: list[list[Polygon]]  # by feature


def is_geometry(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.casefold() in GEOJSON_SUFFIXES
    if isinstance(source, Mapping):
        return isinstance(source.get("type"), str) and "features" in source
    return hasattr(source, "__geo_interface__")


def read_text_file(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise RatefitError(f"{path} cannot be read as UTF-8 text: {error}") from None


def read_features(source: Any) -> Features:
    """Read a FeatureCollection from a path, a mapping or an object with `__geo_interface__`."""
    if isinstance(source, str | os.PathLike):
        try:
            source = json.loads(read_text_file(source))
        except (json.JSONDecodeError, RecursionError) as error:
            raise RatefitError(f"{source} is not valid JSON: {error}") from None
    collection = getattr(source, "__geo_interface__", source)
    features = collection.get("features") if isinstance(collection, Mapping) else None
    if not isinstance(features, list | tuple) or not features:
        raise RatefitError(
            "A map must be a GeoJSON FeatureCollection with one polygon feature for each area: a path, a "
            "dict, or an object with __geo_interface__. Convert a shapefile or TopoJSON first."
        )
    polygons, records = [], []
    for number, feature in enumerate(features, 1):
        try:
            polygons.append(_list_polygons(feature["geometry"]))
            records.append({"feature id": feature.get("id"), **(feature.get("properties") or {})})
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise RatefitError(
                f"Feature {number} of the map is not a valid polygon feature: {error}"
            ) from None
    names = dict.fromkeys(name for record in records for name, value in record.items() if value is not None)
    if not names:
        raise RatefitError(
            "The map's features have no id and no properties, so they cannot be matched to areas."
        )
    labelings = {
        str(name): tuple("" if r.get(name) is None else format_label(r[name]) for r in records)
        for name in names
    }
    return Features(labelings, polygons)


def _list_polygons(geometry: Any) -> list[Polygon]:
    if geometry is None:
        raise ValueError("it has no geometry")
    match geometry["type"]:
        case "Polygon":
            return [[_convert_ring(ring) for ring in geometry["coordinates"]]]
        case "MultiPolygon":
            return [[_convert_ring(ring) for ring in rings] for rings in geometry["coordinates"]]
        case "GeometryCollection":
            return [polygon for member in geometry["geometries"] for polygon in _list_polygons(member)]
    raise ValueError(f"its geometry is a {geometry['type']}")


def _convert_ring(positions: Any) -> Array:
    ring = np.array(positions, float)[:, :2]
    if ring.shape[1] < 2 or len(ring) < 3 or not np.isfinite(ring).all():
        raise ValueError("a ring needs at least 3 positions, each with 2 finite coordinates")
    return ring


def find_touching_pairs(polygons: list[list[Polygon]]) -> Array:
    """Find the features that share a vertex (queen contiguity). The shape is (2, pair_count)."""
    rings = [(index, ring) for index, parts in enumerate(polygons) for part in parts for ring in part]
    if not rings:
        return np.empty((2, 0), np.intp)
    owners = np.repeat([index for index, _ in rings], [len(ring) for _, ring in rings])
    vertices = np.concatenate([ring for _, ring in rings])
    distinct, codes = np.unique(vertices[:, 0] + 1j * vertices[:, 1], return_inverse=True)
    tree = KDTree(np.column_stack([distinct.real, distinct.imag]))
    close = tree.query_pairs(_SNAP_DISTANCE * np.ptp(vertices, axis=0).max(), output_type="ndarray")
    clusters = connected_components(csr_array((np.ones(len(close)), close.T), (len(distinct),) * 2), False)[1]
    incidence = csr_array((np.ones(len(owners)), (owners, clusters[codes])), (len(polygons), len(distinct)))
    return np.array(triu(incidence @ incidence.T, 1).nonzero(), np.intp)
