"""The mapping between `Model` and the `model` and `data` blocks of the schema."""

import numpy as np
import polars as pl

from ratefit.data.labels import format_label
from ratefit.data.neighbors import NeighborGraph
from ratefit.families import FAMILIES, PARTS
from ratefit.formula.design_spec import DesignSpec, TransformState
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.parts import add_parts
from ratefit.formula.slopes import SlopeScaling
from ratefit.formula.terms import Grouping, PartFormula, read_formula
from ratefit.latent import LATENT_TERMS
from ratefit.model.design_layout import DesignLayout
from ratefit.model.encoding import Encoder
from ratefit.results.display import build_display_options
from ratefit.results.fingerprint import Checksum, Fingerprint
from ratefit.results.model import Extent, Model, Totals
from ratefit.serialization import schema
from ratefit.serialization.values import (
    decode_array,
    decode_label,
    decode_levels,
    decode_number,
    encode_array,
    encode_label,
    encode_levels,
    encode_number,
)


def encode_model(model: Model) -> schema.Model:
    spec = model.spec
    block: schema.Model = {
        "family": {"kind": model.family},
        "predictors": [_encode_predictor(model.encoder), *map(_encode_part, spec.formula.parts)],
        "exposure": spec.exposure,
        "weights": None if spec.weights is None else {"column": spec.weights, "type": spec.weight_type},
        "sampling_design": {
            "kind": "survey" if spec.is_survey else "independent_clusters",
            "clusters": list(spec.clusters),
            "strata": spec.strata,
            "subpopulation": spec.subpopulation,
        },
    }
    if spec.time is not None:
        block["time"] = spec.time
    if model.design_spec.date_columns:
        block["date_columns"] = sorted(model.design_spec.date_columns)
    if spec.is_truncated:
        block["family"]["is_truncated"] = True
    if any(model.display):
        block["display"] = {"focus": model.display.focus, "per": model.display.per}
    return block


def _encode_predictor(encoder: Encoder) -> schema.Predictor:
    design_spec, formula = encoder.design_spec, encoder.design_spec.spec.formula
    return {
        "name": schema.MEAN_PREDICTOR,
        "formula": formula.text,
        "variables": [
            {
                "expression": variable.typed,
                "basis_parameters": [float(point) for point in transform.points],
                "levels": None if transform.levels is None else encode_levels(transform.levels),
            }
            for variable, transform in zip(formula.variables, design_spec.transforms, strict=True)
        ],
        "centre": encode_array(encoder.centre),
        "latent_terms": [
            _encode_latent_term(design_spec, grouping, levels)
            for grouping, levels in zip(formula.groupings, design_spec.groups, strict=True)
        ],
    }


def _encode_latent_term(design_spec: DesignSpec, grouping: Grouping, levels: pl.Series) -> schema.LatentTerm:
    block: schema.LatentTerm = {
        "kind": "absorbed" if design_spec.spec.formula.absorbed else grouping.kind,
        "name": grouping.key,
        "levels": encode_levels(levels),
    }
    if (scaling := design_spec.slope_scalings.get(grouping.key)) is not None:
        block["slopes"] = {"centre": list(scaling.centre), "scales": list(scaling.scales)}
    if LATENT_TERMS[grouping.kind].needs_neighbors and (graph := design_spec.spec.neighbors) is not None:
        block["neighbors"] = encode_array(graph.list_edges(levels, grouping.name))
    return block


def _encode_part(part: PartFormula) -> schema.Predictor:
    """The first predictor holds the variables, centres and latent terms of all."""
    centre = encode_array(np.empty(0))
    return {"name": part.name, "formula": part.text, "variables": [], "centre": centre, "latent_terms": []}


def encode_data(model: Model) -> schema.Data:
    totals = model.totals
    return {
        "row_count": int(totals.rows),
        "observation_count": int(totals.observation_count),
        "dropped_row_count": int(totals.dropped),
        "events": encode_number(totals.events),
        "exposure": encode_number(totals.exposure),
        "is_binary_outcome": totals.is_risk,
        "columns": [
            {
                "name": name,
                "typical": encode_label(summary.typical),
                "minimum": summary.low,
                "maximum": summary.high,
                "levels": [encode_label(level) for level in summary.levels],
            }
            for name, summary in model.predictor_summaries.items()
        ],
        "checksums": _encode_fingerprint(model.fingerprint),
    }


def _encode_fingerprint(fingerprint: Fingerprint) -> list[schema.Checksum]:
    entries: list[tuple[schema.ChecksumKind, str | None, Checksum | None]]
    entries = [
        ("column_sums", None, fingerprint.column_sums),
        ("cross_products", None, fingerprint.cross_products),
        ("empty_group_sums", None, fingerprint.empty_group_sums),
    ]
    entries += [("cluster_sums", name, checksum) for name, checksum in fingerprint.cluster_sums.items()]
    return [
        {
            "kind": kind,
            "clustering": name,
            "values": encode_array(checksum.values),
            "tolerances": encode_array(checksum.tolerances),
        }
        for kind, name, checksum in entries
        if checksum is not None
    ]


def decode_model(block: schema.Model, data: schema.Data) -> Model:
    schema.check_kind(block["family"]["kind"], *FAMILIES)
    for predictor in block["predictors"]:
        schema.check_kind(predictor["name"], schema.MEAN_PREDICTOR, *PARTS)
        for term in predictor["latent_terms"]:
            schema.check_kind(term["kind"], "absorbed", *LATENT_TERMS)
    (predictor, *parts), weights, design = block["predictors"], block["weights"], block["sampling_design"]
    schema.check_kind(design["kind"], "independent_clusters", "survey")
    spec = ModelSpec(
        formula=add_parts(
            read_formula(predictor["formula"]),
            {PARTS[part["name"]].option: part["formula"] for part in parts},
        ),
        is_truncated=block["family"].get("is_truncated", False),
        exposure=block["exposure"],
        weights=None if weights is None else weights["column"],
        weight_type=None if weights is None else weights["type"],
        clusters=tuple(design["clusters"]),
        strata=design["strata"],
        subpopulation=design["subpopulation"],
        is_survey=design["kind"] == "survey",
        time=block.get("time"),
        neighbors=next(
            (_decode_neighbors(term) for term in predictor["latent_terms"] if "neighbors" in term), None
        ),
    )
    display = block.get("display", {"focus": None, "per": None})
    return Model(
        encoder=_decode_predictor(predictor, spec, data["row_count"], block.get("date_columns", [])),
        family=block["family"]["kind"],
        totals=Totals(
            rows=data["row_count"],
            events=decode_number(data["events"]),
            exposure=decode_number(data["exposure"]),
            dropped=data["dropped_row_count"],
            is_risk=data["is_binary_outcome"],
            observation_count=data.get("observation_count", data["row_count"]),
        ),
        predictor_summaries={
            column["name"]: Extent(
                typical=decode_label(column["typical"]),
                low=column["minimum"],
                high=column["maximum"],
                levels=tuple(decode_label(level) for level in column["levels"]),
            )
            for column in data["columns"]
        },
        fingerprint=_decode_fingerprint(data["checksums"]),
        display=build_display_options(spec, display["focus"], display["per"]),
    )


def _decode_neighbors(term: schema.LatentTerm) -> NeighborGraph:
    labels = tuple(map(format_label, decode_levels(term["levels"])))
    return NeighborGraph({"": labels}, decode_array(term["neighbors"]), lists_islands=True)


def _decode_predictor(
    block: schema.Predictor, spec: ModelSpec, row_count: int, date_columns: list[str]
) -> Encoder:
    transforms = {
        variable["expression"]: TransformState(
            points=tuple(variable["basis_parameters"]),
            levels=None if variable["levels"] is None else decode_levels(variable["levels"]),
        )
        for variable in block["variables"]
    }
    groups = {term["name"]: decode_levels(term["levels"]) for term in block["latent_terms"]}
    design_spec = DesignSpec(
        spec=spec,
        transforms=tuple(transforms[variable.typed] for variable in spec.formula.variables),
        groups=tuple(groups[grouping.key] for grouping in spec.formula.groupings),
        slope_scalings={
            term["name"]: SlopeScaling(tuple(term["slopes"]["centre"]), tuple(term["slopes"]["scales"]))
            for term in block["latent_terms"]
            if "slopes" in term
        },
        date_columns=frozenset(date_columns),
    )
    return Encoder(design_spec, DesignLayout(design_spec, row_count), decode_array(block["centre"]))


def _decode_fingerprint(blocks: list[schema.Checksum]) -> Fingerprint:
    checksums = {
        (block["kind"], block["clustering"]): Checksum(
            values=decode_array(block["values"]), tolerances=decode_array(block["tolerances"])
        )
        for block in blocks
    }
    return Fingerprint(
        column_sums=checksums["column_sums", None],
        cross_products=checksums.get(("cross_products", None)),
        empty_group_sums=checksums.get(("empty_group_sums", None)),
        cluster_sums={
            name: value for (kind, name), value in checksums.items() if kind == "cluster_sums" and name
        },
    )
