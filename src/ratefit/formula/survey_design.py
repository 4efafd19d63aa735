"""The strata and primary sampling units of a survey, counted before any row is dropped."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.columns import Factor, find_indexes
from ratefit.findings import Finding
from ratefit.formula.chunk import Chunk, combine_factors
from ratefit.formula.model_spec import ModelSpec


class SurveyDesign(NamedTuple):
    """The variance of a total with unit totals z is sum_h scale_h (sum z² - centering_h (sum z)²).

    That is the with-replacement formula, with scale = n/(n - 1) and centering = 1/n for a stratum of n
    units. Units without a usable row count in n, with z = 0. A stratum
    of one unit is centered at zero, the mean of all the scores, as R's `survey.lonely.psu = "adjust"`.
    """

    unit_counts: Array  # shape (stratum_count,), for the sorted strata that have a usable row
    df: int  # units less strata, of those that have a usable row

    @property
    def scales(self) -> Array:
        return np.asarray(self.unit_counts / np.maximum(self.unit_counts - 1, 1))

    @property
    def centering(self) -> Array:
        return np.asarray((self.unit_counts > 1) / self.unit_counts)

    def list_findings(self) -> list[Finding]:
        if not (single_count := int((self.unit_counts == 1).sum())):
            return []
        return [
            Finding(
                "single_unit_stratum",
                f"{single_count:,} of the {len(self.unit_counts):,} strata have one sampling unit, so "
                "their variance between units cannot be estimated.",
                "Such a unit is compared with the overall mean, which is conservative. "
                "Merge the stratum with a similar one.",
            )
        ]


def list_sampling_units(spec: ModelSpec, chunk: Chunk) -> list[pl.DataFrame]:
    """Tabulate `stratum`, `unit` and `row_count`. Without clusters, `unit` is empty and each row is one."""
    if not spec.is_survey:
        return []
    is_labelled = np.ones(chunk.row_count, bool)
    for name in spec.design_columns:
        is_labelled &= chunk.factors[name].codes >= 0
    if not len(indexes := np.flatnonzero(is_labelled)):
        return []
    factors = {name: chunk.factors[name].select_rows(indexes) for name in spec.design_columns}
    single = Factor(np.zeros(len(indexes), np.int16), pl.Series([""]))
    stratum = single if spec.strata is None else factors[spec.strata]
    unit = combine_factors([factors[n] for n in spec.clusterings[0].columns]) if spec.clusters else single
    units = pl.DataFrame(
        {"stratum": stratum.levels.gather(stratum.codes), "unit": unit.levels.gather(unit.codes)}
    )
    return [units.group_by("stratum", "unit").len("row_count")]


def build_survey_design(
    spec: ModelSpec, units: list[pl.DataFrame], levels: dict[str, pl.Series], row_count: int
) -> SurveyDesign:
    """`units` come from `list_sampling_units`; `levels` and `row_count` describe the usable rows."""
    count = pl.col("unit").n_unique() if spec.clusters else pl.col("row_count").cast(pl.Int64).sum()
    strata = pl.concat(units, how="vertical_relaxed").group_by("stratum").agg(count.alias("count"))
    indexes = [0] if spec.strata is None else find_indexes(levels[spec.strata].sort(), strata["stratum"])
    unit_count = len(levels[spec.clusterings[0].name]) if spec.clusters else row_count
    return SurveyDesign(strata["count"].to_numpy()[indexes].astype(float), unit_count - len(indexes))
