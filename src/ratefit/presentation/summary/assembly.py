"""The summary of a result as data, independent of the output format."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

import polars as pl

from ratefit.findings import Finding
from ratefit.presentation.summary import parts
from ratefit.presentation.summary.baseline import describe_baseline
from ratefit.presentation.summary.effects import (
    build_effect_table,
    compute_curve_tests,
    describe_curves,
    describe_interactions,
)
from ratefit.presentation.summary.facts import generate_facts
from ratefit.presentation.summary.focus import generate_focus_sentences
from ratefit.presentation.summary.labels import format_title, get_measure_name
from ratefit.presentation.summary.sentences import MAX_SENTENCES, generate_sentences
from ratefit.results.result import Result


@dataclass(frozen=True)
class Summary:
    title: str
    focus_sentences: tuple[str, ...]
    table: pl.DataFrame
    sentences: tuple[str, ...]
    facts: tuple[tuple[str, str], ...]
    findings: tuple[Finding, ...]


def summarize_result(
    result: Result, hidden_coefficients: Collection[str] = (), hidden_columns: Collection[str] = ()
) -> Summary:
    """Build the summary. Its sentences and facts name no hidden coefficient or value of a hidden column."""
    curve_tests, facts = compute_curve_tests(result), list(generate_facts(result))
    if result.model.design_spec.has_intercept:
        facts.insert(0, (f"Baseline {get_measure_name(result)}", describe_baseline(result, hidden_columns)))
    table, sentences = (
        build_effect_table(result, curve_tests),
        generate_sentences(result, hidden_coefficients),
    )
    overall = parts.select_overall_ratios(result, hidden_columns)
    if result.model.spec.is_compound:
        table = parts.label_parts(result, table, overall)
    if not result.model.family_type.has_log_linear_mean:
        sentences = parts.generate_overall_sentences(result, overall)
    return Summary(
        format_title(result),
        tuple(generate_focus_sentences(result, hidden_columns)),
        table,
        (
            *islice(sentences, MAX_SENTENCES),
            *parts.describe_parts(result, overall),
            *islice(describe_curves(result, curve_tests), MAX_SENTENCES),
            *describe_interactions(result.model),
        ),
        tuple(facts),
        result.findings,
    )
