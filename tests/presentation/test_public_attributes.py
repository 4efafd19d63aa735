"""Every attribute that a result lists as public is in the manual."""

import re
from pathlib import Path

import pytest

import ratefit as rf

PAGES = [page for page in (Path(__file__).parents[2] / "docs").glob("*.md") if page.name != "architecture.md"]


@pytest.mark.parametrize("function", [rf.fit, rf.bayes])
def test_public_attributes_are_documented(function):
    manual = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    result = function("y ~ x", {"y": [1, 4, 2, 8, 3], "x": [0, 1, 0, 1, 1]}, seed=1)
    names = [name for name in dir(result) if not name.startswith("_")]
    assert "rate_ratios" in names and "contents" not in names
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []
