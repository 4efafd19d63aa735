"""Finding the header among the first rows of a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ratefit.data.files.options import ReadOptions, fold_name, normalize_name
from ratefit.errors import RatefitError

type Row = Sequence[str]

HEAD_ROWS = 250

_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class Layout:
    header: Row
    indexes: dict[str, int]  # of the columns to return
    sample: list[Row]  # the first rows under the header
    width: int  # cells in a data row, which may differ from the header by trailing separators


def build_layout(head: Sequence[Row], index: int, options: ReadOptions) -> Layout:
    """The layout of a table whose header is `head[index]`."""
    header = head[index]
    named = measure_extent(header)
    sample = [row for row in head[index + 1 :] if len(row) >= named and any(row)]
    width = len(sample[0]) if sample and measure_extent(sample[0]) <= len(header) else len(header)
    indexes = options.locate_columns(header)
    if not options.columns and not options.is_raw:
        if all(is_number(cell) for cell in list_filled(header)):
            raise RatefitError("The first row holds numbers, not column names. Add a header row.")
        for i, name in enumerate(header):
            if not normalize_name(name) and any(list_filled(row[i : i + 1]) for row in sample):
                indexes.setdefault(f"column_{i + 1}", i)
        indexes = dict(sorted(indexes.items(), key=lambda item: item[1]))
    return Layout(header, indexes, sample, width)


def find_header(head: Sequence[Row], columns: Sequence[str]) -> tuple[int, int]:
    """The index of the header row, and how many of `columns` it lacks."""
    requested = {fold_name(name) for name in columns}
    likeliest = _find_first_full_row(head)

    def count_missing(index: int) -> int:
        return len(requested.difference(map(fold_name, head[index])))

    if not count_missing(likeliest):
        return likeliest, 0
    # A title may repeat a column's name, so among equals the fullest row wins.
    best = min(range(len(head)), key=lambda i: (count_missing(i), i != likeliest, -len(list_filled(head[i]))))
    if len(requested) > 1 and len(requested) - count_missing(best) == 1:  # one name alone may be a mere label
        best = likeliest
    return best, count_missing(best)


def list_filled(row: Row) -> list[str]:
    return [cell for cell in row if cell.strip()]


def measure_extent(row: Row) -> int:
    """Return the number of cells up to the last that is not blank."""
    size = len(row)
    while size and not row[size - 1].strip():
        size -= 1
    return size


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _find_first_full_row(head: Sequence[Row]) -> int:
    extents = [measure_extent(row) for row in head]
    extent_counts = Counter(filter(None, extents))
    if not extent_counts:
        raise RatefitError("The file is empty.")
    # Weighing by width keeps a few lines of titles from outvoting a short table.
    usual = max(extent_counts, key=lambda size: (extent_counts[size] * size, size))
    rows = [index for index, size in enumerate(extents) if size]

    def is_followed_by_numbers(index: int) -> bool:
        return next((has_numbers(row) for row in head[index + 1 :] if list_filled(row)), True)

    full = (
        index
        for index in rows
        if extents[index] >= usual
        and 2 * len(list_filled(head[index])) >= extents[index]
        and not re.match(r"#\s|.*:\s*$|\w+: ", head[index][0])
        and (index + 1 == len(head) or extents[index + 1] or is_followed_by_numbers(index))
    )
    first = next(full, rows[0])
    # Numbers under a row of names are data, even if the names look too few for them.
    above = head[rows[max(rows.index(first) - 1, 0)]]
    if has_numbers(head[first]) and len(list_filled(above)) > 1 and not has_numbers(above):
        return head.index(above)
    return first


def has_numbers(row: Row) -> bool:
    return any(map(is_number, row))
