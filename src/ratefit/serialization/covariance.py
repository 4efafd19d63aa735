"""The mapping between degrees of freedom, joint covariances and serial models, and their schema blocks."""

from ratefit.covariance.absorbed import JointCovariance
from ratefit.covariance.autoregression import Autocovariance
from ratefit.covariance.degrees_of_freedom import DegreesOfFreedom, MomentDf
from ratefit.covariance.per_coefficient_df import PerCoefficientDf
from ratefit.covariance.serial_model import SerialModel
from ratefit.serialization import schema
from ratefit.serialization.values import (
    decode_array,
    decode_number,
    decode_optional_array,
    encode_array,
    encode_number,
    encode_optional_array,
)


def encode_df(df: float | DegreesOfFreedom) -> schema.ConstantDf | schema.MomentDf | schema.PerCoefficientDf:
    if isinstance(df, PerCoefficientDf):
        means = encode_array(df.column_means)
        return {"kind": "per_coefficient", "values": encode_array(df.values), "column_means": means}
    assert isinstance(df, int | float | MomentDf)
    return _encode_contrast_df(df)


def decode_df(covariance: schema.DenseCovariance) -> float | DegreesOfFreedom:
    block = covariance["degrees_of_freedom"]
    if block["kind"] == "per_coefficient":
        return PerCoefficientDf(
            *map(decode_array, (block["values"], block["column_means"], covariance["matrix"]))
        )
    return _decode_contrast_df(block)


def encode_joint_covariance(joint: JointCovariance) -> schema.JointCovariance:
    return {
        "matrix": encode_array(joint.matrix),
        "degrees_of_freedom": _encode_contrast_df(joint.df),
        "overlap": None if joint.overlap is None else encode_number(joint.overlap),
    }


def decode_joint_covariance(block: schema.JointCovariance) -> JointCovariance:
    return JointCovariance(
        decode_array(block["matrix"]),
        _decode_contrast_df(block["degrees_of_freedom"]),
        None if block["overlap"] is None else decode_number(block["overlap"]),
    )


def encode_serial_model(model: SerialModel) -> schema.SerialModel:
    return {
        "correlations": encode_array(model.autocovariance.correlations),
        "own_variances": encode_array(model.autocovariance.own_variances),
        "shared_variances": encode_array(model.autocovariance.shared_variances),
        "noise_scale": encode_number(model.autocovariance.noise_scale),
        "duration": encode_number(model.autocovariance.duration),
        "step": encode_number(model.step),
        "series_columns": list(model.series_columns),
    }


def decode_serial_model(block: schema.SerialModel) -> SerialModel:
    autocovariance = Autocovariance(
        correlations=decode_array(block["correlations"]),
        own_variances=decode_array(block["own_variances"]),
        shared_variances=decode_array(block["shared_variances"]),
        noise_scale=decode_number(block["noise_scale"]),
        duration=decode_number(block["duration"]),
    )
    return SerialModel(autocovariance, decode_number(block["step"]), tuple(block["series_columns"]))


def _encode_contrast_df(df: float | MomentDf) -> schema.ConstantDf | schema.MomentDf:
    if not isinstance(df, MomentDf):
        return {"kind": "constant", "value": encode_number(df)}
    return {
        "kind": "moments",
        "working_covariance": encode_array(df.working_covariance),
        "directions": encode_array(df.directions),
        "factor": encode_array(df.factor),
        "remainder": encode_optional_array(df.remainder),
        "components": encode_array(df.components),
        "minimum": encode_number(df.minimum),
        "maximum": encode_number(df.maximum),
        "multiplier": encode_number(df.multiplier),
    }


def _decode_contrast_df(block: schema.ConstantDf | schema.MomentDf) -> float | MomentDf:
    if block["kind"] == "constant":
        return decode_number(block["value"])
    schema.check_kind(block["kind"], "moments")
    return MomentDf(
        working_covariance=decode_array(block["working_covariance"]),
        directions=decode_array(block["directions"]),
        factor=decode_array(block["factor"]),
        remainder=decode_optional_array(block["remainder"]),
        components=decode_array(block["components"]),
        minimum=decode_number(block["minimum"]),
        maximum=decode_number(block["maximum"]),
        multiplier=decode_number(block["multiplier"]),
    )
