"""The mapping between a result's smooth curves, or the draws of their sds, and the schema."""

from collections.abc import Iterator

import numpy as np

from ratefit.arrays import Array
from ratefit.results.curves import CurveEstimate
from ratefit.results.model import Model
from ratefit.sampling.chains import Chains
from ratefit.serialization import schema
from ratefit.serialization.values import decode_array, decode_number, encode_array, encode_number


def encode_curves(model: Model, estimates: tuple[CurveEstimate, ...]) -> list[schema.Curve]:
    return [
        {
            "name": curve.name,
            "smoothing_parameters": encode_array(estimate.smoothing),
            "edf": encode_number(estimate.edf),
            "test_directions": encode_array(estimate.directions),
            "test_rank": estimate.rank,
            "line_count": estimate.line_count,
        }
        for curve, estimate in zip(model.curves, estimates, strict=True)
    ]


def decode_curves(blocks: list[schema.Curve], model: Model) -> tuple[CurveEstimate, ...]:
    by_name = {block["name"]: block for block in blocks}
    return tuple(
        CurveEstimate(
            smoothing=decode_array(block["smoothing_parameters"]),
            edf=decode_number(block["edf"]),
            directions=decode_array(block["test_directions"]),
            rank=block["test_rank"],
            line_count=block["line_count"],
        )
        for block in (by_name[curve.name] for curve in model.curves)
    )


def encode_smoothing_draws(model: Model, chains: Chains) -> Iterator[schema.ParameterBlock]:
    """A file holds the log of an sd, and `Chains` the log of its square."""
    for index, name in enumerate(model.smoothing_names):
        assert chains.smoothing is not None and chains.smoothing_warmup is not None
        draws, warmup = (
            encode_array(a[..., [index]] / 2) for a in (chains.smoothing, chains.smoothing_warmup)
        )
        yield {"name": name, "transform": "log", "draws": draws, "warmup": warmup}


def decode_smoothing_draws(blocks: list[schema.Array | None]) -> Array | None:
    arrays = [2 * decode_array(block) for block in blocks if block is not None]
    return np.concatenate(arrays, axis=-1) if arrays else None
