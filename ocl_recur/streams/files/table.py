"""Two-pass reading of a file that may be larger than memory: type inference first, then typed batches."""

import csv
import difflib
import hashlib
import lzma
import re
import shutil
import sys
import tempfile
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError

from ocl_recur.core.text_parsing import MISSING_MARKERS
from ocl_recur.streams.files.cell_parsing import TIME_OF_DAY_TYPE, TIMESTAMP_TYPE
from ocl_recur.streams.files.column import DECIMAL_COMMA, DECIMAL_POINT, ColumnParser, format_name_list
from ocl_recur.streams.files.csv_layout import find_summary_rows, has_units_row, is_sum_row
from ocl_recur.streams.files.file_options import FileOptions
from ocl_recur.streams.files.reader import ARFF_WEIGHT_COLUMN, MAX_LISTED, FileReader
from ocl_recur.streams.files.spool import BatchSpool
from ocl_recur.streams.files.writing import FORMULA_PATTERN

STDIN_PATH = "-"
READ_ERRORS = (ValueError, OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, csv.Error)


def normalize_column_name(name: str) -> str:
    """Case-fold `name` and remove whitespace and underscores, so that `unit_price` equals `Unit Price`."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def match_column_name(name: str, candidates: Sequence[str]) -> str | None:
    """Return the candidate that equals `name`, or else the only one with the same normalized name, or else None."""
    if name in candidates:
        return name
    matches = [candidate for candidate in candidates if normalize_column_name(candidate) == normalize_column_name(name)]
    return matches[0] if name and len(matches) == 1 else None


class Table:
    """The rows of a file, or of standard input if `path` is `-`. The other arguments are those of `FileOptions`.

    The constructor scans the whole file, so that each column has one type and a bad cell is reported before any row
    is used. It spools the cells to a compressed temporary file, from which `batches` reads. If the file has several
    batches, `on_first_batch` is called after the first, so that the caller can reject a large file early.
    """

    def __init__(self, path: str | Path, *args: Any, on_first_batch: Callable | None = None, **options: Any) -> None:
        self.options = FileOptions(*args, **options)
        self.name = "standard input" if str(path) == STDIN_PATH else str(path)
        self.row_count = 0
        self.columns: dict[str, ColumnParser] = {}
        self.categorical_columns: set[str] = set()
        """The columns that the file or the caller declares as categorical."""
        self._unnamed_columns: set[str] = set()
        self._summary_row_labels: list[str] = []
        self._units_row: list[str] = []
        self._spool = BatchSpool()
        with tempfile.TemporaryDirectory() as temporary_directory:
            file_path = _ensure_regular_file(path, Path(temporary_directory))
            with file_path.open("rb") as file:
                self.content_digest = hashlib.file_digest(file, "sha256").hexdigest()
            for has_more_batches in self._scan_file(file_path, Path(temporary_directory)):
                if on_first_batch and has_more_batches and self.row_count:
                    on_first_batch(self)
                    on_first_batch = None
        if not self.row_count:
            raise ValueError(f"{self.name} has no rows")
        self._resolve_ambiguous_formats()

    @property
    def names(self) -> list[str]:
        """The column names, excluding ARFF row weights and unnamed empty columns."""
        empty_names = {name for name in self._unnamed_columns if not self.columns[name].non_missing_count}
        return [name for name in self.columns if name != ARFF_WEIGHT_COLUMN and name not in empty_names]

    @property
    def index_column(self) -> str | None:
        """The name of the first column if it is a row index as R and pandas write it, and otherwise None."""
        name, column = next(iter(self.columns.items()))
        has_blank_name = name in self._unnamed_columns and self._reader.detected_options.get("header")
        is_index = column.dtype == pa.int64() or (column.dtype == pa.string() and not column.has_duplicates)
        return name if is_index and (has_blank_name or name == "Unnamed: 0") else None

    @property
    def has_native_nulls(self) -> bool:
        """Whether the file format has its own representation of a missing value, so that `NA` is ordinary text."""
        return self._reader.separator is None

    @property
    def habits(self) -> dict[str, Any]:
        """The format detected in this and earlier files, to pass as the option `earlier` for a later file.

        A later file can be too short to be unambiguous. The key `"forms"` maps normalized column names to formats.
        """
        column_formats = dict(self.options.earlier.get("forms", {}))
        for name, column in self.columns.items():
            if format_name := column.get_saved_format(column_formats.get(key := normalize_column_name(name))):
                column_formats[key] = format_name
        explicit_encoding = {"encoding": self.options.encoding} if self.options.encoding not in (None, "utf-8") else {}
        return {**self.options.earlier, **self._reader.detected_options, **explicit_encoding, "forms": column_formats}

    def describe_assumptions(self, column_names: Iterable[str]) -> list[str]:
        """Return one sentence for each inference that was made about the file's layout and about `column_names`."""
        sentences = list(self._reader.assumptions)
        if self._summary_row_labels:
            sentences.append(f"Rows of totals or notes are skipped: {format_name_list(self._summary_row_labels)}.")
        if self._units_row:
            sentences.append(f"A row of units under the header is skipped: {format_name_list(self._units_row)}.")
        columns_by_assumption: dict[str, list[str]] = {}
        for name in column_names:
            for assumption in self.columns[name].iter_assumptions(self.has_native_nulls):
                columns_by_assumption.setdefault(assumption, []).append(name)
        return sentences + [f"{text}, in {format_name_list(names)}." for text, names in columns_by_assumption.items()]

    def find(self, name: str) -> str:
        """Return the column name that matches `name` by `match_column_name`, or raise `ValueError`."""
        if (column_name := match_column_name(name, self.names)) is not None:
            return column_name
        matches = difflib.get_close_matches(name, self.names, 1)
        hint = f"did you mean {matches[0]!r}?" if matches else f"it has {format_name_list(self.names, MAX_LISTED)}"
        raise ValueError(f"{self.name} has no column {name!r}; {hint}")

    def validate_columns(self, column_names: Iterable[str]) -> None:
        """Raise `ValueError` for the first of `column_names` that cannot be parsed."""
        for name in column_names:
            if error := self.columns[name].find_error():
                raise ValueError(f"{self.name}: column {name!r} {error}")

    def keep_as_text(self, column_names: Iterable[str]) -> None:
        """Read as verbatim text each of `column_names` that cannot be parsed, or that parsing would reformat."""
        for column in (self.columns[name] for name in column_names):
            would_change = column.has_number_formatting or column.marker_counts or column.find_error()
            if would_change and column.source_dtype == pa.string():
                column.is_forced_text, column.text_missing_markers = True, frozenset()

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield typed batches of the columns `names`, from the first row."""
        self.validate_columns(names)
        yield from (self._parse_batch(cells, names) for cells in self._spool)

    def iter_frames(
        self, names: Sequence[str], features: Mapping[str, Hashable], keep_offsets: bool = False
    ) -> Iterator[tuple[pa.RecordBatch, pd.DataFrame]]:
        """Yield each of `batches(names)` with a data frame of the columns in `features`, renamed by that mapping.

        Dates with UTC offsets keep their local time in the frame. In the batch they are UTC, unless `keep_offsets`.
        """
        self.validate_columns(names)
        for cells in self._spool:
            X = (batch := self._parse_batch(cells, names)).select(list(features)).to_pandas()
            for index, column in enumerate(self.columns[name] for name in names):
                if column.has_utc_offsets and column.dtype == TIMESTAMP_TYPE:
                    if column.name in features:
                        X[column.name] = column.parse_local_times(cells[column.name])
                    batch = batch.set_column(index, column.name, cells[column.name]) if keep_offsets else batch
            yield batch, X.rename(columns=features)

    def _parse_batch(self, cells: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
        return pa.record_batch({name: self.columns[name].parse_cells(cells[name]) for name in names})

    def sort_rows(self, name: str) -> None:
        """Sort the rows stably by the column `name`, which holds dates or numbers."""
        self.validate_columns([name])
        unsorted, self._spool = self._spool, self._spool.sort_by(lambda cells: self._parse_batch(cells, [name])[0])
        if self._spool is not unsorted:
            self._reader.assumptions.append(f"The rows are sorted by {name!r} (--time), and numbered in that order.")

    def _scan_file(self, path: Path, temporary_directory: Path) -> Iterator[bool]:
        """Process the batches of the file, and yield after each one whether more follow."""
        with _translate_read_errors(self.name):
            self._reader = FileReader(path, self.options, temporary_directory)
            for batch, next_batch in pairwise(chain(self._reader.batches, [None])):
                if batch is not None:
                    self._process_batch(batch, is_last_batch=next_batch is None)
                yield next_batch is not None
            del self._reader.batches

    def _create_columns(self, batch: pa.RecordBatch) -> None:
        """Create a `ColumnParser` for each column of `batch`. An unnamed column is called `column N`."""
        reader, options = self._reader, self.options
        header = _normalize_cells(pa.array(batch.schema.names), reader.has_declared_types, ()).to_pylist()
        names = [name or f"column {number}" for number, name in enumerate(header, 1)]
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"two columns are named {duplicates[0]!r}")
        self._unnamed_columns = set(names) - set(header)
        categorical = {match_column_name(name, names) for name in options.categorical}
        for index, (name, raw_name) in enumerate(zip(names, batch.schema.names, strict=True)):
            attribute, has_typed_fractions = (
                reader.arff_attributes.get(raw_name),
                index in reader.typed_fraction_columns,
            )
            options = replace(options, date_format=(attribute and attribute.date_format) or self.options.date_format)
            self.columns[name] = column = ColumnParser(name, options, reader.has_declared_types, has_typed_fractions)
            if name in categorical or (attribute and attribute.categories):
                self.categorical_columns.add(name)
                column.is_forced_text = name in categorical or batch[raw_name].type == pa.string()
                column.text_missing_markers &= {"?"}

    def _process_batch(self, batch: pa.RecordBatch, is_last_batch: bool) -> None:
        """Normalize `batch`, drop its totals, units and empty rows, update the type inference, and spool it."""
        if is_first_batch := not self.columns:
            self._create_columns(batch)
        arrays = [_normalize_cells(raw, self._reader.has_declared_types, self.options.missing) for raw in batch.columns]
        batch = pa.record_batch(arrays, names=list(self.columns))
        if not self.has_native_nulls and (summary_indices := find_summary_rows(batch, is_last_batch)):
            self._summary_row_labels += pc.coalesce(*arrays).take(summary_indices).to_pylist()
            batch = batch.filter(pc.invert(pc.is_in(pa.array(range(len(batch))), pa.array(summary_indices))))
        if is_first_batch and not self.has_native_nulls and has_units_row(batch):
            self._units_row, batch = [cells[0].as_py() for cells in batch.columns if cells[0].is_valid], batch[1:]
        # A row of one or two `NA` cells can be data (Namibia, North America). A longer one is an empty row from R.
        empty_markers = pa.array([None, *MISSING_MARKERS, *["NA"] * (len(arrays) > 2)])
        is_empty = pa.repeat(True, len(batch))
        for array in batch.columns:
            is_empty = pc.and_(is_empty, array.is_null() if self.has_native_nulls else pc.is_in(array, empty_markers))
            if not is_empty.true_count:
                break
        else:
            batch = batch.filter(pc.invert(is_empty))
        body, last_row = batch[:-1], batch[-1:]
        may_have_sum_row = is_last_batch and len(last_row) and not self.has_native_nulls
        if may_have_sum_row and is_sum_row(last_row, lambda: chain([body], self._spool)):
            self._summary_row_labels += pc.coalesce(*last_row.columns).to_pylist()
            batch = body
        if not len(batch):
            return
        for column, array in zip(self.columns.values(), batch.columns, strict=True):
            column.infer_type(array, self.row_count)
        self.row_count += len(batch)
        self._spool.append(batch)

    def _resolve_ambiguous_formats(self) -> None:
        """Set `format_hint` of each column with two possible formats, from the first evidence that supports only one.

        The order is: the same column in earlier files, this file's other columns, the earlier files' other columns,
        trailing zeros, and the convention of the cell separator.
        """
        saved_formats, separator = self.options.earlier.get("forms", {}), self._reader.separator
        confirmed_formats = {column.confirmed_format for column in self.columns.values()}
        for name, column in self.columns.items():
            if not column.ambiguous_formats:
                continue
            text = " ".join(column.unique_values)
            has_integer = re.search(r"(^| )[^\d.,]*[1-9]\d*[^\d.,]*( |$)", text)
            # A program that writes `718` without decimals would not write a trailing zero, so `4.310` means 4310.
            has_thousands = has_integer and re.search(r"[.,]\d\d0", text)
            defaults_to_point = separator in (",", None) or not (separator == ";" or has_integer or "," in text)
            for supported_formats in (
                {saved_formats.get(normalize_column_name(name))},
                confirmed_formats,
                set(saved_formats.values()),
                {DECIMAL_POINT if "," in text else DECIMAL_COMMA} if has_thousands else set(),
                {DECIMAL_POINT} if defaults_to_point else set(),
            ):
                if len(matches := supported_formats.intersection(column.ambiguous_formats)) == 1:
                    column.format_hint = matches.pop()
                    break


def read_frame(
    path: str | Path, encoding: str | None = None, columns: Sequence[str] | None = None, **options: Any
) -> pd.DataFrame:
    """Read a whole file into a data frame.

    Parameters
    ----------
    path
        The path of the file, or `-` for standard input.
    encoding
        The character encoding of a text file, such as `cp1252`. By default it is detected.
    columns
        The columns to read, matched regardless of letter case, spaces and underscores. By default, all.
    **options
        Further fields of `FileOptions`.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "sales.csv"
    >>> _ = path.write_text("Sales in May\\nprice;sold\\n1,5 €; yes\\n;\\nNA;no\\n", "cp1252")
    >>> read_frame(path)
       price sold
    0    1.5  yes
    1    NaN   no
    """
    table = Table(path, encoding, **options)
    all_columns = {name: name for name in table.names if name != table.index_column}
    file_columns = all_columns if columns is None else {name: table.find(name) for name in columns}
    arrow_table = pa.Table.from_batches(table.batches(list(file_columns.values())))
    return pa.table({name: arrow_table[file_column] for name, file_column in file_columns.items()}).to_pandas()


def _normalize_cells(cells: pa.Array, has_declared_type: bool, missing_markers: Sequence[str]) -> pa.Array:
    """Cast `cells` to the canonical Arrow type of their kind, and replace `missing_markers` by null.

    Text is also trimmed, Unicode-normalized and stripped of formula escapes. Empty text and NaN become null.
    """
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    if (dtype := cells.type) == pa.string() and cells.null_count == len(cells):
        return cells
    if dtype in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
        # Without normalization, strings that look identical would be different categories.
        if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
            cells = pc.utf8_normalize(pc.replace_substring(cells, "\N{NO-BREAK SPACE}", " "), "NFC")
        if not has_declared_type and pc.any(pc.starts_with(cells, "'")).as_py():
            cells = pc.replace_substring_regex(cells, f"^'({FORMULA_PATTERN})", r"\1")
        missing_markers = ["", *missing_markers]
    elif pa.types.is_duration(dtype):
        cells = pc.divide(cells, pa.scalar(1, pa.duration("s")))
    elif pa.types.is_floating(dtype) or pa.types.is_decimal(dtype):
        cells = cells.cast(pa.float64(), safe=False)
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    elif pa.types.is_timestamp(dtype) or pa.types.is_date(dtype) or pa.types.is_time(dtype):
        timestamp_type = pa.timestamp("us", getattr(dtype, "tz", None))
        return cells.cast(TIME_OF_DAY_TYPE if pa.types.is_time(dtype) else timestamp_type, safe=False)
    elif not pa.types.is_integer(dtype):
        return cells
    for marker in missing_markers:
        is_marker = pc.equal(cells.cast(pa.string()), marker)
        cells = pc.if_else(is_marker, None, cells) if is_marker.true_count else cells
    return cells


def _ensure_regular_file(path: str | Path, temporary_directory: Path) -> Path:
    """Return `path` if it is a regular file. Copy standard input or a pipe to a temporary file, and return that."""
    if not (is_stdin := str(path) == STDIN_PATH) and not Path(path).exists():
        raise FileNotFoundError(f"there is no file {path}")
    if not is_stdin and Path(path).is_file():
        return Path(path)
    copy_path = temporary_directory / "input"
    with nullcontext(sys.stdin.buffer) if is_stdin else open(path, "rb") as pipe, copy_path.open("wb") as output:
        shutil.copyfileobj(pipe, output)
    return copy_path


@contextmanager
def _translate_read_errors(file_name: str) -> Iterator[None]:
    """Re-raise an error of any reader as a one-line `ValueError` that names `file_name`."""
    try:
        yield
    except UnicodeError as error:
        encoding = getattr(error, "encoding", "").upper().replace("CHARMAP", "Windows")
        raise ValueError(f"{file_name} is not {encoding} text; pass --encoding, such as cp1252") from None
    except (*READ_ERRORS, duckdb.Error, CalamineError) as error:
        message = str(error)
        if match := re.search(r"(?s)on Line: (\d+).*Expected Number of Columns: (\d+) Found: (\d+)", message):
            message = match.expand(r"rows of unequal length: line \1 should have \2 cells, like the header, but has \3")
        elif match := re.search(r"(?s)on Line: (\d+).*unterminated quote", message):
            message = f"a quotation mark in line {match[1]} is not closed at the end of its cell"
        elif match := re.search(r"Malformed JSON.* in (?:line|record/value) (\d+): (.*)", message):
            message = f"record {int(match[1]) - 1} is not valid JSON: {match[2]}"  # DuckDB's number is 1 too high
        elif match := re.search(r'(?:"maximum_object_size"|Maximum line size) of (\d+) bytes', message):
            message = f"a row is longer than the limit of {int(match[1]) // 10**6} MB"
        message = re.sub(r'^[A-Za-z ]+ Error: | in file "[^"]*",?', "", message.strip().splitlines()[0])
        raise ValueError(f"{file_name}: {message}") from None
