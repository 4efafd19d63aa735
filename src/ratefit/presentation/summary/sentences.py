"""The sentences that state each effect in words."""

import math
from collections.abc import Collection, Iterator, Sequence

from ratefit.data.labels import format_label
from ratefit.formula.variables import Variable
from ratefit.presentation.journal import format_interval
from ratefit.presentation.summary.wording import describe_change
from ratefit.results.model import Model
from ratefit.results.result import Result

MAX_SENTENCES = 6
_LOG_BASES = {"log": math.e, "log1p": math.e, "log2": 2, "log10": 10}


def generate_sentences(result: Result, hidden_coefficients: Collection[str]) -> Iterator[str]:
    """Yield a sentence for each coefficient whose columns no other term uses, except those of the focus."""
    model, variables = result.model, result.model.spec.formula.variables
    term_columns = [
        set() if model.is_annual_cycle(term) else columns
        for term, columns in zip(model.design_spec.terms, model.term_columns, strict=True)
        if not term.predictor
    ]
    for term, columns in zip(model.design_spec.terms[:100], term_columns, strict=False):
        if len(term.parts) != 1 or sum(bool(columns & other) for other in term_columns) > 1:
            continue
        part = term.parts[0]
        variable = variables[part.variable]
        if (
            variable.is_basis
            or (part.is_factor and not part.skipped_levels)
            or model.display.focus in columns
        ):
            continue
        subjects = list_subjects(model, variable)[:MAX_SENTENCES]
        for subject, j in zip(subjects, term.columns, strict=False):
            limits = [float(column[j]) for column in result.coefficients]
            if math.isfinite(limits[0]) and model.design_spec.names[j] not in hidden_coefficients:
                yield f"{subject}: {describe_effect(result, variable, limits)}"


def list_subjects(model: Model, variable: Variable) -> list[str]:
    """Name what each coefficient of a factor or a numeric variable compares."""
    levels = model.design_spec.transforms[model.spec.formula.variables.index(variable)].levels
    node = variable.argument
    if levels is not None:
        return [
            f"{node.typed} {format_label(level)} against {format_label(levels[0])}" for level in levels[1:]
        ]
    if node.is_call(*_LOG_BASES):
        return [f"each doubling of {'1 + ' * node.is_call('log1p')}{node.children[0].typed}"]
    is_binary = variable.column and model.predictor_summaries[variable.column].levels
    unit = model.get_unit_name(variable)
    return [f"{variable.name} 1 against 0" if is_binary else f"each {unit} of {variable.name}"]


def describe_effect(result: Result, variable: Variable, limits: Sequence[float]) -> str:
    """Describe a coefficient's estimate and limits. That of a logarithm is rescaled to a doubling."""
    if variable.function or not variable.argument.is_call(*_LOG_BASES):
        return describe_change(result, *limits)
    estimate, lower, upper = (value / math.log(_LOG_BASES[variable.argument.value]) for value in limits)
    change = describe_change(result, *(value * math.log(2) for value in (estimate, lower, upper)))
    has_elasticity = not result.model.is_linear and math.isfinite(estimate)
    return f"{change}; elasticity {format_interval(estimate, lower, upper)}" if has_elasticity else change
