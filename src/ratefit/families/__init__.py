"""The registry of families. A new family is one module here and one entry in `FAMILIES`."""

from ratefit.families.base import CountFamily, Family, RowDistribution
from ratefit.families.composition import PARTS, compose_family
from ratefit.families.linear import Linear
from ratefit.families.linear_variance import LinearNegativeBinomial
from ratefit.families.negative_binomial import NegativeBinomial
from ratefit.families.poisson import Poisson

__all__ = ["FAMILIES", "PARTS", "CountFamily", "Family", "RowDistribution", "compose_family"]

FAMILIES: dict[str, type[Family]] = {
    family.name: family for family in (Poisson, NegativeBinomial, LinearNegativeBinomial, Linear)
}
