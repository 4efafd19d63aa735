"""The mapping between a fit's options and state, and the schema's `inference` block of kind "fit"."""

import math

from ratefit.covariance.kinds import CovarianceOptions
from ratefit.families import CountFamily
from ratefit.findings import Finding
from ratefit.lazy import replace_fields
from ratefit.optimization.newton import ConvergenceRecord
from ratefit.results.fit.compound import CompoundApproximation
from ratefit.results.fit.contents import FitState, Measures, NullMeasures
from ratefit.results.fit.normal import NormalApproximation
from ratefit.results.fit.options import Options
from ratefit.results.model import Model
from ratefit.serialization import schema
from ratefit.serialization.covariance import (
    decode_df,
    decode_serial_model,
    encode_df,
    encode_serial_model,
)
from ratefit.serialization.effects import (
    decode_effects,
    decode_latent_values,
    encode_latent_covariance,
    encode_latent_terms,
)
from ratefit.serialization.smooths import decode_curves, encode_curves
from ratefit.serialization.values import (
    decode_array,
    decode_number,
    decode_optional_array,
    encode_array,
    encode_number,
    encode_optional_array,
)


def encode_fit(model: Model, options: Options, state: FitState) -> schema.Fit:
    errors, normal, measures = options.errors, state.normal, state.measures
    names = [spec.name for spec in model.family_type.auxiliary_specs]
    hyperparameters = dict(zip(names, state.auxiliary, strict=False)) | {"correlation": state.correlation}
    block: schema.Fit = {
        "kind": "fit",
        "options": {
            "se": errors.kind,
            "lags": errors.lags,
            "replicates": errors.replicates,
            "seed": errors.seed,
            "correlation": "exchangeable" if options.is_exchangeable else "independence",
            "quadrature": options.quadrature,
        },
        "node_count": state.node_count,
        "convergence": None if state.convergence is None else _encode_convergence(state.convergence),
        "coefficients": _encode_coefficients(state),
        "hyperparameters": {
            name: {"estimate": encode_number(value), "variance": None}
            for name, value in hyperparameters.items()
            if value is not None
        },
        "latent_terms": []
        if state.effects is None
        else encode_latent_terms(model, state.effects, state.latent_values),
        "covariance": {
            "kind": "dense",
            "description": state.method,
            "matrix": encode_array(normal.covariance),
            "degrees_of_freedom": encode_df(normal.df),
            "latent": None if state.effects is None else encode_latent_covariance(state.effects),
        },
        "statistics": {
            "log_likelihood": encode_number(measures.loglik),
            "deviance": encode_number(measures.deviance),
            "null_log_likelihood": encode_number(state.null.loglik),
            "null_deviance": encode_number(state.null.deviance),
            "dispersion": encode_number(measures.dispersion),
            "parameter_count": encode_number(measures.parameters),
            "residual_df": encode_number(measures.residual_df),
            "variance_inflation": encode_number(measures.inflation),
            "variance_inflation_slope": encode_number(measures.inflation_slope),
            "weighted_dispersion": encode_number(measures.weighted_dispersion),
        },
    }
    if state.serial is not None:
        block["serial"] = encode_serial_model(state.serial)
    if state.curves:
        block["curves"] = encode_curves(model, state.curves)
        block["curve_test_covariance"] = encode_optional_array(state.curve_test_covariance)
    return block


def _encode_coefficients(state: FitState) -> schema.Coefficients:
    normal = state.normal
    block: schema.Coefficients = {
        "values": encode_array(normal.mean),
        "basis": encode_optional_array(normal.basis),
        "null_space": encode_optional_array(normal.null),
        "is_estimable": encode_array(state.estimable),
        "aliased_indexes": [int(index) for index in state.aliased],
        "separated_signatures": encode_array(state.separated_signatures),
    }
    if isinstance(normal, CompoundApproximation):
        block["origin"] = encode_array(normal.origin)
    return block


def decode_fit(block: schema.Fit, model: Model, findings: tuple[Finding, ...]) -> tuple[Options, FitState]:
    options, coefficients = block["options"], block["coefficients"]
    covariance, statistics = block["covariance"], block["statistics"]
    schema.check_kind(covariance["kind"], "dense")
    hyperparameters = {
        name: decode_number(item["estimate"]) for name, item in block["hyperparameters"].items()
    }
    errors = CovarianceOptions(
        kind=options["se"], lags=options["lags"], replicates=options["replicates"], seed=options["seed"]
    )
    state = FitState(
        normal=NormalApproximation(
            mean=decode_array(coefficients["values"]),
            covariance=decode_array(covariance["matrix"]),
            df=decode_df(covariance),
            is_linear=model.is_linear,
            basis=decode_optional_array(coefficients["basis"]),
            null=decode_optional_array(coefficients["null_space"]),
        ),
        estimable=decode_array(coefficients["is_estimable"]),
        aliased=tuple(coefficients["aliased_indexes"]),
        method=covariance["description"],
        auxiliary=tuple(
            hyperparameters[spec.name]
            for spec in model.family_type.auxiliary_specs
            if spec.name in hyperparameters
        ),
        correlation=hyperparameters.get("correlation"),
        effects=None
        if covariance["latent"] is None
        else decode_effects(model, block["latent_terms"], covariance["latent"]),
        latent_values=decode_latent_values(model, block["latent_terms"]),
        separated_signatures=decode_array(coefficients["separated_signatures"]),
        measures=Measures(
            loglik=decode_number(statistics["log_likelihood"]),
            deviance=decode_number(statistics["deviance"]),
            dispersion=decode_number(statistics["dispersion"]),
            parameters=decode_number(statistics["parameter_count"]),
            residual_df=decode_number(statistics["residual_df"]),
            inflation=decode_number(statistics["variance_inflation"]),
            inflation_slope=decode_number(statistics["variance_inflation_slope"]),
            weighted_dispersion=decode_number(statistics.get("weighted_dispersion", math.nan)),
        ),
        null=NullMeasures(
            loglik=decode_number(statistics["null_log_likelihood"]),
            deviance=decode_number(statistics["null_deviance"]),
        ),
        findings=findings,
        serial=decode_serial_model(serial) if (serial := block.get("serial")) else None,
        node_count=block.get("node_count", 1),
        convergence=_decode_convergence(block.get("convergence")),
        curve_test_covariance=decode_optional_array(block.get("curve_test_covariance")),
        curves=decode_curves(block.get("curves", []), model),
    )
    if (origin := decode_optional_array(coefficients.get("origin"))) is not None:
        family = model.family_type.from_variances(state.auxiliary)
        assert isinstance(family, CountFamily)
        state = replace_fields(
            state, normal=CompoundApproximation(**vars(state.normal), family=family, origin=origin)
        )
    return Options(
        errors=errors,
        is_exchangeable=options["correlation"] == "exchangeable",
        quadrature=options.get("quadrature"),
    ), state


def _encode_convergence(record: ConvergenceRecord) -> schema.Convergence:
    return {
        "status": record.status,
        "iteration_count": record.iteration_count,
        "evaluation_count": record.evaluation_count,
        "step_norm": encode_number(record.step_norm),
        "tolerance": encode_number(record.tolerance),
    }


def _decode_convergence(block: schema.Convergence | None) -> ConvergenceRecord | None:
    if block is None:
        return None
    counts = block["iteration_count"], block["evaluation_count"]
    return ConvergenceRecord(
        block["status"], *counts, decode_number(block["step_norm"]), decode_number(block["tolerance"])
    )
