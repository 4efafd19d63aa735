"""The table of each level's shrunken effects."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ratefit.data.labels import format_label
from ratefit.errors import RatefitError
from ratefit.linalg.design import Design
from ratefit.results.distribution import ParameterDistribution, PredictionDesign, Slopes
from ratefit.results.model import Model


def label_levels(name: str, levels: pl.Series, table: pl.DataFrame) -> pl.DataFrame:
    text = pl.Series([format_label(v) for v in levels]) if levels.dtype.is_float() else levels.cast(pl.String)
    return table.select(pl.lit(name).alias("grouping"), text.alias("level"), pl.all())


def tabulate_random_effects(model: Model, distribution: ParameterDistribution, level: float) -> pl.DataFrame:
    if not model.spec.formula.random:
        raise RatefitError("The model has no groups, such as (1 | clinic) or y ~ x | clinic.")
    return pl.concat(
        label_levels(
            name, levels, distribution.predict_linear(points, level).exponentiate_limits().to_frame()
        )
        for name, levels, points in list_effect_designs(model)
    )


def list_effect_designs(model: Model) -> Iterator[tuple[str, pl.Series, PredictionDesign]]:
    """Yield points at which the linear predictor is one effect of each level, for its column as written."""
    for k, term in enumerate(model.design_spec.latent_terms):
        count, order = len(term.levels), term.display_order
        design = Design.from_dense(np.zeros((len(model.design_spec.names), count)))
        if not term.spec.columns:
            slopes = {k: Slopes(count, (None,) * term.width)} if term.width > 1 else {}
            yield term.key, term.levels[order], PredictionDesign(design, known={k: order}, slopes=slopes)
            continue
        units = np.eye(term.width)
        units[0] -= term.spec.centre
        for key, unit in zip(term.component_keys, units, strict=True):
            slopes = {k: Slopes(count, tuple(np.full(count, value) for value in unit))}
            yield key, term.levels[order], PredictionDesign(design, known={k: order}, slopes=slopes)
