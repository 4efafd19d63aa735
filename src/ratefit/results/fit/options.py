"""The options of a fit beyond its formula, and the check for incompatible combinations."""

import secrets
from dataclasses import dataclass

from ratefit.arguments import check_choice, check_integer
from ratefit.covariance.kinds import KINDS, CovarianceOptions
from ratefit.errors import RatefitError, format_list
from ratefit.families import FAMILIES
from ratefit.formula.model_spec import ModelSpec
from ratefit.model.family_choice import list_compound_options

MAX_REPLICATES = 100_000
CORRELATIONS = ("independence", "exchangeable")


@dataclass(frozen=True)
class Options:
    errors: CovarianceOptions
    is_exchangeable: bool = False
    quadrature: int | None = None  # the requested number of nodes


def build_covariance_options(
    se: str, lags: int | None, replicates: int | None, seed: int | None
) -> CovarianceOptions:
    kind = check_choice("se", se, KINDS)
    if lags is not None and kind != "HAC":
        raise RatefitError('lags= applies only to se="HAC".')
    if replicates is not None and kind != "bootstrap":
        raise RatefitError('replicates= applies only to se="bootstrap".')
    if seed is None and kind == "bootstrap":
        seed = secrets.randbelow(2**31)  # recorded, so that the run can be repeated
    return CovarianceOptions(
        kind,
        None if lags is None else check_integer("lags", lags, 0, 10**7),
        CovarianceOptions.replicates
        if replicates is None
        else check_integer("replicates", replicates, 50, MAX_REPLICATES),
        None if seed is None else check_integer("seed", seed, 0, 2**63 - 1),
    )


def check_combination(spec: ModelSpec, family: str, options: Options) -> None:
    formula, kind, clusters = spec.formula, options.errors.kind, len(spec.clusters)
    is_gee, is_mixed = options.is_exchangeable, bool(formula.random)
    compound = format_list(list_compound_options(spec))
    conflicts = (
        (clusters > 2, "cluster= takes one column, or two for two-way clustering."),
        (
            not FAMILIES[family].is_count and spec.rate_offsets + spec.exposure_offsets,
            "A linear model has no offset. Name the denominator with exposure= alone.",
        ),
        (not FAMILIES[family].is_count and is_mixed, "Random intercepts need the poisson or negbin family."),
        (
            is_mixed and (clusters or is_gee),
            "Random intercepts already model the clustering. Use them or cluster=, not both.",
        ),
        (
            is_mixed and kind not in ("auto", "model"),
            f'With random intercepts se is "auto" or "model", not {kind!r}.',
        ),
        (spec.is_compound and is_gee, f"GEE models the mean alone, and cannot be combined with {compound}."),
        (
            spec.is_compound and kind == "quasi",
            f'se="quasi" scales every part by one dispersion, which has no meaning with {compound}. Use the '
            "default errors.",
        ),
        (is_gee and clusters != 1, "An exchangeable correlation needs cluster= to name one column."),
        (
            is_gee and formula.absorbed,
            "An exchangeable correlation cannot be combined with absorbed effects.",
        ),
        (
            is_gee and FAMILIES[family].auxiliary_specs,
            "GEE estimates the dispersion itself. Use the poisson family.",
        ),
        (
            is_gee and any(variable.smooth for variable in formula.variables),
            "GEE has no likelihood by which to smooth. Use cluster= without correlation=, or ns(x, 4).",
        ),
        (is_gee and kind == "bootstrap", "GEE has its own robust errors. Leave se= at its default."),
        (
            clusters and not is_gee and kind in ("model", "quasi"),
            f"se={kind!r} would ignore cluster=. Leave one of the two out.",
        ),
        (
            clusters and kind == "HAC" and spec.time is None,
            'se="HAC" is for one series in time order. For a panel, add time=, or use cluster= alone.',
        ),
        (clusters == 2 and kind == "HAC", 'se="HAC" takes one cluster column, which names the series.'),
        (spec.time and spec.is_survey, "A survey's errors come from its design, so time= does not apply."),
        (
            spec.time and is_mixed and not spec.has_serial_term,
            f"With random effects, serial correlation is a term: add ar1({spec.time}) or "
            f"ar1({spec.time} | group) to the formula. Or absorb the groups, as in y ~ x | group.",
        ),
        (
            clusters == 2 and kind == "bootstrap",
            "The bootstrap resamples the clusters of one column, not two.",
        ),
    )
    for applies, message in conflicts:
        if applies:
            raise RatefitError(message)
