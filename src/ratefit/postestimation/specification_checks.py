"""Findings for specifications that may be errors, where `reject_misspecification` cannot decide."""

from collections.abc import Iterator

from ratefit.findings import Finding
from ratefit.formula.design_spec import DesignSpec
from ratefit.formula.model_frame import ModelFrame
from ratefit.validation.misspecification import MAX_EXPOSURE_SLOPE, compute_offset_moments
from ratefit.validation.offset_scale import find_positive_range

# A factor resembles an id column if it has this many levels, with at most this many rows for each.
_MIN_ID_LEVELS, _MAX_ROWS_PER_ID = 15, 3
# An absorbed column resembles a covariate up to this many rows for each value. Whole numbers may be ids.
_MAX_ROWS_PER_WHOLE_VALUE, _MAX_ROWS_PER_FRACTIONAL_VALUE = 5, 20


def check_specification(frame: ModelFrame, design_spec: DesignSpec) -> list[Finding]:
    return [
        *_check_exposure(frame),
        *_check_offset_scales(frame),
        *_check_factors(frame, design_spec),
        *_check_absorbed_columns(frame, design_spec),
        *_check_latent_levels(frame, design_spec),
    ]


def _check_latent_levels(frame: ModelFrame, design_spec: DesignSpec) -> Iterator[Finding]:
    for grouping, term in zip(frame.spec.formula.random, design_spec.latent_terms, strict=True):
        yield from term.check_levels(frame.levels[grouping.name])


def _check_exposure(frame: ModelFrame) -> Iterator[Finding]:
    if frame.spec.exposure is None or not frame.spec.formula.offsets:
        return
    moments = compute_offset_moments(frame)
    if (slope := moments.compute_total_slope(0)) > MAX_EXPOSURE_SLOPE:
        yield Finding(
            "exposure_twice",
            f"With {' + '.join(moments.labels[1:])}, the expected count grows as {moments.labels[0]} to the "
            f"power {slope:.2g}.",
            "If an offset includes the exposure, as an expected count does, keep only one of them.",
        )


def _check_offset_scales(frame: ModelFrame) -> Iterator[Finding]:
    for offset in frame.spec.formula.offsets:
        is_named_logarithm = offset.typed.casefold().startswith(("log", "ln"))
        if not is_named_logarithm and (limits := find_positive_range(frame, offset)):
            yield Finding(
                "offset_not_logged",
                f"offset({offset.typed}) is read as a logarithm, but its values ({limits[0]:.3g} to "
                f"{limits[1]:.3g}) could be an exposure.",
                f"If they are, write offset(log({offset.typed})) or use exposure=. "
                f"Otherwise write offset(I({offset.typed})).",
            )


def _check_factors(frame: ModelFrame, design_spec: DesignSpec) -> Iterator[Finding]:
    row_count = frame.observation_count
    for variable, state in zip(frame.spec.formula.variables, design_spec.transforms, strict=True):
        if state.levels is not None and len(state.levels) >= max(
            _MIN_ID_LEVELS, row_count / _MAX_ROWS_PER_ID
        ):
            yield Finding(
                "id_as_factor",
                f"{variable.name} has {len(state.levels):,} levels in {row_count:,} rows, "
                "as an id column would.",
                f"To allow for repeated rows, use cluster=, (1 | {variable.name}) "
                f"or | {variable.name} instead.",
            )


def _check_absorbed_columns(frame: ModelFrame, design_spec: DesignSpec) -> Iterator[Finding]:
    """In R's pscl, the terms after | are those of the zero part, and they usually repeat terms before it."""
    formula = frame.spec.formula
    main_effects = {formula.variables[term[0]].name for term in formula.terms if len(term) == 1}
    for grouping, levels in zip(frame.spec.formula.absorbed, design_spec.groups, strict=False):
        name = grouping.name
        if not levels.dtype.is_numeric() or name in frame.spec.design_columns:
            continue
        is_whole = (levels == levels.round()).all()
        max_rows = _MAX_ROWS_PER_WHOLE_VALUE if is_whole else _MAX_ROWS_PER_FRACTIONAL_VALUE
        if name in main_effects or len(levels) >= max(_MIN_ID_LEVELS, frame.observation_count / max_rows):
            yield Finding(
                "absorbed_numeric",
                f"| {name} absorbs one fixed effect for each of {len(levels):,} values of the numeric column "
                f"{name}, in {frame.observation_count:,} rows.",
                f"That is right if {name} identifies groups. For a zero part, as | means in R's pscl, remove "
                f'it and give zero_inflation="~ {name}" or hurdle="~ {name}".',
            )
