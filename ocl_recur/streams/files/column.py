"""Type inference and parsing for one column of a file."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ocl_recur.core.text_parsing import MISSING_MARKERS, NUMERIC_MISSING_MARKERS, TIME_OF_DAY_PATTERN
from ocl_recur.streams.files import cell_parsing
from ocl_recur.streams.files.cell_parsing import TIMESTAMP_TYPE, UNIT_PATTERN, has_nonzero_offset, try_cast
from ocl_recur.streams.files.file_options import FileOptions

MAX_LISTED_NAMES = 3
MAX_TRACKED_VALUES = 30  # distinct values stored per column
# Integers mixed with at least this many text cells, and this fraction of the column, are category codes, not typos.
MIN_CATEGORY_EVIDENCE_COUNT = 10
MIN_CATEGORY_TEXT_FRACTION = 0.05
PROBE_CELL_COUNT = 16  # cells parsed first, which rejects most formats cheaply


class CellLocation(NamedTuple):
    row_index: int
    cell: str

    def __str__(self) -> str:
        return f"{self.cell[:40]!r} in row {self.row_index + 1:,}"


class CellFormat(NamedTuple):
    dtype: pa.DataType
    parse: Callable[[pa.Array], pa.Array]
    """Maps string cells to values that can be cast to `dtype`, and to null where they do not match the format."""


# Format names appear in messages and are stored in checkpoints, so their values must not change.
DECIMAL_POINT, DECIMAL_COMMA = "a decimal point", "a decimal comma"
DAY_FIRST, MONTH_FIRST = "the day first", "the month first"
EXPLICIT_DATE_FORMAT, COMPACT_DATE, UNIX_TIMESTAMP = "the given format", "dates like 20240131", "Unix seconds"
SERIAL_DATE = "a spreadsheet's days since 1900"
SERIAL_DAY_RANGE = (30_000, 50_000)  # 1982 to 2036
UNIX_EPOCH_SERIAL_DAY = 25_569  # the spreadsheet serial number of 1 January 1970
MICROSECOND_CONVERTERS: dict[str | None, Callable[[Any], Any]] = {
    UNIX_TIMESTAMP: lambda seconds: np.rint(seconds * 1e6),
    # Rounded to seconds, since files truncate the fraction of a day.
    SERIAL_DATE: lambda days: np.rint((days - UNIX_EPOCH_SERIAL_DAY) * 86_400) * 1e6,
}
"""For each numeric date format, the conversion to microseconds since the Unix epoch."""
UNAMBIGUOUS_DATE = "dates"
"""The saved format of a date column in which the order of day and month needed no decision."""
FORMAT_PARSERS = {
    COMPACT_DATE: CellFormat(TIMESTAMP_TYPE, cell_parsing.parse_compact_dates),
    DECIMAL_POINT: CellFormat(pa.float64(), partial(cell_parsing.normalize_numbers, decimal=".")),
    DECIMAL_COMMA: CellFormat(pa.float64(), partial(cell_parsing.normalize_numbers, decimal=",")),
    DAY_FIRST: CellFormat(TIMESTAMP_TYPE, partial(cell_parsing.parse_dates, day_first=True)),
    MONTH_FIRST: CellFormat(TIMESTAMP_TYPE, partial(cell_parsing.parse_dates, day_first=False)),
    "times of day": CellFormat(cell_parsing.TIME_OF_DAY_TYPE, cell_parsing.parse_times_of_day),
    "booleans": CellFormat(pa.bool_(), cell_parsing.parse_booleans),
}
"""The candidate formats by name, in order of priority. A column has the first one that parses all of its cells."""
DATE_PARSERS = {name: entry for name, entry in FORMAT_PARSERS.items() if entry.dtype == TIMESTAMP_TYPE}
AMBIGUOUS_FORMAT_PAIRS = {DECIMAL_POINT: DECIMAL_COMMA, DAY_FIRST: MONTH_FIRST}

TYPE_PATTERNS = {
    "dates": r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|"
    rf"\d\d?\.? {cell_parsing.LETTER_PATTERN}{{3,}}\.? \d{{4}}"
    r"|(?i:(\d\d?-)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(-\d+|[a-z]* \d\d?, \d{4})))($|[T ,]+\d\d?:)",
    "numbers": rf"^[-+−(]?({UNIT_PATTERN})? ?[-(]?\p{{Nd}}[\p{{Nd}}.,'’\p{{Zs}}]*([eE][-+]\d+)?({UNIT_PATTERN})?[-)]?$"
    r"|^[-+]?\d*[.,]\d+\p{Zs}*[^\d.,]{0,6}$",
    "times of day": TIME_OF_DAY_PATTERN,
}
"""Loose patterns by type. A column that no format parses is text, but an error if most cells match one of these."""
FORMATS_BY_TYPE = {"numbers": (DECIMAL_POINT, DECIMAL_COMMA), "dates": (EXPLICIT_DATE_FORMAT, DAY_FIRST, MONTH_FIRST)}
# Postcodes, telephone numbers and account numbers, which would lose digits if parsed as numbers.
NUMERIC_IDENTIFIER_PATTERN = r"^(0\d+|\+\d{8,}|\d{20,})$"
NON_PERCENTAGE_PATTERN = r"^[^%％]*[1-9１-９][^%％]*$"  # excludes 0, which has the same value with or without %
VERSION_PATTERN = r"\.\d\d?\.|\.\d+\.\d\d?$"  # version numbers and IP addresses
# Matches a number with no point, or with a point that could be a thousands separator.
match_thousands_grouping = re.compile(r"[^.]*|[-+]?[1-9]\d{0,2}\.\d{3}").fullmatch
TWO_DIGIT_YEAR_PATTERN = r"^(?P<first>\d\d)[-/.]\d\d[-/.](?P<last>\d\d)\b"
DATE_NAME_PATTERN = re.compile(r"(?i)date|datum|fecha|day\b|\bdt\b")
MISSING_MARKER_ARRAY = pa.array(NUMERIC_MISSING_MARKERS)


class ColumnParser:
    """Infers the format of a column from batches of its cells, and then parses them.

    Call `infer_type` on every batch first. It eliminates each format in `FORMAT_PARSERS` that fails on some cell.
    With `has_declared_type`, the file format defines types and nulls, so strings are parsed only as dates.
    With `has_typed_fractions`, the file stores numbers as such, so `4.312` is a fraction even beside `2,5`.
    """

    def __init__(self, name: str, options: FileOptions, has_declared_type: bool, has_typed_fractions: bool) -> None:
        self.name, self.has_declared_type, self.source_dtype = name, has_declared_type, pa.string()
        self.has_typed_fractions = has_typed_fractions
        self.is_forced_text = False
        """Whether the column is read as text, regardless of type inference."""
        self.text_missing_markers = frozenset() if has_declared_type else MISSING_MARKERS
        """The missing-value markers that apply if the column is text."""
        self.canonical_spellings: dict[str, str] = {}
        """Replacements that `parse_cells` applies to text."""
        self.candidate_formats = dict(DATE_PARSERS if has_declared_type else FORMAT_PARSERS)
        """The formats that have parsed every cell so far."""
        if has_typed_fractions:
            self.candidate_formats[DECIMAL_COMMA] = CellFormat(pa.float64(), cell_parsing.normalize_mixed_numbers)
        if date_format := options.date_format:
            parse = partial(cell_parsing.parse_formatted_dates, date_format=date_format)
            self.candidate_formats = {EXPLICIT_DATE_FORMAT: CellFormat(TIMESTAMP_TYPE, parse)} | self.candidate_formats
            del self.candidate_formats[MONTH_FIRST if re.search("%d.*%[mbB]", date_format) else DAY_FIRST]
        if options.decimal:
            self.candidate_formats.pop(DECIMAL_COMMA if options.decimal == "." else DECIMAL_POINT, None)
        if not DATE_NAME_PATTERN.search(name):
            del self.candidate_formats[COMPACT_DATE]
        self.format_hint: str | None = None
        """The format chosen by the caller: one of `ambiguous_formats`, or a key of `MICROSECOND_CONVERTERS`."""
        self.non_null_count = 0
        self.marker_counts: Counter[str] = Counter()
        """The occurrences of each potential missing-value marker."""
        self.type_match_counts: Counter[str] = Counter()
        """The number of cells that resemble each type in `TYPE_PATTERNS`."""
        self.unique_values: set[str] = set()
        """The distinct cells, collected until there are more than `MAX_TRACKED_VALUES`."""
        self.non_numeric_values: set[str] = set()
        """Up to `MAX_TRACKED_VALUES` distinct cells that do not resemble numbers."""
        self.units: set[str] = set()
        self.fractional_formats: set[str] = set()
        """The numeric formats under which some cell is not an integer."""
        self.has_numeric_identifiers = self.has_number_formatting = self.has_duplicates = self.has_utc_offsets = False
        # The distinct first and last components of dates such as 24-01-31.
        self._year_candidates: tuple[set[str], set[str]] = (set(), set())
        self._first_mismatches: dict[str, CellLocation] = {}  # by rejected format
        self._ambiguous_cell: CellLocation | None = None
        self._non_percentage_cell: CellLocation | None = None

    def infer_type(self, cells: pa.Array, start_row: int) -> None:
        """Update the candidate formats and statistics with trimmed `cells`, which start at row index `start_row`."""
        self.source_dtype = cells.type
        self.non_null_count += len(cells) - cells.null_count
        self.has_utc_offsets |= getattr(cells.type, "tz", None) not in (None, "UTC")
        if cells.type != pa.string() or cells.null_count == len(cells):
            return
        floats = None if self.has_declared_type or self.is_forced_text else try_cast(cells, pa.float64())
        if not self.has_declared_type and (floats is None or floats.is_nan().true_count):
            markers = cells.filter(is_marker := pc.is_in(cells, MISSING_MARKER_ARRAY))
            self.marker_counts.update({item["values"]: item["counts"] for item in markers.value_counts().to_pylist()})
            if len(markers):
                floats = try_cast(cells := pc.if_else(is_marker, None, cells), pa.float64())
        if not len(values := cells.drop_null()):
            return
        if len(self.unique_values) <= MAX_TRACKED_VALUES:
            distinct_values = values.unique()
            self.unique_values.update(distinct_values[: MAX_TRACKED_VALUES + 1].to_pylist())
            self.has_duplicates |= len(distinct_values) < len(values)
        if self.is_forced_text:
            return

        def locate_first(mask: pa.Array) -> CellLocation | None:
            if (index := pc.index(mask, True).as_py()) < 0:
                return None
            return CellLocation(start_row + pc.indices_nonzero(cells.is_valid())[index].as_py(), values[index].as_py())

        parsed = self._parse_candidate_formats(values, locate_first, is_plain_numeric=floats is not None)
        numeric_formats = [name for name in parsed if name in FORMATS_BY_TYPE["numbers"]]
        if not self.has_numeric_identifiers and (not parsed or (numeric_formats and self._has_only_digits)):
            is_identifier = pc.match_substring_regex(values.unique(), NUMERIC_IDENTIFIER_PATTERN)
            self.has_numeric_identifiers = bool(is_identifier.true_count)
        if numeric_formats and parsed[numeric_formats[0]] is not values:
            self.has_number_formatting = True
            self.units.update(_extract_units(values))
        if numeric_formats and self._non_percentage_cell is None:
            searched = values[:1] if re.match(NON_PERCENTAGE_PATTERN, values[0].as_py()) else values
            self._non_percentage_cell = locate_first(pc.match_substring_regex(searched, NON_PERCENTAGE_PATTERN))
        for first, second in AMBIGUOUS_FORMAT_PAIRS.items():
            if first in parsed and second in parsed and parsed[first] is not parsed[second]:
                self._ambiguous_cell = self._ambiguous_cell or locate_first(pc.not_equal(parsed[first], parsed[second]))
        if parsed.keys() & {DAY_FIRST, MONTH_FIRST} and re.match(TWO_DIGIT_YEAR_PATTERN, values[0].as_py()):
            components = pc.extract_regex(values, TWO_DIGIT_YEAR_PATTERN).flatten()
            for candidates, component in zip(self._year_candidates, components, strict=True):
                candidates.update(component.unique().drop_null().to_pylist())
        if format_name := next(iter(numeric_formats or parsed), None):
            type_name = next((name for name, formats in FORMATS_BY_TYPE.items() if format_name in formats), format_name)
            self.type_match_counts[type_name] += len(values)
            self.has_utc_offsets = self.has_utc_offsets or (type_name == "dates" and has_nonzero_offset(values))
        elif not self.has_declared_type:
            self._count_type_matches(values)

    def _count_type_matches(self, values: pa.Array) -> None:
        """Record which types `values` resemble, for a batch that no format parses."""
        matches = {type_name: pc.match_substring_regex(values, pattern) for type_name, pattern in TYPE_PATTERNS.items()}
        matches["numbers"] = pc.and_not(matches["numbers"], pc.match_substring_regex(values, VERSION_PATTERN))
        self.type_match_counts.update({type_name: mask.true_count for type_name, mask in matches.items()})
        non_numeric = values.filter(pc.invert(matches["numbers"])).unique()
        self.non_numeric_values.update(non_numeric[: MAX_TRACKED_VALUES - len(self.non_numeric_values)].to_pylist())
        if pc.match_substring_regex(values.filter(matches["numbers"]), r"^\D*\d*[.,]\d+\D*$").true_count:
            self.fractional_formats.add(DECIMAL_POINT)

    def _parse_candidate_formats(
        self, values: pa.Array, locate_first: Callable[[pa.Array], Any], is_plain_numeric: bool
    ) -> dict[str, pa.Array]:
        """Return the non-null `values` parsed under each candidate format, and reject the formats that fail on one.

        `is_plain_numeric` means that all values cast directly to floats, as `-1.5` does.
        """
        parsed, first_cell = {}, None
        for name, (dtype, parse) in list(self.candidate_formats.items()):
            mismatch = None
            # Plain numbers need few parser calls, which matters for files with thousands of columns.
            if is_plain_numeric and name not in (EXPLICIT_DATE_FORMAT, COMPACT_DATE):
                if dtype != pa.float64():
                    mismatch = first_cell = first_cell or locate_first(values[:1].is_valid())
                elif name == DECIMAL_POINT or self.has_typed_fractions or try_cast(values, pa.int64()) is not None:
                    parsed[name] = values
                else:
                    is_grouped = [bool(match_thousands_grouping(cell)) for cell in values[:PROBE_CELL_COUNT].tolist()]
                    mismatch = locate_first(pc.invert(pa.array(is_grouped)))
            if not mismatch and name not in parsed:
                mismatch = locate_first(parse(values[:PROBE_CELL_COUNT]).is_null())
                mismatch = mismatch or locate_first(parsed.setdefault(name, parse(values)).is_null())
            if mismatch:
                self._first_mismatches[name] = mismatch
                del self.candidate_formats[name]
            elif dtype == pa.float64() and name not in self.fractional_formats:
                self.fractional_formats |= {name} if try_cast(parsed[name], pa.int64()) is None else set()
        return {name: parsed[name] for name in self.candidate_formats}

    @property
    def cell_format(self) -> str | None:
        """The name of the inferred format. None for text, and for a column that the file stores with a native type."""
        if self.is_forced_text or not self.unique_values or not (first := next(iter(self.candidate_formats), None)):
            return None
        format_name = self.format_hint if self.format_hint in self.ambiguous_formats else first
        is_date = self.candidate_formats[format_name].dtype == TIMESTAMP_TYPE
        return None if self.has_numeric_identifiers and not is_date and self._has_only_digits else format_name

    @property
    def ambiguous_formats(self) -> tuple[str, ...]:
        """The two formats that parse all cells but give different values, or an empty tuple."""
        first = next(iter(self.candidate_formats), "")
        if self._ambiguous_cell and AMBIGUOUS_FORMAT_PAIRS.get(first) in self.candidate_formats:
            return first, AMBIGUOUS_FORMAT_PAIRS[first]
        return ()

    @property
    def confirmed_format(self) -> str | None:
        """`cell_format`, if it belongs to an ambiguous pair whose other format failed on some cell. Otherwise None."""
        pair = next((pair for pair in AMBIGUOUS_FORMAT_PAIRS.items() if self.cell_format in pair), ())
        return self.cell_format if any(format_name in self._first_mismatches for format_name in pair) else None

    def get_saved_format(self, earlier_format: str | None) -> str | None:
        """Return the format to save for a later file, given the one that earlier files saved."""
        confirmed = None if self.format_hint in MICROSECOND_CONVERTERS else self.confirmed_format
        default = UNAMBIGUOUS_DATE if self.dtype == TIMESTAMP_TYPE else None
        return confirmed or self.format_hint or earlier_format or default

    @property
    def _has_only_digits(self) -> bool:
        return not self.fractional_formats or all(cell.lstrip("+").isdigit() for cell in self.unique_values)

    @property
    def dtype(self) -> pa.DataType:
        """The Arrow type that `parse_cells` returns. An untyped column with no values is float64."""
        if self.format_hint in MICROSECOND_CONVERTERS:
            return TIMESTAMP_TYPE
        if (dtype := self.source_dtype) != pa.string():
            return pa.string() if self.is_forced_text else TIMESTAMP_TYPE if pa.types.is_timestamp(dtype) else dtype
        if (format_name := self.cell_format) is None:
            return pa.string() if self.unique_values or (self.is_forced_text and self.non_null_count) else pa.float64()
        dtype = self.candidate_formats[format_name].dtype
        return pa.int64() if dtype == pa.float64() and format_name not in self.fractional_formats else dtype

    @property
    def missing_counts(self) -> dict[str, int]:
        """The occurrences of each marker that is read as a missing value, which depends on `dtype`."""
        markers = self.text_missing_markers if self.dtype == pa.string() else NUMERIC_MISSING_MARKERS
        return {marker: count for marker, count in self.marker_counts.items() if marker in markers}

    @property
    def non_missing_count(self) -> int:
        return self.non_null_count - sum(self.missing_counts.values())

    def iter_assumptions(self, has_native_nulls: bool) -> Iterator[str]:
        """Yield a phrase for each inference that a user might want to override."""
        format_name = self.cell_format
        if self.ambiguous_formats or self.confirmed_format not in (None, DECIMAL_POINT):
            option = "--decimal" if format_name in (DECIMAL_POINT, DECIMAL_COMMA) else "--date-format"
            yield f"Read with {format_name} ({option})"
        if format_name == COMPACT_DATE or self.format_hint in MICROSECOND_CONVERTERS:
            yield f"Read as {self.format_hint or format_name}"
        is_in_serial_range = all(re.fullmatch(r"[34]\d{4}(\.\d*)?", cell) for cell in self.unique_values)
        if is_in_serial_range and self.dtype != TIMESTAMP_TYPE and format_name and DATE_NAME_PATTERN.search(self.name):
            yield "Read as numbers, though they may be a spreadsheet's dates"
        if "%" in self.units and format_name:
            yield "5% is read as 0.05"
        if self.missing_counts:
            yield f"Read as missing: {format_name_list(sorted(self.missing_counts))}"
        if self.canonical_spellings:
            yield f"Merged with their usual spelling: {format_name_list(self.canonical_spellings)} (--categorical)"
        if "NA" in self.marker_counts and "NA" not in self.missing_counts and not has_native_nulls:
            yield "'NA' is a category, not a missing value (--missing)"

    def find_error(self) -> str | None:
        """Return why the column cannot be parsed, as a phrase that follows its name, or None if it can be."""
        if pa.types.is_nested(self.source_dtype) or pa.types.is_binary(self.source_dtype):
            return f"holds {self.source_dtype}, but only scalar numbers, text and dates are supported"
        if self.cell_format is None:
            return None if self.is_forced_text or self.candidate_formats else self._find_type_mismatch()
        if self.ambiguous_formats and self.format_hint not in self.ambiguous_formats:
            if DECIMAL_POINT in self.ambiguous_formats:
                return f"has {self._ambiguous_cell}, whose separator could be for decimals or thousands; pass --decimal"
            return (
                f"has {self._ambiguous_cell}, whose day could be first or second; pass --date-format, such as %d/%m/%Y"
            )
        leading, trailing = self._year_candidates
        if self.cell_format != EXPLICIT_DATE_FORMAT and len(leading) < len(trailing) and max(trailing) <= "31":
            return f"has {min(self.unique_values)!r}, whose year could be first or last; pass --date-format"
        if "%" in self.units and (cell := self._non_percentage_cell):
            return f"has percentages, but {cell} has no % sign, so its scale is ambiguous; correct the value"
        if len(self.units) > 1:
            return f"mixes the units {' and '.join(sorted(self.units))}; convert the values to one unit"
        return None

    def _find_type_mismatch(self) -> str | None:
        """Return an error phrase if the column is mostly numbers, dates or times, but some cell does not parse.

        Return None for text, which includes category codes such as `2`, `3`, `5more`.
        """
        cell_count, number_count = self.non_null_count - self.marker_counts.total(), self.type_match_counts["numbers"]
        has_few_values = len(self.unique_values) <= MAX_TRACKED_VALUES
        has_varied_text = len(self.non_numeric_values) >= MIN_CATEGORY_EVIDENCE_COUNT
        type_name = next((name for name in TYPE_PATTERNS if 2 * self.type_match_counts[name] > cell_count), None)
        if not (type_name or has_varied_text or has_few_values) and number_count >= MIN_CATEGORY_EVIDENCE_COUNT:
            type_name = "numbers"  # a numeric column in which most cells are a marker such as `not measured`
        min_text_count = max(MIN_CATEGORY_EVIDENCE_COUNT, MIN_CATEGORY_TEXT_FRACTION * cell_count)
        has_frequent_text = has_few_values and cell_count - number_count >= min_text_count
        has_codes = self.has_numeric_identifiers or has_frequent_text or has_varied_text
        if type_name is None or (type_name == "numbers" and has_codes and DECIMAL_POINT not in self.fractional_formats):
            return None
        format_names = FORMATS_BY_TYPE.get(type_name, (type_name,))
        # The format that failed last is the most likely one.
        last_mismatch = max(self._first_mismatches[name] for name in format_names if name in self._first_mismatches)
        hint = "pass --date-format" if type_name == "dates" else "pass it to --missing"
        return (
            f"holds {type_name}, but {last_mismatch} does not match their format;"
            f" correct the value, {hint}, or pass the column to --categorical"
        )

    def parse_cells(self, cells: pa.Array) -> pa.Array:
        """Convert trimmed `cells` to `dtype`, with null for missing values."""
        dtype, format_name = self.dtype, self.cell_format
        if cells.null_count == len(cells):
            return pa.nulls(len(cells), dtype)
        if self.source_dtype == pa.string() and self.marker_counts:
            cells = pc.if_else(pc.is_in(cells, pa.array(self.missing_counts.keys(), pa.string())), None, cells)
        if format_name and (self.has_number_formatting or format_name != DECIMAL_POINT):
            cells = self.candidate_formats[format_name].parse(cells)
        if self.format_hint in MICROSECOND_CONVERTERS:
            numbers = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
            microseconds = MICROSECOND_CONVERTERS[self.format_hint](numbers)
            return pa.array(microseconds, from_pandas=True).cast(pa.int64()).cast(TIMESTAMP_TYPE)
        if self.canonical_spellings:
            indices = pc.index_in(cells, pa.array(self.canonical_spellings.keys()))
            return pc.coalesce(pa.array(self.canonical_spellings.values()).take(indices), cells)
        return cells.cast(dtype)

    def parse_local_times(self, cells: pa.Array) -> pd.Series:
        """Convert the `cells` of a date column that `has_utc_offsets` to aware timestamps, in their local time."""
        if cells.type != pa.string():
            return cells.to_pandas()
        pairs = zip(self.parse_cells(cells).tolist(), cell_parsing.parse_time_zones(cells), strict=True)
        return pd.Series([utc and utc.replace(tzinfo=UTC).astimezone(zone) for utc, zone in pairs], dtype=object)


def format_name_list(names: Iterable[str], max_count: int = MAX_LISTED_NAMES) -> str:
    """Return the first `max_count` names, quoted and joined by commas, with the count of any others."""
    names = list(names)
    return ", ".join(map(repr, names[:max_count])) + f" and {len(names) - max_count:,} more" * (len(names) > max_count)


def _extract_units(values: pa.Array) -> set[str]:
    """Return the distinct units, such as `$` or `%`, of formatted numbers."""
    formatted = pc.replace_substring(values.filter(pc.match_substring_regex(values, r"[^-+\d.,]")), "％", "%")
    units = pc.replace_substring_regex(formatted, r"[eE][-+]?\d+$|[-+−–\p{Nd}.,'’()\p{Zs}]|(?i:inf(inity)?)", "")
    return set(filter(None, units.unique().to_pylist()))
