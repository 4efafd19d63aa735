"""The saved file: a header with the format version, and the result under a checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import polars as pl

from ratefit.errors import RatefitError
from ratefit.postestimation.focus import attach_saved_limits, compute_limits_to_save
from ratefit.postestimation.overall_ratios import SCHEMA, attach_default_ratios, get_default_ratios
from ratefit.results.bayes.result import PosteriorResult
from ratefit.results.fit.result import FitResult
from ratefit.results.result import Result
from ratefit.serialization import schema
from ratefit.serialization.fit import decode_fit, encode_fit
from ratefit.serialization.migrations import migrate_version_1
from ratefit.serialization.model import decode_model, encode_data, encode_model
from ratefit.serialization.posterior import decode_posterior, encode_posterior
from ratefit.serialization.schema import FORMAT, VERSION
from ratefit.serialization.values import (
    decode_array,
    decode_findings,
    decode_number,
    encode_array,
    encode_findings,
    encode_number,
)
from ratefit.version import __version__
from ratefit.writing import open_atomically


def compute_checksum(content: Any) -> str:
    """Hash the values rather than the text, so that a reformatted file stays valid."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def encode_result(result: Result) -> schema.Result:
    assert isinstance(result, FitResult | PosteriorResult)
    content: schema.Result = {
        "level": result.level,
        "model": encode_model(result.model),
        "data": encode_data(result.model),
        "inference": encode_fit(result.model, result.options, result.contents)
        if isinstance(result, FitResult)
        else encode_posterior(result.model, result.options, result.contents),
        "findings": encode_findings(result.findings),
    }
    if (ratios := get_default_ratios(result)) is not None:
        content["overall_ratios"] = [
            {
                "variable": variable,
                "term": term,
                "comparison": comparison,
                "values": list(map(encode_number, values)),
            }
            for variable, term, comparison, *values in ratios.iter_rows()
        ]
    if (limits := compute_limits_to_save(result)) is not None:
        content["focus_limits"] = encode_array(limits)
    return content


def decode_result[F: FitResult, P: PosteriorResult](
    content: schema.Result, fit_class: type[F], posterior_class: type[P]
) -> F | P:
    model, inference = decode_model(content["model"], content["data"]), content["inference"]
    findings = decode_findings(content["findings"])
    result: F | P
    if inference["kind"] == "fit":
        result = fit_class(model, content["level"], *decode_fit(inference, model, findings))
    else:
        schema.check_kind(inference["kind"], "posterior")
        result = posterior_class(model, content["level"], *decode_posterior(inference, model, findings))
    if "overall_ratios" in content:
        rows = [
            (r["variable"], r["term"], r["comparison"], *map(decode_number, r["values"]))
            for r in content["overall_ratios"]
        ]
        attach_default_ratios(result, pl.DataFrame(rows, SCHEMA, orient="row"))
    if "focus_limits" in content and model.display.focus is not None:
        attach_saved_limits(result, model.display.focus, decode_array(content["focus_limits"]))
    return result


def save(result: Result, path: str | os.PathLike[str]) -> None:
    with open_atomically(path, result.model.input_paths, ".json") as file:
        content = encode_result(result)
        header = {
            "format": FORMAT,
            "version": VERSION,
            "written_by": __version__,
            "sha256": compute_checksum(content),
        }
        file.write(json.dumps(header | {"result": content}, allow_nan=False).encode() + b"\n")


def _read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise RatefitError(f"path must be a str or a Path, not a {type(path).__name__}.")
    name = os.fspath(path)
    try:
        document = json.loads(Path(os.path.expanduser(name)).read_bytes())  # noqa: PTH111 (accepts "~$a")
    except OSError as error:
        raise RatefitError(f"Cannot read {name}: {error.strerror}.") from None
    except ValueError, RecursionError:
        raise RatefitError(f"{name} is not a saved result, or is damaged: it is not valid JSON.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise RatefitError(f"{name} is not a result that ratefit saved.")
    return document


def load[F: FitResult, P: PosteriorResult](
    path: str | os.PathLike[str], fit_class: type[F], posterior_class: type[P]
) -> F | P:
    document, name = _read_document(path), os.fspath(path)
    version, content = document.get("version"), document.get("result", {})
    if isinstance(version, int) and version > VERSION:
        raise RatefitError(
            f"{name} was saved by a newer ratefit, in format version {version}; this one reads up to "
            f"{VERSION}. Upgrade ratefit to open it."
        )
    if version not in range(1, VERSION + 1) or document.get("sha256") != compute_checksum(content):
        raise RatefitError(f"{name} is damaged: it has changed since it was saved. Restore it, or refit.")
    try:
        result = decode_result(
            migrate_version_1(content) if version == 1 else content, fit_class, posterior_class
        )
        _ = result.coef, result.distribution  # inconsistent shapes fail here, not in a later call
    except schema.UnknownKindError as error:
        raise RatefitError(
            f"{name} was saved by a newer ratefit: this one lacks {str(error)!r}. Upgrade ratefit to open it."
        ) from None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise RatefitError(
            f"{name} is damaged: it does not follow format version {version}. Restore it, or refit."
        ) from error
    return result
