"""The priors of sds, correlations and fractions: their defaults, marginals and joint density."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from ratefit.arrays import Array
from ratefit.errors import RatefitError
from ratefit.latent import LatentTerm, ParameterSpec
from ratefit.model.hyperprior import BetaPriors
from ratefit.results.bayes.kinds import LKJ, Beta, Exponential, Prior
from ratefit.results.model import Model

# For each kind of hyperparameter, the priors that it takes and their names in a message.
_ALLOWED: dict[str, tuple[tuple[type, ...], str]] = {
    "sd": ((Exponential,), "exponential(mean)"),
    "correlation": ((LKJ, Beta), "lkj(eta) or beta(a, b)"),
    "fraction": ((Beta,), "beta(a, b)"),
}


class BoundedMarginal(NamedTuple):
    """A beta distribution on the interval from `low` to 1."""

    a: float
    b: float
    low: float

    @property
    def moments(self) -> tuple[float, float]:
        """The mean and the sd."""
        p, width = self.a / (self.a + self.b), 1 - self.low
        return self.low + width * p, width * math.sqrt(p * (1 - p) / (self.a + self.b + 1))

    def compute_quantiles(self, probabilities: Array) -> Array:
        return np.asarray(self.low + (1 - self.low) * special.betaincinv(self.a, self.b, probabilities))

    def compute_tail_probability(self, value: float) -> float:
        """Compute twice the probability of the smaller tail beyond `value`."""
        below = float(special.betainc(self.a, self.b, (value - self.low) / (1 - self.low)))
        return 2 * min(below, 1 - below)

    def compute_density(self, values: Array) -> Array:
        p = (values - self.low) / (1 - self.low)
        logs = special.xlogy(self.a - 1, p) + special.xlog1py(self.b - 1, -p) - special.betaln(self.a, self.b)
        return np.asarray(np.exp(logs) / (1 - self.low))


def _list_specs(model: Model) -> Iterator[tuple[LatentTerm, ParameterSpec]]:
    return ((term, spec) for term in model.design_spec.latent_terms for spec in term.hyperparameters)


def _list_correlations(term: LatentTerm) -> list[str]:
    return [spec.name for spec in term.hyperparameters if spec.kind == "correlation"]


def check_hyperprior(model: Model, name: str, prior: Prior) -> None:
    """`name` is one of `model.scale_names`."""
    term, spec = next((pair for pair in _list_specs(model) if pair[1].name == name), (None, None))
    types, text = _ALLOWED["sd" if spec is None else spec.kind]
    if spec is not None and term is not None and spec.kind == "correlation" and term.width > 2:
        types, text = (LKJ,), "lkj(eta), which applies to all the correlations of its term"
    if not isinstance(prior, types):
        raise RatefitError(f"{name!r} cannot have the prior {prior}. It takes {text}.")


def list_origin_dependent_names(term: LatentTerm) -> list[str]:
    """List the parameters that change with the origin of the slopes' columns."""
    return [term.hyperparameters[0].name, *_list_correlations(term)] if any(term.spec.centre) else []


def has_centred_priors(term: LatentTerm, given_names: Collection[str]) -> bool:
    """Whether the term's priors apply with its slopes' columns at their means.

    The defaults do. At an origin d sds away, LKJ would favour a slope sd near zero by odds of about d, since
    any other implies a correlation near ±1. A given prior is on the parameter as it is reported.
    """
    names = list_origin_dependent_names(term)
    return bool(names) and not any(name in given_names for name in names)


def build_default_hyperpriors(model: Model, given: Mapping[str, Prior]) -> dict[str, Prior]:
    """Give defaults for the latent terms' parameters. A given LKJ prior extends to its whole matrix.

    An sd has the prior mean 1 in log rate, for one root mean square of its column. Unless its prior is
    centred, an intercept's mean grows with the distance of the slopes' columns from zero, where it applies.
    """
    defaults: dict[str, Prior] = {}
    for term, spec in _list_specs(model):
        if spec.kind == "sd":
            is_intercept = spec is term.hyperparameters[0] and term.spec.columns
            is_at_origin = is_intercept and not has_centred_priors(term, given)
            distances = np.divide(term.spec.centre, term.spec.scales) if is_at_origin else ()
            defaults[spec.name] = Exponential(math.hypot(1, *distances) / spec.scale)
        elif spec.kind == "fraction":
            defaults[spec.name] = Beta(1.0, 1.0)
        else:
            stated = {given[name] for name in _list_correlations(term) if name in given}
            if len(stated) > 1:
                raise RatefitError(
                    f"The correlations of ({term.key}) share one LKJ prior, but have {len(stated)}."
                )
            defaults[spec.name] = stated.pop() if stated else LKJ(1.0) if term.width > 1 else Beta(1.0, 1.0)
    return defaults


def get_bounded_marginals(model: Model, priors: Mapping[str, Prior]) -> dict[str, BoundedMarginal]:
    """Each correlation of an LKJ matrix of size k is beta(eta - 1 + k / 2) in both shapes."""
    marginals = {}
    for term, spec in _list_specs(model):
        low = -1.0 if spec.kind == "correlation" else 0.0
        match priors[spec.name]:
            case Beta(a, b):
                marginals[spec.name] = BoundedMarginal(a, b, low)
            case LKJ(eta):
                shape = eta - 1 + max(term.width, 2) / 2
                marginals[spec.name] = BoundedMarginal(shape, shape, low)
    return marginals


def build_beta_priors(model: Model, priors: Mapping[str, Prior]) -> BetaPriors | None:
    """Under LKJ, the partial correlations are independent, and each variable that is held takes 1/2 from
    their shapes (Lewandowski, Kurowicka and Joe 2009, J. Multivariate Anal. 100:1989)."""
    if not (marginals := get_bounded_marginals(model, priors)):
        return None
    held_counts = {
        name: count
        for term in model.design_spec.latent_terms
        for name, count in zip(_list_correlations(term), np.tril_indices(term.width, -1)[1], strict=False)
    }
    rows = np.tile([1.0, 1.0, 0.0], (model.layout.hyperparameter_count, 1))
    for index, spec in enumerate(model.latent_parameters):
        if spec.name in marginals:
            (a, b, low), reduction = marginals[spec.name], held_counts.get(spec.name, 0) / 2
            rows[index] = a - reduction, b - reduction, 1 - low
    return BetaPriors(*rows.T)
