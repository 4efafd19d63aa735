"""Convert an estimate and its covariance to a distribution of the coefficients and group effects."""

import numpy as np

from ratefit.arrays import Array
from ratefit.covariance.kinds import CovarianceEstimator
from ratefit.covariance.matrices import Covariance
from ratefit.families import CountFamily
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate
from ratefit.postestimation.distribution_findings import find_row_level_grouping
from ratefit.results.distribution import PredictionDesign
from ratefit.results.fit.normal import Effects, NormalApproximation
from ratefit.results.model import Model
lazy from ratefit.linalg.group_block import GroupBlock
lazy from ratefit.optimization.mixed import MixedEstimate
lazy from ratefit.postestimation.latent_estimates import build_random_effects
lazy from ratefit.results.fit.compound import CompoundApproximation


def build_normal_approximation(
    model: Model, estimate: Estimate, covariance: Covariance
) -> NormalApproximation:
    identified = estimate.identification
    basis = None if identified.basis is None else identified.basis[: len(model.design_spec.names)]
    null = identified.null if identified.null is not None and identified.null.size else None
    if estimate.family.is_compound:
        return _build_compound_approximation(model, estimate, covariance, basis, null)
    return NormalApproximation(
        estimate.coefficients,
        covariance.matrix,
        covariance.df,
        model.is_linear,
        basis,
        null,
    )


def _build_compound_approximation(
    model: Model, estimate: Estimate, covariance: Covariance, basis: Array | None, null: Array | None
) -> CompoundApproximation:
    identified, family, count = estimate.identification, estimate.family, len(model.design_spec.names)
    assert isinstance(family, CountFamily)
    basis = np.pad(np.eye(count) if basis is None else basis, ((0, 0), (0, len(family.auxiliary))))
    if null is not None:
        rows = identified.auxiliary_null
        null = np.vstack([null, np.zeros((len(family.auxiliary), null.shape[1])) if rows is None else rows])
    origin = np.zeros(count) if identified.origin is None else identified.origin[:count]
    return CompoundApproximation(
        estimate.dense_parameters,
        covariance.matrix,
        covariance.df,
        False,
        basis,
        null,
        family=family,
        origin=origin,
    )


def build_effects(model: Model, estimator: CovarianceEstimator) -> Effects | None:
    estimate = estimator.estimate
    block, column_count, basis = (
        estimate.factorization.block,
        len(estimate.dense_parameters),
        estimate.identification.basis,
    )
    if block is None:
        return None
    values, loadings = estimate.effects, estimate.factorization.elimination_coefficients[:column_count]
    if (
        basis is not None and not estimate.family.is_compound
    ):  # a column may include some of the groups' indicators
        of_groups = basis[len(model.design_spec.names) :]
        values, loadings = values + of_groups @ estimate.coefficients, loadings - of_groups.T
    starts = tuple(np.cumsum((0, *model.level_counts[:-1])).tolist())
    scale = estimator.compute_level_dispersions(find_row_level_grouping(model) is not None)
    if isinstance(estimate, MixedEstimate):
        random = build_random_effects(estimate, scale)
        loadings = loadings * np.repeat(
            ~estimate.space.find_vanished_terms(estimate.search_point), model.level_counts
        )
        return Effects(values, random.variances, loadings, starts, np.empty((0, len(values))), random)
    assert isinstance(block, GroupBlock)
    links = np.delete(block.components, block.largest, axis=0)
    joint = estimator.compute_joint_covariance()
    return Effects(values, scale / block.diagonal, loadings, starts, links, joint=joint)


def to_prediction_design(rows: EncodedPartition) -> PredictionDesign:
    return PredictionDesign.from_partition(rows)


def list_separated_signatures(model: Model, estimate: Estimate, normal: NormalApproximation) -> Array:
    """Rows like the separated ones have a rate of zero in the limit, which an average may count on."""
    if not estimate.identification.separated:
        return np.empty(0)
    prepare = estimate.identification.prepare
    assert prepare is not None

    def list_signatures(rows: EncodedPartition) -> list[Array]:
        return [
            np.unique(
                normal.compute_signatures(
                    to_prediction_design(rows.select_rows(np.flatnonzero(~prepare(rows).is_active)))
                )
            )
        ]

    return np.unique(np.concatenate(model.require_source("A limit").partitions.map_reduce(list_signatures)))


def find_moved_coefficients(model: Model, estimate: Estimate, null: Array) -> Array:
    """Which of the formula's coefficients each null vector moves by more than rounding error."""
    spread = estimate.identification.encoded_scales
    assert spread is not None
    return np.asarray(np.abs(model.uncenter_coefficients(null[: len(spread)])) * spread[:, None] > 1)


def find_estimable_coefficients(model: Model, estimate: Estimate) -> Array:
    identified, is_estimable = estimate.identification, np.ones(len(model.design_spec.names), bool)
    if identified.diverging is not None:
        is_estimable &= ~find_moved_coefficients(model, estimate, identified.diverging).any(axis=1)
        is_estimable[list(identified.aliased)] = False
    return is_estimable


def compute_absorbed_levels(model: Model, normal: NormalApproximation) -> list[Array]:
    """The absorbed effects for columns as written.

    The largest grouping carries the baseline. In each other one the first level is zero, or the first
    of each part if no row links the parts.
    """
    assert normal.effects is not None
    values, starts, largest = (
        normal.effects.values.copy(),
        normal.effects.starts,
        int(np.argmax(model.level_counts)),
    )
    for link in normal.effects.links:
        members = np.flatnonzero(link < 0)
        parts, first = np.unique(-link[members], return_index=True)
        values += (
            np.sign(link)
            * values[members[first]][np.searchsorted(parts, np.abs(link)).clip(max=len(parts) - 1)]
        )
    pieces: list[Array] = np.split(values, starts[1:])
    pieces[largest] -= model.encoder.centre @ (
        normal.mean if normal.basis is None else normal.basis @ normal.mean
    )
    return pieces
