"""The one exception that ratefit raises on purpose, and the phrases its messages share."""

import difflib
from collections.abc import Iterable, Sequence

MAX_LISTED_ITEMS = 5


class RatefitError(ValueError):
    """A refusal. The message names the cause and, where there is one, the remedy."""


class RatefitWarning(UserWarning):
    """A result that is returned because it was asked for, but should not be relied on."""


def format_list(items: Sequence[object], total: int | None = None) -> str:
    """The first few items, and how many more there are."""
    more = (len(items) if total is None else total) - min(len(items), MAX_LISTED_ITEMS)
    return ", ".join(str(item) for item in items[:MAX_LISTED_ITEMS]) + (f" and {more:,} more" if more else "")


def format_rows(indexes: Sequence[int]) -> str:
    """Zero-based row indexes as users count them: the first data row is row 1."""
    shown = format_list([int(index) + 1 for index in indexes[:MAX_LISTED_ITEMS]], len(indexes))
    return f"row {shown}" if len(indexes) == 1 else f"rows {shown}"


def format_count(count: float, noun: str) -> str:
    number = f"{count:,.0f}" if count == round(count) else f"{count:,.6g}"
    return f"{number} {noun}" + ("" if count == 1 else "s")


def suggest_name(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    by_folded = {str(candidate).casefold(): candidate for candidate in known}
    if nearest := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"The choices are {format_list([repr(c) for c in by_folded.values()])}." if by_folded else ""


def make_unknown_column_error(name: str, known: Iterable[str]) -> RatefitError:
    return RatefitError(f"There is no column {name!r} in the data. {suggest_name(name, known)}".strip())
