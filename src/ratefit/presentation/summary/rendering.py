"""Rendering of a summary as text or HTML."""

import textwrap

from ratefit.presentation.summary.assembly import Summary
from ratefit.presentation.tables import escape_control_characters, escape_html, render

_LINE_WIDTH = 100


def render_text(summary: Summary) -> str:
    def wrap_text(text: str, prefix: str) -> str:
        indent = " " * len(prefix)
        return textwrap.fill(
            escape_control_characters(text),
            _LINE_WIDTH,
            initial_indent=prefix,
            subsequent_indent=indent,
            break_on_hyphens=False,
        )

    margin = max(len(name) for name, _ in summary.facts) + 2
    blocks = [
        escape_control_characters(summary.title),
        "\n".join(map(escape_control_characters, summary.focus_sentences)),
        render(summary.table, "text") if summary.table.height else "",
        "\n".join(map(escape_control_characters, summary.sentences)),
        "\n".join(wrap_text(text, name.ljust(margin)) for name, text in summary.facts),
        "\n".join(["Findings", *(wrap_text(str(f), "- ") for f in summary.findings)])
        if summary.findings
        else "",
    ]
    return "\n\n".join(block for block in blocks if block)


def render_html(summary: Summary) -> str:
    def escape_text(value: object) -> str:
        return escape_html(escape_control_characters(str(value)))

    def render_list(lines: list[str]) -> str:
        return "<ul>" + "".join(f"<li>{line}</li>" for line in lines) + "</ul>" if lines else ""

    blocks = [
        f"<p><b>{escape_text(summary.title)}</b></p>",
        render_list([f"<b>{escape_text(sentence)}</b>" for sentence in summary.focus_sentences]),
        render(summary.table, "html") if summary.table.height else "",
        render_list([escape_text(sentence) for sentence in summary.sentences]),
        "<p>" + "<br>".join(f"<b>{name}:</b> {escape_text(fact)}" for name, fact in summary.facts) + "</p>",
        "<p><b>Findings</b></p>" * bool(summary.findings)
        + render_list([escape_text(f) for f in summary.findings]),
    ]
    return "<div>" + "\n".join(blocks) + "</div>"
