"""BYM2 in PyMC, in the non-centred form of Morris et al. (2019), for nutpie to sample."""

import numpy as np
import pymc as pm
from lattice import compute_lattice_scale, list_lattice_pairs


def build_spatial_model(data):
    count, (left, right) = len(data), list_lattice_pairs(len(data)).T
    with pm.Model() as model:
        intercept, slope = pm.Normal("Intercept", 0, 5), pm.Normal("x0", 0, 2.5)
        sd, fraction = pm.Exponential("area_sigma", 1), pm.Beta("spatial_fraction", 1, 1)
        noise, spatial = pm.Normal("v", shape=count), pm.ZeroSumNormal("u", sigma=1e3, shape=count)
        pm.Potential("icar", -0.5 * ((spatial[left] - spatial[right]) ** 2).sum())
        effects = (1 - fraction) ** 0.5 * noise + (fraction / compute_lattice_scale(count)) ** 0.5 * spatial
        eta = intercept + slope * data["x0"].to_numpy() + sd * effects[data["area"].to_numpy()]
        pm.Poisson("y", data["t"].to_numpy() * np.exp(eta), observed=data["y"].to_numpy())
    return model
