"""Decompression, decoding and reading of a file into batches of raw cells. `column.py` infers their types."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any

import chardet
import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from duckdb.sqltypes import VARCHAR, DuckDBPyType
from python_calamine import SheetVisibleEnum, load_workbook

from ocl_recur.streams.files import arff
from ocl_recur.streams.files.csv_layout import MAX_LINE_BYTES, SEPARATORS, CsvLayout
from ocl_recur.streams.files.file_options import FileOptions
from ocl_recur.streams.files.workbook import check_workbook_size, is_workbook, normalize_workbook_cell

MAX_BATCH_CELLS = 1_000_000  # about 20 MB of text, regardless of the number of columns
MAX_BATCH_ROWS = 65_536
SPARSE_BATCH_FACTOR = 8  # an empty cell takes 4 bytes, whereas each column of a batch has a fixed cost
MAX_JSON_CELLS, MAX_CELLS_PER_BYTE = 50_000_000, 50  # keys × records may not exceed both; dense JSON has 0.1 a byte
LAYOUT_SAMPLE_LINES, LAYOUT_SAMPLE_BLOCKS = 100, 4  # from which the separator and the header are detected
READ_BLOCK_BYTES = 1_000_000
MAX_COLUMNS = 20_000  # far more than a flattened image or an embedding has
MAX_COMPRESSION_RATIO = 200  # guards against decompression bombs; real tables compress 3 to 30 times
MAX_UNCHECKED_DECOMPRESSED_BYTES = 250_000_000  # the ratio is enforced only above this size
MAX_WORKBOOK_BYTES = 2_000_000_000  # decompressed: about a million rows of 50 columns, all loaded into memory
MAIN_SIZE_RATIO = 5  # a sheet this many times as large as any other is selected automatically
MAX_LISTED = 12  # columns or sheets, which keeps an error message to one line
ARFF_WEIGHT_COLUMN = "{weight}"
DECOMPRESSORS_BY_MAGIC: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
FORMATS_BY_SUFFIX = {"csv": "csv", "tsv": "csv", "jsonl": "json", "ndjson": "json", "json": "json", "arff": "arff"}
IGNORED_MEMBERS = r"(?i)(^|/)(\.|__MACOSX|readme)"
FORMAT_PREFIX_PATTERNS = {"json": r"\s*\[?\s*\{", "arff": r"(?i)\s*(%.*\n\s*)*@relation", "csv": ""}
UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WINDOWS_ENCODINGS = [f"cp{page}" for page in (1250, 1251, *range(1253, 1257), 874, 932, 949)]
# The candidates, with weights for near ties. Further ones would be confused with these.
ENCODING_PRIORS = {"cp1252": 1.1, **dict.fromkeys([*WINDOWS_ENCODINGS, "gb18030"], 1), "big5hkscs": 0.2}
ENCODING_PRIORS |= dict.fromkeys(("koi8-r", "iso8859-2", "mac-roman", "cp850", "euc_jis_2004"), 0.9)
DUCKDB_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,  # with more threads, DuckDB buffers far ahead of the requested batch
    "memory_limit": "1GB",
    "arrow_lossless_conversion": True,  # so that sorting preserves types such as UUID
}


class FileReader:
    """Detects the format of a file, and provides its raw cells as the iterator `batches`.

    Intermediate files are written to `temporary_directory`, which must exist until `batches` is exhausted.
    """

    def __init__(self, path: Path, options: FileOptions, temporary_directory: Path) -> None:
        self.options, self.temporary_directory = options, temporary_directory
        self.separator: str | None = None
        """The cell separator of a CSV file or a sheet. None for formats that have native nulls and no totals rows."""
        self.has_declared_types = False
        """Whether the format declares the column types."""
        self.typed_fraction_columns: set[int] = set()
        """The indices of the text columns in which some cells are fractions that the file stores as numbers."""
        self.arff_attributes: dict[str, arff.Attribute] = {}
        self.detected_options: dict[str, Any] = {}
        """The detected encoding, header and sheet, which become `FileOptions.earlier` for a later file."""
        self.assumptions: list[str] = []
        path, file_name = self._decompress_file(path)
        if (magic := _read_magic_bytes(path)).startswith(b"PAR1") or file_name.endswith(".parquet"):
            self.has_declared_types, self.batches = True, _read_parquet(path)
        elif magic.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):  # a zip (xlsx, ods) or OLE2 (xls) container
            self.batches = self._read_csv(self._convert_sheet_to_csv(path), "utf-8", separators=",")
        else:
            encoding = options.encoding or self._detect_encoding(path)
            head = next(_iter_text_blocks(path, encoding, has_lines=False), "")
            if not head.strip():
                raise ValueError("the file is empty")
            if file_name.endswith(".xls") and head.lstrip().startswith("<"):
                raise ValueError("the file is HTML or XML, not a workbook; save it as CSV")
            content_format = next(name for name, pattern in FORMAT_PREFIX_PATTERNS.items() if re.match(pattern, head))
            readers = {"csv": self._read_csv, "json": self._read_json, "arff": self._read_arff}
            self.batches = readers[FORMATS_BY_SUFFIX.get(_get_suffix(file_name), content_format)](path, encoding)

    def _decompress_file(self, path: Path) -> tuple[Path, str]:
        """Return the path and the lowercase name of the decompressed file. An uncompressed file is not copied."""
        name, magic, max_size = path.name.lower(), _read_magic_bytes(path), _compute_max_decompressed_size(path)
        with ExitStack() as stack:
            if openers := [opener for prefix, opener in DECOMPRESSORS_BY_MAGIC.items() if magic.startswith(prefix)]:
                source, name = stack.enter_context(openers[0](path)), re.sub(r"\.(gz|bz2|xz)$", "", name)
            elif magic.startswith(b"PK\3\4") and not is_workbook(archive := stack.enter_context(zipfile.ZipFile(path))):
                members = (member for member in archive.filelist if not re.search(IGNORED_MEMBERS, member.filename))
                sizes = {member.filename: member.file_size for member in members if member.file_size}
                table_sizes = {name: size for name, size in sizes.items() if _get_suffix(name) in FORMATS_BY_SUFFIX}
                name = self._select_member(sizes, table_sizes or sizes, "file")
                source, name = stack.enter_context(archive.open(name)), name.lower()
            else:
                return path, name
            with (output_path := self.temporary_directory / "decompressed").open("wb") as output:
                while output.write(source.read(READ_BLOCK_BYTES)):
                    if output.tell() > max_size:
                        raise ValueError(
                            f"the file expands beyond the limit of {max_size:,} bytes; decompress it first"
                        )
        return output_path, name

    def _select_member(self, member_sizes: dict[str, int], candidate_sizes: dict[str, int], member_type: str) -> str:
        """Return the name of the sheet or zip member to read. `member_type` is `"sheet"` or `"file"`.

        The option `sheet`, or the member of an earlier file, can name any of `member_sizes`. Otherwise the largest of
        `candidate_sizes` is selected if it is `MAIN_SIZE_RATIO` times as large as the next.
        """
        requested = self.options.sheet or self.options.earlier.get(member_type)
        selected, *others = sorted(candidate_sizes, key=lambda name: -candidate_sizes[name]) or [""]
        if matches := [name for name in member_sizes if requested in (name, PurePosixPath(name).name)]:
            selected = matches[0]
            others = [] if self.options.sheet else [name for name in candidate_sizes if name != selected]
        elif not selected:
            raise ValueError("the file is empty")
        elif self.options.sheet or (
            others and candidate_sizes[selected] < MAIN_SIZE_RATIO * candidate_sizes[others[0]]
        ):
            names = ", ".join(map(repr, islice(member_sizes, MAX_LISTED)))
            raise ValueError(f"it contains the {member_type}s {names}; select one with --sheet")
        if others:
            self.assumptions.append(f"Of its {len(member_sizes)} {member_type}s, {selected!r} is read (--sheet).")
        self.detected_options[member_type] = selected
        return selected

    def _convert_sheet_to_csv(self, path: Path) -> Path:
        """Write the selected sheet to a temporary CSV file, since sheets need the same layout and type inference."""
        check_workbook_size(path, min(MAX_WORKBOOK_BYTES, _compute_max_decompressed_size(path)))
        with path.open("rb") as file, load_workbook(file) as workbook:
            sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names}
            visible_names = {info.name for info in workbook.sheets_metadata if info.visible == SheetVisibleEnum.Visible}
        sizes = {name: sheet.height * sheet.width for name, sheet in sheets.items() if sheet.height}
        sheet = sheets[self._select_member(sizes, {name: sizes[name] for name in visible_names & {*sizes}}, "sheet")]
        with (output_path := self.temporary_directory / "sheet").open("w", encoding="utf-8", newline="") as output:
            writer = csv.writer(output, quoting=csv.QUOTE_ALL)
            for row in sheet.iter_rows():
                writer.writerow(cells := list(map(normalize_workbook_cell, row)) if set(row) != {""} else [])
                self.typed_fraction_columns.update(index for index, cell in enumerate(cells) if type(cell) is float)
        return output_path

    def _detect_encoding(self, path: Path) -> str:
        """Return the encoding that chardet detects in the first block with non-ASCII or NUL bytes."""
        with path.open("rb") as file:
            blocks = iter(lambda: file.read(READ_BLOCK_BYTES) + file.readline(READ_BLOCK_BYTES), b"")
            sample = next((block for block in blocks if not block.isascii() or 0 in block), b"")
        sample = re.sub(rb"([\x01-\x7f]{100})(?:[\x01-\x7f]{2})+", rb"\1", sample)  # ASCII dilutes the evidence
        code_pages = [self.options.earlier["encoding"]] if "encoding" in self.options.earlier else [*ENCODING_PRIORS]
        results = chardet.detect_all(sample, True, include_encodings=UNICODE_ENCODINGS + code_pages, compat_names=False)
        best = max(results, key=lambda result: result["confidence"] * ENCODING_PRIORS.get(str(result["encoding"]), 1))
        if (encoding := best["encoding"] or "utf-8") not in UNICODE_ENCODINGS:
            if sample.decode(encoding, "replace") == sample.decode(code_pages[0], "replace"):
                encoding = code_pages[0]  # the more likely one, in case later characters differ
            self.assumptions.append(f"The encoding is assumed to be {encoding} (--encoding).")
            self.detected_options["encoding"] = encoding
        return encoding

    def _read_csv(self, path: Path, encoding: str, separators: str = SEPARATORS) -> Iterator[pa.RecordBatch]:
        """Return batches of string cells, without the title lines and the header lines."""
        lines = _iter_lines(islice(_iter_text_blocks(path, encoding), LAYOUT_SAMPLE_BLOCKS))
        layout = CsvLayout(list(islice(lines, LAYOUT_SAMPLE_LINES)), self.options, separators)
        batch_size = compute_batch_size(len(layout.column_names))
        self.separator = layout.separator
        self.detected_options |= {"header": layout.has_header, "names": layout.column_names}
        self.assumptions += layout.assumptions
        repeated_header_count = 0
        # DuckDB reads a normalized copy, since it supports few encodings, fails on mixed line endings, and treats
        # `[1]` in a file name as a glob pattern.
        with (copy_path := self.temporary_directory / "text").open("w", encoding="utf-8", newline="") as output:
            output.write("\n" * layout.skipped_line_count)  # preserves the line numbers in DuckDB's errors
            for block in _iter_text_blocks(path, encoding, layout.skipped_line_count):
                for line in layout.header_lines:
                    block, match_count = re.subn(f"\n{re.escape(line)}(?=\n|\\Z)", "\n", "\n" + block)
                    block, repeated_header_count = block[1:], repeated_header_count + match_count
                output.write(block)
        if repeated_header_count:
            self.assumptions.append(f"Lines that repeat the header are skipped: {repeated_header_count:,}.")
        sql = """from read_csv(?, auto_detect = false, header = false, delim = ?, quote = '"', escape = '"',
                               columns = ?, compression = 'none')"""
        column_types = {f"c{index}": "VARCHAR" for index in range(len(layout.column_names))}
        return _execute_query(sql, [str(copy_path), layout.separator, column_types], layout.column_names, batch_size)

    def _read_json(self, path: Path, encoding: str) -> Iterator[pa.RecordBatch]:
        """Return flattened batches of string cells from JSON Lines or a JSON array of objects."""
        with (copy_path := self.temporary_directory / "text").open("w", encoding="utf-8", newline="") as output:
            keys = set[str]()
            for block in _iter_text_blocks(path, encoding, has_lines=False):
                output.write(block)
                keys.update(re.findall(r'"([^"\\]*)" ?:', block))
                compute_batch_size(len(keys))  # enforces MAX_COLUMNS before DuckDB allocates a vector for each key
        with duckdb.connect(config=DUCKDB_CONFIG) as database:
            sql = """from read_json(?, records = true, sample_size = -1, compression = 'uncompressed',
                                    map_inference_threshold = -1, field_appearance_threshold = 0) limit 0"""
            columns = database.execute(sql, [str(copy_path)]).description
            # Order the columns as in the record with the most keys. In order of first appearance, a key that appears
            # late would come last and become the default label.
            sql = """select arg_max(keys, len(keys)), count(*) from (select json_keys(json) as keys
                     from read_json_objects(?, format = 'auto', compression = 'uncompressed'))"""
            [(ordered_keys, row_count)] = database.execute(sql, [str(copy_path)]).fetchall()
        index_by_key = {key: index for index, key in enumerate(ordered_keys or ())}
        key_types = sorted(((key, dtype) for key, dtype, *_ in columns), key=lambda item: index_by_key.get(item[0], -1))
        leaf_types: list[str] = []
        column_types = {key: str(dtype) for key, dtype in _to_varchar_types(key_types, leaf_types).items()}
        self.typed_fraction_columns = {index for index, name in enumerate(leaf_types) if name in ("DOUBLE", "JSON")}
        batch_size, byte_count = compute_batch_size(len(leaf_types)), copy_path.stat().st_size
        cell_count, limit = row_count * len(leaf_types), max(MAX_JSON_CELLS, MAX_CELLS_PER_BYTE * byte_count)
        if cell_count > limit:
            raise ValueError(f"its keys × records are {cell_count:,} mostly empty cells, over the limit of {limit:,}")
        sql = "from read_json(?, records = true, columns = ?, compression = 'uncompressed')"
        batch_size *= SPARSE_BATCH_FACTOR if cell_count > byte_count else 1
        return map(_flatten_batch, _execute_query(sql, [str(copy_path), column_types], list(column_types), batch_size))

    def _read_arff(self, path: Path, encoding: str) -> Iterator[pa.RecordBatch]:
        """Yield typed batches, with the row weights in the extra column `ARFF_WEIGHT_COLUMN`."""
        lines = arff.tokenize_lines(_iter_lines(_iter_text_blocks(path, encoding)))
        attributes = arff.parse_attributes(lines)
        self.has_declared_types, self.arff_attributes = True, {attribute.name: attribute for attribute in attributes}
        names, rows = [attribute.name for attribute in attributes], arff.parse_rows(lines, attributes)
        dtypes = [pa.float64() if attribute.is_numeric else pa.string() for attribute in attributes]
        for index, attribute in enumerate(attributes):
            # Integer values of a binary attribute or of the class (the last attribute) are read as in a CSV file.
            categories = attribute.categories
            is_binary_or_class = categories and (len(categories) <= 2 or attribute is attributes[-1])
            if is_binary_or_class and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in categories):
                dtypes[index] = pa.int64()
        for batch_rows in iter(lambda: list(islice(rows, compute_batch_size(len(names)))), []):
            columns = (pa.array(cells, pa.string()) for cells in zip(*batch_rows, strict=True))
            yield pa.record_batch(list(map(pc.cast, columns, [*dtypes, pa.float64()])), [*names, ARFF_WEIGHT_COLUMN])


def compute_batch_size(column_count: int) -> int:
    """Return the number of rows per batch. Raise `ValueError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ValueError(f"the file has {column_count:,} or more columns, and the limit is {MAX_COLUMNS:,}")
    return min(MAX_BATCH_ROWS, MAX_BATCH_CELLS // max(column_count, 1))


def _compute_max_decompressed_size(path: Path) -> int:
    return max(MAX_UNCHECKED_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)


def _get_suffix(file_name: str) -> str:
    return PurePosixPath(file_name).suffix[1:].lower()


def _read_magic_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _iter_text_blocks(path: Path, encoding: str, skipped_line_count: int = 0, has_lines: bool = True) -> Iterator[str]:
    """Yield blocks of text. With `has_lines`, they end with a line, and whitespace-only lines are emptied.

    Byte-order marks are removed everywhere, since concatenated files have several.
    """
    with path.open(encoding=encoding) as file:
        for _ in range(skipped_line_count):
            file.readline()
        while block := file.read(READ_BLOCK_BYTES) + (line_end := file.readline(MAX_LINE_BYTES)):
            if has_lines and len(line_end) == MAX_LINE_BYTES:
                raise ValueError(f"a line is longer than the limit of {MAX_LINE_BYTES / 1e6:g} MB")
            block = block.replace("\ufeff", "")
            yield re.sub(r"\n[^\S\n]+(?=\n|\Z)", "\n", "\n" + block)[1:] if has_lines else block


def _iter_lines(blocks: Iterable[str]) -> Iterator[str]:
    return chain.from_iterable(map(io.StringIO, blocks))


def _execute_query(sql: str, parameters: list[object], names: list[str], batch_size: int) -> Iterator[pa.RecordBatch]:
    """Yield the result of a DuckDB query in batches, with its columns renamed to `names`."""
    with duckdb.connect(config=DUCKDB_CONFIG) as database:
        database.execute("set enable_progress_bar = false")
        for batch in database.sql(sql, params=parameters).to_arrow_reader(batch_size):
            yield batch.rename_columns(names)


def _to_varchar_types(key_types: list[tuple[str, Any]], leaf_types: list[str]) -> dict[str, DuckDBPyType]:
    """Replace the scalar types of JSON keys by VARCHAR, recursively, and append the original ones to `leaf_types`."""
    types, folded_keys = dict(key_types), {name.casefold() for name, _ in key_types}
    for name, dtype in key_types:
        # DuckDB renames the second of `price` and `Price` to `Price_1`, and then finds none of its values.
        if (key := re.sub(r"_\d+$", "", name)) not in types and key.casefold() in folded_keys:
            raise ValueError(f"the key {key!r} also occurs in another letter case")
        leaf_types += [] if dtype.id == "struct" else [str(dtype)]
        if dtype.id == "struct":
            types[name] = duckdb.struct_type(_to_varchar_types(dtype.children, leaf_types))
        elif dtype.id != "list":
            types[name] = VARCHAR
        # Nested and numeric lists keep their type, so that `ColumnParser.find_error` rejects them.
        elif dtype.children[0][1].id not in ("struct", "list", "bigint", "ubigint", "double"):
            types[name] = duckdb.list_type(VARCHAR)
    return types


def _read_parquet(path: Path) -> Iterator[pa.RecordBatch]:
    """Yield flattened batches with any pandas index first. An unnamed index is dropped unless it is temporal."""
    with pq.ParquetFile(path, pre_buffer=False) as file:
        schema, start = file.schema_arrow, 0
        indexes = (schema.pandas_metadata or {}).get("index_columns", ())
        # pandas writes the index last, where it would become the default label, and a range only as metadata.
        names = sorted(schema.names, key=lambda name: name not in indexes)
        ranges: dict = {index["name"]: index for index in indexes if isinstance(index, dict)}
        for batch in file.iter_batches(compute_batch_size(len(names))):
            columns, rows = {}, slice(start, start := start + len(batch))
            for name in ranges.keys() - {None, *names}:
                if len(index := range(*map(ranges[name].get, ("start", "stop", "step")))) == file.metadata.num_rows:
                    columns[str(name)] = pa.array(index[rows])
            for name in names:
                if getattr((cells := batch[name]).type, "extension_name", "") == "pandas.period":
                    cells = pa.array(cells.to_pandas().dt.start_time)
                if not (is_unnamed := re.fullmatch(r"__\w*index\w*__", name)) or pa.types.is_temporal(cells.type):
                    columns["" if is_unnamed else name] = cells
            yield _flatten_batch(pa.record_batch(columns))


def _flatten_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Expand each struct column `a` into columns `a.b`, and join each list of strings into one string."""
    table = pa.Table.from_batches([batch])
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    compute_batch_size(table.num_columns)  # enforces MAX_COLUMNS
    columns = [cells.chunk(0) for cells in table.columns]
    for index, cells in enumerate(columns):
        is_list = pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type)
        if is_list and cells.type.value_type in (pa.string(), pa.large_string(), pa.null()):
            lists = cells.cast(pa.list_(pa.string()))
            columns[index] = pc.binary_join(pa.ListArray.from_arrays(lists.offsets, lists.values.fill_null("")), ", ")
    return pa.record_batch(columns, table.column_names)
