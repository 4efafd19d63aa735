"""Read options, and the matching of requested columns to a header."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ratefit.errors import RatefitError, format_list, make_unknown_column_error

THOUSANDS = (",", ".", " ", "'")


@dataclass(frozen=True)
class ReadOptions:
    columns: Sequence[str]
    optional: Sequence[str] = ()
    codes: Collection[str] = ()
    sheet: str | int | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    labels: Collection[str] | None = None  # the columns used as factors; None if their use is unknown
    # Columns that stay text whatever their cells look like. A column is added once a batch has text in it.
    text: set[str] = field(default_factory=set)
    is_raw: bool = False  # read every column unconverted, named by index; `columns` only locate the header

    def __post_init__(self) -> None:
        if isinstance(self.columns, str) or isinstance(self.optional, str):
            raise RatefitError("columns and optional must be lists of names, not single strings.")
        if self.decimal not in (None, ".", ","):
            raise RatefitError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.thousands not in (None, *THOUSANDS):
            raise RatefitError(f"thousands must be one of {THOUSANDS}, not {self.thousands!r}.")
        if self.decimal and self.decimal == self.thousands:
            raise RatefitError(f"decimal and thousands cannot both be {self.decimal!r}.")
        try:
            "a".encode(self.encoding or "ascii")
        except LookupError:
            raise RatefitError(f"There is no encoding {self.encoding!r}. An example is 'cp1250'.") from None

    @property
    def headings(self) -> Sequence[str]:
        """The names by which to recognise the header row."""
        return self.columns or self.optional

    def locate_columns(self, header: Sequence[str]) -> dict[str, int]:
        """The position in the header of each column to read, by the name that it is to have."""
        if self.is_raw:
            return {str(index): index for index in range(len(header))}
        names = [normalize_name(name) for name in header]
        keys = [fold_name(name) for name in names]
        required = self.columns or [name for name in names if name]
        indexes = {}
        for name in (*required, *self.optional) if self.columns else required:
            spellings = [(name, header), (normalize_name(name), names), (fold_name(name), keys)]
            attempts = ([i for i, other in enumerate(others) if other == key] for key, others in spellings)
            matches = next(filter(None, attempts), [])
            if len(matches) > 1:
                listed = format_list([f"{names[index]!r} (column {index + 1})" for index in matches])
                raise RatefitError(f"More than one column is named {name!r}: {listed}. Rename all but one.")
            if matches:
                indexes[name] = matches[0]
            elif name in required:
                raise make_unknown_column_error(name, filter(None, names))
        return indexes


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.replace("\ufeff", "").split()))


def fold_name(name: str) -> str:
    return normalize_name(name).casefold()
