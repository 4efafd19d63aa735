"""The Python and `ratefit` examples in the manual run, top to bottom for each page."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from ratefit.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_blocks(p, "python")], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    """Commands in `console` blocks run after the Python, and print what is shown beneath them."""
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(extract_blocks(page, "python")), encoding="utf-8")
    runpy.run_path("page.py")
    printed = capsys.readouterr().out
    for shown in extract_blocks(page, "output"):
        assert shown.strip() in printed
    for block in extract_blocks(page, "console"):
        for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            done = CliRunner().invoke(main, shlex.split(command)[1:])
            assert done.exit_code == 0, done.output
            assert shown.strip() in done.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text(encoding="utf-8")
    ] == []
