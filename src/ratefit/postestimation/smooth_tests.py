"""Tests of smooth terms. They have fewer restrictions than coefficients, since a penalty fixes the rest."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.errors import RatefitError
from ratefit.formula.design_spec import Term
from ratefit.postestimation import wald
from ratefit.results.joint_test import UNDEFINED_TEST, JointTest, tabulate_tests
from ratefit.results.result import Result

_MIN_TESTED_EDF = 1e-8  # the flattest cycle has 1e-4, so a curve with less has no rows that inform it


def find_curve_indexes(result: Result, term: Term) -> list[int]:
    return [index for index, curve in enumerate(result.model.curves) if curve.term == term]


def build_curve_restrictions(result: Result, indexes: Sequence[int], is_linearity: bool = False) -> Array:
    """Restrictions that say that the curves at `indexes` are zero, or if `is_linearity` straight."""
    curves, count = result.model.curves, result.model.layout.coefficient_count
    blocks = [result.curve_estimates[i].build_restrictions(curves[i], count, is_linearity) for i in indexes]
    return np.vstack([np.empty((0, count)), *blocks])


def compute_zero_test(result: Result, terms: str | Sequence[str]) -> JointTest:
    """Test that terms, coefficients and single curves are all zero."""
    design_spec, curve_names = result.model.design_spec, list(result.edf)
    indexes: set[int] = set()
    others = []
    for name in [terms] if isinstance(terms, str) or not isinstance(terms, Sequence) else terms:
        if name in curve_names:
            indexes.add(curve_names.index(name))
        elif name not in result.coef and (own := find_curve_indexes(result, design_spec.find_term(name))):
            indexes.update(own)
        else:
            others.append(name)
    plain = wald.build_zero_restrictions(design_spec, others)
    if indexes:
        return result.test_curve_restrictions(
            np.vstack([plain, build_curve_restrictions(result, sorted(indexes))])
        )
    if not len(plain):
        raise RatefitError("There is no Wald test of an empty list of terms.")
    return result.test_restrictions(plain)


def compute_linearity_test(result: Result, name: str) -> JointTest:
    """Test that a term, the term of a column, or a single curve is straight."""
    design_spec, curve_names = result.model.design_spec, list(result.edf)
    if name in curve_names:
        indexes = [curve_names.index(name)]
    elif not (indexes := find_curve_indexes(result, wald.find_curved_term(design_spec, name))):
        return result.test_restrictions(wald.build_linearity_restrictions(design_spec, name))
    return result.test_curve_restrictions(build_curve_restrictions(result, indexes, is_linearity=True))


def compute_curve_test(result: Result, indexes: Sequence[int], is_linearity: bool = False) -> JointTest:
    if sum(result.curve_estimates[index].edf for index in indexes) < _MIN_TESTED_EDF:
        return UNDEFINED_TEST
    try:
        return result.test_curve_restrictions(build_curve_restrictions(result, indexes, is_linearity))
    except RatefitError:  # a line has no estimate, or there are too few clusters
        return UNDEFINED_TEST


def tabulate_curve_tests(result: Result) -> pl.DataFrame:
    curves, indexes = result.model.curves, range(len(result.model.curves))
    if not curves:
        raise RatefitError("The model has no smooth term, such as s(age). test_terms() tests the others.")
    return tabulate_tests([compute_curve_test(result, [index]) for index in indexes]).select(
        pl.Series("curve", list(result.edf)),
        pl.Series("edf", list(result.edf.values())),
        pl.Series("max_edf", [len(curve.columns) for curve in curves]),
        pl.all(),
        pl.Series("linearity_p", [compute_curve_test(result, [index], True).p for index in indexes]),
    )
