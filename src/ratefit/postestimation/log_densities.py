"""The log-likelihood and log posterior at any values of the named parameters, with all constants."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError, format_list, suggest_name
from ratefit.families.base import MAX_LOG_VARIANCE
from ratefit.latent.base import compute_jacobian
from ratefit.model.batch_density import BatchDensity
from ratefit.model.log_density import LogDensity
from ratefit.model.prior import PriorDensity
from ratefit.model.statistics import compute_statistics
from ratefit.optimization.estimate import estimate_model
from ratefit.optimization.laplace import find_conditional_mode
from ratefit.optimization.profile import restrict_problem
from ratefit.parallel import limit_blas_threads
from ratefit.results.model import Model


class Points(NamedTuple):
    values: Array  # (point_count, layout.size), with encoded coefficients
    has_effects: bool
    is_in_support: Array
    shape: tuple[int, ...]

    def format_result(self, log_densities: Array) -> Any:
        """Return a float for scalar arguments, and otherwise an array of their shape."""
        log_densities = np.where(self.is_in_support & ~np.isnan(log_densities), log_densities, -np.inf)
        result = np.where(np.isnan(self.values).any(axis=1), np.nan, log_densities).reshape(self.shape)
        return result if self.shape else float(result)


@np.errstate(all="ignore")
def parse_points(model: Model, parameters: Mapping[str, Any]) -> Points:
    """A variance parameter may be named in place of its square root, as alpha for cv."""
    if not isinstance(parameters, Mapping):
        raise RatefitError('parameters must map names to values, as in {"Intercept": -4.6, "x": 0.1}.')
    layout, names = model.layout, model.parameter_names
    aliases = {
        spec.name: spec.scale_name for spec in model.family_type.auxiliary_specs if spec.name not in names
    }
    known, arrays = {*names, *aliases, *model.smoothing_names}, dict[str, Array]()
    for name, value in parameters.items():
        if name not in known:
            raise RatefitError(
                f"The model has no parameter {name!r}. {suggest_name(str(name), [*names, *aliases])}"
            )
        if aliases.get(name) in parameters:
            raise RatefitError(f"parameters has both {name} and its square root {aliases[name]}. Keep one.")
        array = np.asarray(value)
        if array.dtype.kind not in "iuf":
            raise RatefitError(f"The value of {name} must be a number or an array of numbers, not {value!r}.")
        if name in model.design_spec.names and not array.ndim and not np.isfinite(array):
            raise RatefitError(
                f"The coefficient {name} is {value}, and must be finite. For one without an estimate, "
                "use 0 if it is collinear, or a value far toward its limit, such as -30, if it is separated."
            )
        arrays[aliases.get(name, name)] = (
            np.sign(array) * np.sqrt(np.abs(array)) if name in aliases else array
        )
    has_effects = any(name in arrays for name in model.effect_names)
    required = names if has_effects else names[layout.dense]
    if missing := [name for name in required if name not in arrays]:
        alternatives = {scale: f"{name} or {scale}" for name, scale in aliases.items()}
        raise RatefitError(
            f"parameters has no value for {format_list([alternatives.get(n, n) for n in missing])}."
        )
    try:
        shape = np.broadcast_shapes(*{array.shape for array in arrays.values()})
    except ValueError:
        shapes = format_list([f"{name} {array.shape}" for name, array in arrays.items() if array.ndim])
        raise RatefitError(f"The shapes of the parameters' values do not broadcast: {shapes}.") from None
    values = np.zeros((math.prod(shape), layout.size))
    for index, name in enumerate(required):
        values[:, index] = np.broadcast_to(arrays[name], shape).ravel()
    if (latent := model.latent_prior) is not None:
        is_missing = np.isnan(values[:, layout.latent]).any(axis=1, keepdims=True)
        theta = latent.unconstrain_parameters(latent.move_inside(values[:, layout.latent]))
        values[:, layout.latent] = np.where(
            np.isnan(theta) & ~is_missing, np.inf, theta
        )  # outside the support
        values[:, layout.effects] = latent.to_written_effects(values[:, layout.effects], inverse=True)
    scales = values[:, layout.auxiliary]
    is_in_support = (scales >= 0).all(axis=1) & np.isfinite(values).all(axis=1)
    scales[:] = np.maximum(2 * np.log(np.abs(scales)), -MAX_LOG_VARIANCE)
    # The families are not evaluated beyond that.
    is_in_support &= (values[:, layout.hyperparameters] <= MAX_LOG_VARIANCE).all(axis=1)
    if model.design_spec.has_intercept:
        values[:, 0] += values[:, layout.coefficients] @ model.encoder.centre
    return Points(values, has_effects, is_in_support, shape)


@limit_blas_threads()
@np.errstate(all="ignore")
def compute_log_likelihoods(model: Model, points: Points, node_count: int) -> Array:
    """Effects that `points` lacks are integrated out with `node_count` nodes, or maximized if absorbed."""
    model.require_source("The log-likelihood")
    density = LogDensity(model.build_problem(), model.family_type)
    if not len(points.values):
        return np.empty(0)
    if not model.is_linear and (points.has_effects or not model.level_counts):
        batch = BatchDensity(density)
        return batch.compute_likelihoods(points.values) + batch.compute_likelihood_constant()
    log_likelihoods = np.full(len(points.values), -np.inf)
    for index in np.flatnonzero(points.is_in_support):
        log_likelihoods[index] = _remove_effects(model, density, points.values[index], node_count)
    return log_likelihoods


def _remove_effects(model: Model, density: LogDensity, point: Array, node_count: int) -> float:
    problem, layout, family = density.problem, density.layout, density.build_family(point)
    linear = layout.drop_hyperparameters(point)
    without_effects = compute_statistics(problem.partitions, family, linear).compute_log_likelihood(family)
    if not problem.level_counts or not math.isfinite(without_effects):
        return without_effects
    if problem.latent is not None:
        mode = find_conditional_mode(density, point[layout.dense], point[layout.effects])
        return mode.with_quadrature(node_count).compute_log_likelihood()
    restricted = restrict_problem(problem, linear, np.empty((problem.column_count, 0)))
    scales = dict(enumerate(np.exp(point[layout.auxiliary] / 2).tolist()))
    return estimate_model(
        restricted, model.family, np.empty(0), 1.0, fixed_scales=scales
    ).compute_log_likelihood()


@np.errstate(all="ignore")
def compute_log_priors(model: Model, prior: PriorDensity, points: Points) -> Array:
    """The density is that of the coefficients, the scales and any effects, without a Jacobian."""
    density, values = LogDensity(model.build_problem(), model.family_type, prior), points.values
    log_jacobian = (values[:, model.layout.hyperparameters] / 2 - math.log(2)).sum(axis=1)
    if (latent := model.latent_prior) is not None and not latent.is_independent:
        theta = values[:, model.layout.latent]
        log_jacobian += np.linalg.slogdet(compute_jacobian(latent.constrain_parameters, theta))[1]
        log_jacobian -= (theta / 2 - math.log(2)).sum(axis=1)
    log_priors = density.compute_dense_log_prior(values) + prior.log_normalizer - log_jacobian
    if points.has_effects and latent is not None:
        log_priors += density.compute_effects_log_prior(values) + latent.log_normalizer
    return np.asarray(log_priors)
