"""A posterior in ArviZ's terms."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError

_DIMENSIONS = ("chain", "draw")


def _to_variable_name(name: str, taken: Collection[str]) -> str:
    """A dimension would replace a variable of its name, and a DataTree takes a slash for a path."""
    exported = name.replace("/", "÷")
    while exported in _DIMENSIONS or (exported != name and exported in taken):
        exported += "_"
    return exported


def to_arviz(groups: Mapping[str, Mapping[str, Array]]) -> Any:
    """Build an ArviZ DataTree from `groups`, each a mapping from variable name to draws."""
    try:
        import arviz
    except ImportError:
        raise RatefitError("to_arviz() needs ArviZ. Install it with: pip install arviz") from None
    taken = {name for variables in groups.values() for name in variables}
    named = {
        group: {_to_variable_name(name, taken): np.array(values) for name, values in variables.items()}
        for group, variables in groups.items()
        if variables
    }
    dims = {name: ["row" + "_" * (name == "row")] for name in named.get("observed_data", {})}
    return arviz.from_dict(named, dims=dims, save_warmup=True)
