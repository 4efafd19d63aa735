"""The narrow interface through which estimands reach the coefficients and their uncertainty.

A `Fit` answers by the delta method, and a `Posterior` from its draws.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.latent.forecast import Forecast
from ratefit.linalg.design import Design
from ratefit.linalg.effects import CodedBlock, GroupCodes, SlopeCodes
from ratefit.model.part_columns import PartColumns
from ratefit.model.partition import EncodedPartition


class Slopes(NamedTuple):
    """Each row's values in Z for the effects of one level of a term. None stands for ones."""

    group_count: int
    values: tuple[Array | None, ...]

    def select_rows(self, rows: Array | slice) -> Slopes:
        return self._replace(values=tuple(None if v is None else v[rows] for v in self.values))

    def mask_rows(self, is_kept: Array) -> Slopes:
        return self._replace(values=tuple(is_kept * (1.0 if v is None else v) for v in self.values))


@dataclass(frozen=True)
class PredictionDesign:
    """Rows at which to evaluate the linear predictor, without any exposure."""

    design: Design
    offset: Array | float = 0.0
    known: dict[int, Array] = field(default_factory=dict)  # for a grouping, each row's level
    averaged: tuple[int, ...] = ()  # groupings whose random effects are averaged over; others are zero
    parts: PartColumns | None = None  # for a compound family, whose predictors share `design`
    log_exposure: Array | float = 0.0  # at which a rate is evaluated, if it depends on that
    slopes: dict[int, Slopes] = field(default_factory=dict)  # for a term with more than an indicator
    # For a grouping in `known`, the rows whose level is new. They are averaged over, whatever their code.
    unseen: dict[int, Array] = field(default_factory=dict)
    # For a series in `unseen`, each row's nearest fitted times, on which a posterior conditions.
    forecasts: dict[int, Forecast] = field(default_factory=dict)

    @staticmethod
    def from_partition(rows: EncodedPartition) -> PredictionDesign:
        """Take the design and the levels of fitted rows, without their offsets or parts."""
        groups = dict(enumerate(rows.groups))
        slopes = {k: Slopes(g.group_count, g.values) for k, g in groups.items() if isinstance(g, SlopeCodes)}
        return PredictionDesign(rows.design, known={k: g.codes for k, g in groups.items()}, slopes=slopes)

    def build_known_blocks(self, level_counts: Sequence[int]) -> dict[int, CodedBlock]:
        """Build the block of Z of each grouping in `known`."""
        blocks: dict[int, CodedBlock] = {}
        for k, codes in self.known.items():
            slopes = self.slopes.get(k)
            if k in self.unseen:
                slopes = (slopes or Slopes(level_counts[k], (None,))).mask_rows(~self.unseen[k])
            count = level_counts[k]
            blocks[k] = GroupCodes(codes, count) if slopes is None else SlopeCodes(codes, *slopes, count)
        return blocks

    def list_effects_blocks(self, level_counts: Sequence[int]) -> list[CodedBlock | int]:
        """List the blocks of Z for `add_effects`."""
        blocks = self.build_known_blocks(level_counts)
        return [blocks.get(k, count) for k, count in enumerate(level_counts)]

    def build_averaged_values(self) -> dict[int, Array]:
        """Build z, of shape (width, row_count), for each term with new levels. It is 0 for known ones."""
        masks = dict.fromkeys(self.averaged, np.ones(self.design.row_count)) | self.unseen
        return {
            k: np.array(self.slopes.get(k, Slopes(0, (None,))).mask_rows(m).values) for k, m in masks.items()
        }

    def select_rows(self, rows: Array | slice) -> PredictionDesign:
        offset, log_exposure = (
            values[rows] if isinstance(values, np.ndarray) else values
            for values in (self.offset, self.log_exposure)
        )
        return replace(
            self,
            design=self.design.select_rows(rows),
            offset=offset,
            known={k: codes[rows] for k, codes in self.known.items()},
            slopes={k: slopes.select_rows(rows) for k, slopes in self.slopes.items()},
            unseen={k: mask[rows] for k, mask in self.unseen.items()},
            forecasts={k: forecast.select_rows(rows) for k, forecast in self.forecasts.items()},
            parts=self.parts and self.parts.select_rows(rows),
            log_exposure=log_exposure,
        )

    def compute_fixed_predictors(self, coefficients: Array) -> list[Array]:
        """Compute eta and the parts' predictors, with offsets and `log_exposure` but without effects."""
        assert self.parts is not None
        designs = self.parts.split_design(self.design)
        eta = designs[0].multiply_coefficients(coefficients[..., : designs[0].column_count])
        return [eta + self.offset + self.log_exposure, *self.parts.compute_predictors(designs, coefficients)]


class Interval(NamedTuple):
    estimate: Array
    lower: Array
    upper: Array

    def exponentiate_limits(self) -> Interval:
        with np.errstate(over="ignore"):
            return Interval(*(np.exp(column) for column in self))

    def multiply_limits(self, factor: Array | float) -> Interval:
        with np.errstate(all="ignore"):
            return Interval(*(column * factor for column in self))

    def to_frame(self) -> pl.DataFrame:
        return pl.DataFrame([pl.Series(name, column) for name, column in self._asdict().items()])


def stack_intervals(intervals: list[Interval]) -> Interval:
    return Interval(*(np.concatenate(columns) for columns in zip(*intervals, strict=True)))


class Quantity(NamedTuple):
    """A function of the parameters: its value at each draw, or at the estimate with its gradient."""

    values: Array
    gradient: Array | None = None

    @np.errstate(all="ignore")
    def take_log(self) -> Quantity:
        positive = np.where(self.values > 0, self.values, np.nan)
        return Quantity(np.log(positive), None if self.gradient is None else self.gradient / positive)

    @np.errstate(all="ignore")
    def take_exp(self) -> Quantity:
        values = np.exp(self.values)
        return Quantity(values, None if self.gradient is None else self.gradient * values)

    @np.errstate(all="ignore")
    def subtract_quantity(self, other: Quantity) -> Quantity:
        gradient = None if self.gradient is None else self.gradient - other.gradient
        return Quantity(self.values - other.values, gradient)


@np.errstate(all="ignore")
def combine_quantities(weights: Iterable[float], quantities: Iterable[Quantity]) -> Quantity:
    """Return the weighted sum of `quantities`."""
    pairs = list(zip(weights, quantities, strict=True))
    gradients = [weight * quantity.gradient for weight, quantity in pairs if quantity.gradient is not None]
    values = np.sum([weight * quantity.values for weight, quantity in pairs], axis=0)
    return Quantity(values, np.sum(gradients, axis=0) if gradients else None)


class ParameterDistribution(Protocol):
    """Holds arrays only, because it travels to wherever the rows are."""

    def predict_linear(self, points: PredictionDesign, level: float) -> Interval:
        """The linear predictor at each point; NaN where it is not estimable.

        If `points` has parts, it is the logarithm of the overall mean per unit of exposure.
        """

    def compute_average_shifts(self, points: PredictionDesign) -> Array | float:
        """The estimate of half the variance of new levels' effects, at each point."""

    def compute_exceedance(self, points: PredictionDesign, threshold: float) -> Array:
        """The probability that the linear predictor exceeds `threshold`, at each point."""

    def sum_rates(self, points: PredictionDesign, weights: Array) -> Quantity:
        """The weighted sum of the rates at the points. Those of several partitions add up."""

    def compute_interval(self, quantity: Quantity, level: float) -> Interval:
        """Columns of length one."""
