"""The numbers that a `Fit` reports."""

# ruff: noqa: RUF009 (LazyField is a descriptor)
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.findings import Finding
from ratefit.lazy import LazyField, Record
from ratefit.optimization.newton import ConvergenceRecord
from ratefit.results.fit.normal import Effects, NormalApproximation
from ratefit.results.model import Model
lazy from ratefit.covariance.serial_model import SerialModel
lazy from ratefit.results.curves import CurveEstimate


class Measures(NamedTuple):
    loglik: float
    deviance: float
    dispersion: float
    parameters: float
    residual_df: float
    inflation: float  # a count varies `inflation + inflation_slope * mean` times as much as the family says
    inflation_slope: float
    weighted_dispersion: float  # the estimator of model/dispersion.py; `dispersion` is Pearson's


class NullMeasures(NamedTuple):
    loglik: float
    deviance: float


@dataclass(frozen=True, eq=False)
class FitState(Record):
    normal: NormalApproximation  # without the groups' effects
    estimable: Array
    aliased: tuple[int, ...]
    method: str
    auxiliary: tuple[float, ...]  # the family's variance parameters; empty if they are estimated as zero
    correlation: float | None
    effects: LazyField[Effects | None] = LazyField()
    separated_signatures: LazyField[Array] = LazyField()
    measures: LazyField[Measures] = LazyField()
    null: LazyField[NullMeasures] = LazyField()
    findings: LazyField[tuple[Finding, ...]] = LazyField()
    node_count: int = 1  # of the quadrature over random intercepts
    convergence: ConvergenceRecord | None = None  # format 1 has none
    curves: tuple[CurveEstimate, ...] = ()
    serial: SerialModel | None = None  # with time=
    curve_test_covariance: Array | None = None  # `Covariance.given_smoothness`

    @property
    def smoothing(self) -> tuple[Array, ...]:
        return tuple(curve.smoothing for curve in self.curves)

    latent_values: Array = field(default_factory=lambda: np.empty(0))  # the latent terms' parameters


def to_written(model: Model, normal: NormalApproximation) -> Array:
    """The matrix that takes working coefficients to those of the formula."""
    return model.as_written if normal.basis is None else model.uncenter_coefficients(normal.basis)
