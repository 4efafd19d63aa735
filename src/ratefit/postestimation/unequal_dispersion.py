"""A score test of one dispersion for all rows, against one that depends on the model's terms.

With s_i the score of row i in log alpha, and r_i the share of its count variance that alpha causes, the
information in log alpha is about proportional to w_i = r_i². For columns D that are centred with weights w,

    (D's)' (D'WD)⁻¹ (D's) / kappa,    kappa = sum s² / sum w,

is chi-squared if alpha is constant. Estimating kappa allows for tails that are heavier than the family's
(Koenker 1981, J. Econometrics 17:107).
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.families import CountFamily, Family
from ratefit.findings import Finding
from ratefit.formula.design_spec import Term
from ratefit.model.partition import EncodedPartition
from ratefit.results.model import Model

UNEQUAL_DISPERSION = "unequal_dispersion"
_FINDING_LEVEL = 0.001
# A 95% interval whose variance is understated by this factor covers 91.4%. Less is not worth a larger model.
_MIN_VARIANCE_RATIO = 1.3
_MIN_ROWS_PER_COLUMN = 10  # fewer rows say too little about their own alpha
_MAX_COLUMNS = 60
_RANK_TOLERANCE = 1e-10


class DispersionTerms(NamedTuple):
    text: str  # the right side of a formula
    p: float  # of the first term, multiplied by the number of terms that were tested

    @property
    def argument(self) -> str:
        return f'dispersion="~ {self.text}"'


class _ScoreSums(NamedTuple):
    weight: float
    score: float
    squared_score: float
    weighted_columns: Array
    scored_columns: Array
    gram: Array


@np.errstate(all="ignore")
def find_dispersion_terms(
    model: Model, family: Family, parameters: Array, level: float = _FINDING_LEVEL
) -> DispersionTerms | None:
    """Select terms stepwise, at the Bonferroni `level`. Return None unless they change some variance much.

    `parameters` are the encoded coefficients and the effects.
    """
    if len(family.auxiliary) != 1 or model.spec.formula.absorbed or model.spec.weight_type == "precision":
        return None
    if not (candidates := _list_candidates(model)):
        return None
    source = model.require_source("A check")
    if source.frame.summary.non_unit_weight_count and model.spec.weight_type != "frequency":
        return None

    def sum_scores(rows: EncodedPartition) -> _ScoreSums:
        bound, eta = rows.bind_family(family, parameters), rows.compute_predictor(parameters)
        score = bound.compute_derivatives(rows.y, eta, 1, rows.distinct_counts).score[-1]
        weights = rows.apply_weights(np.square(_compute_excess_shares(bound, np.exp(eta))))
        design, weighted = rows.designs[0], rows.apply_weights(score)
        products = design.multiply_transposed(weights), design.multiply_transposed(weighted)
        return _ScoreSums(
            weights.sum(), weighted.sum(), weighted @ score, *products, design.compute_gram(weights)
        )

    sums = source.partitions.map_reduce(sum_scores)
    if not (sums.weight > 0 and 0 < sums.squared_score < math.inf):
        return None
    means, kappa = sums.weighted_columns / sums.weight, sums.squared_score / sums.weight
    information = kappa * (sums.gram - np.outer(means, sums.weighted_columns))
    score, scales = sums.scored_columns - sums.score * means, np.sqrt(kappa * sums.gram.diagonal())

    def test_columns(terms: Sequence[Term]) -> tuple[float, int, Array]:
        """Return the statistic, its degrees of freedom, and one Newton step in the coefficients."""
        columns, step = [j for term in terms for j in term.columns], np.zeros(len(score))
        root = _compute_inverse_root(information[np.ix_(columns, columns)], scales[columns])
        step[columns] = root @ (score[columns] @ root)
        return float(step @ score), root.shape[1], step

    max_columns = min(_MAX_COLUMNS, model.totals.observation_count // _MIN_ROWS_PER_COLUMN - 1)
    selected, statistic, df, step, p_values = list[Term](), 0.0, 0, np.zeros(len(score)), []
    while True:
        trials = []
        for terms in candidates:
            joined = list(dict.fromkeys([*selected, *terms]))
            is_new = len(joined) > len(selected) and sum(len(term.columns) for term in joined) <= max_columns
            if is_new and (test := test_columns(joined))[1] > df:
                p = special.chdtrc(test[1] - df, max(test[0] - statistic, 0))
                trials.append((p * len(candidates), joined, test))
        if not trials or (best := min(trials, key=lambda trial: trial[0]))[0] >= level:
            break
        p, selected, (statistic, df, step) = best
        p_values.append(p)
    if not selected:
        return None
    columns = [j for term in selected for j in term.columns]
    if _compute_variance_ratio(model, family, parameters, step, means, columns) < _MIN_VARIANCE_RATIO:
        return None
    ordered = sorted(selected, key=lambda term: term.columns.start)
    variables = model.spec.formula.variables
    texts = (":".join(variables[part.variable].quoted for part in term.parts) for term in ordered)
    return DispersionTerms(" + ".join(texts), float(p_values[0]))


def _list_candidates(model: Model) -> list[list[Term]]:
    """List each term of the count part, together with the terms that it contains."""
    variables = model.spec.formula.variables
    members = {
        term: {part.variable for part in term.parts}
        for term in model.design_spec.terms
        if term.parts and not term.predictor and not any(variables[p.variable].smooth for p in term.parts)
    }
    return [[other for other in members if members[other] <= own] for own in members.values()]


def _compute_excess_shares(family: Family, mu: Array) -> Array:
    assert isinstance(family, CountFamily)
    mu = np.maximum(mu, 1e-100)
    return np.asarray(1 - mu / family.count_family.compute_variance(mu))


def _compute_inverse_root(matrix: Array, scales: Array) -> Array:
    """Compute L with L' `matrix` L = I, without directions that are negligible in units of `scales`."""
    scales = np.where(scales > 0, scales, 1)
    values, vectors = np.linalg.eigh(matrix / scales / scales[:, None])
    is_resolved = values > _RANK_TOLERANCE
    return np.asarray(vectors[:, is_resolved] / np.sqrt(values[is_resolved]) / scales[:, None])


def _compute_variance_ratio(
    model: Model, family: Family, parameters: Array, step: Array, means: Array, columns: list[int]
) -> float:
    """Compute the largest factor by which `step` in log alpha changes the variance of a linear estimand.

    The estimands are those of a constant and `columns`, and the factor is an extreme generalized eigenvalue.
    """

    def sum_grams(rows: EncodedPartition) -> Array:
        design, mu = rows.designs[0], np.exp(rows.compute_predictor(parameters))
        shares = _compute_excess_shares(rows.bind_family(family, parameters), mu)
        weights = rows.apply_weights(mu * (1 - shares))
        changes = shares * (design.multiply_coefficients(step) - means @ step)
        grams = []
        for values in (weights, weights * changes):
            border, gram = design.multiply_transposed(values)[columns], design.compute_gram(values)
            grams.append(
                np.block([[gram[np.ix_(columns, columns)], border[:, None]], [border, values.sum()]])
            )
        return np.array(grams)

    information, change = model.require_source("A check").partitions.map_reduce(sum_grams)
    root = _compute_inverse_root(information, np.sqrt(information.diagonal()))
    return float(np.exp(np.abs(np.linalg.eigvalsh(root.T @ change @ root)).max()))


def check_equal_dispersion(model: Model, family: Family, parameters: Array) -> Iterator[Finding]:
    if terms := find_dispersion_terms(model, family, parameters):
        yield Finding(
            UNEQUAL_DISPERSION,
            f"The dispersion depends on {terms.text}, but the model has one alpha for all rows. Intervals "
            "that assume it are too narrow for some rows and too wide for others.",
            f"Try {terms.argument}.",
        )
