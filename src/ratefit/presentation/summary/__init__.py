"""The summary of a result, built once and rendered as text or HTML. Each section is one module."""

from ratefit.presentation.summary.assembly import Summary, summarize_result
from ratefit.presentation.summary.effects import build_coefficient_table
from ratefit.presentation.summary.facts import describe_sampling_design, describe_weights, format_row_count
from ratefit.presentation.summary.fit_facts import describe_integration, describe_standard_errors
from ratefit.presentation.summary.labels import (
    choose_rate_multiplier,
    format_interval_name,
    format_rate_label,
    format_rate_unit,
    format_title,
    format_unit,
    get_effect_name,
    get_measure_name,
)
from ratefit.presentation.summary.rendering import render_html, render_text

__all__ = [
    "Summary",
    "build_coefficient_table",
    "choose_rate_multiplier",
    "describe_integration",
    "describe_sampling_design",
    "describe_standard_errors",
    "describe_weights",
    "format_interval_name",
    "format_rate_label",
    "format_rate_unit",
    "format_row_count",
    "format_title",
    "format_unit",
    "get_effect_name",
    "get_measure_name",
    "render_html",
    "render_text",
    "summarize_result",
]
