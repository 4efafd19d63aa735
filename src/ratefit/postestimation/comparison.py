"""Several results side by side, with those measures of fit that can be compared."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.errors import RatefitError, format_list
from ratefit.formula.parts import get_part_texts
from ratefit.model.partition import EncodedPartition
from ratefit.postestimation.likelihood_ratio import (
    LikelihoodRatio,
    compute_likelihood_ratio,
    is_overdispersed,
)
from ratefit.postestimation.overall_ratios import get_default_ratios
from ratefit.results.bayes.result import PosteriorResult
from ratefit.results.fit.result import FitResult
from ratefit.results.model import Model
from ratefit.results.result import Result

type Results = Result | Sequence[Result] | Mapping[str, Result]
OVERALL_PREFIX = "overall "
_OVERALL_NOTE = (
    "Only the overall ratios compare across these families: the other coefficients of a zero-inflated, "
    "hurdle or truncated model hold within their part."
)
_RESERVED_COLUMNS = ("term", "statistic", "note")


class Line(NamedTuple):
    term: str | None
    statistic: str
    values: Mapping[str, float]
    note: str = ""


def name_results(results: Results) -> dict[str, Result]:
    """Results without names are named by what tells them apart."""
    listed: Any = results.values() if isinstance(results, Mapping) else results
    listed = list(listed) if isinstance(results, Mapping | list | tuple) else [results]
    if not listed or not all(isinstance(result, Result) for result in listed):
        raise RatefitError("Give results of fit() or bayes(), in a list or in a mapping from names to them.")
    if isinstance(results, Mapping):
        return {str(name): result for name, result in results.items()}
    aspects = [column for column in zip(*map(_describe_result, listed), strict=True) if len(set(column)) > 1]
    for count in range(1, len(aspects) + 1):
        rows = zip(*aspects[:count], strict=True)
        names = [", ".join(filter(None, parts)).replace(", ~", " ~") for parts in rows]
        if len(set(names)) == len(names) and all(0 < len(name) <= 40 for name in names):
            return dict(zip(names, listed, strict=True))
    return {f"model {i}": result for i, result in enumerate(listed, 1)}


def _describe_result(result: Result) -> tuple[str, ...]:
    family, terms = result.model.family_type.label, " ".join(result.formula.split()).partition("~")[2]
    texts = get_part_texts(result.model.spec.formula)
    parts = ", ".join(
        f"{option} ~ {' '.join(text.rpartition('~')[2].split())}" for option, text in texts.items()
    )
    if not isinstance(result, FitResult):
        return f"Bayesian {family}", "~" + terms, parts, ""
    return (
        family + " GEE" * (result.correlation is not None),
        "~" + terms,
        parts,
        "se=" + result.options.errors.kind,
    )


def build_comparison(results: Mapping[str, Result]) -> pl.DataFrame:
    if len(results) < 2:
        raise RatefitError("compare() needs two or more results.")
    if taken := [name for name in results if name in _RESERVED_COLUMNS]:
        raise RatefitError(f"The table has a column {taken[0]!r} of its own. Give that result another name.")
    if len({result.level for result in results.values()}) > 1:
        raise RatefitError("These results have intervals of different levels. Refit them with one level=.")
    lines = [
        *_tabulate_overall_ratios(results),
        *_tabulate_coefficients(results),
        *_tabulate_measures(results),
    ]
    return pl.DataFrame(
        [
            pl.Series("term", [line.term for line in lines], pl.String),
            pl.Series("statistic", [line.statistic for line in lines]),
            *(
                pl.Series(name, [line.values.get(name) for line in lines], pl.Float64, strict=False)
                for name in results
            ),
            pl.Series("note", [line.note or None for line in lines], pl.String),
        ]
    )


def _tabulate_overall_ratios(results: Mapping[str, Result]) -> Iterator[Line]:
    """Give the log overall ratios, if any result's coefficients are not those."""
    tables = {
        name: table
        for name, result in results.items()
        if not result.model.family_type.has_log_linear_mean
        and (table := get_default_ratios(result)) is not None
    }
    terms = dict.fromkeys(term for table in tables.values() for term in table["term"])
    limits = {
        name: table.select("term", pl.col("estimate", "lower", "upper").log())
        for name, table in tables.items()
    }
    for name, result in results.items():
        if terms and result.model.family_type.has_log_linear_mean and not result.model.is_linear:
            limits[name] = result.table().filter(
                pl.col("term").is_in(_list_unmodified_coefficients(result.model))
            )
    rows = {name: table.rows_by_key("term", named=True, unique=True) for name, table in limits.items()}
    for index, (term, statistic) in enumerate(product(terms, ("estimate", "lower", "upper"))):
        values = {name: table[term][statistic] for name, table in rows.items() if term in table}
        yield Line(OVERALL_PREFIX + term, statistic, values, _OVERALL_NOTE * (index == 0))


def _list_unmodified_coefficients(model: Model) -> list[str]:
    """List the coefficients of the mean whose columns are in no other term: each is an overall ratio."""
    pairs = zip(model.design_spec.terms, model.term_columns, strict=True)
    terms = [(term, columns) for term, columns in pairs if term.predictor == 0]
    counts = Counter(name for _, columns in terms for name in columns)
    return [
        model.design_spec.names[j]
        for term, columns in terms
        if model.design_spec.has_intercept and all(counts[name] == 1 for name in columns)
        for j in term.columns
    ]


def _tabulate_coefficients(results: Mapping[str, Result]) -> Iterator[Line]:
    tables = {
        name: result.table().rows_by_key("term", named=True, unique=True) for name, result in results.items()
    }
    codings = [dict(_list_codings(result.model)) for result in results.values()]
    omitted = frozenset().union(*(result.model.smooth_coefficient_names for result in results.values()))
    for term in dict.fromkeys(term for table in tables.values() for term in table if term not in omitted):
        is_mixed = len({known[term] for known in codings if term in known}) > 1
        note = f"{term} has different reference levels or knots in these models." * is_mixed
        for statistic in ("estimate", "se", "lower", "upper"):
            values = {name: table[term][statistic] for name, table in tables.items() if term in table}
            yield Line(term, statistic, values, note * (statistic == "estimate"))


def _list_codings(model: Model) -> Iterator[tuple[str, tuple[object, ...]]]:
    """For each coefficient, what its meaning depends on beyond its name."""
    design_spec = model.design_spec
    for term in design_spec.terms:
        states = [(design_spec.transforms[part.variable], part.skipped_levels) for part in term.parts]
        coding = tuple(
            tuple(f"{point:.6g}" for point in known.points)
            if known.levels is None
            else tuple(known.levels[:skips])
            for known, skips in states
        )
        yield from ((design_spec.names[j], coding) for j in term.columns)


def _tabulate_measures(results: Mapping[str, Result]) -> Iterator[Line]:
    yield Line(None, "nobs", {name: result.nobs for name, result in results.items()})
    outcomes = _identify_outcomes(results)
    fits = {name: result for name, result in results.items() if isinstance(result, FitResult)}
    if fits:
        kept, note = _select_comparable(fits, outcomes, "AIC")
        overdispersed = [name for name in kept if is_overdispersed(fits[name])]
        if overdispersed:
            names = _format_names(overdispersed)
            note += f" The AIC of {names} ignores the overdispersion, and favours larger models."
        if len({fits[name].quadrature for name in kept} - {None}) > 1:
            note += " The random intercepts were integrated differently; set one quadrature= to compare AIC."
        yield Line(None, "parameters", {n: fit.contents.measures.parameters for n, fit in fits.items()})
        yield Line(None, "loglik", {name: fits[name].loglik for name in kept})
        yield Line(None, "aic", {name: fits[name].aic for name in kept}, note.strip())
        if len(kept) > 1:
            best = min(fits[name].aic for name in kept)
            yield Line(None, "aic_diff", {name: fits[name].aic - best for name in kept})
    if len(fits) > 1:
        yield from _tabulate_tests(fits, outcomes)
    posteriors = {name: result for name, result in results.items() if isinstance(result, PosteriorResult)}
    if posteriors:
        yield from _tabulate_loo(posteriors, outcomes)


def _tabulate_loo(posteriors: Mapping[str, PosteriorResult], outcomes: Mapping[str, int]) -> Iterator[Line]:
    kept, note = _select_comparable(posteriors, outcomes, "LOO")
    loos, notes = {}, [note]
    for name in kept:
        try:
            loos[name] = posteriors[name].loo()
            notes += [f"For {name!r}: {finding.message}" for finding in loos[name].findings]
        except RatefitError as error:
            notes.append(f"No LOO for {name!r}: {error}")
    yield Line(None, "elpd_loo", {name: loo.elpd for name, loo in loos.items()}, " ".join(notes).strip())
    yield Line(None, "elpd_loo_se", {name: loo.se for name, loo in loos.items()})
    if len(loos) < 2:
        return
    best = max(loos, key=lambda name: loos[name].elpd)
    yield Line(None, "elpd_diff", {name: loo.elpd - loos[best].elpd for name, loo in loos.items()})
    # The error of a difference pairs the rows, so they must be in the same order.
    counts = {
        name: posteriors[name].model.require_source("LOO").partitions.map_reduce(lambda rows: [rows.y])
        for name in loos
    }
    errors = {
        name: loo.compute_total_se((loo.pointwise["elpd"] - loos[best].pointwise["elpd"]).to_numpy())
        for name, loo in loos.items()
        if np.array_equal(np.concatenate(counts[name]), np.concatenate(counts[best]))
    }
    yield Line(None, "elpd_diff_se", errors)


def _tabulate_tests(fits: Mapping[str, FitResult], outcomes: Mapping[str, int]) -> Iterator[Line]:
    """Each fit against the one before it."""
    tests: dict[str, LikelihoodRatio] = {}
    notes = []
    for before, name in pairwise(fits):
        if (
            _describe_result(fits[name])[:3] == _describe_result(fits[before])[:3]
            and fits[name].coef == fits[before].coef
        ):
            continue  # one model, with two kinds of error
        pair = f"{name!r} against {before!r}"
        try:
            if reason := _describe_incompatibility(fits, outcomes, name, before) or _describe_incompatibility(
                fits, outcomes, before, name
            ):
                raise RatefitError(f"{reason[0].upper()}{reason[1:]}.")
            tests[name] = compute_likelihood_ratio(fits[before], fits[name])
            notes.append(f"The test is of {pair}. {tests[name].remark}".strip())
        except RatefitError as error:
            notes.append(f"No likelihood-ratio test of {pair}. {error}")
    for field in ("statistic", "df", "p"):
        values = {name: getattr(test, field) for name, test in tests.items()}
        yield Line(None, f"lr_{field}", values, " ".join(notes) * (field == "p"))


def _select_comparable(
    results: Mapping[str, Result], outcomes: Mapping[str, int], measure: str
) -> tuple[list[str], str]:
    """The most results whose likelihoods are of the same data, and why the others are left out."""
    eligible = [
        name for name in results if not _describe_incompatibility(results, outcomes, name, name)
    ] or list(results)
    sizes = Counter(outcomes[name] for name in eligible)
    first = max(eligible, key=lambda name: sizes[outcomes[name]])
    reasons = {name: _describe_incompatibility(results, outcomes, name, first) for name in results}
    notes = [f"No {measure} for {name!r}: {reason}." for name, reason in reasons.items() if reason]
    return [name for name, reason in reasons.items() if not reason], " ".join(notes)


def _describe_incompatibility(
    results: Mapping[str, Result], outcomes: Mapping[str, int], name: str, other: str
) -> str:
    result = results[name]
    if isinstance(result, FitResult) and result.correlation is not None:
        return "GEE has no likelihood"
    if result.model.spec.weight_type == "sampling":
        return "sampling weights give a pseudo-likelihood"
    if result.model.is_linear != results[other].model.is_linear:
        return "a linear model's likelihood is of rates, and cannot be compared with one of counts"
    return "the rows, weights or outcomes differ" * (outcomes[name] != outcomes[other])


def _identify_outcomes(results: Mapping[str, Result]) -> dict[str, int]:
    """A number for each result, shared by those that model the same values in the same rows."""
    models = [result.model for result in results.values()]
    has_rows = all(model.source is not None for model in models)
    checksums = [_compute_outcome_checksum(model, has_rows) for model in models]
    return {
        name: next(i for i, other in enumerate(checksums) if np.allclose(own, other, rtol=1e-10, atol=0))
        for name, own in zip(results, checksums, strict=True)
    }


def _compute_outcome_checksum(model: Model, has_rows: bool) -> Array:
    """Sums that do not depend on the order of the rows, unless some were dropped: then it matters which."""
    totals = model.totals

    def sum_outcomes(rows: EncodedPartition) -> Array:
        assert rows.origin is not None
        index_sum = (
            np.sqrt(rows.origin.get_row_indexes(np.arange(rows.row_count))).sum() if totals.dropped else 0
        )
        return np.array(
            [
                index_sum,
                *(rows.sum_weighted(v) for v in (np.ones(rows.row_count), np.sqrt(rows.y), rows.y**2)),
            ]
        )

    known = [
        model.is_linear,
        totals.observation_count,
        totals.events,
        totals.exposure if model.is_linear else 0,
    ]
    return np.append(
        known, model.require_source("A comparison").partitions.map_reduce(sum_outcomes) if has_rows else []
    )


def _format_names(names: Sequence[str]) -> str:
    return format_list([repr(name) for name in names])
