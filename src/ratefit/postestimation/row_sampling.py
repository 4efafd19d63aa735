"""Deterministic random samples of partitioned rows, for plots that show one mark for each row."""

import numpy as np

from ratefit.arrays import Array
from ratefit.data.columns import Origin

SHOWN_ROWS = 5_000


def choose_rows(size: int, origin: Origin | None, total: int, copies: Array | None = None) -> Array:
    """Return the indexes, among a partition's `size` rows, of a sample of about `SHOWN_ROWS` from `total`.

    With frequency weights `copies`, `total` is their sum over all partitions, and an index can repeat.
    """
    location = [] if origin is None else [origin.first_row, *origin.location.encode(errors="replace")]
    uniforms, fraction = np.random.default_rng([size, *location]).random(size), min(SHOWN_ROWS / total, 1)
    if copies is None:
        return np.flatnonzero(uniforms < fraction)
    return np.repeat(np.arange(size), np.ceil(copies * fraction - uniforms).astype(np.intp))


def compute_bin_edges(values: Array, bins: int) -> Array:
    """Return inner edges that divide `values` into at most `bins` groups, without splitting a tie."""
    edges = np.unique(np.quantile(values, np.arange(1, bins) / bins, method="higher"))
    return np.asarray(edges[edges > values.min()])
