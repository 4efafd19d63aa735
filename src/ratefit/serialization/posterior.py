"""The mapping between a posterior's options and state, and the `inference` block of kind "posterior"."""

from typing import Any, Literal, NamedTuple

import numpy as np

from ratefit.findings import Finding
from ratefit.results.bayes.kinds import LKJ, Beta, Exponential, MultivariateNormal, Normal, Prior, StudentT
from ratefit.results.bayes.options import Options
from ratefit.results.bayes.predictive import Replicates
from ratefit.results.bayes.resolution import Assigned, ResolvedPriors
from ratefit.results.bayes.state import PosteriorState
from ratefit.results.model import Model
from ratefit.sampling.chains import Chains, SamplerConfig
from ratefit.sampling.diagnostics import Diagnostics
from ratefit.serialization import schema
from ratefit.serialization.smooths import (
    decode_curves,
    decode_smoothing_draws,
    encode_curves,
    encode_smoothing_draws,
)
from ratefit.serialization.values import (
    decode_array,
    decode_findings,
    decode_number,
    decode_optional_array,
    encode_array,
    encode_findings,
    encode_number,
    encode_optional_array,
)

_TRANSFORMS: dict[str, Any] = {"sd": "log", "correlation": "partial_atanh", "fraction": "logit"}


class _Block(NamedTuple):
    name: str
    size: int
    transform: Literal["identity", "log", "logit", "partial_atanh"] = "identity"
    has_warmup: bool = True

    @property
    def factor(self) -> float:
        """A file holds the log of a scale, and `Chains` the log of its square."""
        return 0.5 if self.transform == "log" else 1.0


def _list_blocks(model: Model) -> list[_Block]:
    """In the order of the last axis of `Chains.draws`."""
    groupings = zip(model.spec.formula.random, model.level_counts, strict=True)
    transforms = {spec.name: _TRANSFORMS[spec.kind] for spec in model.latent_parameters}
    return [
        _Block(schema.COEFFICIENT_BLOCK, len(model.design_spec.names)),
        *(_Block(name, 1, transforms.get(name, "log")) for name in model.scale_names),
        *(_Block(schema.format_effects_name(g.key), count, has_warmup=False) for g, count in groupings),
    ]


def _list_diagnostic_keys(model: Model) -> list[tuple[str, int]]:
    """The block and index of each parameter, as `Diagnostics.parameters` numbers them."""
    keys = [(block.name, index) for block in _list_blocks(model) for index in range(block.size)]
    count = model.layout.dense_count
    return [*keys[:count], *((name, 0) for name in model.smoothing_names), *keys[count:]]


def encode_posterior(model: Model, options: Options, state: PosteriorState) -> schema.Posterior:
    chains, config = state.chains, options.config
    block: schema.Posterior = {
        "kind": "posterior",
        "options": {
            "sampler": options.sampler,
            "chains": config.chains,
            "draws": config.draws,
            "warmup": config.warmup,
            "seed": options.seed,
        },
        "priors": [
            {
                "parameters": [*item.names],
                "distribution": _encode_prior(item.prior),
                "is_default": item.is_default,
            }
            for item in state.priors.assigned
        ],
        "column_means": encode_array(state.priors.means),
        "parameters": [*_encode_draws(model, chains), *encode_smoothing_draws(model, chains)],
        "sampler": {
            "name": chains.sampler,
            "acceptance": encode_array(chains.acceptance),
            "is_divergent": encode_optional_array(chains.diverging),
            "importance_efficiency": None if chains.efficiency is None else encode_number(chains.efficiency),
            "pareto_k": None if chains.pareto_k is None else encode_number(chains.pareto_k),
            "findings": encode_findings(state.sampling_findings),
        },
        "diagnostics": None if state.diagnostics is None else _encode_diagnostics(model, state.diagnostics),
        "likelihood_approximations": encode_array(state.likelihoods),
        "predictive_checks": {
            "observed": encode_array(state.predictive_statistics.observed),
            "simulated": encode_array(state.predictive_statistics.simulated),
        },
    }
    if state.curves:
        block["curves"] = encode_curves(model, state.curves)
    return block


def decode_posterior(
    block: schema.Posterior, model: Model, findings: tuple[Finding, ...]
) -> tuple[Options, PosteriorState]:
    options, checks = block["options"], block["predictive_checks"]
    config = SamplerConfig(chains=options["chains"], draws=options["draws"], warmup=options["warmup"])
    assigned = tuple(
        Assigned(
            names=(*item["parameters"],),
            prior=_decode_prior(item["distribution"]),
            is_default=item["is_default"],
        )
        for item in block["priors"]
    )
    state = PosteriorState(
        priors=ResolvedPriors(assigned=assigned, means=decode_array(block["column_means"])),
        chains=_decode_chains(model, block["parameters"], block["sampler"]),
        diagnostics=None
        if block["diagnostics"] is None
        else _decode_diagnostics(model, block["diagnostics"]),
        likelihoods=decode_array(block["likelihood_approximations"]),
        sampling_findings=decode_findings(block["sampler"]["findings"]),
        findings=findings,
        curves=decode_curves(block.get("curves", []), model),
        predictive_statistics=Replicates(
            observed=decode_array(checks["observed"]), simulated=decode_array(checks["simulated"])
        ),
    )
    return Options(sampler=options["sampler"], config=config, seed=options["seed"]), state


def _encode_draws(model: Model, chains: Chains) -> list[schema.ParameterBlock]:
    blocks = _list_blocks(model)
    stops = np.cumsum([block.size for block in blocks])
    return [
        {
            "name": block.name,
            "transform": block.transform,
            "draws": encode_array(chains.draws[..., stop - block.size : stop] * block.factor),
            "warmup": encode_array(chains.warmup[..., stop - block.size : stop] * block.factor)
            if block.has_warmup
            else None,
        }
        for block, stop in sorted(
            zip(blocks, stops, strict=True), key=lambda pair: pair[0].transform == "identity"
        )
    ]


def _decode_chains(model: Model, parameters: list[schema.ParameterBlock], sampler: schema.Sampler) -> Chains:
    by_name = {item["name"]: item for item in parameters}
    for block in (blocks := _list_blocks(model)):
        schema.check_kind(by_name[block.name]["transform"], block.transform)
    ordered = [(by_name[block.name], block.factor) for block in blocks]
    efficiency, pareto_k = sampler["importance_efficiency"], sampler["pareto_k"]
    return Chains(
        sampler=sampler["name"],
        draws=np.concatenate([decode_array(item["draws"]) / factor for item, factor in ordered], axis=-1),
        warmup=np.concatenate(
            [decode_array(item["warmup"]) / factor for item, factor in ordered if item["warmup"]], axis=-1
        ),
        acceptance=decode_array(sampler["acceptance"]),
        diverging=decode_optional_array(sampler["is_divergent"]),
        efficiency=None if efficiency is None else decode_number(efficiency),
        pareto_k=None if pareto_k is None else decode_number(pareto_k),
        smoothing=decode_smoothing_draws([by_name[name]["draws"] for name in model.smoothing_names]),
        smoothing_warmup=decode_smoothing_draws([by_name[name]["warmup"] for name in model.smoothing_names]),
    )


def _encode_diagnostics(model: Model, diagnostics: Diagnostics) -> schema.Diagnostics:
    keys = _list_diagnostic_keys(model)
    return {
        "blocks": [keys[index][0] for index in diagnostics.parameters],
        "indexes": [keys[index][1] for index in diagnostics.parameters],
        "rhat": encode_array(diagnostics.rhat),
        "ess_bulk": encode_array(diagnostics.ess_bulk),
        "ess_tail": encode_array(diagnostics.ess_tail),
    }


def _decode_diagnostics(model: Model, block: schema.Diagnostics) -> Diagnostics:
    indexes = {key: index for index, key in enumerate(_list_diagnostic_keys(model))}
    return Diagnostics(
        parameters=np.array([indexes[key] for key in zip(block["blocks"], block["indexes"], strict=True)]),
        rhat=decode_array(block["rhat"]),
        ess_bulk=decode_array(block["ess_bulk"]),
        ess_tail=decode_array(block["ess_tail"]),
    )


def _encode_prior(prior: Prior) -> schema.PriorDistribution:
    match prior:
        case Normal(mean=mean, sd=sd, centered=centered, is_rate=is_rate):
            return {"kind": "normal", "mean": mean, "sd": sd, "centered": centered, "is_rate": is_rate}
        case StudentT(df=df, mean=mean, scale=scale, centered=centered):
            return {"kind": "student_t", "df": df, "mean": mean, "scale": scale, "centered": centered}
        case MultivariateNormal(mean=means, cov=rows, centered=centered):
            covariance = [list(row) for row in rows]
            return {"kind": "mvnormal", "mean": list(means), "covariance": covariance, "centered": centered}
        case Exponential(mean=mean):
            return {"kind": "exponential", "mean": mean}
        case Beta(a=a, b=b):
            return {"kind": "beta", "a": a, "b": b}
        case LKJ(eta=eta):
            return {"kind": "lkj", "eta": eta}


def _decode_prior(block: schema.PriorDistribution) -> Prior:
    if block["kind"] == "normal":
        return Normal(
            mean=block["mean"], sd=block["sd"], centered=block["centered"], is_rate=block["is_rate"]
        )
    if block["kind"] == "student_t":
        return StudentT(df=block["df"], mean=block["mean"], scale=block["scale"], centered=block["centered"])
    if block["kind"] == "mvnormal":
        rows = tuple(tuple(row) for row in block["covariance"])
        return MultivariateNormal(mean=tuple(block["mean"]), cov=rows, centered=block["centered"])
    if block["kind"] == "beta":
        return Beta(a=block["a"], b=block["b"])
    if block["kind"] == "lkj":
        return LKJ(eta=block["eta"])
    schema.check_kind(block["kind"], "exponential")
    return Exponential(mean=block["mean"])
