"""Crude rates by cell, with limits that allow for overdispersion, clusters and weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.frames import prepend_labels
from ratefit.epidemiology.cell_sums import (
    CELL_KEYS,
    get_design_keys,
    join_cells,
    merge_chunk_sums,
    sum_by_keys,
)
from ratefit.epidemiology.inflation import (
    POISSON_SE_CHOICES,
    Inflation,
    compute_residual_terms,
    estimate_inflation,
    list_width_findings,
    sum_terms_by_group,
)
from ratefit.epidemiology.poisson_limits import compute_exact_limits
from ratefit.epidemiology.records import index_combinations, to_counts
from ratefit.findings import Finding
from ratefit.formula.chunk import Chunk
from ratefit.formula.design_spec import compute_level_codes, learn_variable
from ratefit.formula.model_frame import ModelFrame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.variables import Variable
lazy from ratefit.covariance.kinds import MIN_CLUSTER_COUNT
lazy from ratefit.epidemiology.survey_rates import compute_survey_limits

SE_CHOICES = (*POISSON_SE_CHOICES, "survey")

type Columns = dict[str, Array]
type RowTabulator = Callable[[Chunk], pl.DataFrame]
type RowReader = Callable[[Chunk], tuple[Columns, Columns]]  # the cell keys and the amounts

_y, _t, _w, _copies = map(pl.col, ("y", "t", "w", "copies"))
_UNIT_AMOUNTS = {"y": _w * _y, "t": _w * _t, "ut": _w * _t * pl.col("u")}
_CELL_TOTALS = ("events", "exposure", "weight_scale", "mean_rate")


def build_rate_table(
    frame: ModelFrame, variables: Sequence[Variable], per: float = 1, se: str = "auto", level: float = 0.95
) -> tuple[pl.DataFrame, list[Finding]]:
    """Build a row for each observed combination of the levels of `variables`, which may be numeric."""
    factors = [v if v.function == "bands" else replace(v, function="factor", smooth=None) for v in variables]
    transforms = [(v, learn_variable(v, frame)) for v in factors]
    codings = [(v, state.points, state.levels) for v, state in transforms if state.levels is not None]
    spec, has_variance = frame.spec, frame.stated_dispersion is not None  # a worker needs no more of frame

    def read_rows(chunk: Chunk) -> tuple[Columns, Columns]:
        codes = [compute_level_codes(*coding, chunk) for coding in codings]
        keys = {f"key_cell{i}": c for i, c in enumerate(codes or [np.zeros(chunk.row_count, np.int16)])}
        return keys, _get_amounts(spec, chunk, has_variance)

    def tabulate_rows(chunk: Chunk) -> pl.DataFrame:
        keys, amounts = read_rows(chunk)
        # A broadcast array is a constant, which polars stores once.
        return pl.DataFrame(keys).with_columns(
            **{name: pl.Series(x) if x.strides[0] else pl.lit(1.0) for name, x in amounts.items()}
        )

    cells = _sum_cells(frame, read_rows)
    residual_sums = _sum_row_residuals(frame, read_rows, cells)
    inflation = estimate_inflation(_to_arrays(residual_sums), level)
    if frame.stated_dispersion is not None:
        stated = (cells["stated_variance"] / cells["events"]).to_numpy()
        inflation = Inflation(np.nan_to_num(stated, nan=frame.stated_dispersion), stated)
    limits, findings = _compute_limits(frame, tabulate_rows, cells, inflation.factor, se, level)

    events, exposure, row_counts, weight = (
        cells[name].to_numpy() for name in ("events", "exposure", "row_count", "weight")
    )
    bessel_factor = row_counts / np.where(row_counts > 1, row_counts - 1, np.nan)
    columns = {
        "events": to_counts(events),
        "exposure": to_counts(exposure),
        **{name: per * values / exposure for name, values in ({"rate": events} | limits).items()},
        "rows": to_counts(row_counts),
        "mean_rate": per * cells["mean_rate"].to_numpy(),
        "var_rate": per * per * residual_sums["squared_deviations"].to_numpy() / weight * bessel_factor,
        "dispersion": inflation.dispersion,
    }
    labels = {}
    for i, (variable, _, levels) in enumerate(codings):
        # A declared order goes with the table, so that a model of the table has the same reference level.
        ordered = levels.cast(pl.Enum(levels)) if variable.column in frame.summary.declared else levels
        labels[variable.name] = ordered.gather(cells[f"key_cell{i}"])
    return prepend_labels(labels, pl.DataFrame(columns, nan_to_null=True)), findings


def _get_amounts(spec: ModelSpec, chunk: Chunk, has_variance: bool) -> Columns:
    """Return y, t and the stated variance. A row is `copies` rows of weight w, and Var(w y) = w u y."""
    exposure, one = chunk.compute_exposure(spec), np.broadcast_to(1.0, chunk.row_count)
    weights = one if spec.weights is None else chunk.numbers[spec.weights]
    return {
        "y": chunk.evaluate_node(spec.formula.response),
        "t": one if exposure is None else exposure,
        "copies": one if spec.frequency_column is None else weights,
        "w": weights if spec.frequency_column is None else one,
        "u": one if spec.weight_type in ("frequency", "precision") else weights,
        "variance": chunk.numbers[spec.variance_column or ""] if has_variance else one,
    }


def _index_cells(keys: Columns) -> tuple[Array, pl.DataFrame]:
    """Return each row's cell, and the sorted keys of the cells that occur."""
    cell, codes = index_combinations(list(keys.values()), [int(key.max()) + 1 for key in keys.values()])
    return cell, pl.DataFrame(dict(zip(keys, codes, strict=True)))


def _sum_cells(frame: ModelFrame, read_rows: RowReader) -> pl.DataFrame:
    """`weight_scale` is the Poisson variance of the weighted events over their mean."""

    def sum_chunk(chunk: Chunk) -> pl.DataFrame:
        keys, amounts = read_rows(chunk)
        cell, cell_keys = _index_cells(keys)

        def compute_terms(block: slice) -> Columns:
            y, t, copies, w, u, variance = (values[block] for values in amounts.values())
            weight = copies * w
            events, exposure = weight * y, weight * t
            return {
                "events": events,
                "exposure": exposure,
                "row_count": copies,
                "weight": weight,
                "stated_variance": weight * variance,
                "mean_rate": events / t,
                "weight_scale": exposure * u,
            }

        return cell_keys.hstack(pl.DataFrame(sum_terms_by_group(compute_terms, cell, cell_keys.height)))

    return merge_chunk_sums(frame, sum_chunk).with_columns(
        pl.col("mean_rate") / pl.col("weight"), pl.col("weight_scale") / pl.col("exposure")
    )


def _compute_unit_terms(
    y: Array, t: Array, ut: Array, totals: Mapping[str, Array], is_binary: bool
) -> dict[str, Array]:
    """Compute residual terms from each unit's weighted y, t and ut, and the `totals` of its cell.

    Dividing by `weight_scale` gives counts whose Poisson variance is their mean.
    """
    events, exposure, scale = (totals[name] for name in ("events", "exposure", "weight_scale"))
    leverage, share = t / exposure, ut / (scale * exposure)
    return compute_residual_terms(
        y, (y - leverage * events) / scale, share * events / scale, leverage, share, is_binary
    )


def _to_arrays(table: pl.DataFrame) -> dict[str, Array]:
    return {column.name: column.to_numpy() for column in table}


def _sum_row_residuals(frame: ModelFrame, read_rows: RowReader, cells: pl.DataFrame) -> pl.DataFrame:
    has_copies, is_binary = frame.spec.frequency_column is not None, not frame.summary.parts_not_binary

    def sum_chunk(chunk: Chunk) -> pl.DataFrame:
        keys, amounts = read_rows(chunk)
        cell, cell_keys = _index_cells(keys)
        chunk_cells = cells if cell_keys.height == cells.height else join_cells(cell_keys, cells)
        totals = {name: chunk_cells[name].to_numpy() for name in _CELL_TOTALS}

        def compute_terms(block: slice) -> Columns:
            y, t, copies, w, u, _ = (values[block] for values in amounts.values())
            row_totals = {name: values.take(cell[block]) for name, values in totals.items()}
            terms = _compute_unit_terms(w * y, w * t, w * t * u, row_totals, is_binary)
            terms["squared_deviations"] = w * (y / t - row_totals["mean_rate"]) ** 2
            return {name: copies * term for name, term in terms.items()} if has_copies else terms

        return cell_keys.hstack(pl.DataFrame(sum_terms_by_group(compute_terms, cell, cell_keys.height)))

    return merge_chunk_sums(frame, sum_chunk)


def _estimate_cluster_inflation(
    frame: ModelFrame, tabulate_rows: RowTabulator, cells: pl.DataFrame, level: float
) -> tuple[Array, Array]:
    """Return each cell's inflation with clusters as the units, and its number of clusters."""
    spec, amounts = frame.spec, {name: _copies * value for name, value in _UNIT_AMOUNTS.items()}
    units = sum_by_keys(
        frame, lambda chunk: tabulate_rows(chunk).select(CELL_KEYS, **get_design_keys(spec, chunk), **amounts)
    )
    columns = _to_arrays(join_cells(units, cells).select(pl.exclude("^key_.*$")))
    terms = _compute_unit_terms(columns["y"], columns["t"], columns["ut"], columns, is_binary=False)
    unit_terms = units.select(CELL_KEYS).hstack(pl.DataFrame(terms)).with_columns(cluster_count=1)
    sums = unit_terms.group_by(CELL_KEYS).sum().sort(CELL_KEYS)
    inflation = estimate_inflation(_to_arrays(sums), level)
    return inflation.factor, sums["cluster_count"].to_numpy()


def _compute_limits(
    frame: ModelFrame,
    tabulate_rows: RowTabulator,
    cells: pl.DataFrame,
    inflation: Array,
    se: str,
    level: float,
) -> tuple[dict[str, Array], list[Finding]]:
    """Return the limits for each cell's weighted events. `inflation` takes rows as the units."""
    spec, events, scale = frame.spec, cells["events"].to_numpy(), cells["weight_scale"].to_numpy()
    if spec.is_survey:
        survey = compute_survey_limits(frame, tabulate_rows, cells, level)
        findings = frame.survey_design.list_findings() + _list_cluster_findings(spec, survey.unit_counts)
        return {"lower": survey.lower, "upper": survey.upper, "se": survey.se}, findings

    findings = []
    if spec.clusters:
        cluster_inflation, cluster_counts = _estimate_cluster_inflation(frame, tabulate_rows, cells, level)
        inflation = np.maximum(cluster_inflation, np.where(cluster_counts > 1, 1, inflation))
        findings = _list_cluster_findings(spec, cluster_counts)
    limits = compute_exact_limits(events, level, scale if se == "model" else scale * inflation)
    if (
        se == "auto"
        and not spec.clusters
        and frame.stated_dispersion is None
        and frame.summary.parts_not_binary
    ):
        exact_limits, name = compute_exact_limits(events, level, scale), spec.formula.response.typed
        remedy = "name those columns in by=, or in strata= of standardize or smr"
        findings = list_width_findings(limits, exact_limits, name, remedy)
    return {"lower": limits[0], "upper": limits[1]}, findings


def _list_cluster_findings(spec: ModelSpec, cluster_counts: Array) -> list[Finding]:
    if not (cell_count := int((cluster_counts < MIN_CLUSTER_COUNT).sum())):
        return []
    noun = f"clusters of {spec.clusters[0]!r}" if spec.clusters else "sampling units"
    remedy = "Their limits are imprecise and may cover less than the stated level. Use fewer, larger cells."
    if cluster_counts.min() == 1:
        remedy += (
            " A cell in one unit has no limits."
            if spec.is_survey
            else " A cell in one cluster cannot measure the variance between clusters."
        )
    return [
        Finding(
            "few_clusters",
            f"{cell_count:,} of {cluster_counts.size:,} cells have under {MIN_CLUSTER_COUNT} {noun} "
            f"(the minimum is {cluster_counts.min():.0f}).",
            remedy,
        )
    ]
