"""The sums over rows from which the default errors and their degrees of freedom are built."""

from typing import NamedTuple

from ratefit.arrays import Array
from ratefit.linalg.design import Design


class InfluentialRows(NamedTuple):
    design: Design
    variances: Array  # of one observation's score, under the family
    multiplicities: Array  # the factor on each row's term of 1/df


class RowSums(NamedTuple):
    meat: Array
    expected_meat: Array | None  # under the family, where that differs from the inverse of the bread
    unit_leverage_count: int
    influential: list[InfluentialRows]
