"""Joint tests of the terms of a formula."""

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.covariance.degrees_of_freedom import MomentDf
from ratefit.errors import RatefitError
from ratefit.formula.design_spec import Term
from ratefit.postestimation.smooth_tests import compute_curve_test, find_curve_indexes
from ratefit.results.fit.contents import to_written
from ratefit.results.fit.result import FitResult
from ratefit.results.joint_test import UNDEFINED_TEST, JointTest, tabulate_tests
from ratefit.results.result import Result


def compute_term_test(result: Result, term: Term) -> JointTest:
    """Test that `term` is zero, given that the terms that contain it are. It needs an estimate.

    With T the term's coefficients and R those of the containing terms, the restrictions are
    b_T - V_TR V_RR⁻¹ b_R = 0: the type II Wald test, which does not depend on the reference levels.
    """
    if indexes := find_curve_indexes(result, term):
        return compute_curve_test(result, indexes)
    restrictions = np.eye(len(term.columns), len(result.coef), term.columns.start)
    own = {part.variable for part in term.parts}
    containing_terms = [
        t
        for t in result.model.design_spec.terms
        if t.predictor == term.predictor and own < {p.variable for p in t.parts}
    ]
    # A smooth is centred, so the main effect of its `by` variable is already an average over the curve.
    containing_terms = [other for other in containing_terms if not find_curve_indexes(result, other)]
    if containing_terms:
        covariance = _get_conditioning_covariance(result)
        others = [j for other in containing_terms for j in other.columns if covariance[j, j] > 0]
        indexes = [*others, *(j for j in term.columns if covariance[j, j] > 0)]
        scale = np.sqrt(covariance.diagonal()[indexes])
        correlation = covariance[np.ix_(indexes, indexes)] / np.outer(scale, scale)
        if indexes and np.linalg.matrix_rank(correlation, hermitian=True) < len(indexes):
            return UNDEFINED_TEST  # too few clusters: the restrictions would seem to have no variance
        count, scale = len(others), scale[: len(others)]
        cross = np.nan_to_num(covariance[np.ix_(others, term.columns)]) / scale[:, None]
        restrictions[:, others] = -np.linalg.solve(correlation[:count, :count], cross).T / scale
    try:
        return result.test_restrictions(restrictions)
    except RatefitError:
        return UNDEFINED_TEST


def _get_conditioning_covariance(result: Result) -> Array:
    """Return V for the restrictions: the working model's, where the fit has one.

    Restrictions chosen by a noisy sandwich minimise its own estimate of their variance, so p is too small.
    """
    if isinstance(result, FitResult) and isinstance(df := result.contents.normal.df, MomentDf):
        state = result.contents
        rows = np.where(state.estimable[:, None], to_written(result.model, state.normal), np.nan)
        return np.asarray(rows @ df.working_covariance @ rows.T)
    return result.vcov


def tabulate_term_tests(result: Result) -> pl.DataFrame:
    terms = [term for term in result.model.design_spec.terms if term.parts]
    table = tabulate_tests([compute_term_test(result, term) for term in terms])
    return table.select(pl.Series("term", [term.typed for term in terms], pl.String), pl.all())
