"""Writing a figure to an image file."""

from pathlib import Path

lazy from matplotlib.figure import Figure

from ratefit.errors import RatefitError
from ratefit.writing import open_atomically

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


def write_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format that the suffix of `path` selects."""
    if (suffix := path.suffix.lower()) not in FIGURE_SUFFIXES:
        raise RatefitError(f"Cannot write {path}: the name must end in .png, .svg or .pdf.")
    with open_atomically(path) as file:
        figure.savefig(file, format=suffix[1:], dpi=150)
