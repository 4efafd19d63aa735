"""Each area's relative risk under a spatial term, and the probability that it exceeds a value."""

import math

import polars as pl

from ratefit.arguments import check_positive
from ratefit.errors import RatefitError
from ratefit.latent import LatentTerm
from ratefit.postestimation.group_effects import list_effect_designs
from ratefit.results.model import Model
from ratefit.results.result import Result


def find_spatial_term(model: Model) -> LatentTerm:
    for term in model.design_spec.latent_terms:
        if term.needs_neighbors:
            return term
    raise RatefitError("The model has no spatial term. Add bym2(area) to the formula, with neighbors=.")


def tabulate_area_risks(result: Result, above: float) -> pl.DataFrame:
    term, distribution = find_spatial_term(result.model), result.distribution
    threshold = math.log(check_positive("above (a ratio, not its logarithm)", above))
    levels, points = next(item[1:] for item in list_effect_designs(result.model) if item[0] == term.key)
    table = distribution.predict_linear(points, result.level).exponentiate_limits().to_frame()
    table = table.with_columns(probability=distribution.compute_exceedance(points, threshold))
    return table.select(levels.alias("area"), pl.all())
