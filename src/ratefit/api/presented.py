"""Display, plotting and export methods shared by `Fit` and `Posterior`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, overload

import polars as pl

from ratefit.api.aggregates import Aggregates
from ratefit.api.comparisons import Comparisons
from ratefit.api.part_methods import PartMethods
from ratefit.errors import RatefitError
from ratefit.lazy import replace_fields
from ratefit.postestimation.baseline import compute_baseline_rate
from ratefit.presentation import summary
from ratefit.results.display import build_display_options
lazy from ratefit.postestimation.paper import build_paper_table
lazy from ratefit.presentation.level_labels import Labels
lazy from ratefit.presentation.paper import format_paper_table, render_paper_table
lazy from ratefit.presentation.plots.accessor import Plots
lazy from ratefit.presentation.report.page import write_report
lazy from ratefit.presentation.table_files import find_table_format, write_table
lazy from ratefit.serialization.document import save

type Increments = Mapping[str, float] | None
type Values = Mapping[str, Sequence[Any]] | None
type Setting = Mapping[str, Any] | None
type Terms = str | Sequence[str] | None


# The interface between layers of the package, which may change in any release.
_INTERNAL_ATTRIBUTES = frozenset(
    {"model", "options", "contents", "distribution", "get_fitted_values", "compute_count_variance"}
    | {
        "test_restrictions",
        "test_quantities",
        "compute_row_variances",
        "test_curve_restrictions",
        "curve_estimates",
    }
)


class Presented(Aggregates, PartMethods, Comparisons):
    def __dir__(self) -> list[str]:
        """List only the documented attributes as public, for completion in editors and notebooks."""
        return [name for name in super().__dir__() if name not in _INTERNAL_ATTRIBUTES]

    def __repr__(self) -> str:
        return summary.render_text(summary.summarize_result(self))

    def _repr_html_(self) -> str:
        return summary.render_html(summary.summarize_result(self))

    def rate_ratios(
        self, per: Increments = None, *, interval: str = "wald", baseline: bool = False
    ) -> pl.DataFrame:
        """The exponentiated coefficients.

        Args:
            per: Increments: {"bmi": 5} gives that term's ratio for 5 units.
            interval: For a `Fit`, "profile" gives profile-likelihood limits, and "exact" the conditional
                limits of one factor's levels against the reference. Both exist without events too.
            baseline: Whether to start with the rate at the numeric columns' means and the reference levels,
                in the result's own unit `per`, or else per unit of exposure.

        Returns:
            `term, estimate, lower, upper`.

        Raises:
            RatefitError: If the model is linear, or a ratio in `per` depends on where the step is taken.
        """
        if baseline and str(interval).lower() != "wald":
            raise RatefitError('baseline=True needs interval="wald", since the baseline has no other limits.')
        ratios = super().rate_ratios(per, interval=interval)
        if not baseline:
            return ratios
        unit = self.model.display.per or 1
        label = pl.lit(f"Baseline {summary.get_measure_name(self)} {summary.format_rate_unit(self, unit)}")
        return pl.concat(
            [compute_baseline_rate(self, unit).select(label.alias("term"), pl.all()), ratios], how="diagonal"
        )

    def with_display(self, *, focus: str | None = None, per: float | None = None) -> Self:
        """The same result with another `focus` or `per`, without a refit.

        Args:
            focus: The predictor that leads the summary and the report. It stays if omitted.
            per: The unit of exposure for their rates. It stays if omitted.

        Returns:
            A result of the same type.

        Raises:
            RatefitError: If `focus` is not a predictor, or `per` is not positive.
        """
        current = self.model.display
        display = build_display_options(
            self.model.spec, current.focus if focus is None else focus, current.per if per is None else per
        )
        result = object.__new__(type(self))  # copying the attributes keeps the cached estimate
        vars(result).update(vars(self), model=replace_fields(self.model, display=display))
        return result

    @property
    def plot(self) -> Plots:
        """The plots of this result, such as `plot.forest()`."""
        return Plots(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result as JSON, without any rows of the data, for `ratefit.load`.

        Args:
            path: The output file. It is replaced atomically.

        Raises:
            RatefitError: If `path` is the fitted file, or an existing file of another format.
        """
        save(self, path)

    def report(
        self, path: str | os.PathLike[str], title: str | None = None, *, include_rows: bool = False
    ) -> None:
        """Write one self-contained HTML page: the answer, findings, tables, figures and methods.

        Args:
            path: The output file. It is replaced atomically.
            title: The page's title.
            include_rows: Whether to show rows' values and group or cluster ids.

        Raises:
            RatefitError: If `path` is the fitted file, or an existing file of another format.
        """
        write_report(self, path, title, include_rows)

    @overload
    def paper_table(
        self,
        per: float | None = ...,
        *,
        increments: Increments = ...,
        values: Values = ...,
        at: Setting = ...,
        terms: Terms = ...,
        crude: bool = ...,
        format: None = ...,
    ) -> pl.DataFrame: ...
    @overload
    def paper_table(
        self,
        per: float | None = ...,
        *,
        increments: Increments = ...,
        values: Values = ...,
        at: Setting = ...,
        terms: Terms = ...,
        crude: bool = ...,
        format: str,
        labels: Labels = ...,
    ) -> str: ...
    def paper_table(
        self,
        per: float | None = None,
        *,
        increments: Increments = None,
        values: Values = None,
        at: Setting = None,
        terms: Terms = None,
        crude: bool = True,
        format: str | None = None,
        labels: Labels = None,
    ) -> pl.DataFrame | str:
        """Each level's events, exposure and rate, with crude and adjusted ratios and their intervals.

        Where no single ratio holds, as in a spline or an interaction, none is given and `note` says why.

        Args:
            per: The unit of exposure for the rates, and for a linear model's differences. By default
                the result's own `per`, or 1.
            increments: The step for a numeric term, as in {"bmi": 5}.
            values: The points at which to compare a curve, the reference first, as in {"age": [40, 60, 80]}.
            at: Values for the other columns of an interaction, as in {"sex": "F"}. The totals and crude
                ratios of the variables that they modify are then that subgroup's.
            terms: The variables to include, in order. By default all of them.
            crude: Whether to refit with each variable alone, on the same rows.
            format: "text", "markdown", "latex", "html" or "csv", for a table laid out as in a journal.
            labels: With `format`: other names, as in {"smoke": "Smoker", "smoke[1]": "Yes"}.

        Returns:
            A DataFrame of unrounded numbers, or with `format` a string.

        Raises:
            RatefitError: If an option names no variable of its kind, or a loaded result has no rows attached.
        """
        if labels is not None and format is None:
            raise RatefitError('labels= applies to a formatted table. Give format=, such as "text".')
        paper = build_paper_table(self, per, increments, values, at, terms, crude)
        return paper.table if format is None else render_paper_table(self, paper, format, labels)

    def write_paper_table(
        self,
        path: str | os.PathLike[str],
        per: float | None = None,
        *,
        increments: Increments = None,
        values: Values = None,
        at: Setting = None,
        terms: Terms = None,
        crude: bool = True,
        labels: Labels = None,
        title: str | None = None,
    ) -> None:
        """Write the formatted `paper_table`, whose arguments it shares, with its footnotes.

        Args:
            path: A .docx, .xlsx, .csv, .tex, .md, .html, .json or .txt file. It is replaced atomically.
            per: As for `paper_table`.
            increments: As for `paper_table`.
            values: As for `paper_table`.
            at: As for `paper_table`.
            terms: As for `paper_table`.
            crude: As for `paper_table`.
            labels: As for `paper_table`.
            title: A caption above the table.

        Raises:
            RatefitError: As `paper_table` does; or if the extension is unknown, or `path` is the fitted file.
        """
        find_table_format(path)  # before the crude models are fitted
        paper = build_paper_table(self, per, increments, values, at, terms, crude)
        table = format_paper_table(self, paper, labels=labels)._replace(title=title)
        write_table(table, path, self.model.input_paths)
