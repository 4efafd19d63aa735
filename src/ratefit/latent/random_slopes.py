"""Several effects for each level, written (1 + x | group), or (1 + x || group) if they are uncorrelated.

Each level's effects have the covariance D C C' D, where D holds the sds and C is the Cholesky factor of the
correlation matrix. `theta` has the log variances, and then the atanh of the canonical partial correlations
(Lewandowski, Kurowicka and Joe 2009, J. Multivariate Anal. 100:1989) in the order of `np.tril_indices`.

`theta` refers to the columns as written. The effects refer to the centred columns of Z, which keeps Q and
Z'WZ well conditioned for a column such as a calendar year.
"""

import copy
from functools import cached_property

import numpy as np

from ratefit.arrays import Array
from ratefit.latent.base import (
    BOUNDARY_MARGIN,
    INITIAL_SD,
    LatentTerm,
    ParameterSpec,
    TermSpec,
    compute_sd_factors,
)

INTERCEPT = "Intercept"
# In sds of the columns. Further from zero, the data confine the written theta to a thin ridge. Nearer,
# priors on the written theta would form a funnel in the centred one.
_MIN_CENTRING_DISTANCE = 3.0


class RandomSlopes(LatentTerm):
    kind = "random_slopes"
    label = "random slope"
    is_named_by_text = True

    def __init__(self, spec: TermSpec) -> None:
        super().__init__(spec)
        self.width, self._scales = len(spec.columns), np.array(spec.scales)
        self._is_correlated = spec.is_correlated and self.width > 1
        self._lower = np.tril_indices(self.width, -1 if self._is_correlated else -self.width)
        self._block_pattern = tuple(np.append(np.arange(self.width), indexes) for indexes in self._lower)
        self._to_written = np.eye(self.width)
        self._to_written[0] -= spec.centre
        self._to_centred = 2 * np.eye(self.width) - self._to_written
        self._from_search = self._to_written / self._scales

    @property
    def component_keys(self) -> tuple[str, ...]:
        grouping = self.spec.grouping
        return tuple(grouping if name == INTERCEPT else f"{name} | {grouping}" for name in self.spec.columns)

    @cached_property
    def hyperparameters(self) -> tuple[ParameterSpec, ...]:
        names, pairs = self.spec.columns, zip(self.component_keys, self.spec.scales, strict=True)
        return (
            *(ParameterSpec("sd", "sd", key, scale) for key, scale in pairs),
            *(
                ParameterSpec("correlation", "cor", f"{names[j]}, {names[i]} | {self.spec.grouping}")
                for i, j in zip(*self._lower, strict=True)
            ),
        )

    @cached_property
    def pattern(self) -> tuple[Array, Array]:
        levels = np.arange(len(self.levels))
        rows, columns = ((indexes[:, None] * len(levels) + levels).ravel() for indexes in self._block_pattern)
        return rows, columns

    def _build_correlation_root(self, theta: Array) -> Array:
        root = np.zeros((*theta.shape[:-1], self.width, self.width), theta.dtype)
        diagonal = np.einsum("...ii->...i", root)
        diagonal[...] = 1
        for index, (i, j) in enumerate(zip(*self._lower, strict=True), self.width):
            root[..., i, j] = diagonal[..., i] * np.tanh(theta[..., index])
            diagonal[..., i] /= np.cosh(theta[..., index])
        return root

    def _build_covariance_root(self, theta: Array) -> Array:
        return np.asarray(np.exp(theta[..., : self.width, None] / 2) * self._build_correlation_root(theta))

    def _compute_block_values(self, theta: Array) -> Array:
        """Compute one level's block of Q, by forward substitution with the covariance's root."""
        root = self._build_covariance_root(theta)
        inverse = np.zeros_like(root)
        for i in range(self.width):
            known = (root[..., i, :i, None] * inverse[..., :i, :]).sum(axis=-2)
            inverse[..., i, :] = (self._to_written[i] - known) / root[..., i, i, None]
        return np.asarray((inverse.mT @ inverse)[..., *self._block_pattern])

    def compute_precision_values(self, theta: Array) -> Array:
        return self._compute_block_values(theta).repeat(len(self.levels), axis=-1)

    def compute_log_determinant(self, theta: Array) -> Array:
        log_variances, partial = theta[..., : self.width], theta[..., self.width :]
        return np.asarray(len(self.levels) * (2 * np.log(np.cosh(partial)).sum(-1) - log_variances.sum(-1)))

    def compute_trace(self, theta: Array, weighted_moments: Array) -> Array:
        totals = weighted_moments.reshape(*weighted_moments.shape[:-1], -1, len(self.levels)).sum(axis=-1)
        return np.asarray((self._compute_block_values(theta) * totals).sum(axis=-1))

    def compute_level_covariance(self, theta: Array) -> Array:
        root = self._to_centred @ self._build_covariance_root(theta)
        return np.asarray(root @ root.mT)

    def constrain_parameters(self, theta: Array) -> Array:
        root = self._build_correlation_root(theta)
        return np.concatenate([np.exp(theta[..., : self.width] / 2), (root @ root.mT)[..., *self._lower]], -1)

    def unconstrain_parameters(self, values: Array) -> Array:
        partial = np.zeros((*values.shape[:-1], self.width, self.width))
        partial[..., *self._lower] = values[..., self.width :]
        for k in range(self.width - 2):  # remove the effect k from the correlations of the later ones
            column = partial[..., k + 1 :, k, None]
            residual = np.sqrt(1 - column**2)
            later = partial[..., k + 1 :, k + 1 :]
            later[...] = np.tril((later - column * column.mT) / (residual * residual.mT), -1)
        log_variances = 2 * np.log(values[..., : self.width])
        return np.concatenate([log_variances, np.arctanh(partial[..., *self._lower])], -1)

    @property
    def origin_distance(self) -> float:
        return float(np.linalg.norm(self.spec.centre / self._scales))

    @property
    def has_distant_origin(self) -> bool:
        return self.origin_distance >= _MIN_CENTRING_DISTANCE

    def centre_parameters(self, theta: Array, inverse: bool = False) -> tuple[Array, Array | float]:
        """The map between the two covariances has determinant 1."""
        if not self._is_correlated:
            return theta, 0.0
        matrix = self._to_written if inverse else self._to_centred
        converted = self._from_covariance_root(matrix @ self._build_covariance_root(theta))
        return converted, self._compute_log_volume(theta) - self._compute_log_volume(converted)

    def from_sampling_point(self, point: Array) -> tuple[Array, Array | float]:
        """For columns far from zero, `point` is the theta of the centred ones."""
        return self.centre_parameters(point, inverse=True) if self.has_distant_origin else (point, 0.0)

    def _compute_log_volume(self, theta: Array) -> Array:
        """Compute the log Jacobian of the map from `theta` to the covariance's distinct entries."""
        of_correlations = np.log(np.cosh(theta[..., self.width :])) @ (self.width - self._lower[1])
        return np.asarray((self.width + 1) / 2 * theta[..., : self.width].sum(axis=-1) - of_correlations)

    def to_written_effects(self, effects: Array, inverse: bool = False) -> Array:
        by_component = effects.reshape(*effects.shape[:-1], self.width, -1)
        return ((self._to_centred if inverse else self._to_written) @ by_component).reshape(effects.shape)

    # If the effects are correlated, the search coordinates are the entries of a triangular root of their
    # covariance, for columns of Z that are scaled to a mean square of 1.

    @property
    def initial_search_point(self) -> Array:
        sds = [INITIAL_SD if name == INTERCEPT else INITIAL_SD / 2 for name in self.spec.columns]
        return np.append(sds, np.zeros(len(self._lower[0])))

    @property
    def is_search_scale(self) -> Array:
        return np.ones(len(self.hyperparameters), bool)

    def rescale_search_point(self, point: Array, squares: Array, df: Array) -> Array:
        factors = compute_sd_factors(squares.reshape(self.width, -1), df.reshape(self.width, -1))
        return np.asarray(point * factors[self._block_pattern[0]])

    def _compute_floors(self, root: Array, min_sd: float) -> Array:
        """Compute the sds that are added to keep Q finite, and its condition number near 1e6."""
        return np.asarray(np.sqrt(min_sd**2 + BOUNDARY_MARGIN * self._is_correlated * (root**2).sum(axis=-1)))

    def compute_search_floors(self, point: Array, min_sd: float) -> Array:
        root = np.zeros((self.width, self.width))
        root[self._block_pattern] = point
        return self._compute_floors(root, min_sd)[self._block_pattern[0]]

    def _build_search_root(self, point: Array, min_sd: float) -> Array:
        """Return a root of the written columns' covariance, of shape (..., width, 2 width)."""
        root = np.zeros((*point.shape[:-1], self.width, 2 * self.width), point.dtype)
        root[..., *self._block_pattern] = point
        if min_sd:
            root[..., self.width :] = self._compute_floors(root, min_sd)[..., None] * np.eye(self.width)
        return np.asarray(self._from_search @ root)

    def from_search_point(self, point: Array, min_sd: float) -> Array:
        return self._from_covariance_root(self._build_search_root(point, min_sd))

    def _from_covariance_root(self, rows: Array) -> Array:
        """Compute `theta` from any root of the covariance, which is overwritten."""
        # Gram-Schmidt on the root keeps the digits that forming a nearly singular covariance would lose.
        log_variances, partial = np.log((rows**2).sum(axis=-1)), np.zeros_like(rows)
        for j in range(self.width - 1):
            unit, later = rows[..., j, None, :], rows[..., j + 1 :, :]
            unit = unit / np.sqrt((unit**2).sum(axis=-1, keepdims=True))
            projections = (later * unit).sum(axis=-1)
            later -= projections[..., None] * unit
            partial[..., j + 1 :, j] = np.arcsinh(projections / np.sqrt((later**2).sum(axis=-1)))
        return np.concatenate([log_variances, partial[..., *self._lower]], -1)

    @np.errstate(invalid="ignore")
    def report_search_point(self, point: Array, min_sd: float) -> Array:
        is_zero = np.abs(point) < self.compute_search_floors(point, min_sd)
        is_singular = is_zero[: self.width].any()
        root = self._build_search_root(np.where(is_zero, 0, point), 0 if is_singular else min_sd)
        sds = np.linalg.norm(root, axis=1)
        correlations = (root @ root.T / np.outer(sds, sds))[self._lower]
        return np.append(sds, np.where(np.abs(correlations) > 1 - 1e-14, np.sign(correlations), correlations))

    def isolate_parameter(self, index: int) -> tuple[LatentTerm, int, float] | None:
        """Rotate the search's columns so that the first is the effect `index`."""
        if not self._is_correlated:
            return super().isolate_parameter(index)
        if index >= self.width:
            return None
        term, row = copy.copy(self), self._from_search[index]
        term._from_search = self._from_search @ np.linalg.qr(row[:, None], "complete")[0]
        return term, 0, 1 / float(np.linalg.norm(row))

    def is_on_boundary(self, point: Array, min_sd: float) -> bool:
        return bool((np.abs(point) < self.compute_search_floors(point, min_sd))[: self.width].any())
