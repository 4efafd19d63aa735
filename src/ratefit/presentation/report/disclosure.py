"""What a report may disclose: by default, neither a row's values nor an identifier."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.data.labels import format_label
from ratefit.errors import RatefitError, format_count, format_list
from ratefit.findings import Finding
from ratefit.postestimation.blocks import Block
from ratefit.postestimation.paper import Paper
from ratefit.presentation.binning import MIN_BIN_SIZE, count_level_rows
from ratefit.presentation.report.identifiers import find_identifier_columns
from ratefit.results.model import Model

OPT_IN = "include_rows=True"

# Messages that hold only counts, statistics, and names of columns or coefficients. The message of a code
# that is neither here nor in `_redact_message` is withheld, so that a new finding cannot leak by default.
_AGGREGATE_CODES = frozenset(
    """
    alpha_infinite no_inflation part_boundary unidentified_part weak_part
    alpha_zero approximate binary_outcome bootstrap_failures collinear degenerate_errors
    divergences dropped_empty_groups dropped_no_exposure dropped_no_weight dropped_totals
    empty_level excess_zeros
    exposure_twice few_clusters few_residuals id_as_factor leverage_one many_effects no_correlation no_events
    not_converged not_counts overdispersion poor_approximation prior_conflict prior_driven prior_origin
    separation
    poisson_default serial_correlation several_peaks single_cluster_effect single_unit_stratum
    sparse_groups wide_intervals
    small_basis
    absorbed_numeric zero_variance singular_covariance
    dispersion_default unequal_dispersion
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class DisclosurePolicy:
    model: Model
    include_rows: bool

    @cached_property
    def hidden_columns(self) -> frozenset[str]:
        """Columns whose values must not appear."""
        return frozenset() if self.include_rows else find_identifier_columns(self.model)

    @cached_property
    def _hidden_factors(self) -> dict[int, pl.Series]:
        """The levels of each factor that reads a hidden column, by index into the formula's variables."""
        pairs = zip(self.model.spec.formula.variables, self.model.design_spec.transforms, strict=True)
        return {
            index: transform.levels
            for index, (variable, transform) in enumerate(pairs)
            if transform.levels is not None and self.hidden_columns.intersection(variable.columns)
        }

    @cached_property
    def hidden_coefficients(self) -> frozenset[str]:
        design_spec = self.model.design_spec
        terms = [
            t for t in design_spec.terms if any(part.variable in self._hidden_factors for part in t.parts)
        ]
        sds = [name for curve in self.model.curves if curve.term in terms for name in curve.sd_names]
        return frozenset([*(design_spec.names[index] for term in terms for index in term.columns), *sds])

    @cached_property
    def _replacements(self) -> dict[str, str]:
        replacements: dict[str, str] = {}
        for index, levels in self._hidden_factors.items():
            variable = self.model.spec.formula.variables[index]
            replacements |= {
                f"{variable.name}[{format_label(level)}]": f"{variable.name}[…]" for level in levels
            }
            if variable.reference is not None:
                redacted = f"{variable.function}({variable.argument.typed}, …)"
                replacements |= dict.fromkeys((variable.typed, " ".join(variable.typed.split())), redacted)
        return replacements

    def redact_text(self, text: str) -> str:
        """Replace hidden levels in coefficient names and in `factor(x, ref=)`."""
        for original, redacted in self._replacements.items():
            text = text.replace(original, redacted)
        return text

    def redact_finding(self, finding: Finding) -> Finding:
        if self.include_rows:
            return finding
        return replace(finding, message=self.redact_text(_redact_message(finding)))

    def describe_error(self, error: RatefitError) -> str:
        """An error message may quote rows and labels."""
        return str(error) if self.include_rows else f"It could not be computed; {OPT_IN} gives the cause."

    def filter_coefficients(self, table: pl.DataFrame) -> pl.DataFrame:
        return table.filter(~pl.col("term").is_in(list(self.hidden_coefficients)))

    def list_notes(self) -> list[str]:
        if not self.hidden_coefficients:
            return []
        names = format_list([self.model.spec.formula.variables[index].name for index in self._hidden_factors])
        return [
            f"Not shown: {format_count(len(self.hidden_coefficients), 'coefficient')} of {names}, "
            f"whose levels may be identifiers. {OPT_IN} shows them."
        ]

    def suppress_small_cells(self, paper: Paper, blocks: list[Block]) -> tuple[Paper, list[str]]:
        """Blank the counts and crude ratios of small levels. Return the table and its extra notes."""
        is_suppressed = pl.Series([False] * paper.table.height)
        for block in blocks:
            if block.kind == "levels" and not self.include_rows:
                is_in_block = paper.table["variable"] == block.name
                events = dict(paper.table.filter(is_in_block).select("level", "events").rows())
                row_counts = count_level_rows(self.model, block.variables[0])
                indexes = _find_small_cells(row_counts, np.array([events[label] for label in block.labels]))
                is_suppressed |= is_in_block & paper.table["level"].is_in([block.labels[i] for i in indexes])
        if not is_suppressed.any():
            return paper, []
        table = paper.table.with_columns(
            pl.when(~is_suppressed).then(pl.col("^(events|exposure|rate|crude.*)$")).name.keep()
        )
        note = f"Blank counts would disclose a level with few rows. {OPT_IN} shows them."
        return paper._replace(table=table), [note]


def _find_small_cells(row_counts: Array, events: Array) -> list[int]:
    """Return levels with one row, or with few rows and few events, plus enough to prevent differencing."""
    is_small = (row_counts == 1) | ((row_counts > 0) & (row_counts < MIN_BIN_SIZE) & (events < MIN_BIN_SIZE))
    if is_small.any():
        for index in np.argsort(row_counts):
            if row_counts[is_small].sum() < MIN_BIN_SIZE:
                is_small[index] = True
    return list(map(int, np.flatnonzero(is_small)))


def _redact_message(finding: Finding) -> str:
    """Rebuild a message from its counts. A loaded result has only the text, which may be release 0.1's."""
    message = finding.message
    match finding.code:
        case code if code in _AGGREGATE_CODES:
            return message
        case "dropped_missing":
            if re.search(r" [1-4] rows? ", message):  # the events of a few rows are those rows' values
                return re.sub(r"(?:, losing| with) \S+ events?", "", message)
            return message
        case "vanished_level" if match := re.match(r"No rows remain for [\d,]+ levels? of [^:]*", message):
            return match[0].removesuffix(".") + "."
        case "offset_not_logged" if match := re.fullmatch(
            r"(.* its values) \([^()]*\)( could be [^()]*)", message
        ):
            return match[1] + match[2]
        case "influential_row" if match := re.search(
            r" (would move .*? standard errors\.)(.*)", message, re.S
        ):
            unlisted = re.search(r" and ([\d,]+) more\.$", match[2])
            count = (
                1
                + len(re.findall(r"\brow \d", match[2]))
                + (int(unlisted[1].replace(",", "")) if unlisted else 0)
            )
            action = "Leaving it out" if count == 1 else "Leaving out the most influential"
            return f"The fit has {format_count(count, 'influential row')}. {action} {match[1]}"
    return f"The check {finding.code} has a finding whose details may identify rows; {OPT_IN} shows them."
