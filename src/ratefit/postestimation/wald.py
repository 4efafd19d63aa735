"""Joint Wald tests, with the fit's own kind of errors."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError, format_list
from ratefit.formula import bases
from ratefit.formula.design_spec import DesignSpec, Term
from ratefit.results.fit.contents import FitState
from ratefit.results.fit.joint_wald import compute_contrast_test
from ratefit.results.joint_test import JointTest


def build_zero_restrictions(design_spec: DesignSpec, terms: str | Sequence[str]) -> Array:
    """Restrictions, one to a row, that say that these terms or coefficients are zero."""
    columns: set[int] = set()
    for name in [terms] if isinstance(terms, str) or not isinstance(terms, Sequence) else terms:
        columns.update(
            [design_spec.names.index(name)]
            if name in design_spec.names
            else design_spec.find_term(name).columns
        )
    return np.eye(len(design_spec.names))[sorted(columns)]


def find_curved_term(design_spec: DesignSpec, name: str) -> Term:
    """Find the term called `name`, or the only one that is a function of that column alone."""
    variables = design_spec.spec.formula.variables
    by_column = [
        t.typed
        for t in design_spec.terms
        if [variables[p.variable].argument.typed for p in t.parts] == [name]
    ]
    return design_spec.find_term(by_column[0] if len(by_column) == 1 else name)


def build_linearity_restrictions(design_spec: DesignSpec, name: str) -> Array:
    """Restrictions that say that a term's splines or polynomials are straight lines."""
    variables, term, allowed = design_spec.spec.formula.variables, find_curved_term(design_spec, name), []
    for part in term.parts:
        variable, points = variables[part.variable], design_spec.transforms[part.variable].points
        if variable.function in ("ns", "bs"):
            x = np.interp(np.linspace(0, len(points) - 1, 30 * len(points)), np.arange(len(points)), points)
            allowed.append(
                np.linalg.lstsq(np.transpose(bases.evaluate_basis(variable, points, x)), (x - x[0])[:, None])[
                    0
                ]
            )
        else:
            allowed.append(np.eye(part.column_count, 1 if variable.function == "poly" else part.column_count))
    lines: Array = reduce(np.kron, reversed(allowed), np.ones((1, 1)))
    if lines.shape[0] == lines.shape[1]:
        raise RatefitError(f"{term.typed} has no curved part to test. Write it with ns(), bs() or poly().")
    return np.asarray(
        np.linalg.qr(lines, "complete")[0][:, lines.shape[1] :].T
        @ build_zero_restrictions(design_spec, term.typed)
    )


def compute_wald_test(
    names: Sequence[str], fit: FitState, restrictions: Array, values: Array | float, to_written: Array
) -> JointTest:
    """Test restrictions @ coefficients = values. A restriction that an aliased one is zero is skipped."""
    values = np.broadcast_to(values, len(restrictions))
    is_kept = (np.count_nonzero(restrictions, axis=1) > 1) | (values != 0)
    is_kept |= ~restrictions[:, list(fit.aliased)].any(axis=1)
    lacking = restrictions[is_kept if is_kept.any() else slice(None)].any(axis=0) & ~fit.estimable
    if lacking.any() or not is_kept.any():
        listed = format_list([names[j] for j in np.flatnonzero(lacking)]) or "an empty list of terms"
        raise RatefitError(
            f"There is no Wald test of {listed}, for lack of an estimate. compare() can test nested fits."
        )
    contrasts = restrictions[is_kept] @ to_written
    return compute_contrast_test(fit.normal, contrasts, contrasts @ fit.normal.mean - values[is_kept])
