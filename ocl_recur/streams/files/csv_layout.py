"""Layout detection for CSV files and sheets: the separator, the header, and rows of titles, units and totals."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import compress, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocl_recur.core.text_parsing import NUMBER_PATTERN, NUMERIC_MISSING_MARKERS
from ocl_recur.streams.files.cell_parsing import DATE_PATTERN, normalize_numbers
from ocl_recur.streams.files.column import MISSING_MARKER_ARRAY, TYPE_PATTERNS
from ocl_recur.streams.files.file_options import FileOptions

SEPARATORS = "\t;|,"  # in order of priority; the comma is last because it also occurs in numbers and text
MAX_LINE_BYTES = 2_000_000  # DuckDB's limit
HEADER_SAMPLE_CELLS = 100  # cells from each end of a row that header detection examines
MIN_ASCENDING_HEADER_NUMBERS = 5  # this many numbers in a data row are rarely in ascending order by chance
MAX_FOOTER_ROWS = 10
MIN_SUM_TERMS = 6  # non-zero terms over all columns of a totals row; fewer can match their sums by chance
SUM_RELATIVE_TOLERANCE = 1e-4  # allows for cells that were rounded for display
NO_UNIT_MARKERS = ("-", "–", "—")  # in a row of units, these mark a dimensionless column
TYPED_VALUE_PATTERN = "|".join(
    f"(?:{pattern})" for pattern in (*TYPE_PATTERNS.values(), NUMBER_PATTERN, r"(?i)^(true|false)$", DATE_PATTERN)
)
TOTAL_LABEL_PATTERN = (
    r"(?i)^(grand |sub-?|sous-)?(totals?|totale|totaal|totalt|sum|summe|summa|gesamt(summe|ergebnis)?|итого|合计|合計)"
    r"( général| general| result| sum| amount| ?\(.*\))?:?$"
)


class CsvLayout:
    """The layout of a CSV file, inferred from its first `lines`.

    DuckDB's own detection can skip rows silently, so the reader passes it this layout explicitly.
    """

    def __init__(self, lines: list[str], options: FileOptions, separators: str = SEPARATORS) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        self.separator, width = _detect_separator(lines, separators)
        rows = _split_lines(lines, self.separator)
        title_row_count = _count_title_rows(lines, rows, width, may_have_header=options.header is not False)
        first_row, *body = (row for row in rows[title_row_count:] if any(row))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        row_start_lines = [0, *(reader.line_num for _ in reader)]  # a quoted cell can span several lines
        title_end = row_start_lines[title_row_count]
        self.has_header = options.header
        if self.has_header is None:
            previous_names, had_header = options.earlier.get("names", ()), options.earlier.get("header")
            self.has_header = len(first_row) != width or _is_header([first_row, *body], previous_names, had_header)
        if self.has_header is None:
            raise ValueError(f"line {title_end + 1} could be names or data; pass --header or --no-header")
        self.column_names = first_row if self.has_header else [""] * width
        is_one_cell_short = len(first_row) == width - 1
        if len(first_row) > width and not any(first_row[width:]):
            self.column_names = first_row[:width]
        elif is_one_cell_short and not any(row[width - 1 :] > [""] for row in body):
            self.column_names = [*first_row, ""]  # every data row has a trailing separator
        elif is_one_cell_short and _is_row_name_column([row[0] for row in body], lines[title_end]):
            self.column_names = ["", *first_row]
        self.skipped_line_count = row_start_lines[title_row_count + self.has_header]
        typed_name_count = sum(_detect_typed_values(list(filter(None, first_row)))) if self.has_header else 0
        self.assumptions = [f"The table starts in line {title_end + 1}; the lines above it are skipped."] * (
            title_end > 0
        )
        if options.header is None and not self.has_header:
            self.assumptions.append("There is no header, so the columns are 'column 1' and so on (--header).")
        if options.header is None and 2 * typed_name_count > len(first_row):
            self.assumptions.append("The numbers in the first row are read as column names (--no-header).")
        header_variants = {self.separator.join(first_row), self.separator.join(f'"{name}"' for name in first_row)}
        skipped_lines = {line.rstrip("\n") for line in lines[: self.skipped_line_count]} - {""}
        has_text_header = self.has_header and not all(_detect_typed_values(first_row))
        self.header_lines = skipped_lines | header_variants if has_text_header else set()
        """The title and header lines, which are removed where they recur, as in concatenated files."""


def _detect_separator(lines: list[str], separators: str) -> tuple[str, int]:
    """Return the separator that splits the most `lines` into the same number of cells, and that number."""
    separator = max(separators, key=lambda candidate: _find_modal_width(_split_lines(lines, candidate))[1])
    if width := _find_modal_width(_split_lines(lines, separator))[0]:
        return separator, width
    width, row_count = _find_modal_width(_split_lines(lines, " "))
    return (" ", width) if width > 2 and row_count >= len(lines) - 1 > 1 else (",", 1)


def _count_title_rows(lines: list[str], rows: list[list[str]], width: int, may_have_header: bool) -> int:
    """Return the number of `rows` above the table, which has `width` columns.

    A title row is short, or mostly empty cells. So is a row of group names above the header.
    """
    filled_counts = [sum(map(bool, row)) for row in rows]
    max_filled = max((count for count, row in zip(filled_counts, rows, strict=True) if len(row) >= width), default=0)
    if not max_filled:
        raise ValueError("the file is empty")
    first_wide = next(index for index, row in enumerate(rows) if any(row[max_filled > 1 :]) and 2 * len(row) > width)
    min_filled = min(max_filled, (max_filled + 3) // 2)  # a clear majority
    first_full = next(index for index in range(first_wide, len(rows)) if filled_counts[index] >= min_filled)
    # R's `write.table` quotes the header, and omits the name of the first column.
    is_r_header = len(rows[first_wide]) == width - 1 and lines[first_wide].startswith('"')
    if first_full == first_wide or not may_have_header or is_r_header or all(_detect_typed_values(rows[first_full])):
        return first_wide
    return first_full if _is_header(rows[first_full:]) else first_wide


def _split_lines(lines: list[str], separator: str) -> list[list[str]]:
    return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]


def _find_modal_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return the most frequent row length above 1 and the number of rows that have it, or (0, 0)."""
    return next(iter(Counter(len(row) for row in reversed(rows) if len(row) > 1).most_common(1)), (0, 0))


def _detect_typed_values(cells: list[str]) -> list[bool]:
    """Return, for each cell, whether it resembles a number, date, time, boolean or missing-value marker."""
    matches = pc.match_substring_regex(pa.array(cells, pa.string()), TYPED_VALUE_PATTERN).to_pylist()
    return [is_match or cell in NUMERIC_MISSING_MARKERS for cell, is_match in zip(cells, matches, strict=True)]


def _is_header(rows: list[list[str]], previous_names: Iterable[str] = (), had_header: object = None) -> bool | None:
    """Return whether `rows[0]` is a header, by comparing it with the rows below. None if that is ambiguous.

    `previous_names` and `had_header` describe an earlier file, if there was one.
    """
    first_row, body = rows[0], [row for row in rows[1:] if len(row) == len(rows[0]) and row != rows[0]]
    if had_header and 2 * len(set(previous_names) & set(first_row)) > len(first_row):
        return True
    outer_indices = (i for i in range(len(first_row)) if min(i, len(first_row) - i) < HEADER_SAMPLE_CELLS)
    sampled_indices = [index for index in outer_indices if first_row[index] not in NUMERIC_MISSING_MARKERS]
    typed_indices = list(compress(sampled_indices, _detect_typed_values([first_row[i] for i in sampled_indices])))
    cells_below_text = {
        index: [row[index] for row in body if row[index] not in NUMERIC_MISSING_MARKERS]
        for index in sampled_indices
        if index not in typed_indices
    }
    if any(2 * sum(_detect_typed_values(cells)) > len(cells) for cells in cells_below_text.values()):
        return True
    # A category recurs in its column, and a column name does not.
    recurring_count = sum(first_row[index] in cells for index, cells in cells_below_text.items())
    if had_header is False or not typed_indices:
        return had_header is not False and 2 * recurring_count <= len(cells_below_text)
    # Column names can be numbers: 0, 1, 2, or years or wavelengths next to the name of a categorical column.
    numbers = [float(first_row[index]) for index in typed_indices if re.match(NUMBER_PATTERN, first_row[index])]
    steps = {right - left for left, right in pairwise(numbers)} if len(numbers) == len(typed_indices) else set()
    has_categorical_column = any(2 * len(set(cells)) <= len(cells) > 0 for cells in cells_below_text.values())
    is_consecutive = steps == {1} or (steps and min(steps) == 1 < len(first_row) - len(sampled_indices))
    if recurring_count or not (has_categorical_column or is_consecutive):
        return False
    is_ascending = steps and min(steps) > 0
    return True if is_ascending and (min(steps) == 1 or len(numbers) >= MIN_ASCENDING_HEADER_NUMBERS) else None


def _is_row_name_column(cells: list[str], header_line: str) -> bool:
    """Return whether the first column's `cells` are row names as R writes them, for a header that lacks one name."""
    is_row_counter = cells == [str(row_number) for row_number in range(1, len(cells) + 1)]
    has_names = header_line.startswith('"') or not any(_detect_typed_values(cells))
    return is_row_counter or (has_names and len(set(cells)) == len(cells))


def find_summary_rows(batch: pa.RecordBatch, is_last_batch: bool) -> list[int]:
    """Return the indices of the rows that are labelled as totals and, in the last batch, of footnote rows."""
    first_values = pc.coalesce(*batch.columns)
    summary_indices: list[int] = []
    table_end = len(batch)
    if is_last_batch and batch.num_columns > 2:  # a footnote has one cell, and follows an empty row or a total
        tail = batch[-MAX_FOOTER_ROWS:]
        for index, cells in reversed(list(enumerate(_to_row_tuples(tail), table_end - len(tail)))):
            if not any(cells) or re.match(TOTAL_LABEL_PATTERN, next(filter(None, cells))):
                summary_indices += range(index + 1, table_end)
                table_end = index + any(cells)
            if sum(map(bool, cells)) > 1:
                break
    total_indices = pc.indices_nonzero(pc.match_substring_regex(first_values, TOTAL_LABEL_PATTERN))
    for index, cells in zip(total_indices.to_pylist(), _to_row_tuples(batch.take(total_indices)), strict=True):
        # `Total` can also be a category, such as the oil company, so the label alone is not sufficient.
        other_cells = list(filter(None, cells))[1:]
        is_last_row = is_last_batch and first_values[index + 1 : table_end].null_count == table_end - index - 1
        is_grand_total = is_last_row and len(total_indices) == 1
        if (is_grand_total or cells.count(None) > 1) and all(_detect_typed_values(other_cells)):
            summary_indices.append(index)
    return [index for index in sorted(summary_indices) if first_values[index].is_valid]


def is_sum_row(row: pa.RecordBatch, get_preceding_batches: Callable[[], Iterable[pa.RecordBatch]]) -> bool:
    """Return whether `row` has at most one text cell, and its other cells are the column sums of all preceding rows."""
    filled_indices = [index for index, cells in enumerate(row.columns) if cells[0].is_valid]
    is_typed = _detect_typed_values([row.column(index)[0].as_py() for index in filled_indices])
    if row.num_columns < 2 or is_typed.count(False) > 1:
        return False
    indices = list(compress(filled_indices, is_typed))
    return any(_matches_column_sums(row, indices, get_preceding_batches(), decimal) for decimal in ".,")


def _matches_column_sums(row: pa.RecordBatch, indices: list[int], batches: Iterable[Any], decimal: str) -> bool:
    """Return whether each cell of `row` at `indices` is the sum of its column over `batches`."""
    sums, totals, term_count = np.zeros(len(indices)), np.zeros(len(indices)), 0
    for batch in batches:
        for position, index in enumerate(indices):
            cells = normalize_numbers(pa.concat_arrays([row.column(index), batch.column(index)]), decimal)
            totals[position], amounts = (numbers := cells.cast(pa.float64()).fill_null(0).to_numpy())[0], numbers[1:]
            if not (abs(amounts) < abs(totals[position])).all():
                return False  # nearly every file exits here, so its other batches are not read
            sums[position] += amounts.sum()
            term_count += int(np.count_nonzero(amounts))
    return term_count >= MIN_SUM_TERMS and np.allclose(sums, totals, SUM_RELATIVE_TOLERANCE, 0)


def has_units_row(batch: pa.RecordBatch) -> bool:
    """Return whether the first row holds units: at least two cells, all text or dashes, each above typed values."""
    columns = [cells for cells in batch.columns if len(cells) > 1 and cells[0].is_valid]
    first_cells = {cells[0].as_py() for cells in columns[:HEADER_SAMPLE_CELLS]}.difference(NO_UNIT_MARKERS)
    if len(columns) < 2 or any(_detect_typed_values(list(first_cells))):
        return False
    bodies = (cells[1:].filter(pc.invert(pc.is_in(cells[1:], MISSING_MARKER_ARRAY))) for cells in columns)
    return all(pc.all(pc.match_substring_regex(cells, TYPED_VALUE_PATTERN)).as_py() for cells in bodies)


def _to_row_tuples(batch: pa.RecordBatch) -> list[tuple[str, ...]]:
    return list(zip(*(cells.to_pylist() for cells in batch.columns), strict=True))
