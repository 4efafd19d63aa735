"""Findings that come with a plain table, which has nowhere to keep them."""

import warnings
from collections.abc import Iterable

import polars as pl

from ratefit.errors import RatefitWarning
from ratefit.findings import Finding


def warn_findings(table: pl.DataFrame, findings: Iterable[Finding]) -> pl.DataFrame:
    """The table, after a warning for each finding that points at the caller of the public function."""
    for finding in findings:
        warnings.warn(RatefitWarning(finding), stacklevel=3)
    return table
