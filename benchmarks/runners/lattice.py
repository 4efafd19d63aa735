"""A square lattice of areas with rook contiguity, whose Laplacian has a cosine basis."""

import math

import numpy as np
from scipy.fft import idct, idctn


def list_lattice_pairs(area_count):
    indexes = np.arange(area_count).reshape(math.isqrt(area_count), -1)
    return np.vstack(
        [np.column_stack([grid[:-1].ravel(), grid[1:].ravel()]) for grid in (indexes, indexes.T)]
    )


def compute_mode_variances(area_count):
    values = 2 - 2 * np.cos(np.pi * np.arange(math.isqrt(area_count)) / math.isqrt(area_count))
    eigenvalues = values[:, None] + values
    eigenvalues[0, 0] = np.inf
    return 1 / eigenvalues


def compute_lattice_scale(area_count):
    """The geometric mean of the intrinsic CAR's variances."""
    squares = idct(np.eye(math.isqrt(area_count)), norm="ortho", axis=0) ** 2
    return np.exp(np.log(squares @ compute_mode_variances(area_count) @ squares.T).mean())


def draw_spatial_effects(area_count, random):
    sds = np.sqrt(compute_mode_variances(area_count) / compute_lattice_scale(area_count))
    return idctn(sds * random.normal(size=sds.shape), norm="ortho").ravel()
