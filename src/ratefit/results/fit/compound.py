"""The delta method for a compound family, whose overall mean depends on several predictors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ratefit.arrays import Array
from ratefit.families import CountFamily
from ratefit.linalg.design import Design
from ratefit.linalg.effects import CodedBlock, SlopeCodes, add_effects, scale_rows
from ratefit.results.distribution import Interval, PredictionDesign, Quantity
from ratefit.results.fit.normal import NormalApproximation, Wald
from ratefit.results.overall_mean import LogMean, compute_row_predictors, integrate_log_mean, split_groupings

_MIN_GRADIENT = 1e-9  # a product with a null vector that is smaller than this is rounding error


@dataclass(frozen=True, eq=False, kw_only=True)
class CompoundApproximation(NormalApproximation):
    """`mean` ends with the family's log variances, for which `basis` has columns of zeros and `null` rows.

    A function is estimable if its gradient is orthogonal to `null`. In a limit such as that of no
    inflation, the overall mean therefore is, though the coefficients that diverge are not.
    """

    family: CountFamily
    origin: Array  # the encoded coefficients' component along `null`, which stands for their limit

    @property
    def encoded_coefficients(self) -> Array:
        return np.asarray(super().encoded_coefficients + self.origin)

    @property
    def _extended_basis(self) -> Array:
        assert self.basis is not None
        count = len(self.family.auxiliary)
        return np.vstack([self.basis, np.eye(count, len(self.mean), len(self.mean) - count)])

    @property
    def _extended_null(self) -> Array:
        """The rows of `null` for the encoded coefficients and the log variances."""
        count = len(self.family.auxiliary)
        if self.null is None:
            return np.empty((len(self.origin) + count, 0))
        return np.delete(self.null, slice(len(self.origin), len(self.null) - count), axis=0)

    def _compute_log_mean(self, points: PredictionDesign) -> LogMean:
        values, counts = (
            (self.effects.values, self.effects.level_counts) if self.effects else (np.empty(0), [])
        )
        predictors = compute_row_predictors(points, self.encoded_coefficients, values, counts)
        variances = [2 * self.compute_average_shifts(own) for own in split_groupings(points)]
        return integrate_log_mean(self.family, predictors, variances, with_gradient=True)

    def _scale_blocks(self, points: PredictionDesign, gradient: Sequence[Array]) -> dict[int, CodedBlock]:
        """Build the derivatives of the log mean in the effects of known levels."""
        assert self.effects is not None
        scaled: dict[int, CodedBlock] = {}
        for own, factor in zip(split_groupings(points), gradient, strict=False):
            for k, block in own.build_known_blocks(self.effects.level_counts).items():
                values = tuple(scale_rows(factor, column) for _, column in block.list_components())
                scaled[k] = SlopeCodes(block.codes, block.group_count, values, block.level_count)
        return dict(sorted(scaled.items()))

    def _compute_shift_gradients(self, points: PredictionDesign, log_mean: LogMean) -> Array:
        """Differentiate the log mean in the covariances of new levels. Rows are the last axis."""
        random = self.effects and self.effects.random
        assert random
        terms = (
            2 * slope * random.compute_shift_gradients(own.build_averaged_values(), points.design.row_count)
            for own, slope in zip(split_groupings(points), log_mean.variance_gradient, strict=True)
        )
        return np.asarray(sum(terms))

    @np.errstate(all="ignore")
    def predict_linear(self, points: PredictionDesign, level: float) -> Interval:
        if points.parts is None:
            return super().predict_linear(points, level)
        log_mean, extra = self._compute_log_mean(points), np.zeros(points.design.row_count)
        design, values = (
            points.parts.scale_design(points.design, log_mean.gradient),
            log_mean.values - points.log_exposure,
        )
        if self.null is not None:
            values[np.abs(design.multiply_coefficients(self._extended_null.T)).max(axis=0) >= 1] = np.nan
        design = design.transform_columns(self._extended_basis)
        if self.effects is not None and (random := self.effects.random) is not None:
            scaled, shifts = (
                self._scale_blocks(points, log_mean.gradient),
                self._compute_shift_gradients(points, log_mean),
            )
            blocks = [scaled.get(k, count) for k, count in enumerate(self.effects.level_counts)]
            design = Design.from_dense(add_effects(design.to_dense().copy(), blocks, -self.effects.loadings))
            extra += random.compute_row_variances(scaled) + (
                random.multiply_shift_errors(shifts) * shifts
            ).sum(axis=0)
        return self.compute_errors(design, values, extra).compute_limits(level)

    @np.errstate(all="ignore")
    def sum_rates(self, points: PredictionDesign, weights: Array) -> Quantity:
        """The gradient ends with its product with each null vector."""
        assert points.parts is not None
        log_mean = self._compute_log_mean(points)
        shares = weights * np.exp(log_mean.values - points.log_exposure)
        total = points.parts.scale_design(points.design, log_mean.gradient).multiply_transposed(shares)
        gradient = [total @ self._extended_basis]
        if self.effects is not None:
            scaled = self._scale_blocks(points, log_mean.gradient)
            for k, count in enumerate(self.effects.level_counts):
                gradient.append(scaled[k].sum_by_level(shares) if k in scaled else np.zeros(count))
            gradient.append(self._compute_shift_gradients(points, log_mean) @ shares)
        return Quantity(np.array([shares.sum()]), np.concatenate([*gradient, total @ self._extended_null]))

    def compute_quantity_errors(self, quantity: Quantity) -> Wald:
        assert quantity.gradient is not None
        gradient, products = np.split(
            quantity.gradient, [len(quantity.gradient) - self._extended_null.shape[1]]
        )
        is_estimable = np.abs(products).max(initial=0) <= np.abs(gradient).max(initial=_MIN_GRADIENT)
        return super().compute_quantity_errors(
            Quantity(quantity.values * (1 if is_estimable else np.nan), gradient)
        )
