"""A table as a Word document, with horizontal rules only, as journals ask."""

from typing import Any, BinaryIO

from docx import Document
from docx.enum.section import WD_ORIENT
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Pt

from ratefit.errors import RatefitError
from ratefit.presentation.journal import AnnotatedTable, format_column
from ratefit.presentation.tables import escape_control_characters

MAX_CELLS = 50_000
MAX_COLUMNS = 63  # Word's own limit
# In points. The character width is a little over that of a digit in the font.
_FONT_SIZE, _CHARACTER_WIDTH, _CELL_PADDING, _MARGIN = 9, 4.6, 12, 54
_MAX_UNWRAPPED_LENGTH = 36  # characters


def write_document(annotated: AnnotatedTable, file: BinaryIO) -> None:
    frame = annotated.table
    if frame.height * frame.width > MAX_CELLS or frame.width > MAX_COLUMNS:
        raise RatefitError(
            f"A Word table has at most {MAX_CELLS:,} cells and {MAX_COLUMNS} columns, and this one has "
            f"{frame.height:,} rows of {frame.width:,}. Write it as .xlsx or .csv."
        )
    columns = [list(map(escape_control_characters, [c.name, *format_column(c)])) for c in frame]
    for cells in columns:
        cells[0] = cells[0].replace("% ", "%\N{NO-BREAK SPACE}")  # keeps "(95% CI)" on one line
    widths = [_measure_column(cells) for cells in columns]
    document = _create_document(sum(widths))
    section = document.sections[0]
    scale = min(1, (section.page_width.pt - 2 * _MARGIN) / sum(widths))
    if annotated.title:
        paragraph = document.add_paragraph()
        paragraph.add_run(escape_control_characters(annotated.title), "Strong").font.size = Pt(_FONT_SIZE + 1)
        paragraph.paragraph_format.space_after = Pt(6)
    table = document.add_table(frame.height + 1, frame.width)
    table.autofit = False
    for column, width in zip(table.columns, widths, strict=True):
        column.width = Pt(width * scale)
    for index, row in enumerate(table.rows):
        rules = ["top"] * (index == 0) + ["bottom"] * (index in (0, frame.height))
        for cell, texts, width, dtype in zip(row.cells, columns, widths, frame.dtypes, strict=True):
            cell.width = Pt(width * scale)
            paragraph = cell.paragraphs[0]
            paragraph.add_run(texts[index]).bold = index == 0 or None
            if dtype.is_numeric():
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT
            _draw_rules(cell, rules)
    table.rows[0]._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))  # repeats on each page
    for note in annotated.notes:
        document.add_paragraph().add_run(escape_control_characters(note)).font.size = Pt(_FONT_SIZE - 1)
    document.save(file)


def _measure_column(cells: list[str]) -> float:
    """Return a width in points at which the header wraps only between words, and the body rarely."""
    header, *body = cells
    body_length = min(max(map(len, body), default=0), _MAX_UNWRAPPED_LENGTH)
    header_length = 1.15 * max(len(header) / 2, *map(len, header.split() or [""]))  # it is bold
    return _CHARACTER_WIDTH * max(body_length, header_length) + _CELL_PADDING


def _create_document(table_width: float) -> Any:
    document = Document()
    document.core_properties.author = document.core_properties.comments = ""
    style, section = document.styles["Normal"], document.sections[0]
    style.font.name, style.font.size = "Times New Roman", Pt(_FONT_SIZE)
    style.paragraph_format.space_before = style.paragraph_format.space_after = Pt(2)
    style.paragraph_format.line_spacing = 1
    section.left_margin = section.right_margin = Pt(_MARGIN)
    if section.page_width is not None and table_width > section.page_width.pt - 2 * _MARGIN:
        section.orientation = WD_ORIENT.LANDSCAPE
        section.page_width, section.page_height = section.page_height, section.page_width
    return document


def _draw_rules(cell: Any, sides: list[str]) -> None:
    """python-docx has no interface for borders, so they are added as XML."""
    if sides:
        borders = OxmlElement("w:tcBorders")
        borders.extend(OxmlElement(f"w:{side}", {qn("w:val"): "single", qn("w:sz"): "6"}) for side in sides)
        cell._tc.get_or_add_tcPr().append(borders)
