"""Event-rate regression: counts and exposure in, rate ratios that you can defend out."""

from typing import TYPE_CHECKING, Any

# Lazy imports let a command start with only the modules that it needs.
from ratefit.errors import RatefitError, RatefitWarning
from ratefit.findings import Finding
from ratefit.version import __version__
lazy from ratefit import datasets, plot, priors
lazy from ratefit.api.bayes import Posterior, bayes
lazy from ratefit.api.compare import compare, write_comparison
lazy from ratefit.api.cross_validation import cross_validate
lazy from ratefit.api.fit import Fit, fit
lazy from ratefit.api.load import load
lazy from ratefit.api.person_time import expected_counts, person_time, smr, standard_population, standardize
lazy from ratefit.api.rates import rates
lazy from ratefit.api.tables import write_table
lazy from ratefit.data.files import read
lazy from ratefit.presentation.tables import render

if TYPE_CHECKING:
    from ratefit.api.estimator import RateRegressor as RateRegressor

__all__ = [
    "Finding",
    "Fit",
    "Posterior",
    "RatefitError",
    "RatefitWarning",
    "__version__",
    "bayes",
    "compare",
    "cross_validate",
    "datasets",
    "expected_counts",
    "fit",
    "load",
    "person_time",
    "plot",
    "priors",
    "rates",
    "read",
    "render",
    "smr",
    "standard_population",
    "standardize",
    "write_comparison",
    "write_table",
]


def __getattr__(name: str) -> Any:
    """A lazy import would do, but `help(ratefit)` resolves those, and scikit-learn is optional."""
    if name != "RateRegressor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from ratefit.api.estimator import RateRegressor
    except ModuleNotFoundError as error:
        raise ImportError("RateRegressor needs scikit-learn: pip install 'ratefit[sklearn]'.") from error
    return RateRegressor
