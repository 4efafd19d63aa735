"""Numbers written with decimal commas or thousands separators."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import polars as pl

from ratefit.data.files.header import Row
from ratefit.data.files.options import THOUSANDS, ReadOptions
from ratefit.errors import RatefitError


class NumberFormat(NamedTuple):
    decimal: str
    thousands: str

    @property
    def pattern(self) -> str:
        point, group = f"[{self.decimal}]", f"[{self.thousands}]"
        # Groups of two are the Indian lakh and crore.
        grouped = (
            f"|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:{group}[0-9]{{2}})+{group}[0-9]{{3}}"
        )
        whole = "[0-9]+" + (grouped if self.thousands == "," else grouped.rpartition("|")[0])
        return f"^[-+]?(?:(?:(?:{whole})(?:{point}[0-9]*)?|{point}[0-9]+)(?:e[-+]?[0-9]+)?|inf(?:inity)?)$"

    def to_plain(self, values: pl.Series) -> pl.Series:
        return values.str.replace_all(self.thousands, "", literal=True).str.replace(",", ".", literal=True)


_FORMATS = [NumberFormat(decimal, group) for decimal in ".," for group in THOUSANDS if group != decimal]
_ANY_FORMAT = "|".join(form.pattern for form in _FORMATS)
_LEDGER_NEGATIVE = r"^\([0-9][0-9.,]*\)$|^[0-9]+[.,][0-9.,]+-$"  # but "85-" is an age band


def is_unambiguous_decimal(cell: str, mark: str) -> bool:
    """Whether the cell is a number in which `mark` cannot be a thousands separator."""
    return bool(re.fullmatch(rf"[-+]?(?![1-9]\d{{0,2}}[{mark}]\d{{3}}$)\d*[{mark}]\d+([eE].+)?", cell))


@dataclass
class NumberParser:
    """How one file writes its numbers, from the options and from the cells seen so far."""

    options: ReadOptions
    separator: str | None  # None in a workbook, whose number cells always come with points
    sample: Sequence[Row]
    decimal_marks: dict[str, str] = field(default_factory=dict)  # the decimal mark, by column

    @cached_property
    def formats(self) -> list[NumberFormat]:
        decimal, thousands = self.options.decimal, self.options.thousands
        return [s for s in _FORMATS if decimal in (None, s.decimal) and thousands in (None, s.thousands)]

    def detect_decimal_point(self, name: str, cells: Sequence[str]) -> bool:
        """Whether these cells of a column show that its points are decimal points."""
        if self.formats[0].decimal == "." and any(is_unambiguous_decimal(cell, ".") for cell in cells):
            self.decimal_marks[name] = "."
            return True
        return False

    def normalize_numbers(self, values: pl.Series, describe: Callable[[int], str]) -> pl.Series | None:
        """Stripped cells as a program would write them, or None unless all are numbers."""
        if not _normalize_characters(values.head(20)).str.contains(f"{_ANY_FORMAT}|{_LEDGER_NEGATIVE}").all():
            return None
        text = _normalize_characters(values)
        ledger = text.str.contains(_LEDGER_NEGATIVE)
        if 0 < ledger.sum() < len(text):
            location = describe(ledger.arg_true()[0])
            raise RatefitError(f"{location}. If it is negative, put a minus sign first.")
        if self.separator is None and _is_native(text):
            return text
        matching = [form for form in self.formats if text.str.contains(form.pattern).all()]
        if not matching:
            if text.str.contains(_ANY_FORMAT).all() and len(self.formats) == len(_FORMATS):
                is_usual = max((text.str.contains(form.pattern) for form in _FORMATS), key=pl.Series.sum)
                raise RatefitError(
                    f"{describe(is_usual.not_().arg_true()[0])}, where other cells use another decimal mark "
                    "or thousands separator. Use one format, or set decimal to keep the column as text."
                )
            return None
        marked = text.str.contains("[.,]").arg_true()
        if len(marked):
            matching = [self._choose_format(matching, text, marked[0], describe)]
            self.decimal_marks[values.name] = matching[0].decimal
        return matching[0].to_plain(text)

    def _choose_format(
        self, matching: list[NumberFormat], text: pl.Series, index: int, describe: Callable[[int], str]
    ) -> NumberFormat:
        """Return the format. The cell at `index` is the first with a point or a comma."""
        by_decimal = {form.decimal: form for form in reversed(matching)}
        mark, other = ".," if "." in text[index] else ",."
        if len(by_decimal) == 1:
            is_specified = self.options.decimal or self.options.thousands
            if self.separator == "," and "." not in by_decimal and mark == "," and not is_specified:
                raise RatefitError(
                    f"{describe(index)}, which may be a number or a list. "
                    "Set decimal=',' to read numbers, or decimal='.' to keep the column as text."
                )
            return matching[0]
        if text.name in self.decimal_marks:
            return by_decimal[self.decimal_marks[text.name]]
        # Every marked cell is like 1.234. Programs write decimals so, but not where semicolons separate.
        if mark == "." and self.separator == ",":
            decimal = not _is_grouped(text) or self._has_decimal_mark(mark)
        elif mark == "." and self.separator != ";":
            decimal = not _is_grouped(text) and not self._has_decimal_mark(other)
        else:
            is_only_mark = self._has_decimal_mark(mark) and not self._has_decimal_mark(other)
            decimal = self.separator != "," and is_only_mark
        if decimal:
            return by_decimal[mark]
        raise RatefitError(
            f"{describe(index)}, where {mark!r} may be a thousands separator or a decimal mark. "
            f"Set thousands={mark!r} or decimal={mark!r}."
        )

    def _has_decimal_mark(self, mark: str) -> bool:
        return any(is_unambiguous_decimal(cell.strip(), mark) for row in self.sample for cell in row)


def _normalize_characters(values: pl.Series) -> pl.Series:
    return values.str.normalize("NFKC").str.to_lowercase().str.replace_many(["−", "–", "’"], ["-", "-", "'"])


def _is_grouped(text: pl.Series) -> bool:
    """Whoever writes a decimal as 5.450 also writes 980.000, so a bare 980 beside it suggests thousands."""
    return text.str.contains(r"\.\d\d0$").any() and not text.str.contains(".", literal=True).all()


def _is_native(text: pl.Series) -> bool:
    """Whether these could all be a workbook's number cells, which never end in a spare zero."""
    return not text.str.contains(r"[, ']|\..*\.|\.\d*0$").any() and text.str.contains(_ANY_FORMAT).all()
