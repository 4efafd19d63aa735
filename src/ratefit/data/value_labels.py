"""Value labels of Stata, SPSS, SAS and R's haven: which codes are numbers, and which are levels."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import polars as pl

from ratefit.data.labels import format_label

BOOLEAN_LABELS = {"true": "1", "false": "0", "yes": "1", "no": "0"}

# Codes outside the range of the unlabelled values need no such list. This finds those inside it.
_NON_RESPONSE = re.compile(
    r"missing|refus|declin|unknown|inapplicable|^(n/?a|dk)$|no (answer|response)|do(n.?t| not) know"
    r"|not (known|applicable|available|stated|recorded|reported|asked|answered|ascertained|sure|to say)",
    re.I,
)


def apply_value_labels(column: pl.Series, value_labels: Mapping[Any, str]) -> pl.Series:
    """Return an Enum if most distinct codes are labelled, and otherwise numbers.

    A labelled code outside the range of the unlabelled values, such as 99 for "Refused", is returned as
    text among the numbers, which every numeric use refuses.
    """
    is_text = column.dtype == pl.String
    # Stata's .a to .z have letters for codes; those values are already null.
    labels = {code: text.strip() for code, text in value_labels.items() if isinstance(code, str) == is_text}
    labels = {code: text for code, text in labels.items() if text}
    if not labels or not (is_text or column.dtype.is_numeric()):
        return column
    codes = column.drop_nulls().unique().to_list()
    unlabelled = [code for code in codes if code not in labels]
    responses = {code for code, text in labels.items() if not _NON_RESPONSE.search(text)}
    if not unlabelled or len(responses.intersection(codes)) > len(unlabelled):
        # Unused responses are kept, so that the files of one survey agree on the order.
        return _to_enum(column, {c: labels.get(c, format_label(c)) for c in sorted({*responses, *codes})})
    low, high = (0, 1) if set(codes) <= {0, 1} else (min(unlabelled), max(unlabelled))
    special = {code for code in codes if code in labels and not (code in responses and low <= code <= high)}
    if not special:
        return column
    texts = [f"{labels[c]} ({format_label(c)})" if c in special else format_label(c) for c in codes]
    return column.replace_strict(codes, texts, return_dtype=pl.String)


def _to_enum(column: pl.Series, labels: dict[Any, str]) -> pl.Series:
    counts = Counter(labels.values())
    labels = {c: text if counts[text] == 1 else f"{text} ({format_label(c)})" for c, text in labels.items()}
    categories = list(labels.values())
    if 0 in labels and 1 in labels and not all(labels[c].lower() in BOOLEAN_LABELS for c in (0, 1)):
        categories.append(_format_binary_coding(labels[0], labels[1]))
    codes = column.drop_nulls().unique().to_list()
    return column.replace_strict(codes, [labels[code] for code in codes], return_dtype=pl.Enum(categories))


def _format_binary_coding(zero_label: str, one_label: str) -> str:
    """An Enum has no metadata, so an unused category records that the stored codes were 0 and 1."""
    return f"0 = {zero_label}, 1 = {one_label}"


def get_binary_coding(dtype: pl.DataType) -> dict[str, str]:
    """Return the labels that `apply_value_labels` gave to the codes 0 and 1, with those codes."""
    categories = dtype.categories.to_list() if isinstance(dtype, pl.Enum) else []
    for zero_label, one_label in pairwise(categories):
        if _format_binary_coding(zero_label, one_label) == categories[-1]:
            return {zero_label: "0", one_label: "1"}
    return {}
