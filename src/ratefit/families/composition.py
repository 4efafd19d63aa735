"""The class of a count family inside a wrapper, with a constant or a modelled dispersion."""

from functools import cache

from ratefit.families.base import CountFamily
from ratefit.families.compound import DISPERSION_PART, CompoundFamily
from ratefit.families.hurdle import POSITIVE_PART, ExposureHurdle, Hurdle
from ratefit.families.truncated import Truncated
from ratefit.families.zero_inflated import ZERO_PART, ZeroInflated

PARTS = {part.name: part for part in (ZERO_PART, POSITIVE_PART, DISPERSION_PART)}  # in predictor order
_WRAPPERS = {
    kind.__name__: kind for kind in (CompoundFamily, ZeroInflated, Truncated, Hurdle, ExposureHurdle)
}


def compose_family(
    count_type: type[CountFamily], part_names: tuple[str, ...], is_truncated: bool, has_exposure: bool
) -> type[CompoundFamily]:
    wrapper: type[CompoundFamily] = Truncated if is_truncated else CompoundFamily
    if ZERO_PART.name in part_names:
        wrapper = ZeroInflated
    elif POSITIVE_PART.name in part_names:
        wrapper = ExposureHurdle if has_exposure else Hurdle
    return _build_class(wrapper, count_type, DISPERSION_PART.name in part_names)


@cache
def _build_class(
    wrapper: type[CompoundFamily], count_type: type[CountFamily], has_dispersion_part: bool
) -> type[CompoundFamily]:
    boundary = None if has_dispersion_part else count_type.boundary_family
    parts = (wrapper.zero_part, DISPERSION_PART if has_dispersion_part else None)
    attributes = {
        "__module__": __name__,
        "name": count_type.name,
        "label": wrapper.label_format.format(count_type.label),
        "variance_formula": count_type.variance_formula,
        "auxiliary_specs": () if has_dispersion_part else count_type.auxiliary_specs,
        "boundary_family": boundary and _build_class(wrapper, boundary, False),
        "part_specs": tuple(filter(None, parts)),
        "count_type": count_type,
        "has_dispersion_part": has_dispersion_part,
    }
    return type(f"{wrapper.__name__}:{count_type.__name__}:{has_dispersion_part:d}", (wrapper,), attributes)


def __getattr__(name: str) -> type[CompoundFamily]:
    """Resolve the name of a composed class, as pickle does in another process."""
    if name.count(":") != 2:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    wrapper, count_name, has_dispersion_part = name.split(":")
    count_type = next(kind for kind in CountFamily.__subclasses__() if kind.__name__ == count_name)
    return _build_class(_WRAPPERS[wrapper], count_type, has_dispersion_part == "1")
