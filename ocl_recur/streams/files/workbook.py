"""Size limits and cell conversion for workbooks."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The library allocates 32 bytes for each cell between a sheet's corners, so one distant cell could take gigabytes.
MAX_UNCHECKED_SHEET_CELLS = 2_000_000  # a larger sheet must have a byte of XML for each cell; a value takes about 30
XLSX_CELL_PATTERN = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>')
ODS_TAG_PATTERN = re.compile(rb"<table:(?:covered-)?table(-row|-cell|) ?((?<= )[^>]*|/?)>")


def is_workbook(archive: zipfile.ZipFile) -> bool:
    return not {"[Content_Types].xml", "content.xml"}.isdisjoint(archive.namelist())


def check_workbook_size(path: Path, max_byte_count: int) -> None:
    """Raise `ValueError` if a zipped workbook expands beyond `max_byte_count`, or has a large, nearly empty sheet."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.filelist)) > max_byte_count:
            raise ValueError(f"the file expands to {size / 1e6:,.0f} MB, over the limit for a workbook; save it as CSV")
        for name in filter(re.compile(r"content\.xml$|xl/worksheets/[^/]*\.xml$").match, archive.namelist()):
            height, width, limit = 0, 0, max(MAX_UNCHECKED_SHEET_CELLS, len(xml := archive.read(name)))
            for row, column in _iter_ods_positions(xml) if name == "content.xml" else _iter_xlsx_positions(xml):
                if (height := max(height, row)) * (width := max(width, column)) > limit:
                    message = f"a nearly empty sheet exceeds the limit of {limit:,} cells between its corners"
                    raise ValueError(f"{message}; delete the stray cell in row {row:,} and column {column:,}")


def _iter_xlsx_positions(xml: bytes) -> Iterator[tuple[int, int]]:
    """Yield the last row and the number of each column that has a value."""
    for letters, row in {match[1]: match[2] for match in XLSX_CELL_PATTERN.finditer(xml)}.items():
        yield int(row), sum((letter - ord("@")) * 26**power for power, letter in enumerate(reversed(letters)))


def _iter_ods_positions(xml: bytes) -> Iterator[tuple[int, int]]:
    """Yield the row and the column of each value."""
    row = column = 0
    for tag, attributes in (match.groups() for match in ODS_TAG_PATTERN.finditer(xml)):
        count = int(match[1]) if (match := re.search(rb'-repeated="(\d+)', attributes)) else 1
        row, column = (row, column + count) if tag == b"-cell" else (row + count if tag else 0, 0)
        if b"value-type" in attributes:
            yield row, column


def normalize_workbook_cell(cell: Any) -> Any:
    """Convert a duration to seconds, and an integral float to an int, since workbooks store all numbers as floats."""
    cell = cell.total_seconds() if hasattr(cell, "total_seconds") else cell
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell
