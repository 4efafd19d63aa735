"""Design-based errors for the rates of a survey's domains."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import special

from ratefit.arrays import Array
from ratefit.data.columns import find_indexes
from ratefit.epidemiology.cell_sums import CELL_KEYS, STRATUM_KEY, get_design_keys, join_cells, sum_by_keys
from ratefit.epidemiology.poisson_limits import compute_exact_limits
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame

MIN_UNITS_FOR_DESIGN_DF = 30  # a cell with fewer units has at most their number less 1


class SurveyLimits(NamedTuple):
    """On the scale of the weighted events. Each field has shape (cell_count,)."""

    se: Array
    lower: Array
    upper: Array
    unit_counts: Array


def compute_survey_limits(
    frame: ModelFrame, tabulate_rows: Callable[[Chunk], pl.DataFrame], cells: pl.DataFrame, level: float
) -> SurveyLimits:
    """Linearise the ratio of two totals, as R's `svyratio`; the limits are on the log scale, as `svyglm`'s.

    A unit's score is z = sum w (y - rate t) over its rows in the cell, and 0 if it has none there.
    """
    spec, design = frame.spec, frame.survey_design
    cell_rates = cells.select(CELL_KEYS, rate=pl.col("events") / pl.col("exposure"))
    unit_terms = {"squared_score": pl.col("score") ** 2, "unit_count": pl.lit(1.0)}

    def tabulate_scores(chunk: Chunk) -> pl.DataFrame:
        score = pl.col("w") * (pl.col("y") - pl.col("rate") * pl.col("t"))
        scores = join_cells(tabulate_rows(chunk), cell_rates).select(
            CELL_KEYS, **get_design_keys(spec, chunk), score=score
        )
        return scores if spec.clusters else scores.with_columns(**unit_terms)

    strata = sum_by_keys(frame, tabulate_scores)
    if spec.clusters:
        units = strata.with_columns(**unit_terms)
        strata = units.group_by(CELL_KEYS, STRATUM_KEY).agg(pl.sum("score", *unit_terms))
    indexes = np.zeros(strata.height, int)
    if spec.strata is not None:
        indexes = find_indexes(strata[STRATUM_KEY], frame.levels[spec.strata].sort())
    centered = strata["squared_score"] - strata["score"] ** 2 * design.centering[indexes]
    strata = strata.with_columns(variance=centered * design.scales[indexes])
    totals = strata.group_by(CELL_KEYS).agg(pl.sum("variance", "unit_count")).sort(CELL_KEYS)

    events, unit_counts = cells["events"].to_numpy(), totals["unit_count"].to_numpy()
    # The scores of a cell sum to zero, so a single unit has no measurable variance.
    se = np.where(unit_counts > 1, np.sqrt(totals["variance"].to_numpy().clip(0)), np.nan)
    df = np.where(unit_counts < MIN_UNITS_FOR_DESIGN_DF, np.minimum(design.df, unit_counts - 1), design.df)
    quantile = special.stdtrit(np.maximum(df, 1), (1 + level) / 2)
    with np.errstate(invalid="ignore", over="ignore"):
        ratio = np.exp(quantile * se / events)
    # Without events the linearised variance is 0, so the limit is that of the effective exposure.
    zero_limit = cells["weight_scale"].to_numpy() * compute_exact_limits(np.zeros(1), level)[1]
    lower, upper = np.where(events > 0, [events / ratio, events * ratio], [0 * zero_limit, zero_limit])
    return SurveyLimits(se, lower, upper, unit_counts)
