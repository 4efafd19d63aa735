"""Encode screened columns as partitions, by a `DesignSpec`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.partitions import Partitions
from ratefit.families import PARTS
from ratefit.formula.chunk import Chunk, is_finite, is_too_large
from ratefit.formula.design_spec import DesignSpec, map_codes
from ratefit.formula.model_frame import ModelFrame
from ratefit.linalg.design import Design
from ratefit.linalg.effects import CodedBlock, GroupCodes, SlopeCodes
from ratefit.memory import allocate_array, copy_array, detach_array
from ratefit.model.design_layout import DesignLayout
from ratefit.model.partition import EncodedPartition
lazy from ratefit.model.part_columns import PartColumns

_CENTRE_ROWS = 32


@dataclass(frozen=True, eq=False)
class Encoder:
    """Numeric columns are shifted by `centre`, which keeps the digits of years and timestamps."""

    design_spec: DesignSpec
    layout: DesignLayout
    centre: Array

    def build_design(self, chunk: Chunk) -> Design:
        with np.errstate(over="ignore", invalid="ignore"):
            design = self.layout.build_design(
                self.design_spec.evaluate_variables(chunk), chunk.row_count, self.centre
            )
        if self._multiplies:
            for columns in (
                design.dense,
                *(s.values[None] for s in design.categorical_blocks if s.values is not None),
            ):
                if not is_finite(columns.ravel()):
                    problem = "A product, power or spline of columns is too large to compute with"
                    chunk.reject_rows(np.any(is_too_large(columns), axis=0), problem, "Rescale the columns.")
        return design

    @cached_property
    def _multiplies(self) -> bool:
        formula = self.design_spec.spec.formula
        has_powers = any(variable.function in ("poly", "bs", "ns") for variable in formula.variables)
        terms = [*formula.terms, *(term for part in formula.parts for term in part.terms)]
        return has_powers or any(len(term) > 1 for term in terms)

    def encode_slopes(self, chunk: Chunk) -> dict[int, tuple[Array | None, ...]]:
        """Evaluate the values in Z of each latent term that has more than one indicator for a level."""
        design_spec = self.design_spec
        pairs = enumerate(zip(design_spec.spec.formula.random, design_spec.latent_terms, strict=True))
        return {
            k: tuple(design_spec.evaluate_slopes(grouping, chunk))
            if grouping.slopes
            else (None,) * term.width
            for k, (grouping, term) in pairs
            if grouping.slopes or term.width > 1 or grouping.predictor
        }

    def encode_groups(self, chunk: Chunk) -> tuple[CodedBlock, ...]:
        design_spec, slopes, blocks = self.design_spec, self.encode_slopes(chunk), list[CodedBlock]()
        for k, grouping in enumerate(design_spec.spec.formula.groupings):
            codes, group_count = _encode_levels(chunk, grouping.name, design_spec.groups[k])
            count = design_spec.effect_counts[k]
            blocks.append(
                SlopeCodes(codes, group_count, slopes[k], count, grouping.predictor)
                if k in slopes
                else GroupCodes(codes, count)
            )
        return tuple(blocks)

    def compute_rate_offset(self, chunk: Chunk) -> Array | float:
        return sum((chunk.evaluate_node(node) for node in self.design_spec.spec.rate_offsets), 0.0)

    def encode_parts(self, chunk: Chunk, log_exposure: Array | float) -> PartColumns | None:
        spec = self.design_spec.spec
        if not spec.is_compound:
            return None
        offsets = np.zeros((len(spec.formula.parts), chunk.row_count))
        for offset, part in zip(offsets, spec.formula.parts, strict=True):
            offset += sum(
                map(chunk.evaluate_node, part.offsets), log_exposure * PARTS[part.name].has_exposure
            )
        return PartColumns(
            self.design_spec.predictor_bounds, offsets, tuple(g.predictor for g in spec.formula.random)
        )

    def encode_rows(self, chunk: Chunk, clusters: dict[str, pl.Series], of_rates: bool) -> EncodedPartition:
        """The arrays are copies, so later changes to the user's own cannot reach a result."""
        spec = self.design_spec.spec
        y, exposure = chunk.evaluate_node(spec.formula.response), chunk.compute_exposure(spec)
        y, offset = detach_array(y), allocate_array(chunk.row_count)
        if exposure is None or of_rates:
            y, offset[:] = y if exposure is None else y / exposure, 0
        else:
            np.log(exposure, out=offset)
        parts = self.encode_parts(chunk, offset)
        if spec.rate_offsets:
            offset += self.compute_rate_offset(chunk)
            problem = "The offset is too large to be a logarithm"
            chunk.reject_rows(
                np.abs(offset) > 650, problem, "Write offset(log(...)), or leave it to exposure=."
            )
        weights = None if spec.weights is None else detach_array(chunk.numbers[spec.weights])
        coded = tuple(_encode_levels(chunk, name, levels) for name, levels in clusters.items())
        return EncodedPartition(
            y,
            self.build_design(chunk),
            offset,
            offset,
            weights,
            self.encode_groups(chunk),
            coded,
            chunk.origin,
            spec.weight_type,
            chunk.stated_variance,
            parts=parts,
        )


def _encode_levels(chunk: Chunk, name: str, levels: pl.Series) -> GroupCodes:
    return GroupCodes(copy_array(map_codes(chunk.factors[name], levels, name), np.intp), len(levels))


def encode_frame(
    frame: ModelFrame, design_spec: DesignSpec, of_rates: bool = False
) -> tuple[Encoder, Partitions[EncodedPartition]]:
    layout = DesignLayout(design_spec, frame.summary.row_count)
    centre = np.zeros(layout.column_count)

    def compute_medians(chunk: Chunk) -> Array | None:
        if not chunk.row_count:
            return None
        few = chunk.select_rows(np.arange(0, chunk.row_count, chunk.row_count // _CENTRE_ROWS + 1))
        design = Encoder(design_spec, layout, np.zeros(layout.column_count)).build_design(few)
        return np.sort(design.dense[np.searchsorted(design.dense_indexes, layout.numeric)])[
            :, few.row_count // 2
        ]

    if design_spec.spec.formula.intercept and layout.numeric:
        centre[layout.numeric] = frame.chunks.find_first(compute_medians)
    encoder = Encoder(design_spec, layout, centre)
    return encoder, encode_partitions(frame, encoder, of_rates)


def encode_partitions(frame: ModelFrame, encoder: Encoder, of_rates: bool) -> Partitions[EncodedPartition]:
    clusters = {c.name: frame.levels[c.name].sort() for c in frame.spec.clusterings}
    return frame.chunks.map_partitions(
        lambda chunk: encoder.encode_rows(chunk, clusters, of_rates)
    ).persist_results()
