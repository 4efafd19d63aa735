"""From the priors that a user names to a prior for every parameter, and on to its density."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from ratefit.arrays import Array
from ratefit.errors import RatefitError, format_count, format_list, suggest_name
from ratefit.latent.smoothness_prior import SmoothnessPrior
from ratefit.model.prior import PriorDensity
from ratefit.posterior.conditioning import Moments
from ratefit.results.bayes.defaults import (
    DEFAULT_SCALE_PRIOR,
    build_default_priors,
    find_baseline_columns,
    list_predictor_columns,
)
from ratefit.results.bayes.hyperpriors import (
    BoundedMarginal,
    build_beta_priors,
    build_default_hyperpriors,
    check_hyperprior,
    get_bounded_marginals,
    has_centred_priors,
    list_origin_dependent_names,
)
from ratefit.results.bayes.kinds import (
    CoefficientPrior,
    Exponential,
    MultivariateNormal,
    Normal,
    Prior,
    StudentT,
)
from ratefit.results.bayes.smoothness import (
    build_smoothness_prior,
    generate_smooth_defaults,
    reject_penalized_names,
)
from ratefit.results.model import Model

CV = "cv"


@dataclass(frozen=True)
class Assigned:
    """A prior and its parameters, of which only a multivariate normal has several."""

    names: tuple[str, ...]
    prior: Prior
    is_default: bool = False


class Marginal(NamedTuple):
    """One coefficient's prior by itself: a t, or a normal if `df` is infinite."""

    mean: float
    scale: float
    df: float
    centered: bool
    source: Assigned


def check_priors(priors: Any) -> Mapping[Any, Prior]:
    if not isinstance(priors, Mapping | None):
        raise RatefitError(
            'priors= maps names to priors, as in {"smoke": ratefit.priors.ratio(0.5, 3, 0.9)}.'
        )
    for key, prior in (priors or {}).items():
        if not isinstance(prior, Prior):
            raise RatefitError(f"The prior for {key!r} must come from ratefit.priors, as normal(0, 1) does.")
    return priors or {}


def assign_priors(model: Model, priors: Mapping[Any, Prior]) -> list[Assigned]:
    """A prior for a coefficient overrides that for its term."""
    chosen: dict[str, tuple[bool, Assigned]] = {}
    keyed = [(key, _resolve_key(model, key), prior) for key, prior in priors.items()]
    for key, names, prior in sorted(keyed, key=lambda entry: len(entry[1]) == 1):
        reject_penalized_names(model, names, f"{key!r} cannot have a prior")
        _check_prior_kind(model, key, names, prior)
        is_joint, is_general = isinstance(prior, MultivariateNormal), len(names) > 1
        for name in names:
            if name in chosen and (is_general or not chosen[name][0]):
                raise RatefitError(f"{name} is given two priors, one of them under {key!r}. Keep one.")
            chosen[name] = is_general and not is_joint, Assigned(names if is_joint else (name,), prior)
    return list(dict.fromkeys(assigned for _, assigned in chosen.values()))


def _resolve_key(model: Model, key: Any) -> tuple[str, ...]:
    if isinstance(key, tuple) and key:
        return tuple(name for item in key for name in _resolve_key(model, item))
    design_spec = model.design_spec
    known = [*design_spec.names, *model.posterior_scale_names]
    if not isinstance(key, str):
        raise RatefitError(f"A prior is keyed by a name or by a tuple of names, not by {key!r}.")
    if key in known:
        return (key,)
    try:
        return tuple(design_spec.names[j] for j in design_spec.find_term(key).columns)
    except RatefitError:
        hint = suggest_name(key, [*known, *(term.typed for term in design_spec.terms)])
        if key in (CV, "alpha"):
            hint = 'The dispersion is cv, the square root of alpha, and only family="negbin" has it.'
            hint += " With dispersion=, give a prior for log_alpha(Intercept)." * model.spec.is_compound
        raise RatefitError(
            f"There is a prior for {key!r}, but the model has no such parameter. {hint}"
        ) from None


def _check_prior_kind(model: Model, key: Any, names: tuple[str, ...], prior: Prior) -> None:
    scales, rates = (
        model.posterior_scale_names,
        [model.design_spec.names[j] for j in find_baseline_columns(model.design_spec)],
    )
    for name in names:
        if name in scales:
            check_hyperprior(model, name, prior)
        elif not isinstance(prior, CoefficientPrior):
            raise RatefitError(
                f"{key!r} cannot have the prior {prior}. Coefficients take ratio, rate, normal, student_t or "
                "mvnormal, and cv and each sd take exponential(mean)."
            )
    if isinstance(prior, MultivariateNormal) and len(prior.mean) != len(names):
        raise RatefitError(
            f"{key!r} has {format_count(len(names), 'coefficient')} ({format_list(names)}), but its "
            "mvnormal has "
            f"{len(prior.mean)}."
        )
    if isinstance(prior, Normal) and prior.is_rate and not set(names) <= set(rates):
        raise RatefitError(f"{key!r} is not a rate. Give it ratio(low, high, prob).")
    intercepts = {
        model.design_spec.names[j] for _, js in list_predictor_columns(model.design_spec) for j in js
    }
    if isinstance(prior, CoefficientPrior) and prior.centered and intercepts.isdisjoint(names):
        raise RatefitError(f"centered=True applies only to the intercept, not to {key!r}.")


def restrict_priors(assigned: Sequence[Assigned], model: Model) -> Iterator[Assigned]:
    """The user's priors on the parameters that a smaller model still has."""
    known = {*model.design_spec.names, *model.posterior_scale_names}
    for item in assigned:
        kept, prior = [i for i, name in enumerate(item.names) if name in known], item.prior
        if isinstance(prior, MultivariateNormal):
            cov = tuple(tuple(prior.cov[i][j] for j in kept) for i in kept)
            prior = replace(prior, mean=tuple(prior.mean[i] for i in kept), cov=cov)
        if kept and not item.is_default:
            yield Assigned(tuple(item.names[i] for i in kept), prior)


@dataclass(frozen=True, eq=False)
class ResolvedPriors:
    """A prior for every parameter. `means` are those of the encoded columns, at which priors are centred."""

    assigned: tuple[Assigned, ...]
    means: Array

    @staticmethod
    def from_assignments(model: Model, given: Sequence[Assigned], moments: Moments) -> ResolvedPriors:
        named = {name for item in given for name in item.names}
        of_latent = build_default_hyperpriors(model, {item.names[0]: item.prior for item in given})
        defaults = [(name, of_latent.get(name, DEFAULT_SCALE_PRIOR)) for name in model.scale_names]
        if not named >= set(model.design_spec.names):
            defaults += zip(model.design_spec.names, build_default_priors(model, moments), strict=True)
        given_means = {
            item.names[0]: item.prior.mean for item in given if isinstance(item.prior, Exponential)
        }
        defaults += generate_smooth_defaults(model, moments, given_means)
        others = [
            Assigned((name,), prior, True) for name, prior in dict(defaults).items() if name not in named
        ]
        return ResolvedPriors((*given, *others), moments.means)

    def get_marginals(self) -> dict[str, Marginal]:
        """Of the coefficients."""
        marginals = {}
        for item in self.assigned:
            match item.prior:
                case Normal(mean, sd, centered):
                    marginals[item.names[0]] = Marginal(mean, sd, np.inf, centered, item)
                case StudentT(df, mean, scale, centered):
                    marginals[item.names[0]] = Marginal(mean, scale, df, centered, item)
                case MultivariateNormal(means, cov, centered):
                    for i, name in enumerate(item.names):
                        marginals[name] = Marginal(means[i], cov[i][i] ** 0.5, np.inf, centered, item)
        return marginals

    def get_scale_priors(self) -> dict[str, tuple[float, Assigned]]:
        """Each one's prior mean."""
        return {a.names[0]: (a.prior.mean, a) for a in self.assigned if isinstance(a.prior, Exponential)}

    def build_smoothness_prior(self, model: Model) -> SmoothnessPrior:
        return build_smoothness_prior(
            model, {name: mean for name, (mean, _) in self.get_scale_priors().items()}
        )

    def get_bounded_priors(self, model: Model) -> dict[str, tuple[BoundedMarginal, Assigned]]:
        """Those of correlations and fractions."""
        by_name = {item.names[0]: item for item in self.assigned}
        marginals = get_bounded_marginals(model, {name: item.prior for name, item in by_name.items()})
        return {name: (marginal, by_name[name]) for name, marginal in marginals.items()}

    def list_centred_terms(self, model: Model) -> tuple[int, ...]:
        """List the indexes of the latent terms whose priors apply at the means of their columns."""
        given_names = {item.names[0] for item in self.assigned if not item.is_default}
        terms = model.design_spec.latent_terms
        return tuple(index for index, term in enumerate(terms) if has_centred_priors(term, given_names))

    def list_centred_scale_names(self, model: Model) -> list[str]:
        terms = [model.design_spec.latent_terms[index] for index in self.list_centred_terms(model)]
        return [name for term in terms for name in list_origin_dependent_names(term)]

    def compute_prior_scale_values(self, model: Model, theta: Array) -> dict[str, Array]:
        """Convert draws of the latent terms' `theta` to the quantities that their priors are about."""
        if (latent := model.latent_prior) is None:
            return {}
        centred = latent.centre_parameters(theta, self.list_centred_terms(model))[0]
        names = [spec.name for spec in latent.hyperparameters]
        return dict(zip(names, latent.constrain_parameters(centred).T, strict=True))

    def build_prior_basis(self, model: Model) -> Array:
        """The matrix from encoded coefficients to the quantities that the priors are about."""
        matrix, marginals = model.as_written.copy(), self.get_marginals()
        for columns, baselines in list_predictor_columns(model.design_spec):
            for j in baselines:
                if marginals[model.design_spec.names[j]].centered:
                    matrix[j, columns] = self.means[columns]
                    matrix[j, baselines] = np.equal(baselines, j)
        return matrix

    def build_density(self, model: Model) -> PriorDensity:
        """Over the encoded coefficients, with any smooth terms' sds fixed at their prior means."""
        names, marginals, scale_priors = (
            model.design_spec.names,
            self.get_marginals(),
            self.get_scale_priors(),
        )
        means, scales, dfs = np.array([marginals[name][:3] for name in names]).T
        both = np.column_stack([self.build_prior_basis(model), means]) / scales[:, None]
        for item in self.assigned:
            if isinstance(item.prior, MultivariateNormal):
                at = [names.index(name) for name in item.names]
                root = np.linalg.cholesky(np.array(item.prior.cov) / scales[at] / scales[at, None])
                both[at] = solve_triangular(root, both[at], lower=True)
        scale_means = np.array(
            [scale_priors[name][0] if name in scale_priors else np.inf for name in model.scale_names]
        )
        bounded = build_beta_priors(model, {item.names[0]: item.prior for item in self.assigned})
        centred_terms = self.list_centred_terms(model)
        return PriorDensity(both[:, :-1].copy(), both[:, -1].copy(), dfs, scale_means, bounded, centred_terms)
