"""Diagnostic plots of the fitted distribution against the rows."""

import numpy as np
from scipy import special
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ratefit.arguments import check_choice
from ratefit.arrays import Array
from ratefit.postestimation.fitted import Fitted
from ratefit.postestimation.residuals import KINDS
from ratefit.presentation import summary
from ratefit.presentation.plots import style
from ratefit.presentation.plots.style import GREY, PALETTE
from ratefit.results.result import Result

_RESIDUAL_LABELS = {
    "quantile": "Randomised quantile",
    "pearson": "Pearson",
    "deviance": "Deviance",
    "response": "Response",
}


def residuals(result: Result, kind: str | None = None, *, ax: Axes | None = None) -> Figure:
    """Residuals against fitted values: by default quantile residuals for counts, and else Pearson's.

    Args:
        kind: "response", "pearson", "deviance" or "quantile".
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The figure.

    Raises:
        RatefitError: If the fitted rows are not attached.
    """
    fitted = result.get_fitted_values("A plot of residuals")
    kind = resolve_residual_kind(fitted, kind)
    means, values = fitted.compute_sample_means(kind), fitted.compute_sample_residuals(kind)
    figure, ax = style.prepare_axes(ax)
    style.draw_points(ax, means, values, PALETTE[0], len(means))
    style.draw_reference_line(ax, "y", 0)
    if kind != "response" and not result.model.is_linear:
        for limit in (-2, 2):
            ax.axhline(limit, color=GREY, linewidth=0.8, linestyle=":")
    ax.set(xlabel=format_fitted_label(result), ylabel=f"{_RESIDUAL_LABELS[kind]} residual")
    sample_note = style.describe_sample(len(means), fitted.observation_count)
    style.add_subtitle(ax, sample_note, "fitted values omit the latent effects" * fitted.is_marginal(kind))
    if not result.model.is_linear:
        style.configure_log_axis(ax, "x")
    return figure


def qq(result: Result, kind: str | None = None, *, ax: Axes | None = None) -> Figure:
    """Residuals against normal quantiles. Quantile residuals follow the line if the family is right.

    Args:
        kind: "response", "pearson", "deviance" or "quantile".
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The figure.

    Raises:
        RatefitError: If the fitted rows are not attached.
    """
    fitted = result.get_fitted_values("A plot of residuals")
    kind = resolve_residual_kind(fitted, kind)
    values = np.sort(fitted.compute_sample_residuals(kind))
    normal = special.ndtri((np.arange(len(values)) + 0.5) / len(values))
    scale = values.std() if kind == "response" or result.model.is_linear else 1
    figure, ax = style.prepare_axes(ax)
    style.draw_points(ax, normal, values, PALETTE[0], min(len(values), 1_000))
    ax.plot(normal[[0, -1]], scale * normal[[0, -1]], color=GREY, linewidth=1)
    ax.set(xlabel="Normal quantile", ylabel=f"{_RESIDUAL_LABELS[kind]} residual")
    sample_note = style.describe_sample(len(values), fitted.observation_count)
    style.add_subtitle(ax, sample_note, "simulated with new latent effects" * fitted.is_marginal(kind))
    return figure


def resolve_residual_kind(fitted: Fitted, kind: str | None) -> str:
    if kind is not None:
        return check_choice("kind", kind, KINDS)
    return "quantile" if fitted.has_counts and not fitted.model.totals.is_risk else "pearson"


def format_fitted_label(result: Result) -> str:
    if result.model.is_linear:
        return style.escape_text(
            f"Fitted {summary.get_measure_name(result)} {summary.format_rate_unit(result)}"
        )
    return style.escape_text(f"Fitted {result.model.spec.formula.response.typed}")


def rootogram(result: Result, *, ax: Axes | None = None) -> Figure:
    """Observed frequencies of each count, hung from the expected ones on a square-root scale.

    A bar that ends below the axis is a count that occurs more often than the model expects.

    Args:
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The figure.

    Raises:
        RatefitError: If the fitted rows are not attached.
    """
    starts, width, observed, expected, _ = result.get_fitted_values("A rootogram").compute_frequencies()
    figure, ax = style.prepare_axes(ax)
    draw_rootogram(ax, result, starts + (width - 1) / 2, width, observed, expected)
    ax.locator_params("x", integer=True)
    style.add_subtitle(
        ax, f"bars of {width:,} counts" * (width > 1), f"the last bar is {starts[-1]:,.0f} or more"
    )
    return figure


def draw_rootogram(ax: Axes, result: Result, x: Array, width: int, observed: Array, expected: Array) -> None:
    top, length = np.sqrt(expected), np.sqrt(observed)
    bars = ax.bar(x, length, 0.85 * width, top - length, color=PALETTE[5])
    (line,) = ax.plot(x, top, "o-", color=PALETTE[1], markersize=4)
    ax.use_sticky_edges = False
    style.draw_reference_line(ax, "y", 0)
    ax.set_xlabel(style.truncate_label(result.model.spec.formula.response.typed))
    ax.set_ylabel("Square root of the number of rows")
    style.add_legend(ax, [(bars, "Observed"), (line, "Expected")])


def variance(result: Result, *, ax: Axes | None = None) -> Figure:
    """The variance against the mean in groups of rows with similar fitted values, beside the family's.

    Args:
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The figure.

    Raises:
        RatefitError: If the fitted rows are not attached.
    """
    mean, observed_variance, implied, dispersion = result.get_fitted_values(
        "A plot of the variance"
    ).compute_variance_profile()
    figure, ax = style.prepare_axes(ax)
    entries = [(ax.plot(mean, observed_variance, "o", color=PALETTE[0], zorder=3)[0], "Observed")]
    if result.model.is_linear:
        lines = {"Constant": np.full(len(mean), observed_variance.mean())}
    else:
        lines = {"Poisson": mean, result.model.family_type.label.capitalize(): implied}
        if result.model.family_type.is_equidispersed and dispersion > 1.15:
            lines[f"{dispersion:,.1f} × Poisson"] = dispersion * mean
    for series_index, (name, values) in enumerate(lines.items()):
        marker = "_" if len(mean) == 1 else ""
        line = ax.plot(
            mean,
            values,
            style.LINE_STYLES[series_index],
            color=(GREY, PALETTE[1])[series_index],
            marker=marker,
            markersize=30,
        )
        entries.append((line[0], name))
    ax.set(xlabel=format_fitted_label(result), ylabel="Variance about the fitted value")
    style.add_legend(ax, entries)
    if result.model.is_linear:
        ax.set_ylim(bottom=0)
    else:
        style.configure_log_axis(ax, "x")
        style.configure_log_axis(ax, "y")
    return figure
