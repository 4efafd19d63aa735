"""The mapping between a fit's effects, and the schema's blocks of latent terms and their covariance."""

import numpy as np

from ratefit.arrays import Array
from ratefit.latent import LatentTerm
from ratefit.linalg.information import Precision
from ratefit.results.fit.normal import Effects
from ratefit.results.fit.random_effects import RandomEffects, TermEstimate
from ratefit.results.model import Model
from ratefit.serialization import schema
from ratefit.serialization.covariance import decode_joint_covariance, encode_joint_covariance
from ratefit.serialization.values import decode_array, decode_number, encode_array, encode_number


def _list_parameter_keys(term: LatentTerm) -> list[str]:
    specs = term.hyperparameters
    return ["sd"] if len(specs) == 1 else [spec.name for spec in specs]


def encode_latent_terms(model: Model, effects: Effects, latent_values: Array) -> list[schema.LatentEstimate]:
    blocks: list[schema.LatentEstimate] = [
        {
            "predictor": schema.MEAN_PREDICTOR,
            "term": grouping.key,
            "values": encode_array(part),
            "hyperparameters": {},
        }
        for grouping, part in zip(
            model.spec.formula.groupings, np.split(effects.values, effects.starts[1:]), strict=True
        )
    ]
    if effects.random is None or model.latent_prior is None:
        return blocks
    terms = model.latent_prior.split_parameters(latent_values)
    for block, (term, values), estimate in zip(blocks, terms, effects.random.terms, strict=True):
        for key, value, variance in zip(_list_parameter_keys(term), values, estimate.variances, strict=True):
            block["hyperparameters"][key] = {
                "estimate": encode_number(value),
                "variance": encode_number(variance),
            }
        if len(values) > 1:
            block["level_covariance"] = encode_array(estimate.level_covariance)
            block["level_covariance_errors"] = encode_array(estimate.level_covariance_errors)
            block["error_covariances"] = encode_array(estimate.error_covariances)
    return blocks


def encode_latent_covariance(effects: Effects) -> schema.ConditionalDiagonal:
    block: schema.ConditionalDiagonal = {
        "kind": "conditional_diagonal",
        "variances": encode_array(effects.variances),
        "elimination_coefficients": encode_array(effects.loadings),
        "components": encode_array(effects.links),
    }
    if effects.joint is not None:
        block["joint"] = encode_joint_covariance(effects.joint)
    if effects.random is not None and (joint := effects.random.joint) is not None:
        diagonal, rows, columns, values = map(encode_array, (joint.diagonal, *joint.lower_entries))
        block["information"] = {"diagonal": diagonal, "rows": rows, "columns": columns, "values": values}
    return block


def _list_parameters(term: LatentTerm, block: schema.LatentEstimate) -> list[schema.Hyperparameter]:
    return [block["hyperparameters"][key] for key in _list_parameter_keys(term)]


def decode_latent_values(model: Model, blocks: list[schema.LatentEstimate]) -> Array:
    parameters = map(_list_parameters, model.design_spec.latent_terms, blocks, strict=False)
    return np.array([decode_number(item["estimate"]) for items in parameters for item in items], float)


def _decode_term(term: LatentTerm, block: schema.LatentEstimate) -> TermEstimate:
    parameters = _list_parameters(term, block)
    variances = np.array([decode_number(item["variance"] or 0.0) for item in parameters], float)
    if "level_covariance" not in block:  # the term has only an sd
        return TermEstimate.from_sd(decode_number(parameters[0]["estimate"]), variances, len(term.levels))
    arrays = block["level_covariance"], block["level_covariance_errors"], block["error_covariances"]
    return TermEstimate(variances, *map(decode_array, arrays))


def decode_effects(
    model: Model, blocks: list[schema.LatentEstimate], covariance: schema.ConditionalDiagonal
) -> Effects:
    schema.check_kind(covariance["kind"], "conditional_diagonal")
    values, variances = (
        [decode_array(block["values"]) for block in blocks],
        decode_array(covariance["variances"]),
    )
    random = joint = None
    if (latent := model.latent_prior) is not None:
        if (matrix := covariance.get("information")) is not None:
            rows, columns = (
                decode_array(indexes).astype(np.intp) for indexes in (matrix["rows"], matrix["columns"])
            )
            entries = rows, columns, decode_array(matrix["values"])
            joint = Precision(decode_array(matrix["diagonal"]), entries, latent.constraints)
        random = RandomEffects(
            tuple(map(_decode_term, latent.terms, blocks, strict=True)), model.level_counts, variances, joint
        )
    return Effects(
        values=np.concatenate(values),
        variances=variances,
        loadings=decode_array(covariance["elimination_coefficients"]),
        starts=tuple(np.cumsum([0, *map(len, values[:-1])]).tolist()),
        links=decode_array(covariance["components"]),
        random=random,
        joint=decode_joint_covariance(covariance["joint"]) if "joint" in covariance else None,
    )
