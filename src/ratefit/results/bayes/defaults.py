"""Weakly informative priors that give the same inference whatever the units of exposure and covariates."""

from itertools import pairwise

import numpy as np

from ratefit.arrays import Array
from ratefit.formula.design_spec import DesignSpec
from ratefit.posterior.conditioning import Moments
from ratefit.results.bayes.kinds import Exponential, Normal
from ratefit.results.model import Model

DEFAULT_SCALE_PRIOR = Exponential(1.0)
_PRIOR_SD = 2.5  # in log rate, for each standard deviation of a column
# In a logit or a log alpha, whose likelihood is level toward a limit: 2.5 for two standard deviations.
_PART_PRIOR_SD = 1.25
_INDICATOR_SD = 0.5  # that of a balanced one, so that a rare level's prior is no wider than a common one's
_ORDINARY_INFLATION = 3.0


def find_baseline_columns(design_spec: DesignSpec, predictor: int = 0) -> range:
    """The predictor's intercept, or the levels of a factor that stands in for it. For 0, log rates."""
    full = (
        t.columns
        for t in design_spec.terms
        if t.predictor == predictor and all(part.is_factor and not part.skipped_levels for part in t.parts)
    )
    return next(full, range(0))


def list_predictor_columns(design_spec: DesignSpec) -> list[tuple[slice, range]]:
    """List all the columns, and the baseline columns, of each predictor."""
    pairs = enumerate(pairwise(design_spec.predictor_bounds))
    return [(slice(*pair), find_baseline_columns(design_spec, k)) for k, pair in pairs]


def build_default_priors(model: Model, moments: Moments) -> list[Normal]:
    design_spec, means = model.design_spec, moments.means
    squares = moments.gram / moments.weight
    covariance = squares - np.outer(means, means)
    is_constant = covariance.diagonal() <= 1e-12 * squares.diagonal()
    sizes = np.abs(means + model.encoder.centre)
    sds = np.where(is_constant, np.where(sizes > 0, sizes, 1), np.sqrt(np.abs(covariance.diagonal())))
    correlation = covariance / sds / sds[:, None] * ~is_constant * ~is_constant[:, None]
    for term in design_spec.terms:
        if all(part.is_factor for part in term.parts):
            sds[term.columns] = _INDICATOR_SD
    centres, priors = [moments.log_rate, *moments.list_part_centres(model.family_type.part_specs)], []
    for k, (columns, baselines) in enumerate(list_predictor_columns(design_spec)):
        # In year + year², or group × year, modest effects need huge coefficients that nearly cancel.
        inflation = np.sqrt(_compute_variance_inflation(correlation[columns, columns]))
        unit = _PART_PRIOR_SD if k else _PRIOR_SD
        widths = unit / sds[columns] * np.maximum(inflation / _ORDINARY_INFLATION, 1)
        baseline = Normal(
            centres[k], _PRIOR_SD if len(baselines) == 1 else unit / _INDICATOR_SD, centered=True
        )
        priors += [
            baseline if j in baselines else Normal(0.0, width)
            for j, width in enumerate(widths.tolist(), columns.start)
        ]
    return priors


def _compute_variance_inflation(correlation: Array) -> Array:
    """Exact dependencies are left aside: no width of prior would let the data settle those."""
    values, vectors = np.linalg.eigh(correlation)
    resolved = values > 1e-13 * values.max(initial=1)
    return np.asarray(vectors[:, resolved] ** 2 @ (1 / values[resolved]))
