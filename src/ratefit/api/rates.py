"""Tables of crude rates."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from ratefit.api.warn import warn_findings
from ratefit.arguments import check_choice, check_column, check_columns, check_positive, check_probability
from ratefit.data.columns import reject_near_duplicates
from ratefit.epidemiology.cell_sums import RateSpec
from ratefit.epidemiology.rates import SE_CHOICES, build_rate_table
from ratefit.errors import RatefitError
from ratefit.formula.model_frame import ModelFrame, build_model_frame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.syntax import Node, parse_expression
from ratefit.formula.terms import Formula
from ratefit.formula.variables import Variable, parse_variable
from ratefit.formula.weights import make_weight_type_error, with_sampling_design
from ratefit.validation.misspecification import reject_cluster_variants

_EXPRESSION = re.compile(r"\s*(bands|factor)\s*\(")


def rates(
    data: Any,
    *,
    events: str,
    exposure: str,
    by: str | Sequence[str] | None = None,
    per: float = 1,
    se: str = "auto",
    cluster: str | None = None,
    weights: str | None = None,
    weight_type: str | None = None,
    strata: str | None = None,
    subpopulation: str | None = None,
    level: float = 0.95,
) -> pl.DataFrame:
    """Tabulate `events`, `exposure` and the `rate`, with its limits, for each cell of `by` that occurs.

    `mean_rate` and `var_rate` describe the rates of the cell's `rows`. `dispersion` is near 1 for Poisson
    rows, and null for a single row or no events.

    Args:
        data: A polars, pandas, Arrow or Dask frame, a dict of columns, or a path or glob.
        events: The column of counts.
        exposure: The column of time or size at risk.
        by: Columns as they are spelled in the data, or `bands(bmi, 4)` or `factor(x, ref="B")`.
        per: The exposure per which rates are given.
        se: "model" gives exact Poisson limits, and "auto" widens them for overdispersion between a cell's
            rows or clusters. "survey" gives design-based limits and a column `se`.
        cluster: The column, or "a:b", within whose groups rows may be correlated; a survey's primary
            sampling unit.
        weights: The column of weights, which multiply events and exposure.
        weight_type: "frequency", "sampling" or "precision". Whole-number weights need it, and others are
            sampling weights by default.
        strata: The column of a survey's sampling strata. It implies se="survey".
        subpopulation: A 0/1 column that selects rows and keeps the whole design. It implies se="survey".
        level: The level of the limits.

    Returns:
        A row for each cell.

    Raises:
        RatefitError: If a column is absent or invalid, or the arguments conflict.
    """
    per, level = check_positive("per", per), check_probability("level", level)
    se, clusters = check_choice("se", se, SE_CHOICES), check_columns("cluster", cluster)
    if len(clusters) > 1:
        raise RatefitError('In rates, cluster= names one column, or a combination such as "site:ward".')
    if clusters and se == "model":
        raise RatefitError(f'se="model" would ignore cluster={clusters[0]!r}. Omit one of the two.')
    formula = Formula("", Node("name", check_column("events", events)), (), (), True)
    weights = None if weights is None else check_column("weights", weights)
    spec = RateSpec(formula, check_column("exposure", exposure), weights, clusters)
    frame = _read_frame(
        with_sampling_design(spec, weight_type, strata, subpopulation, se), data, check_columns("by", by)
    )
    reject_cluster_variants(frame)
    if frame.has_ambiguous_weights:
        raise make_weight_type_error(frame.spec, "The weights are whole numbers")
    table, findings = build_rate_table(frame, frame.spec.formula.variables, per, se, level)
    return warn_findings(table, frame.list_findings() + findings)


def _read_frame(spec: ModelSpec, data: Any, by: Sequence[str]) -> ModelFrame:
    expressions = {name for name in by if _EXPRESSION.match(name)}
    try:
        return _build_frame(spec, data, by, expressions)
    except RatefitError:
        if expressions:  # they may be column names, as when a table from `rates` is pooled further
            with contextlib.suppress(RatefitError):
                return _build_frame(spec, data, by, set())
        raise


def _build_frame(spec: ModelSpec, data: Any, by: Sequence[str], expressions: set[str]) -> ModelFrame:
    variables = tuple(_parse_item(name) if name in expressions else _make_factor(name) for name in by)
    formula = replace(spec.formula, variables=variables, terms=tuple((i,) for i in range(len(variables))))
    frame = build_model_frame(replace(spec, formula=formula), data)
    for name in by:
        if name not in expressions:
            reject_near_duplicates(name, frame.levels[name])
    return frame


def _make_factor(name: str) -> Variable:
    return Variable("factor", Node("name", name), name, (name,))


def _parse_item(text: str) -> Variable:
    node = parse_expression(text)
    if node.kind != "call":
        raise node.make_error("Give each item of by= separately, in a list.")
    return parse_variable(node)
