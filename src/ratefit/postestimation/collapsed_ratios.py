"""Crude ratios for a cross-classified table, whose covariates are fixed and not sampled.

A model of one variable would read the differences between the other variables' strata as overdispersion.
The crude coefficients are instead a function of the full model's fitted counts, and take its uncertainty.
"""

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.partitions import sum_results
from ratefit.optimization.estimate import estimate_model
from ratefit.postestimation.prediction_design import build_prediction_design
from ratefit.results.distribution import Interval, PredictionDesign, stack_intervals
from ratefit.results.empty_groups import compute_weighted_exposure
from ratefit.results.model import Model
from ratefit.results.result import Result

_PURPOSE = "A crude ratio"
_MAX_TABLE_ROWS = 100_000
_MIN_OCCUPIED_FRACTION = 0.1  # of all combinations of the predictors' values


def is_cross_classified(model: Model) -> bool:
    """Return whether the rows are a grid of the predictors' values, as a random sample of people is not."""
    spec, row_count = model.spec, model.totals.rows
    is_weighted = spec.weights is not None and spec.weight_type != "precision"
    if (
        model.is_linear
        or spec.is_compound
        or spec.clusters
        or spec.time
        or spec.is_survey
        or spec.formula.groupings
        or is_weighted
    ):
        return False
    if row_count > _MAX_TABLE_ROWS or not model.require_source(_PURPOSE).is_in_memory:
        return False
    pieces = []
    for chunk in model.require_frame(_PURPOSE).chunks.require_in_memory(_PURPOSE):
        if chunk.row_count:
            columns = {name: f.levels.gather(f.codes) for name, f in chunk.factors.items()} | chunk.numbers
            pieces.append(pl.DataFrame({name: columns[name] for name in spec.predictors}))
    rows = pl.concat(pieces, how="vertical_relaxed")
    level_counts = np.array([column.n_unique() for column in rows], float)
    repeats = rows.select(pl.struct(pl.all()).unique_counts()).to_series().to_numpy()
    return bool(
        level_counts.max() <= row_count / 2
        and np.log(repeats.size / _MIN_OCCUPIED_FRACTION) >= np.log(level_counts).sum()
        and np.mean(repeats == repeats.max()) > 1 / 2
    )


def compute_collapsed_contrasts(result: Result, crude: Model, points: PredictionDesign) -> Interval | None:
    """Compute contrasts of `crude`, a model of some of the terms; None if it has no finite estimate.

    With X, m and eta the design, means and linear predictor of its Poisson fit, and mu the means of `result`,
    beta = (X'MX)^-1 X'(m (eta - offset) + mu - m). That is the Poisson estimate itself if `result` is a
    Poisson fit, because X'mu = X'y. It is linear in mu, so `result` gives its limits.
    """
    totals, model = crude.totals, result.model
    estimate = estimate_model(
        crude.build_problem(), "poisson", crude.encoder.centre, totals.events / totals.exposure
    )
    if estimate.identification.separated or len(estimate.parameters) < len(crude.design_spec.names):
        return None
    partitions = crude.require_source(_PURPOSE).partitions.require_in_memory(_PURPOSE)
    fitted = estimate.problem.partitions.require_in_memory(_PURPOSE)
    eta = np.concatenate([rows.compute_predictor(estimate.parameters) for rows in fitted])
    means = np.concatenate([rows.apply_weights(np.ones(rows.row_count)) for rows in partitions]) * np.exp(eta)
    design = np.hstack([rows.design.to_dense() for rows in partitions])
    influences = np.linalg.solve((design * means) @ design.T, points.design.to_dense()).T @ design
    offset = np.concatenate([rows.offset for rows in partitions])
    constants = influences @ (means * (eta - offset - 1)) + points.offset

    chunks = [c for c in model.require_frame(_PURPOSE).chunks.require_in_memory(_PURPOSE) if c.row_count]
    designs = [build_prediction_design(model.encoder, chunk, None) for chunk in chunks]
    exposures = [compute_weighted_exposure(model.spec, chunk) for chunk in chunks]
    boundaries = np.cumsum([chunk.row_count for chunk in chunks[:-1]], dtype=int)

    def compute_limits(influence: Array) -> Interval:
        pieces = zip(designs, exposures, np.split(influence, boundaries), strict=True)
        total = sum_results(result.distribution.sum_rates(d, exposure * a) for d, exposure, a in pieces)
        return result.distribution.compute_interval(total, result.level)

    return Interval(
        *(column + constants for column in stack_intervals([compute_limits(a) for a in influences]))
    )
