"""Estimate a problem by the method that its family and latent terms call for."""

import math
from collections.abc import Mapping

from ratefit.arrays import Array
from ratefit.families import FAMILIES, CountFamily, Family
from ratefit.model.cells import collapse_cells
from ratefit.model.identification import identify_parameters
from ratefit.model.problem import Problem
from ratefit.optimization.maximum_likelihood import (
    Estimate,
    compute_start,
    fit_fixed_family,
    fit_least_squares,
)
lazy from ratefit.model.part_identification import identify_parts
lazy from ratefit.optimization.auxiliary_search import fit_free_family
lazy from ratefit.optimization.gee import fit_gee
lazy from ratefit.optimization.mixed import fit_mixed_model
lazy from ratefit.optimization.mixed_limits import fit_compound_mixed_model
lazy from ratefit.optimization.nested_search import fit_compound_family


def estimate_model(
    problem: Problem,
    family: str | type[Family],
    centre: Array,
    crude_rate: float,
    *,
    is_exchangeable: bool = False,
    node_count: int | None = None,
    fixed_scales: Mapping[int, float] | None = None,
) -> Estimate:
    """Maximize the likelihood, or solve the GEE if `is_exchangeable`.

    `node_count` is that of the quadrature, or None to choose it. `fixed_scales` maps the index of a
    hyperparameter to its square root; without latent terms it fixes either none or all of them.
    """
    family_type, fixed_scales = FAMILIES[family] if isinstance(family, str) else family, fixed_scales or {}
    if family_type.is_compound:
        assert issubclass(family_type, CountFamily)
        identified = identify_parts(problem, centre)
        if problem.latent is not None:
            return fit_compound_mixed_model(
                identified, family_type, math.log(crude_rate), node_count, fixed_scales
            )
        return fit_compound_family(identified, family_type, math.log(crude_rate), fixed_scales)
    cells = collapse_cells(problem) if family_type.is_equidispersed else None
    identified = identify_parameters(problem, centre, family_type.is_count, problem.latent is None, cells)
    if not issubclass(family_type, CountFamily):
        estimate = fit_least_squares(identified, family_type())
    else:
        start = compute_start(identified, math.log(crude_rate))
        if problem.latent is not None:
            return fit_mixed_model(identified, family_type, start, node_count, fixed_scales)
        if len(fixed_scales) < len(family_type.auxiliary_specs):
            estimate = fit_free_family(identified, family_type, start)
        else:
            variances = [scale**2 for _, scale in sorted(fixed_scales.items())]
            estimate = fit_fixed_family(identified, family_type.from_variances(variances), start)[0]
    return fit_gee(estimate) if is_exchangeable else estimate
