"""The family that a specification calls for, and the refusal of combinations that have no meaning."""

from ratefit.errors import RatefitError, format_list
from ratefit.families import FAMILIES, PARTS, CountFamily, Family, compose_family
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame
from ratefit.formula.model_spec import ModelSpec


def get_family_type(spec: ModelSpec, family: str) -> type[Family]:
    family_type = FAMILIES[family]
    if not spec.is_compound:
        return family_type
    assert issubclass(family_type, CountFamily)
    names = tuple(part.name for part in spec.formula.parts)
    return compose_family(family_type, names, spec.is_truncated, spec.exposure_name is not None)


def list_compound_options(spec: ModelSpec) -> list[str]:
    """List the arguments that make the family compound, as the user wrote them."""
    return ["truncated=True"] * spec.is_truncated + [f"{PARTS[p.name].option}=" for p in spec.formula.parts]


def check_parts(spec: ModelSpec, family: str) -> None:
    if not (options := list_compound_options(spec)):
        return
    zero_options, family_type = [name for name in options if name != "dispersion="], FAMILIES[family]
    conflicts = (
        (
            len(zero_options) > 1,
            f"{format_list(zero_options)} are alternative models of the zeros. Keep one.",
        ),
        (not family_type.is_count, f"{options[0]} needs a count family, not family={family!r}."),
        (
            "dispersion=" in options and len(family_type.auxiliary_specs) != 1,
            f'family={family!r} has no alpha for dispersion= to model. Use family="negbin" or "negbin1".',
        ),
        (
            spec.formula.absorbed,
            f"{options[0]} cannot be combined with absorbed effects (y ~ x | group). Write factor(group) or "
            "(1 | group). If the terms after | model the zeros, as in pscl, give them to "
            "zero_inflation= or hurdle=.",
        ),
        (
            zero_options and spec.weight_type == "precision",
            f'{options[0]} models counts, and weight_type="precision" describes means of counts. Model the '
            "counts, with exposure=.",
        ),
    )
    for applies, message in conflicts:
        if applies:
            raise RatefitError(message)


def check_outcomes(frame: ModelFrame, family: str) -> None:
    """Refuse outcomes to which the family gives no probability."""
    spec = frame.spec
    if get_family_type(spec, family).has_log_linear_mean:
        return
    response, option = spec.formula.response, list_compound_options(spec)[0]

    def check_chunk(chunk: Chunk) -> None:
        y = chunk.evaluate_node(response)
        problem = f"{option} needs whole counts, but {response.typed} is fractional"
        chunk.reject_rows(y % 1 != 0, problem, "If it is a rate, model the events, with exposure=.")
        chunk.reject_rows(
            (y == 0) & spec.is_truncated,
            f"truncated=True says that zeros cannot be observed, but {response.typed} is 0",
            'Leave those rows out, or model them too, with hurdle="~ 1".',
        )

    if frame.summary.parts_not_whole or spec.is_truncated:
        frame.chunks.map_reduce(check_chunk)
