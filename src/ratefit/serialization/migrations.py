"""JSON-to-JSON migrations. They copy every number bit for bit, and construct no result class.

Format 1 wraps each record in an object with one key, its tag, and uses release 0.1's field names.
"""

from typing import Any

import numpy as np

from ratefit.formula.terms import read_formula
from ratefit.serialization import schema
from ratefit.serialization.values import decode_array, encode_array, encode_number

_ARRAY_DTYPES = {"f": "float64", "i": "int64", "b": "bool"}


def migrate_version_1(result: dict[str, Any]) -> schema.Result:
    """Convert the `result` object of a format 1 file to that of format 2."""
    model = _migrate_model(result)
    state, terms = result["contents"][result["kind"]], model["predictors"][0]["latent_terms"]
    return {
        "level": result["level"],
        "model": model,
        "data": _migrate_data(result),
        "inference": _migrate_fit(result["options"]["fit_options"], state, terms)
        if result["kind"] == "fit"
        else _migrate_posterior(result["options"]["posterior_options"], state, terms, result["family"]),
        "findings": [item["finding"] for item in state["findings"]["computed"]],
    }


def _migrate_array(tagged: Any) -> schema.Array:
    kind, shape, order, data = tagged["array"]
    return {"dtype": _ARRAY_DTYPES[kind], "shape": shape, "order": order, "base64": data}


def _migrate_optional_array(tagged: Any) -> schema.Array | None:
    return None if tagged is None else _migrate_array(tagged)


def _migrate_levels(tagged: Any) -> schema.Levels:
    dtype, values = tagged["levels"]
    return {"dtype": dtype.lower(), "values": values}


def _migrate_model(result: dict[str, Any]) -> schema.Model:
    # Format 1 identifies variables and groupings only by their order in the formula.
    formula, transforms = read_formula(result["formula"]), [item["learned"] for item in result["learned"]]
    predictor: schema.Predictor = {
        "name": schema.MEAN_PREDICTOR,
        "formula": result["formula"],
        "variables": [
            {
                "expression": variable.typed,
                "basis_parameters": transform["points"],
                "levels": None if transform["levels"] is None else _migrate_levels(transform["levels"]),
            }
            for variable, transform in zip(formula.variables, transforms, strict=True)
        ],
        "centre": _migrate_array(result["centre"]),
        "latent_terms": [
            {
                "kind": "absorbed" if formula.absorbed else "random_intercept",
                "name": grouping.name,
                "levels": _migrate_levels(levels),
            }
            for grouping, levels in zip(formula.groupings, result["groups"], strict=True)
        ],
    }
    return {
        "family": {"kind": result["family"]},
        "predictors": [predictor],
        "exposure": result["exposure"],
        "weights": None if result["weights"] is None else {"column": result["weights"], "type": None},
        "sampling_design": {
            "kind": "independent_clusters",
            # In format 1 a colon is part of the column's name; in format 2 it combines two columns.
            "clusters": [f"`{name}`" if ":" in name else name for name in result["clusters"]],
            "strata": None,
            "subpopulation": None,
        },
    }


def _migrate_data(result: dict[str, Any]) -> schema.Data:
    totals = result["totals"]["totals"]
    sums, tolerances = decode_array(_migrate_array(result["moments"]["computed"]))
    extents = {name: item["extent"] for name, item in result["extents"]["computed"]["mapping"]}
    return {
        "row_count": totals["rows"],
        "observation_count": totals["rows"],
        "dropped_row_count": totals["dropped"],
        "events": totals["events"],
        "exposure": totals["exposure"],
        "is_binary_outcome": totals["is_risk"],
        "columns": [
            {
                "name": name,
                "typical": item["typical"],
                "minimum": item["low"],
                "maximum": item["high"],
                "levels": item["levels"],
            }
            for name, item in extents.items()
        ],
        "checksums": [
            {
                "kind": "column_sums",
                "clustering": None,
                "values": encode_array(sums),
                "tolerances": encode_array(tolerances),
            }
        ],
    }


def _migrate_fit(options: Any, state: Any, terms: list[schema.LatentTerm]) -> schema.Fit:
    errors, normal = options["errors"]["errors"], state["normal"]["coefficients"]
    measures, null = state["measures"]["computed"]["measures"], state["null"]["computed"]["null_measures"]
    effects = (state["effects"]["computed"] or {}).get("effects")
    hyperparameters = {"alpha": state["alpha"] or None, "correlation": state["correlation"]}
    return {
        "kind": "fit",
        "options": {
            "se": errors["kind"],
            "lags": errors["lags"],
            "replicates": errors["replicates"],
            "seed": errors["seed"],
            "correlation": "exchangeable" if options["is_exchangeable"] else "independence",
            "quadrature": None,
        },
        "node_count": 1,
        "convergence": None,
        "coefficients": {
            "values": _migrate_array(normal["mean"]),
            "basis": _migrate_optional_array(normal["basis"]),
            "null_space": _migrate_optional_array(normal["null"]),
            "is_estimable": _migrate_array(state["estimable"]),
            "aliased_indexes": state["aliased"],
            "separated_signatures": _migrate_array(normal["vanishing"]),
        },
        "hyperparameters": {
            name: {"estimate": value, "variance": None}
            for name, value in hyperparameters.items()
            if value is not None
        },
        "latent_terms": [] if effects is None else _migrate_effects(effects, terms),
        "covariance": {
            "kind": "dense",
            "description": state["method"],
            "matrix": _migrate_array(normal["covariance"]),
            "degrees_of_freedom": _migrate_df(normal["df"], normal["mean_row"]),
            "latent": None
            if effects is None
            else {
                "kind": "conditional_diagonal",
                "variances": _migrate_array(effects["variances"]),
                "elimination_coefficients": _migrate_array(effects["loadings"]),
                "components": _migrate_array(effects["links"]),
            },
        },
        "statistics": {
            "log_likelihood": measures["loglik"],
            "deviance": measures["deviance"],
            "null_log_likelihood": null["loglik"],
            "null_deviance": null["deviance"],
            "dispersion": measures["dispersion"],
            "parameter_count": measures["parameters"],
            "residual_df": measures["residual_df"],
            "variance_inflation": measures["inflation"],
            "variance_inflation_slope": measures["inflation_slope"],
            "weighted_dispersion": {"number": "nan"},
        },
    }


def _migrate_df(df: Any, column_means: Any) -> schema.ConstantDf | schema.PerCoefficientDf:
    if isinstance(df, dict) and "array" in df:
        return {
            "kind": "per_coefficient",
            "values": _migrate_array(df),
            "column_means": _migrate_array(column_means),
        }
    return {"kind": "constant", "value": df}


def _migrate_effects(effects: Any, terms: list[schema.LatentTerm]) -> list[schema.LatentEstimate]:
    values, sds, variances = (
        decode_array(_migrate_array(effects[key])) for key in ("values", "sds", "sd_variances")
    )
    return [
        {
            "predictor": schema.MEAN_PREDICTOR,
            "term": term["name"],
            "values": encode_array(part),
            "hyperparameters": {
                "sd": {"estimate": encode_number(sds[k]), "variance": encode_number(variances[k])}
            }
            if len(sds)
            else {},
        }
        for k, (term, part) in enumerate(zip(terms, np.split(values, effects["starts"][1:]), strict=True))
    ]


def _migrate_posterior(
    options: Any, state: Any, terms: list[schema.LatentTerm], family: str
) -> schema.Posterior:
    config, priors, chains = options["plan"]["plan"], state["priors"]["priors"], state["chains"]["chains"]
    replicates = state["replicates"]["computed"]["replicates"]
    parameters = _migrate_draws(chains, terms, family)
    return {
        "kind": "posterior",
        "options": {
            "sampler": options["sampler"],
            "chains": config["chains"],
            "draws": config["draws"],
            "warmup": config["warmup"],
            "seed": options["seed"],
        },
        "priors": [_migrate_prior(item["assigned_prior"]) for item in priors["assigned"]],
        "column_means": _migrate_array(priors["means"]),
        "parameters": parameters,
        "sampler": {
            "name": chains["sampler"],
            "acceptance": _migrate_array(chains["acceptance"]),
            "is_divergent": _migrate_optional_array(chains["diverging"]),
            "importance_efficiency": chains["efficiency"],
            "pareto_k": chains["pareto_k"],
            "findings": [item["finding"] for item in state["sampling_findings"]],
        },
        "diagnostics": state["diagnostics"]
        and _migrate_diagnostics(state["diagnostics"]["diagnostics"], parameters),
        "likelihood_approximations": _migrate_array(state["likelihoods"]),
        "predictive_checks": {
            "observed": _migrate_array(replicates["observed"]),
            "simulated": _migrate_array(replicates["simulated"]),
        },
    }


def _migrate_prior(assigned: Any) -> schema.Prior:
    ((tag, fields),) = assigned["prior"].items()
    distribution: Any = {"kind": tag.removesuffix("_prior")}
    distribution |= {"covariance" if key == "cov" else key: value for key, value in fields.items()}
    return {
        "parameters": assigned["names"],
        "distribution": distribution,
        "is_default": assigned["is_default"],
    }


def _migrate_draws(chains: Any, terms: list[schema.LatentTerm], family: str) -> list[schema.ParameterBlock]:
    """Format 1 has one array: each log sd, log cv, the coefficients, then each grouping's effects."""
    draws, warmup = (decode_array(_migrate_array(chains[key])) for key in ("draws", "warmup"))
    scales = [f"sd({term['name']})" for term in terms] + ["cv"] * (family == "negbin")
    effects = {schema.format_effects_name(term["name"]): len(term["levels"]["values"]) for term in terms}
    coefficient_count = draws.shape[-1] - len(scales) - sum(effects.values())
    sizes = dict.fromkeys(scales, 1) | {schema.COEFFICIENT_BLOCK: coefficient_count} | effects
    return [
        {
            "name": name,
            "transform": "log" if name in scales else "identity",
            "draws": encode_array(draws[..., stop - size : stop]),
            "warmup": None if name in effects else encode_array(warmup[..., stop - size : stop]),
        }
        for (name, size), stop in zip(sizes.items(), np.cumsum(list(sizes.values())), strict=True)
    ]


def _migrate_diagnostics(diagnostics: Any, parameters: list[schema.ParameterBlock]) -> schema.Diagnostics:
    """Format 1 numbers the coefficients first here, unlike in its draws."""
    blocks = sorted(parameters, key=lambda block: block["name"] != schema.COEFFICIENT_BLOCK)
    keys = [(block["name"], index) for block in blocks for index in range(block["draws"]["shape"][-1])]
    selected = [keys[index] for index in decode_array(_migrate_array(diagnostics["parameters"]))]
    return {
        "blocks": [name for name, _ in selected],
        "indexes": [index for _, index in selected],
        "rhat": _migrate_array(diagnostics["rhat"]),
        "ess_bulk": _migrate_array(diagnostics["ess_bulk"]),
        "ess_tail": _migrate_array(diagnostics["ess_tail"]),
    }
