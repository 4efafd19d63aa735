"""The interface of a latent term: effects u ~ N(0, Q(theta)^-1), with `width` of them for each level.

Effects are in component-major order: the first effect of every level, then the second, and so on. Leading
axes of `theta` and of the effects are batch axes. Derivatives in `theta` are by complex step, so the
functions of it must be analytic: no abs, clip or comparison.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.findings import Finding

INITIAL_SD = 0.5
_MAX_SD_REDUCTION = 4.0  # for one update, since an sd of zero is a fixed point
_COMPLEX_STEP = 1e-30
# The least distance of a correlation or fraction from its limits. Q then has a condition number near 1e6.
BOUNDARY_MARGIN = 1e-6

type ParameterKind = Literal["sd", "correlation", "fraction"]


class ParameterSpec(NamedTuple):
    """A hyperparameter. Its unconstrained value is the log variance, the atanh or the logit, by `kind`."""

    kind: ParameterKind
    function: str  # "sd", "cor" or "spatial_fraction"
    key: str  # in `group_sd`, `group_correlation` or `spatial_fraction`
    scale: float = 1.0  # for the sd of a slope, the spread of its column

    @property
    def name(self) -> str:
        return f"{self.function}({self.key})"


class TermSpec(NamedTuple):
    """What the formula and the data determine of a term."""

    grouping: str  # the columns whose combinations are the levels, joined by ":"
    text: str  # the term, in a normal form
    levels: pl.Series  # sorted
    is_within_groups: bool = False  # written kind(x | g), so that each level is "g:x"
    columns: tuple[str, ...] = ()  # the names of the slopes' columns
    centre: tuple[float, ...] = ()  # subtracted from each of those columns in Z
    scales: tuple[float, ...] = ()  # their root mean squares in Z
    is_correlated: bool = True
    model_spec: Any = None
    predictor: int = 0  # the index of the family's predictor to which the effects add


def compute_jacobian(function: Callable[[Array], Array], point: Array) -> Array:
    """Differentiate a batched analytic function by complex step (Squire and Trapp 1998, SIAM Rev. 40:110).

    For `point` of shape (..., h), the result has shape (..., h, *value_shape).
    """
    return np.asarray(function(point[..., None, :] + 1j * _COMPLEX_STEP * np.eye(point.shape[-1])).imag) / (
        _COMPLEX_STEP
    )


def compute_sd_factors(squares: Array, df: Array) -> Array:
    return np.asarray(np.fmax(np.sqrt(squares.sum(axis=-1) / df.sum(axis=-1)), 1 / _MAX_SD_REDUCTION))


class LatentTerm(ABC):
    """A new kind defines the abstract methods, and `hyperparameters` if it has more than an sd."""

    kind: ClassVar[str]  # its name in a stored result, and in a formula as kind(column)
    label: ClassVar[str]  # the name of one effect in prose
    accepts_groups: ClassVar[bool] = False  # whether a formula may have kind(column | group)
    is_named_by_text: ClassVar[bool] = False  # by the term, and not by its grouping
    is_serial: ClassVar[bool] = False  # whether the last column of its grouping is a time
    needs_neighbors: ClassVar[bool] = False  # whether its levels are the areas of `neighbors=`
    has_independent_part: ClassVar[bool] = True  # with one row a level, it is then the overdispersion

    width = 1
    constraints: Any = None  # a sparse A with A u = 0, or None

    def __init__(self, spec: TermSpec) -> None:
        self.spec, self.levels = spec, spec.levels
        self.key = spec.text if self.is_named_by_text else spec.grouping

    @classmethod
    def extend_levels(cls, levels: pl.Series, grouping: str, model_spec: Any) -> pl.Series:
        """Add to the sorted levels of the rows any that have an effect without having rows."""
        return levels

    def check_levels(self, observed: pl.Series) -> list[Finding]:
        """List findings on the levels, given those that have rows."""
        return []

    @property
    def effect_count(self) -> int:
        """Effects beyond `width` for each level are in Q but not in Z."""
        return self.width * len(self.levels)

    @cached_property
    def hyperparameters(self) -> tuple[ParameterSpec, ...]:
        return (ParameterSpec("sd", "sd", self.key),)

    @property
    def component_keys(self) -> tuple[str, ...]:
        """The name of each block of `len(levels)` effects."""
        return (self.key,)

    @property
    @abstractmethod
    def pattern(self) -> tuple[Array, Array]:
        """The rows and columns of the entries of Q: the whole diagonal in order, then those below it."""

    @abstractmethod
    def compute_precision_values(self, theta: Array) -> Array:
        """Compute Q on `pattern`. The shape is (..., entry_count)."""

    @abstractmethod
    def compute_log_determinant(self, theta: Array) -> Array:
        """Compute log|Q|, on the subspace that satisfies `constraints`. The shape is (...)."""

    @cached_property
    def couples_levels(self) -> bool:
        """Whether the effects of different levels are correlated."""
        return self.constraints is not None or bool((np.subtract(*self.pattern) % len(self.levels)).any())

    def compute_level_covariance(self, theta: Array) -> Array:
        """Compute the covariance of a new level's effects in Z. The shape is (..., width, width)."""
        return np.exp(theta[..., :1, None])

    def constrain_parameters(self, theta: Array) -> Array:
        """Map `theta` to the values that are reported."""
        inverses: dict[str, Callable[[Array], Array]] = {
            "sd": lambda x: np.exp(x / 2),
            "correlation": np.tanh,
            "fraction": lambda x: 1 / (1 + np.exp(-x)),
        }
        return np.stack([inverses[p.kind](theta[..., j]) for j, p in enumerate(self.hyperparameters)], -1)

    def unconstrain_parameters(self, values: Array) -> Array:
        """Invert `constrain_parameters`. A value outside the support gives NaN."""
        transforms: dict[str, Callable[[Array], Array]] = {
            "sd": lambda x: 2 * np.log(x),
            "correlation": np.arctanh,
            "fraction": lambda x: np.log(x / (1 - x)),
        }
        return np.stack([transforms[p.kind](values[..., j]) for j, p in enumerate(self.hyperparameters)], -1)

    @property
    def origin_distance(self) -> float:
        """The distance from the means of the columns to the values that `theta` refers to, in their sds."""
        return 0.0

    @property
    def has_distant_origin(self) -> bool:
        """Whether `theta` refers to values of the columns that are far from the data."""
        return False

    def centre_parameters(self, theta: Array, inverse: bool = False) -> tuple[Array, Array | float]:
        """Convert the `theta` of the formula's columns to that of Z's, or back, with the log Jacobian."""
        return theta, 0.0

    def from_sampling_point(self, point: Array) -> tuple[Array, Array | float]:
        """Map coordinates in which a posterior is nearer to normal to `theta`, with the log Jacobian."""
        return point, 0.0

    def to_written_effects(self, effects: Array, inverse: bool = False) -> Array:
        """Convert the effects of the columns of Z to those of the formula's columns, or back."""
        return effects

    @property
    def display_order(self) -> Array:
        """The indexes of the levels, in the order of a table."""
        return np.arange(len(self.levels))

    def sum_correlated_products(
        self, levels: pl.Series, values: Array, correlations: dict[str, float]
    ) -> float:
        """Compute sum_jk values_j values_k cor(u_j, u_k) for new `levels`, given `group_correlation`."""
        return float(values @ values)

    def describe_structure(self) -> str:
        """Describe the levels, for a summary."""
        return f"{len(self.levels):,} of {self.spec.grouping}"

    # The likelihood is maximized in search coordinates, in which a boundary is an ordinary stationary point:
    # an sd is signed, a correlation is cos(x), and a fraction is cos²(x).

    @property
    def initial_search_point(self) -> Array:
        starts = {"correlation": math.pi / 3, "fraction": math.pi / 4}
        return np.array([starts.get(p.kind, INITIAL_SD) for p in self.hyperparameters])

    @property
    def is_search_scale(self) -> Array:
        """Which search coordinates are in units of the linear predictor. The others are angles."""
        return np.array([p.kind == "sd" for p in self.hyperparameters])

    def rescale_search_point(self, point: Array, squares: Array, df: Array) -> Array:
        """Multiply the variances by u'Qu over the effective df (MacKay 1992, Neural Comput. 4).

        `squares` and `df` hold each effect's share of those.
        """
        return np.where(self.is_search_scale, compute_sd_factors(squares, df), 1) * point

    def compute_search_floors(self, point: Array, min_sd: float) -> Array:
        """Compute the distance from a boundary within which each search coordinate has no effect."""
        return np.where(self.is_search_scale, min_sd, math.sqrt(BOUNDARY_MARGIN))

    def from_search_point(self, point: Array, min_sd: float) -> Array:
        """Map search coordinates to a finite `theta`, by adding `min_sd`² to each variance."""
        transforms: dict[str, Callable[[Array], Array]] = {
            "sd": lambda x: np.log(x**2 + min_sd**2),
            "correlation": lambda x: np.arctanh((1 - BOUNDARY_MARGIN) * np.cos(x)),
            "fraction": lambda x: 2 * np.arctanh((1 - BOUNDARY_MARGIN) * np.cos(2 * x)),
        }
        specs = self.hyperparameters
        theta = np.stack([transforms[p.kind](point[..., j]) for j, p in enumerate(specs)], -1)
        return np.asarray(theta - 2 * np.log([p.scale for p in specs]))

    def report_search_point(self, point: Array, min_sd: float) -> Array:
        """Compute the reported values, with those near a boundary on it and the undefined ones NaN."""
        values, is_sd = self.constrain_parameters(self.from_search_point(point, min_sd)), self.is_search_scale
        values[is_sd & (np.abs(point) < 2 * min_sd)] = 0
        limits = np.round(values)
        is_at_limit = ~is_sd & (np.abs(values - limits) < 2 * BOUNDARY_MARGIN)
        return np.where(is_sd | values[is_sd].any(), np.where(is_at_limit, limits + 0.0, values), np.nan)

    def isolate_parameter(self, index: int) -> tuple[LatentTerm, int, float] | None:
        """Prepare the profile of one hyperparameter, or return None if it has none.

        Returns an equivalent term, the search coordinate that alone determines the parameter, and for an sd
        the ratio of that coordinate to it.
        """
        return self, index, self.hyperparameters[index].scale

    def is_on_boundary(self, point: Array, min_sd: float) -> bool:
        """Whether the effects' covariance is singular, or a fraction is 0 or 1."""
        values = self.report_search_point(point, min_sd)
        limits = {"sd": (0,), "correlation": (-1, 1), "fraction": (0, 1)}
        return any(value in limits[p.kind] for p, value in zip(self.hyperparameters, values, strict=True))

    @cached_property
    def _entry_multiplicities(self) -> Array:
        return np.where(np.equal(*self.pattern), 1.0, 2.0)

    @cached_property
    def _row_order(self) -> tuple[Array, Array, Array]:
        """For the entries of both triangles sorted by row: pattern indexes, columns, and each row's start."""
        (rows, columns), count = self.pattern, self.effect_count
        both = np.append(rows, columns[count:])
        order = np.argsort(both, kind="stable")
        entries = np.r_[: len(rows), count : len(rows)]
        starts = np.searchsorted(both[order], np.arange(count))
        return entries[order], np.append(columns, rows[count:])[order], starts

    def multiply_values(self, values: Array, effects: Array) -> Array:
        """Multiply `effects` by the symmetric matrix that has `values` on `pattern`."""
        if values.shape[-1] == self.effect_count:
            return values * effects
        entries, columns, starts = self._row_order
        products = values.take(entries, axis=-1) * effects.take(columns, axis=-1)
        return np.asarray(np.add.reduceat(products, starts, axis=-1))

    def multiply_precision(self, theta: Array, effects: Array) -> Array:
        return self.multiply_values(self.compute_precision_values(theta), effects)

    def compute_outer_products(self, left: Array, right: Array) -> Array:
        """Compute the symmetric part of `left` `right`' on `pattern`."""
        rows, columns = self.pattern
        products = left.take(rows, axis=-1) * right.take(columns, axis=-1)
        if left is right or len(rows) == self.effect_count:
            return products
        return np.asarray(products + left.take(columns, axis=-1) * right.take(rows, axis=-1)) / 2

    def compute_trace(self, theta: Array, weighted_moments: Array) -> Array:
        """Compute tr(Q M), given M on `pattern` with the entries off the diagonal doubled."""
        return np.asarray((self.compute_precision_values(theta) * weighted_moments).sum(axis=-1))

    def compute_expected_gradient(self, theta: Array, moments: Array) -> Array:
        """Compute d(log|Q| - tr(Q M)) / 2 in `theta`, for second moments M of the effects on `pattern`."""
        weighted = (moments * self._entry_multiplicities)[..., None, :]

        def compute_value(shifted: Array) -> Array:
            return (
                np.asarray(self.compute_log_determinant(shifted) - self.compute_trace(shifted, weighted)) / 2
            )

        return compute_jacobian(compute_value, theta)

    def compute_gradients(self, theta: Array, effects: Array) -> tuple[Array, Array]:
        """Differentiate the log density of `effects` in `theta` and in `effects`."""
        in_theta = self.compute_expected_gradient(theta, self.compute_outer_products(effects, effects))
        return in_theta, -self.multiply_precision(theta, effects)
