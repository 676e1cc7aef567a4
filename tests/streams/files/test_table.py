import bz2
import gzip
import io
import json
import lzma
import sys
import tracemalloc
import uuid
import zipfile
from datetime import datetime, time

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ocl_recur.core.text_parsing import parse_value
from ocl_recur.streams.files import Table, read_frame, reader

CLEAN_CSV = (
    "when,city,price,open,sold\n2024-01-31T08:00:00,Le Havre,1.5,true,yes\n2024-02-01T09:30:00,Köln,-2.25,false,no\n"
)
EXPECTED_COLUMNS = {
    "when": [datetime(2024, 1, 31, 8), datetime(2024, 2, 1, 9, 30)],
    "city": ["Le Havre", "Köln"],
    "price": [1.5, -2.25],
    "open": [True, False],
    "sold": ["yes", "no"],
}
HEADER, FIRST_LINE, SECOND_LINE = CLEAN_CSV.splitlines()
JSON_LINES = (
    '{"when": "2024-01-31T08:00:00Z", "city": "Le Havre", "price": 1.5, "open": true, "sold": "yes"}\n\n'
    '{"sold": "no", "when": "2024-02-01T10:30:00+01:00", "city": "K\\u00f6ln", "price": "-2.25", "open": false}\n'
)


@pytest.fixture
def read_columns(tmp_path):
    """A function that writes `content` to a file and returns its parsed columns. It stores the `Table` as `.table`."""

    def read_columns(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        read_columns.table = table = Table(tmp_path / name, **options)
        names = [name for name in table.names if name != table.index_column]
        return pa.Table.from_batches(table.batches(names)).to_pydict()

    return read_columns


def get_assumptions(table):
    return table.describe_assumptions(table.names)


def create_zip(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def create_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(content := io.BytesIO())
    return content.getvalue()


def create_csv(cells, separator=","):
    """Return CSV text whose column `a` holds the `|`-separated `cells`."""
    return f"a{separator}b\n" + "".join(f'"{cell}"{separator}x\n' for cell in cells.split("|"))


SHEET_ROWS = [list(EXPECTED_COLUMNS), *zip(*EXPECTED_COLUMNS.values(), strict=True)]
FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "bom and crlf": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "mixed line ends": f"{HEADER}\r\n{FIRST_LINE}\n{SECOND_LINE}\r",
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "spaces": CLEAN_CSV.replace(",", " , ").replace(" Köln ", ' "Köln"'),
    "no-break space": CLEAN_CSV.replace(" ", "\xa0"),
    "title": "Sales\n" + CLEAN_CSV,
    "title with a comma": "Sales, 2024\n\n" + CLEAN_CSV,
    "padded title": "Sales,,,,\n,,,,\n" + CLEAN_CSV,
    "empty rows": f"{HEADER}\n\n{FIRST_LINE}\n   \n,,,,\nNA,?,,,\n{SECOND_LINE}\n,,,,",
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "alternative value formats": CLEAN_CSV.replace("true", "TRUE")
    .replace("1.5", "15E-1")
    .replace("T09:30:00", " 15:00+05:30"),
    "cp1252": CLEAN_CSV.encode("cp1252"),
    "utf-16 with tabs": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "utf-16 without bom": CLEAN_CSV.encode("utf-16-le"),
    "decomposed accents": CLEAN_CSV.replace("ö", "o\u0308"),
    "metadata above header": "# Exported: 2024-03-01\nBy,Ann,,,\n" + CLEAN_CSV,
    "group names above header": "Where,,Sale,,\n" + CLEAN_CSV,
    "separator line": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "concatenated files": f"\ufeffSales\n{HEADER}\n{FIRST_LINE}\n\ufeffSales\n{HEADER}\n{SECOND_LINE}\n",
    "trailing separator in data rows only": f"{HEADER}\n{FIRST_LINE},\n{SECOND_LINE},\n",
    "R's write.csv": f'"",{HEADER}\n"1",{FIRST_LINE}\n"2",{SECOND_LINE}\n',
    "R's write.table": f'{HEADER}\n"a",{FIRST_LINE}\n"b",{SECOND_LINE}\n'.replace("Le Havre", '"Le Havre"').replace(
        ",", " "
    ),
    "pandas' index": f",{HEADER}\n7,{FIRST_LINE}\n7,{SECOND_LINE}\n",
    "total": CLEAN_CSV + "Total,,-0.75,,\n",
    "subtotal, total and a note": (
        f"{HEADER}\n{FIRST_LINE}\n,Subtotal,1.5,,\n{SECOND_LINE}\nGRAND TOTAL:,,-0.75,,\nBy Ann,,,,\n"
    ),
    "footnote": CLEAN_CSV + ",,,,\nSource: the till,,,,\n",
    "bzip2": bz2.compress(CLEAN_CSV.encode()),
    "xz": lzma.compress(CLEAN_CSV.encode()),
    "zip from a Mac": create_zip(
        {"d/": "", "__MACOSX/d/._a.csv": "x" * 999, "d/.DS_Store": "x" * 999, "d/a.csv": CLEAN_CSV}
    ),
    "zip with notes": create_zip({"terms.pdf": "x" * 999, "a.jsonl": JSON_LINES}),
    "workbook": create_workbook(data=SHEET_ROWS),
    "zipped workbook": create_zip({"a.xlsx": create_workbook(data=SHEET_ROWS)}),
    "workbook with notes": create_workbook(
        notes=[["By Ann"], ["May"]],
        data=[[None, "Sales"], [], *([None, *row] for row in SHEET_ROWS), [None, "Total", None, -0.75]],
    ),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_gives_same_rows_as_clean_file(read_columns, variant):
    assert read_columns(FILE_VARIANTS[variant]) == EXPECTED_COLUMNS


def test_every_format_gives_same_rows(read_columns, tmp_path):
    parquet = io.BytesIO()
    pq.write_table(pa.table(EXPECTED_COLUMNS | {"city": pa.array([" Le Havre", "Köln"]).dictionary_encode()}), parquet)
    assert read_columns(parquet.getvalue(), "data.parquet") == EXPECTED_COLUMNS
    assert read_columns(JSON_LINES, "data.jsonl") == EXPECTED_COLUMNS
    assert read_columns(gzip.compress(CLEAN_CSV.encode()), "DATA.CSV.GZ") == EXPECTED_COLUMNS
    assert (
        read_columns(CLEAN_CSV.encode("cp1252"), encoding="cp1252")
        == read_columns(CLEAN_CSV.encode("utf-16"), encoding="utf-16")
        == EXPECTED_COLUMNS
    )
    (tmp_path / "d1.csv").write_text("other\n1\n")
    assert read_columns(CLEAN_CSV, "d[1].csv") == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    "content", [CLEAN_CSV.encode(), gzip.compress(JSON_LINES.encode())], ids=["csv", "gzipped json"]
)
def test_standard_input_is_read(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read_frame("-").to_dict("list") == EXPECTED_COLUMNS


def test_arff_dense_and_sparse_rows(read_columns):
    header = (
        "\ufeff% by hand\n@RELATION r\n@attribute\t'the day' date \"yyyy-MM-dd\"\n@attribute n integer\n"
        "@attribute doors {2,3,5more}\n@attribute class {0,1}\n\n@data\n"
    )
    assert read_columns(header + "2024-01-31, 1.5, 3, 1,\n\n% gap\n?,?,?,?\n{0 2024-02-01, 2 5more}\n", "a.arff") == {
        "the day": [datetime(2024, 1, 31), datetime(2024, 2, 1)],
        "n": [1.5, 0.0],
        "doors": ["3", "5more"],
        "class": [1, 0],
    }


def test_cell_types_are_inferred_per_column(read_columns):
    assert read_columns('0,1,2,"two\nlines"\n007,NA,T,#1\n12,?,F,"a, ""b"""\n,3,T,\'x\n') == {
        "0": ["007", "12", None],
        "1": [None, None, 3],
        "2": ["T", "F", "T"],
        "two\nlines": ["#1", 'a, "b"', "'x"],
    }


def test_partly_numeric_codes_are_categories(read_columns):
    assert read_columns("doors,b\n" + "2,x\n3,x\n4,x\n5more,x\n" * 10)["doors"][:4] == ["2", "3", "4", "5more"]


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        ("1,234.5|-12|1,000,000", ",", [1234.5, -12, 1e6]),
        ("1,234|718", ",", [1234, 718]),
        ("4.312|718", ",", [4.312, 718]),
        ("4.312|718|2.500", ",", [4312, 718, 2500]),
        ("4.312|718|2.500", ";", [4312, 718, 2500]),
        ("4.312|1.000.000", ";", [4312, 1000000]),
        ("4.312|0.125", ";", [4.312, 0.125]),
        ("1.234,5|12", ";", [1234.5, 12]),
        ("1 234,5|1\xa0000|2\u202f000", ";", [1234.5, 1000, 2000]),
        ("1'234.5|CHF 1’000", ";", [1234.5, 1000]),
        ("₹1,23,456|₹12", ",", [123456, 12]),
        ("$5|-$1,200.50|$-3|($4.25)|$ (2)|$ -", ",", [5, -1200.5, -3, -4.25, -2, 0]),
        ("12,50 €|-3 €|1.200 €", ";", [12.5, -3, 1200]),
        ("R$ 1.200,5|R$ 3", ";", [1200.5, 3]),
        ("12 kr.|3,5 kr.", ";", [12, 3.5]),
        ("12.5%|-7 %|100%", ",", [0.125, -0.07, 1]),
        ("(12)|3-|−4|+5|１２", ",", [-12, -3, -4, 5, 12]),
        ("1,5E-3|2", ";", [0.0015, 2]),
        ("1|NA|n/a|NULL|#N/A|\\N|-|None|.|#DIV/0!|nan|<NA>|2", ",", [1, *[None] * 11, 2]),
        ("NA|None|-|NaN|n/a|\\N|EU", ",", ["NA", "None", "-", None, None, None, "EU"]),
        ("true|NA|False", ",", [True, None, False]),
        ("08:30|8:30:15 PM|12:05 am|-", ",", [time(8, 30), time(20, 30, 15), time(0, 5), None]),
        ("+4915112345678|+4915112345679", ",", ["+4915112345678", "+4915112345679"]),
        ("1" * 25 + "|2", ",", ["1" * 25, "2"]),
        ("9007199254740993|1", ",", [9007199254740993, 1]),
        ("02134|10001-1234|60601", ",", ["02134", "10001-1234", "60601"]),
        ("10.0.0.1|192.168.100.200|1.2.3", ",", ["10.0.0.1", "192.168.100.200", "1.2.3"]),
        ("May|June|March", ",", ["May", "June", "March"]),
        ("Room 2024|Gate 1999", ",", ["Room 2024", "Gate 1999"]),
        ("12-ABC-34|13-XYZ-35", ",", ["12-ABC-34", "13-XYZ-35"]),
        ("Shell|Total|BP|Total", ",", ["Shell", "Total", "BP", "Total"]),
    ],
)
def test_formatted_values_are_parsed(read_columns, cells, separator, expected):
    assert read_columns(create_csv(cells, separator))["a"] == expected


@pytest.mark.parametrize("batch_size", [4, 1000])
@pytest.mark.parametrize(
    ("footer", "expected_row_count"),
    [
        (";36;1.804,00 €", 8),
        (";;1.804,00 €\n;;", 8),
        ("All shops;36;1.804,00 €", 8),
        (";3,6E+01;1.804,00 €", 8),
        (";36;1.700,00 €", 9),
        ("north;9;1.804,00 €", 9),
        (";9;", 9),
    ],
)
def test_totals_row_is_detected_by_column_sums(read_columns, monkeypatch, batch_size, footer, expected_row_count):
    monkeypatch.setattr(reader, "MAX_BATCH_ROWS", batch_size)
    body = "".join(f"north;{k};{50 * k},50 €\n" for k in range(1, 9))
    assert len(read_columns(f"shop;items;sales\n{body}{footer}\n")["items"]) == expected_row_count
    assert any("totals" in sentence for sentence in get_assumptions(read_columns.table)) == (expected_row_count == 8)


@pytest.mark.parametrize(
    "date_format",
    [
        *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y", "%Y/%m/%d", "%Y年%m月%d日", "%d %b %Y", "%d-%b-%y", "%d%b%Y"),
        *("%B %d, %Y", "%A, %d %B %Y", "%a %m/%d/%Y", "%Y-%b-%d", "%Y%m%d", "%d.%m.%Y %H:%M", "%d.%m.%Y, %H:%M:%S"),
        *("%m/%d/%Y %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S GMT", "%d/%b/%Y:%H:%M:%S +0000", "%a %b %d %H:%M:%S %Y"),
        *("%Y-%m-%d %H:%M:%S UTC", "%Y-%m-%dT%H:%M:%S.000Z", "%b %d, %Y at %I:%M %p", "%d%b%Y:%H:%M:%S"),
    ],
)
def test_date_formats_are_detected(read_columns, date_format):
    timestamps = [datetime(2024, 2, 1, 0, 5), datetime(2024, 5, 31, 20, 30), datetime(2023, 12, 3, 12)]
    cells = [timestamp.strftime(date_format) for timestamp in timestamps]
    assert read_columns("date" + create_csv("|".join(cells) + "|n/a")[1:])["date"] == [
        *(datetime.strptime(cell, date_format) for cell in cells),
        None,
    ]


def test_month_names_and_utc_offsets_are_parsed(read_columns):
    cells = "3. März 2024|3 de marzo de 2024|3rd March 2024|3 mars 2024|3/3/2024 01:00+01:00"
    assert read_columns(create_csv(cells))["a"] == [datetime(2024, 3, 3)] * 5
    assert read_columns(create_csv("2024-03|Mar 2024"))["a"] == [datetime(2024, 3, 1)] * 2


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("Wed Jan 31 2024 08:30:15 GMT+0100 (Central European Standard Time)", "2024-01-31 08:30:15+01:00"),
        ("Wed Jan 31 08:30:15 GMT-05:00 2024", "2024-01-31 08:30:15-05:00"),
        ("31.01.2024 08:30 UTC+1", "2024-01-31 08:30:00+01:00"),
        ("1/31/2024 8:30 PM GMT-5", "2024-01-31 20:30:00-05:00"),
        ("2024-01-31 08:30:15.5 +0530 IST", "2024-01-31 08:30:15.500000+05:30"),
        ("2024-01-31T08:30-03:00[America/Sao_Paulo]", "2024-01-31 08:30:00-03:00"),
        ("2024-01-31 08-30-15-0500", "2024-01-31 08:30:15-05:00"),
        *(
            (f"2024-01-31{clock}", "2024-01-31 08:05:15")
            for clock in (" 08-05-15", "_08_05_15", "-08.05.15", " 080515")
        ),
        *((f"2024-01-31 {clock}", "2024-01-31 08:05:00") for clock in ("08-05", "8.05", "08h05", "08:05 GMT")),
        *((text, "2024-01-01 00:00:00") for text in ("styczeń 2024", "Январь 2024", "1 января 2024 г.", "leden 2024")),
    ],
)
def test_model_receives_local_time_and_batch_has_utc(read_columns, cell, expected):
    utc = pd.to_datetime(expected, utc=True).tz_localize(None)
    assert read_columns(create_csv(f"{cell}|{cell}|"))["a"] == [utc, utc, None]
    _, X = next(read_columns.table.iter_frames(["a"], {"a": "a"}))
    assert str(X["a"][0]) == expected and pd.isna(X["a"][2])


def test_typed_number_is_not_parsed_with_decimal_comma_of_text(read_columns):
    rows = [["kg", "mixed", "price", "units"], [4.312, 1.275, "2,50", "1.200"], [2, "3,5", "3,10", "718"]]
    expected = {"kg": [4.312, 2], "mixed": [1.275, 3.5], "price": [2.5, 3.1], "units": [1200, 718]}
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    for options in ({}, {"decimal": ","}):
        assert read_columns(create_workbook(data=rows), "a.xlsx", **options) == expected
        assert read_columns(json.dumps(records), "a.json", **options) == expected
    assert read_columns(json.dumps([{"a": record} for record in records]), "a.json")["a.kg"] == [4.312, 2]


def test_named_range_and_period_index_of_parquet_file_are_read(read_columns, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BATCH_ROWS", 2)
    frame = pd.DataFrame({"y": [1, 2, 3]}, pd.RangeIndex(2020, 2023, name="year"))
    assert list(read_columns(frame.to_parquet()).items()) == [("year", [2020, 2021, 2022]), ("y", [1, 2, 3])]
    periods = pd.period_range("2020", periods=3, freq="Y", name="year")
    assert read_columns(frame.set_axis(periods).to_parquet())["year"] == list(periods.start_time)


def test_sorting_preserves_parquet_types(read_columns):
    ids = [uuid.UUID(int=2), uuid.UUID(int=1)]
    columns = {"t": [2, 1], "id": pa.array([id.bytes for id in ids], pa.uuid()), "ok": [True, None]}
    pq.write_table(pa.table(columns | {"wait": pa.array([1500, 0], pa.duration("ms"))}), content := io.BytesIO())
    read_columns(content.getvalue())
    read_columns.table.sort_rows("t")
    batch = next(read_columns.table.batches(["id", "ok", "wait"]))
    assert batch.to_pydict() == {"id": ids[::-1], "ok": [None, True], "wait": [0, 1.5]}


def test_sparse_json_is_read_in_large_batches_up_to_limit(read_columns, monkeypatch):
    lines = "".join(f'{{"k{index}": 1.5}}\n' for index in range(100))
    monkeypatch.setattr(reader, "MAX_BATCH_CELLS", 2000)
    assert read_columns(lines, "a.jsonl")["k7"] == [None] * 7 + [1.5] + [None] * 92
    assert len(list(read_columns.table.batches(["k7"]))) == 1
    monkeypatch.setattr(reader, "MAX_JSON_CELLS", 9000)
    monkeypatch.setattr(reader, "MAX_CELLS_PER_BYTE", 1)
    with pytest.raises(ValueError, match="10,000 mostly empty cells, over the limit of 9,000"):
        read_columns(lines, "a.jsonl")


def test_long_line_is_rejected_without_being_read(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n" + "1," * 15_000_000)
    tracemalloc.start()
    with pytest.raises(ValueError, match="a line is longer than the limit of 2 MB"):
        Table(tmp_path / "a.csv", encoding="utf-8")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 25_000_000


def test_unambiguous_column_resolves_format_of_ambiguous_column(read_columns):
    columns = read_columns("units;price;sent;came\n4.312;1,5;01/02/2024;13/02/2024\n718;2;02/02/2024;14/02/2024\n")
    assert (columns["units"], columns["sent"][0]) == ([4312, 718], datetime(2024, 2, 1))
    assert get_assumptions(read_columns.table) == [
        "Read with a decimal comma (--decimal), in 'units', 'price'.",
        "Read with the day first (--date-format), in 'sent', 'came'.",
    ]


def test_assumptions_list_skipped_rows_and_are_empty_for_clean_file(read_columns):
    read_columns(CLEAN_CSV)
    assert get_assumptions(read_columns.table) == []
    read_columns(
        f"Sales\n{HEADER}\n{FIRST_LINE}\n{HEADER}\n{SECOND_LINE.replace('-2.25', '-')}\nTotal,,1.5,,\n".encode("cp1252")
    )
    for sentence, expected_text in zip(
        get_assumptions(read_columns.table), ["--encoding", "line 2", "repeat", "'Total'", "'-'"], strict=True
    ):
        assert expected_text in sentence


@pytest.mark.parametrize(
    ("content", "expected_row_count"),
    [
        ("0.5,1\n0.7,0\n", 2),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", 2),
        ("2024-01-01,u1,?,no\n2024-01-02,u2,3,no\n", 2),
        ("x,s,p\nx,y,e\nb,s,p\n", 3),
        ("text,spam\nhello,ham\nbuy,spam\n", 2),
        ("0,1,2\n0,1,2\n5,3,1\n", 2),
        ("0,1,label\n0.5,0.2,a\n0.1,0.3,b\n", 2),
        ("400.5,401,402.5,404,406,class\n" + "0.5,0.2,1,1,1,a\n" * 2, 2),
        ("name,2019,2020\nAnn,3,4\nBo,5,1\n", 2),
        ('"a","b"\n"r1",x,u\n"r2",z,v\n', 2),
        ('a,b\nx,u\n"a","b"\nz,v\na,b', 2),
    ],
)
def test_header_is_distinguished_from_data(read_columns, content, expected_row_count):
    assert {len(values) for values in read_columns(content).values()} == {expected_row_count}


def test_encoding_is_detected_from_late_non_ascii_text(read_columns, monkeypatch):
    monkeypatch.setattr(reader, "READ_BLOCK_BYTES", 10_000)
    cities_by_encoding = {
        "cp1251": "Москва Тверь",
        "cp932": "東京 大阪 さいたま",
        "cp1250": "Plzeň Ústí Třebíč",
        "cp1252": "España Peña",
        "mac_roman": "Zürich Málaga Besançon",
        "iso8859_2": "Łódź Gdańsk Śląsk",
        "big5": "台北 高雄 新竹市",
        "utf-8": "Zürich",
    }
    for encoding, cities in cities_by_encoding.items():
        text = "a,b\n" + "x,1\n" * 3000 + "".join(f"{city},2\n" for city in cities.split()) * 7
        assert read_columns(text.encode(encoding))["a"][-1] == cities.split()[-1]
    with pytest.raises(ValueError, match=r"not UTF-8 text; pass --encoding"):
        read_columns(CLEAN_CSV.encode("cp1252"), encoding="utf-8")


def test_ids_and_free_text_stay_text(read_columns):
    tickets = [f"PC {row}" if row % 3 == 0 else str(row + 100) for row in range(90)]
    assert read_columns(create_csv("|".join(tickets)))["a"] == tickets
    notes = ["2024-01-31 was a bad day", "a line\nTotal,1\nand more", "long " * 50_000 + "end"]
    assert read_columns(create_csv("|".join(notes)))["a"] == notes


def test_nested_records_are_flattened(read_columns, tmp_path):
    lines = '{"user": {"age": 30, "home": {"since": "13/02/2024"}}, "tags": ["new", "big sale"], "y": "NA"}\n'
    lines += '{"user": null, "tags": [], "y": "EU"}\n{"y": "EU"}\n'
    expected = {
        "user.age": [30, None, None],
        "user.home.since": [datetime(2024, 2, 13), None, None],
        "tags": ["new, big sale", None, None],
        "y": ["NA", "EU", "EU"],
    }
    assert read_columns(lines, "a.jsonl") == expected
    pd.read_json(io.StringIO(lines), lines=True).to_parquet(tmp_path / "a.parquet")
    assert read_columns((tmp_path / "a.parquet").read_bytes(), "a.parquet") == expected


def test_parquet_text_is_kept_and_index_comes_first(read_columns):
    frame = pd.DataFrame({"country": ["NA", "?", "null"], "y": ["NA", "NA", "7"]})
    assert read_columns(frame.set_index("country").to_parquet()) == frame.to_dict("list")
    assert read_columns.table.names == ["country", "y"]
    assert read_columns(frame.set_axis([5, 3, 9]).to_parquet()) == frame.to_dict("list")
    days = pd.date_range("2024-01-01", periods=3)
    assert list(read_columns(frame.set_axis(days).to_parquet()).values()) == [
        list(days),
        *frame.to_dict("list").values(),
    ]


def test_arff_quoting_comments_dates_and_weights_follow_weka(read_columns):
    text = (
        "@relation 'r 1' % why\n@attribute 'Purchase date' numeric % in days\n"
        "@attribute day date \"dd/MM/yyyy 'at' HH:mm\"\n@attribute \"it's\" string\n@attribute region{NA,'E U',null}\n"
        "@data\n1\t'01/02/2024 at 08:30'\t'5% \\'off\\''\tNA % first\n2,?,'?','E U', {2.5}\n{0 3, 3 null}, {2}\n"
    )
    assert read_columns(text, "a.arff") == {
        "Purchase date": [1, 2, 3],
        "day": [datetime(2024, 2, 1, 8, 30), None, None],
        "it's": ["5% 'off'", "?", None],
        "region": ["NA", "E U", "null"],
    }


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(b"1,2\n" * 10**6),
        create_zip({"a.csv": "1,2\n" * 10**6}),
        create_zip({"content.xml": " " * 4 * 10**6}),
    ],
    ids=["gzip", "zip", "workbook"],
)
def test_excessive_compression_ratio_raises_error(read_columns, monkeypatch, content):
    monkeypatch.setattr(reader, "MAX_UNCHECKED_DECOMPRESSED_BYTES", 10**6)
    with pytest.raises(ValueError, match=r"the file expands .* limit"):
        read_columns(content)


def test_distant_cell_is_rejected_before_sheet_is_loaded(read_columns, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["AB200000"] = 1
    workbook.save(content := io.BytesIO())
    ods_xml = (
        '<table:table table:name="a"><table:table-row table:number-rows-repeated="199999"><table:table-cell/>'
        '</table:table-row><table:table-row><table:table-cell table:number-columns-repeated="27"/>'
        '<table:table-cell office:value-type="float" office:value="1"/></table:table-row></table:table>'
    )
    monkeypatch.setattr(reader, "load_workbook", None)
    for file_content in (content.getvalue(), create_zip({"content.xml": ods_xml})):
        with pytest.raises(ValueError, match=r"limit of 2,000,000 cells.* row 200,000 and column 28"):
            read_columns(file_content, "workbook")


@pytest.mark.parametrize("text", ["-12.5", "1e-3", "2024-01-31", "2024-01-31T08:00", "08:30", "n/a", "web", "007"])
def test_parse_value_matches_cell_parsing(read_columns, text):
    assert read_columns(create_csv(text))["a"] == [parse_value(text)]


def test_offset_is_kept_by_parse_value_and_converted_to_utc_in_a_batch(read_columns):
    text = "2024-01-31T08:00+01:00"
    assert parse_value(text).isoformat(timespec="minutes") == text
    assert read_columns(create_csv(text))["a"] == [parse_value("2024-01-31T07:00")]


def test_parse_value_keeps_digit_strings_as_text():
    assert [parse_value(text) for text in ("12", "12e3", "2024-02-31", "NA")] == ["12", "12e3", "2024-02-31", "NA"]


def test_cell_in_late_batch_determines_column_type(read_columns, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BATCH_ROWS", 4)
    assert read_columns("a,b\n" + "1,\n" * 9 + "0.4,late\n") == {"a": [1.0] * 9 + [0.4], "b": [None] * 9 + ["late"]}


def test_options_resolve_ambiguous_formats(read_columns):
    content = "day,doors\n01/02/2024,2\n13/02/2024,3\n14/02/2024,5more\n"
    columns = read_columns(content, date_format="%d/%m/%Y", categorical=["Doors"])
    assert columns["day"][0] == datetime(2024, 2, 1)
    assert columns["doors"] == ["2", "3", "5more"]
    assert read_columns(create_csv("4.312|718", ";"), decimal=",")["a"] == [4312, 718]
    assert read_columns(create_csv("4.312|718", ";"), decimal=".")["a"] == [4.312, 718]
    assert read_columns(create_csv("-999|7|later"), missing=["-999", "later"])["a"] == [None, 7, None]
    assert read_columns("a,b\nc,d\n", header=False) == {"column 1": ["a", "c"], "column 2": ["b", "d"]}
    assert read_columns("0.5,7\n1,2\n", header=True) == {"0.5": [1], "7": [2]}
    assert read_columns(create_workbook(May=SHEET_ROWS[:2], June=SHEET_ROWS), sheet="May")["sold"] == ["yes"]
    assert read_columns(create_csv("24-01-13|24-01-14"), date_format="%y-%m-%d")["a"][0] == datetime(2024, 1, 13)
    with pytest.raises(ValueError, match="'01/13/2024' in row 2"):
        read_columns(create_csv("01/02/2024|01/13/2024"), date_format="%d/%m/%Y")


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", "a,b,c\n1,2,x\n3,4\n5,6,y\n", "unequal length: line 3 should have 3 cells.*has 2"),
        ("a.csv", "a,b,c\n1,2,x\n3,4,5,6\n3,4,y,7\n", "unequal length: line 3"),
        ("a.csv", "a,b\n1,2,3\n4,5,6\n7,8,9\n", "unequal length: line 2"),
        ("a.csv", 'a,b\n1,"x\n2,y\n', "quotation mark in line 2"),
        ("a.csv", create_csv("1|2|about 3"), "column 'a' holds numbers, but 'about 3' in row 3.*--missing"),
        ("a.csv", create_csv("later|" * 50 + "|".join(map(str, range(40)))), "'later' in row 1"),
        ("a.csv", create_csv("1.5 kg|2.5 kg"), "'1.5 kg' in row 1"),
        ("a.csv", create_csv("$5|€6"), r"mixes the units \$ and €"),
        ("a.csv", create_csv("12,34.5|1.5"), "'12,34.5' in row 1"),
        ("a.csv", "a;b\n1,234;x\n999;y\n", "'1,234' in row 1.*decimals or thousands"),
        ("a.csv", create_csv("4.312|718", ";"), "'4.312' in row 1.*--decimal"),
        ("a.csv", create_csv("1.5|2,5", ";"), "'2,5' in row 2"),
        ("a.csv", create_csv("13/01/2024|01/13/2024"), "'01/13/2024' in row 2"),
        ("a.csv", create_csv("24-01-13|24-01-14"), "year could be first or last.*--date-format"),
        ("a.csv", create_csv("1 Jan 2024|2 Foo 2024"), "'2 Foo 2024' in row 2"),
        ("a.csv", create_csv("08:30|09:15|25:00"), "'25:00' in row 3"),
        ("a.csv", "0.5,rare\n" + "0.7,usual\n" * 4, "line 1 could be names or data; pass --header"),
        ("a.csv", "a,b\n01/02/2024,x\n", "'01/02/2024' in row 1.*--date-format"),
        ("a.csv", "a,b\n2024-02-01,x\n2024-02-31,y\n", "'2024-02-31' in row 2"),
        ("a.csv", "a,a \n1,2\n", "two columns are named 'a'"),
        ("a.csv", "a,b\n", "has no rows"),
        ("a.jsonl", "", "empty"),
        ("a.jsonl", '{"a": 1}\n{"a":', "record 2 is not valid JSON"),
        ("a.jsonl", '{"a": [1]}\n', "column 'a' holds list"),
        ("a.jsonl", '{"a": 1}\n{"A": 2}\n', "another letter case"),
        ("a.csv.gz", gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-9], "ended before"),
        ("a.parquet", b"PAR1 and no more", "Parquet"),
        ("a.arff", "@relation r\n@attribute a {x,y}\n@data\nx\nz\n", "line 5 has 'z', which is not declared"),
        ("a.arff", "@relation r\n@attribute a real\n@data\n1\n1,2\n", "line 5 should have 1 values, but has 2"),
        ("a.arff", "@relation r\n@attribute a real\n@data\n{3 1}\n", "line 4 must contain pairs"),
        ("a.arff", "@relation r\n@attribute a relational\n", "line 2 declares no"),
        (
            "a.xlsx",
            create_workbook(May=SHEET_ROWS, June=SHEET_ROWS),
            "the sheets 'May', 'June'; select one with --sheet",
        ),
        ("a.xlsx", create_workbook(), "empty"),
        ("a.xlsx", create_workbook(data=SHEET_ROWS)[:-200], "zip"),
        (
            "a.zip",
            create_zip({"a.csv": CLEAN_CSV, "b.csv": CLEAN_CSV}),
            "the files 'a.csv', 'b.csv'; select one with --sheet",
        ),
        ("a.xls", b"<html>", "not a workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_invalid_file_raises_one_line_error(read_columns, name, content, expected_message):
    with pytest.raises(ValueError, match=expected_message) as error_info:
        read_columns(content, name)
    assert name in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_unselected_column_may_have_invalid_cells(tmp_path):
    (tmp_path / "a.csv").write_text("Unit Price,junk\n1,1\n2,2\n3,oops\n")
    assert read_frame(tmp_path / "a.csv", columns=["unit_price"]).to_dict("list") == {"unit_price": [1, 2, 3]}


@pytest.mark.parametrize("units", ["°C,,kW", "-,,-", "[m/s²],,%"])
def test_units_row_is_skipped(read_columns, units):
    read_columns(f"heat,town,load\n{units}\n1.5,Oslo,3\nNA,Bergen,4\n")
    assert read_columns.table.row_count == 2 and "A row of units" in get_assumptions(read_columns.table)[0]
    assert read_columns.table.columns["load"].dtype == pa.int64()


@pytest.mark.parametrize("first_row", ["NA,,none", "-,Oslo,-", "-,,3"])
def test_first_row_with_missing_values_is_data(read_columns, first_row):
    read_columns(f"heat,town,load\n{first_row}\n1.5,Oslo,3\n2.5,Bergen,4\n")
    assert read_columns.table.row_count == 3
