"""The labelled lines of a summary that describe the fit and its standard errors."""

import math
from collections.abc import Iterator

from ratefit.model.dispersion import MIN_REPORTED_DISPERSION
from ratefit.presentation.tables import format_number
from ratefit.results.fit.result import FitResult
from ratefit.results.result import Result


def generate_fit_facts(fit: FitResult) -> Iterator[tuple[str, str]]:
    if fit.model.is_linear:
        yield (
            "Fit",
            f"residual sd {format_number(math.sqrt(fit.dispersion), 3)}, R² "
            f"{format_number(fit.pseudo_r2, 3)}",
        )
    else:
        yield "Dispersion", _describe_dispersion(fit)
    if fit.correlation is not None:
        yield "Correlation", f"{format_number(fit.correlation, 3)} within clusters (exchangeable)"
    elif not fit.model.is_linear and fit.model.spec.weight_type != "sampling":
        yield "Fit", f"log-likelihood {fit.loglik:,.1f}, deviance {fit.deviance:,.1f}, AIC {fit.aic:,.1f}"
    yield "Errors", describe_standard_errors(fit)


def _describe_dispersion(fit: FitResult) -> str:
    pearson, weighted = fit.dispersion, fit.contents.measures.weighted_dispersion
    if pearson > MIN_REPORTED_DISPERSION * weighted or weighted > MIN_REPORTED_DISPERSION * pearson:
        return (
            f"{format_number(weighted, 3)} (1 if the counts vary as the family says; Pearson's "
            f"{format_number(pearson, 3)} gives more weight to small means)"
        )
    return f"{format_number(pearson, 3)} (Pearson; 1 if the counts vary as the family says)"


def describe_integration(fit: FitResult) -> str:
    if fit.quadrature == 1:
        return "the Laplace approximation"
    return f"adaptive Gauss-Hermite quadrature on {fit.quadrature} nodes"


def describe_standard_errors(result: Result) -> str:
    clusters = () if result.model.spec.is_survey else result.model.spec.clusters
    return result.method + (f"; clustered by {' and '.join(clusters)}" if clusters else "")
