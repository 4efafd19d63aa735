"""The rules for smooths among a formula's terms. `s(x, by=f)` means `f` plus `s(x):f` for every level."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ratefit.errors import RatefitError
from ratefit.formula.variables import Variable, parse_variable


def expand_smooths(
    terms: Sequence[int], indexes: dict[Variable, int], grouping_names: Collection[str]
) -> list[int]:
    """Multiply each smooth by its `by` variable, which is added to `indexes`. Terms are bit sets.

    Each curve is centred, so `by` gets a main effect, unless it is a grouping with effects of its own.
    """
    expansions = {term: [term] for term in terms}
    for variable, index in list(indexes.items()):
        if variable.smooth is None:
            continue
        if any(term >> index & 1 and term.bit_count() > 1 for term in terms):
            raise variable.argument.make_error(
                f"{variable.typed} cannot be part of an interaction. For a curve at each level of f, write "
                "s(x, by=f); for a surface, write te(x, z)."
            )
        if variable.smooth.by is None or 1 << index not in expansions:
            continue
        by = parse_variable(variable.smooth.by)
        if by.is_basis:
            raise variable.smooth.by.make_error("by takes one factor or one numeric column.")
        main_effect = 1 << indexes.setdefault(by, len(indexes))
        product = 1 << index | main_effect
        expansions[1 << index] = [product] if by.column in grouping_names else [main_effect, product]
    return list(dict.fromkeys(term for expanded in expansions.values() for term in expanded))


def assign_smooth_names(variables: Sequence[Variable]) -> tuple[Variable, ...]:
    """Name a smooth by its columns, or as typed if it is a cycle beside a trend in the same columns."""
    named, seen = list(variables), set()
    smooths = [(index, variable.smooth) for index, variable in enumerate(variables) if variable.smooth]
    for index, smooth in sorted(smooths, key=lambda pair: [margin.period for margin in pair[1].margins]):
        variable = variables[index]
        periods = tuple(margin.period for margin in smooth.margins)
        if (variable.name, smooth.by, periods) in seen:
            raise RatefitError(f"The formula has {variable.name} twice, with different k. Keep one.")
        if (variable.name, smooth.by) in seen:
            named[index] = replace(variable, smooth=replace(smooth, name=variable.typed))
        seen |= {(variable.name, smooth.by, periods), (variable.name, smooth.by)}
    return tuple(named)
