"""The sentences about the predictor of interest, which lead a summary."""

from collections.abc import Collection, Iterator

from ratefit.data.labels import format_label
from ratefit.errors import RatefitError
from ratefit.postestimation.ratios import list_modifiers
from ratefit.presentation.summary.sentences import describe_effect, list_subjects
from ratefit.presentation.summary.wording import describe_change, describe_test
from ratefit.results.result import Result
lazy from ratefit.postestimation.focus import compute_focus_effects, get_saved_limits

_MAX_SENTENCES = 24


def generate_focus_sentences(result: Result, hidden_columns: Collection[str]) -> Iterator[str]:
    model, column = result.model, result.model.display.focus
    if column is None:
        return
    modifiers = list_modifiers(model, column)
    if any(name in hidden_columns for name in (column, *modifiers)):
        return
    if (
        model.source is None
        and not model.family_type.has_log_linear_mean
        and get_saved_limits(result, column) is None
    ):
        if modifiers:  # otherwise the saved overall ratios say it all
            yield f"{column} by subgroup needs the fitted rows: attach them with with_data()."
        return
    try:
        block, effects, subgroup_count, interaction_test = compute_focus_effects(result, column)
    except RatefitError:  # a round value may be outside the domain of a transform
        yield f"{column}: see ratio_curve(), with chosen values."
        return
    if block.kind == "curve":
        subjects = [f"{column} {label} against {block.labels[0]}" for label in block.labels[1:]]
    else:
        subjects = list_subjects(model, block.variables[0])
    sentences = []
    for index, subject in enumerate(subjects[:_MAX_SENTENCES]):
        for subgroup, interval in effects:
            limits = [float(values[index]) for values in interval]
            where = " and ".join(f"{name} is {format_label(level)}" for name, level in subgroup.items())
            change = (
                describe_change(result, *limits)
                if block.kind == "curve"
                else describe_effect(result, block.variables[0], limits)
            )
            sentences.append(f"{subject}{f', where {where}' if where else ''}: {change}")
    yield from sentences[:_MAX_SENTENCES]
    if omitted_count := len(subjects) * subgroup_count - len(sentences[:_MAX_SENTENCES]):
        yield f"and {omitted_count:,} more: see compare_levels() or ratio_curve()"
    if interaction_test is not None:
        yield f"interaction of {column} with {' and '.join(modifiers)}: {describe_test(interaction_test)}"
