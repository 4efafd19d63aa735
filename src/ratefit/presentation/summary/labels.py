"""Names of the model, its measure and its units, shared by summaries, tables and plots."""

from ratefit.postestimation.ratios import list_part_labels
from ratefit.results.fit.result import FitResult
from ratefit.results.result import Result


def format_title(result: Result) -> str:
    kind = f"{result.model.family_type.label} {get_measure_name(result)} model"
    if not isinstance(result, FitResult):
        kind = "Bayesian " + kind
    elif result.correlation is not None:
        kind += " by GEE"
    return f"{kind[0].upper()}{kind[1:]}: {' '.join(result.formula.split())}"


def get_measure_name(result: Result) -> str:
    return "risk" if result.model.totals.is_risk else "rate"


def format_interval_name(result: Result) -> str:
    return f"{100 * result.level:g}% {'CI' if isinstance(result, FitResult) else 'credible interval'}"


def format_rate_unit(result: Result, per: float = 1) -> str:
    """Return the unit of a rate, such as "per 1,000 pyears"."""
    return format_unit(result.model.spec.exposure_name, per)


def format_unit(exposure: str | None, per: float) -> str:
    if per == 1:
        return f"per unit of {exposure}" if exposure else "per row"
    return f"per {per:,.12g} {exposure or 'rows'}"


def format_rate_label(result: Result, per: float = 1) -> str:
    return f"{get_measure_name(result).capitalize()} {format_rate_unit(result, per)}"


def choose_rate_multiplier(result: Result) -> float:
    """Return the result's own `per`, or the smallest customary one at which the overall rate is 1 or more."""
    if result.model.display.per is not None:
        return result.model.display.per
    rate = result.model.totals.events / result.model.totals.exposure
    return next((per for per in (1, 100, 1_000, 10_000, 100_000, 1e6) if rate * per >= 1), 1)


def get_group_effect_name(result: Result, key: str) -> str:
    """Name the exponentiated effects of the grouping `key`, which are not rate ratios in another part."""
    labels = list_part_labels(result.model)
    for grouping, term in zip(
        result.model.spec.formula.random, result.model.design_spec.latent_terms, strict=True
    ):
        if grouping.part and key in (term.key, *term.component_keys):
            return f"{labels[grouping.predictor]}: ratio"
    return get_effect_name(result) if result.model.family_type.has_log_linear_mean else f"{labels[0]}: ratio"


def get_effect_name(result: Result) -> str:
    return f"{get_measure_name(result)} {'difference' if result.model.is_linear else 'ratio'}"
