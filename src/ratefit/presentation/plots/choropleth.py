"""A map of each area's relative risk, or of the probability that it exceeds a value."""

import math
from typing import Any

import numpy as np
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import PathCollection
lazy from matplotlib.colors import LogNorm, Normalize
lazy from matplotlib.figure import Figure
lazy from matplotlib.path import Path

from ratefit.arguments import check_choice
from ratefit.arrays import Array
from ratefit.data.areas import match_areas
from ratefit.data.geometry import Polygon, read_features
from ratefit.errors import RatefitError, format_count, format_list
from ratefit.postestimation.area_risks import find_spatial_term, tabulate_area_risks
from ratefit.presentation.plots.style import GREY, add_subtitle, prepare_axes
from ratefit.results.result import Result

MAP_VALUES = ("estimate", "lower", "upper", "probability")
_MIN_RATIO_EXTENT = 1.1  # so that negligible differences are not drawn in full colour
_MAP_INCHES = 5.6


def plot_choropleth(
    result: Result,
    geometry: Any,
    value: str = "estimate",
    *,
    above: float = 1.0,
    ax: Axes | None = None,
) -> Figure:
    """Map a column of `estimate_area_risks`. Features that the model lacks are grey.

    Args:
        geometry: A GeoJSON FeatureCollection: a path, a dict, or an object with `__geo_interface__`.
        value: "estimate", "lower" or "upper" for the relative risk, or "probability" that it exceeds `above`.
        above: The relative risk to exceed.
        ax: The axes to draw on.

    Returns:
        The figure.

    Raises:
        RatefitError: If the model has no spatial term, or no feature matches any of its areas.
    """
    value, key = check_choice("value", value, MAP_VALUES), find_spatial_term(result.model).key
    table, (labelings, polygons) = tabulate_area_risks(result, above), read_features(geometry)
    areas = table["area"].to_list()
    match = match_areas(labelings, areas, key)
    if len(unmapped := match.list_unmatched(areas)) == len(areas):
        raise RatefitError(
            f"No property of the map's features ({format_list([*labelings])}) holds the areas of {key}, such "
            f"as {areas[0]!r}."
        )
    values = np.append(table[value].to_numpy(), np.nan)[match.area_indexes]
    paths = [_build_path(parts) for parts in polygons]
    vertices = np.concatenate([path.vertices for path in paths])
    aspect, (width, height) = _compute_aspect(vertices), np.ptp(vertices, axis=0)
    shape = float(np.clip(aspect * height / width, 0.4, 1.3))
    figure, ax = prepare_axes(ax, (_MAP_INCHES + 1.2, _MAP_INCHES * shape + 0.4))
    extent = max(np.nanmax(values), 1 / np.nanmin(values), _MIN_RATIO_EXTENT) if value != "probability" else 1
    collection = PathCollection(
        paths,
        array=values,
        cmap=colormaps["RdBu_r"].with_extremes(bad="#bbbbbb"),
        norm=Normalize(0, 1) if value == "probability" else LogNorm(1 / extent, extent),
        edgecolors=GREY,
        linewidths=min(0.5, 8 / math.sqrt(len(paths))),
        rasterized=len(vertices) > 200_000,
    )
    ax.add_collection(collection)
    ax.set(aspect=aspect, xmargin=0.01, ymargin=0.01)
    ax.autoscale_view()
    ax.set_axis_off()
    labels = {
        "estimate": "Relative risk",
        "probability": f"Probability that the relative risk exceeds {above:g}",
    }
    label = labels.get(value, f"Relative risk, {value} {100 * result.level:g}% limit")
    bar = figure.colorbar(
        collection, ax=ax, shrink=0.85, label=label if shape > 0.6 else label.replace(" risk e", "\nrisk e")
    )
    if value != "probability":
        ticks = [
            float(f"{tick:.2g}" if extent > 1.5 else f"{tick:.2f}")
            for tick in extent ** np.linspace(-0.85, 0.85, 5)
        ]
        bar.set_ticks(ticks, labels=[f"{tick:g}" for tick in ticks])
        bar.minorticks_off()
    absent_count = int(np.isnan(values).sum())
    add_subtitle(
        ax,
        "against a typical area" + " with the same covariates" * (len(result.model.design_spec.names) > 1),
        f"grey: {format_count(absent_count, 'feature')} not in the model" * bool(absent_count),
        f"{format_count(len(unmapped), 'area')} not on the map" * bool(unmapped),
    )
    return figure


def _build_path(polygons: list[Polygon]) -> Path:
    """Holes are drawn where a ring runs against the outer one, which files do not guarantee."""
    paths = []
    for rings in polygons:
        for index, ring in enumerate(rings):
            x, y = (ring - ring[0]).T
            is_counterclockwise = x[:-1] @ y[1:] > x[1:] @ y[:-1]
            oriented = ring if is_counterclockwise == (index == 0) else ring[::-1]
            paths.append(Path(np.vstack([oriented, oriented[:1]]), closed=True))
    return Path.make_compound_path(*paths)


def _compute_aspect(vertices: Array) -> float:
    """A degree of longitude shrinks with the cosine of the latitude. Other coordinates are projected."""
    if (np.abs(vertices).max(axis=0) > (360, 90)).any():
        return 1.0
    return 1 / max(math.cos(math.radians((vertices[:, 1].min() + vertices[:, 1].max()) / 2)), 0.2)
