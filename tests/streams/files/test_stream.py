import runpy
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from ocl_recur.streams.files import FileStream, SavedSchema, reader

ROW_COUNT = 400
ROW_INDICES = np.arange(ROW_COUNT)
RNG = np.random.default_rng(0)


@pytest.fixture
def write_csv(tmp_path):
    def write_csv(**columns):
        pd.DataFrame({"x": ROW_INDICES % 7} | columns).to_csv(tmp_path / "data.csv", index=False)
        return tmp_path / "data.csv"

    return write_csv


@pytest.mark.parametrize(
    ("labels", "is_regression"),
    [
        (ROW_INDICES % 2, False),
        (ROW_INDICES % 3 * 1.0, False),
        (RNG.choice([200, 301, 404, 500], ROW_COUNT), False),
        (RNG.integers(0, 45, ROW_COUNT), False),
        (RNG.integers(1, 27, ROW_COUNT), False),
        (RNG.binomial(6, 0.5, ROW_COUNT) + 3, False),
        (RNG.poisson(6, ROW_COUNT), True),
        (RNG.geometric(0.1, ROW_COUNT) - 1, True),
        (RNG.integers(18, 63, ROW_COUNT), True),
        (RNG.integers(50_000, 900_000, ROW_COUNT), True),
        (ROW_INDICES % 150, False),
        (np.where(ROW_INDICES % 2, "a", "b"), False),
        (ROW_INDICES / 7, True),
        (ROW_INDICES % 4 / 2, True),
        (ROW_INDICES % 150 * 3, True),
    ],
)
def test_task_is_inferred_from_label_values(write_csv, labels, is_regression):
    stream = FileStream(write_csv(y=labels))
    assert stream.regression is is_regression
    assert next(stream.chunks()).y.tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("name", "labels", "is_regression"),
    [
        ("visitCount", ROW_INDICES % 5, True),
        ("age", ROW_INDICES % 45, True),
        ("price", ROW_INDICES, True),
        ("high_price", ROW_INDICES % 2, False),
        ("age_group", ROW_INDICES % 5, False),
        ("class", RNG.geometric(0.1, ROW_COUNT), False),
    ],
)
def test_task_of_integer_labels_depends_on_column_name(write_csv, name, labels, is_regression):
    assert FileStream(write_csv(**{name: labels})).regression is is_regression


@pytest.mark.parametrize("ids", [ROW_INDICES, [f"u{i}" for i in ROW_INDICES]], ids=["numbers", "text"])
def test_id_label_raises_error_before_whole_file_is_read(write_csv, monkeypatch, ids):
    monkeypatch.setattr(reader, "MAX_BATCH_ROWS", 50)
    text = (path := write_csv(order=ids)).read_text()
    path.write_text(text + text.split("\n", 1)[1] * 500 + "a,row,too,long\n")
    with pytest.raises(ValueError, match=r"the label 'order' \(the last column; see --label\) .* like an id"):
        FileStream(path)


def test_repeating_id_label_raises_error(write_csv):
    with pytest.raises(ValueError, match=r"'customer_id' .* looks like an id"):
        FileStream(write_csv(customer_id=ROW_INDICES % 150 * 3))


@pytest.fixture
def open_stream(tmp_path):
    def open_stream(text, name="day.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return FileStream(tmp_path / name, **options)

    return open_stream


def get_first_chunk(stream):
    return next(stream.chunks())


def create_saved_schema(stream, text_features=()):
    """Return the `SavedSchema` of a model that was trained on `stream`."""
    fields = dict(stream.schema_fields)
    fields["last_nonempty_features"], fields["always_empty_features"] = fields.pop("latest"), fields.pop("empty")
    return SavedSchema(stream.features, text_features, stream.regression, bool(fields["classes"]), **fields)


def test_labels_that_differ_in_case_are_merged(open_stream):
    text = "x,y\n1,Yes\n2,yes\n3,yes\n4,NO\n5,NaN\n"
    assert get_first_chunk(stream := open_stream(text)).y.tolist() == ["yes", "yes", "yes", "NO", None]
    assert "'Yes'" in stream.assumed[-1]
    assert get_first_chunk(open_stream("x,y\n1,YES\n2,no\n", precedent=create_saved_schema(stream))).y.tolist() == [
        "yes",
        "NO",
    ]
    assert get_first_chunk(open_stream(text, categorical=["y"])).y.tolist()[:2] == ["Yes", "yes"]


def test_na_in_text_label_requires_option_only_for_first_file(open_stream):
    text = "x,y\n1,EU\n2,NA\n"
    with pytest.raises(ValueError, match=r"'NA' in 1 rows.*--missing NA.*--categorical 'y'"):
        open_stream(text)
    for options, label in [({"missing": ["NA"]}, None), ({"categorical": ["y"]}, "NA")]:
        assert get_first_chunk(stream := open_stream(text, **options)).y.tolist() == ["EU", label]
        assert get_first_chunk(open_stream(text, precedent=create_saved_schema(stream))).y.tolist() == ["EU", label]
    assert get_first_chunk(open_stream('[{"x": 1, "y": "EU"}, {"x": 2, "y": "NA"}]', "day.json")).y.tolist() == [
        "EU",
        "NA",
    ]


def test_later_file_is_parsed_with_saved_schema(open_stream):
    text = "day;units;shop;y\n13/01/2024;1.000.000;Plzeň České;a\n14/01/2024;5;Plzeň České;b\n"
    stream = open_stream(text.encode("cp1250"), encoding="cp1250")
    for _ in range(2):  # the formats must persist through more than one later file
        stream = open_stream(
            "day;units;shop;y\n01/02/2024;4.312;ň;a\n".encode("cp1250"), precedent=create_saved_schema(stream, ["shop"])
        )
        assert get_first_chunk(stream).X.iloc[0].tolist() == [datetime(2024, 2, 1), 4312, "ň"]
    stream = open_stream("day;units;shop;y\n01/02/2024;007;08:30;a\n", precedent=create_saved_schema(stream, ["shop"]))
    assert get_first_chunk(stream).X.iloc[0].tolist() == [datetime(2024, 2, 1), 7, "08:30"]
    with pytest.raises(ValueError, match="'day' holds numbers, but the model expects dates"):
        open_stream("day;units;shop;y\n45292;1;x;a\n", precedent=create_saved_schema(stream, ["shop"]))
    assert "a spreadsheet's dates" in open_stream("day,y\n45292,a\n").assumed[0]
    headerless = open_stream("x,s,p\nx,y,e\nb,s,p\n")
    assert open_stream("b,y,e\n", precedent=create_saved_schema(headerless, headerless.features)).rows == 1


@pytest.mark.parametrize("times", [["2024-01-01", "2024-01-02"], [1704067200, 1704153600]], ids=["dates", "unix"])
def test_time_is_feature_unless_saved_schema_omits_it(open_stream, times):
    text = "at,y\n{},1.5\n{},2.5\n".format(*times)
    expected_dates = {"at": [datetime(2024, 1, 1), datetime(2024, 1, 2)]}
    assert get_first_chunk(stream := open_stream(text, time="at")).X.to_dict("list") == expected_dates
    assert get_first_chunk(open_stream(text, precedent=create_saved_schema(stream))).X.to_dict("list") == expected_dates
    schema_without_time = SavedSchema(["x"], [], True, None, label="y", time="at")
    assert open_stream(f"at,x,y\n{times[0]},1,1.5\n", precedent=schema_without_time).features == ["x"]


def test_row_index_is_not_feature_unless_saved_schema_has_it(open_stream):
    assert open_stream(",x,y\n0,5,a\n1,6,b\n").features == ["x"]
    assert open_stream(",x,y\n2024-01-01,5,a\n").features == ["column 1", "x"]
    saved_schema = SavedSchema(["column 1", "x"], [], False, True, label="y")
    assert open_stream(",x,y\n0,5,a\n1,6,b\n", precedent=saved_schema).features == ["column 1", "x"]


def test_sample_weights_are_read_and_validated(open_stream):
    arff_stream = open_stream("@relation r\n@attribute x real\n@attribute y {a,b}\n@data\n1,a,{2.5}\n2,b\n", "a.arff")
    for stream in (arff_stream, open_stream("x,y,w\n1,a,2.5\n2,b,\n", weight="w")):
        assert (stream.features, stream.label, next(stream.chunks()).weight.tolist()) == (["x"], "y", [2.5, 1])
    assert next(open_stream("x,y\n1,a\n").chunks()).weight is None
    with pytest.raises(ValueError, match="weights in 'w' must be"):
        open_stream("x,y,w\n1,a,-3\n", weight="w")


def test_currency_label_is_regression_target(open_stream):
    assert open_stream("x,y\n1,$5\n2,$9\n3,$7\n").regression


def test_task_option_overrides_inference(write_csv):
    assert FileStream(write_csv(y=ROW_INDICES), task="regression").regression
    assert not FileStream(write_csv(y=ROW_INDICES % 4 / 2), task="classification").regression


def test_columns_with_roles_are_not_features(write_csv):
    path = write_csv(Y=ROW_INDICES % 2, season=ROW_INDICES // 100, at=ROW_INDICES, junk=[1, 2, 3, "oops"] * 100)
    chunk = next(FileStream(path, "y", concept="season", time="at", drop=["junk"]).chunks())
    assert list(chunk.X) == ["x"]
    assert (chunk.concept[-1], chunk.time[-1]) == (3, ROW_COUNT - 1)
    assert FileStream(write_csv(y=ROW_INDICES % 2, concept=ROW_INDICES // 100), "y").features == ["x"]
    with pytest.raises(ValueError, match="'y' is assigned two roles"):
        FileStream(write_csv(y=ROW_INDICES % 2), "y", concept="y")


def test_integer_labels_stay_integers_with_missing_values(write_csv):
    assert repr(next(FileStream(write_csv(y=[1, None, 0, 1] * 100)).chunks()).y[:3].tolist()) == "[1, None, 0]"


def test_free_text_is_kept_and_embedding_example_converts_it_to_features(write_csv, monkeypatch, tmp_path):
    path = write_csv(note=[f"the {i}th thing went wrong" if i else None for i in ROW_INDICES], y=ROW_INDICES % 2)
    assert get_first_chunk(FileStream(path)).X["note"][1] == "the 1th thing went wrong"
    model = SimpleNamespace(encode=lambda texts: np.array([[len(text), 1] for text in texts], np.float32))
    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=lambda name: model))
    monkeypatch.setattr(sys, "argv", ["", str(path), "--column", "note", "--out", str(tmp_path / "out.parquet")])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "text_embeddings.py"), run_name="__main__")
    X = next(FileStream(tmp_path / "out.parquet").chunks()).X
    assert list(X) == ["x", "note_0", "note_1"]
    np.testing.assert_array_equal(X["note_0"][:2], [np.nan, 24])


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1, "sold": "yes"}\n{"a": 2, "late": 5, "sold": "no"}\n',
        '{"a": 1}\n{"a": 2, "late": 5, "sold": "no"}\n{"late": 6}\n',
        '[{"a": 1, "sold": "yes"},\n {"late": 5, "sold": "no"}]',
    ],
    ids=["key appears late", "most labels missing", "no record has every key"],
)
def test_default_label_of_json_records_is_last_key(tmp_path, text):
    (tmp_path / "data.json").write_text(text)
    stream = FileStream(tmp_path / "data.json")
    assert (stream.label, set(stream.features)) == ("sold", {"a", "late"})


def test_serial_day_time_column_is_parsed_as_dates_if_named_date(open_stream):
    text = "{},x,y\n45292,1,1.5\n45293.3333333,2,2.5\n"
    expected_dates, stream = (
        [datetime(2024, 1, 1), datetime(2024, 1, 2, 8)],
        open_stream(text.format("date"), time="date"),
    )
    assert get_first_chunk(stream).X["date"].tolist() == expected_dates and stream.assumed == [
        "Read as a spreadsheet's days since 1900, in 'date'."
    ]
    assert (
        get_first_chunk(open_stream(text.format("date"), precedent=create_saved_schema(stream))).X["date"].tolist()
        == expected_dates
    )
    step_stream = open_stream(text.format("step"), time="step")
    assert get_first_chunk(step_stream).time[0] == 45292 and "name the column 'date'" in step_stream.assumed[0]


@pytest.mark.parametrize("batch_size", [5, 1000])
def test_rows_are_sorted_stably_by_time(open_stream, monkeypatch, batch_size):
    monkeypatch.setattr(reader, "MAX_BATCH_ROWS", batch_size)
    days = pd.date_range("2024-01-29", periods=5)
    frame = pd.DataFrame({"day": [*days] * 3, "shop": np.repeat(["c", "a", "b"], 5), "y": np.arange(15) / 2})
    for rows in (frame, frame[::-1], frame.sort_values("day", kind="stable")):
        stream = open_stream(rows.to_csv(index=False, date_format="%d.%m.%Y"), time="day")
        actual = pd.concat(chunk.X.assign(y=chunk.y) for chunk in stream.chunks())
        assert actual.to_dict("list") == rows.sort_values("day", kind="stable").to_dict("list")
        assert any("sorted" in sentence for sentence in stream.assumed) != rows.day.is_monotonic_increasing


def test_local_clock_is_kept_across_daylight_saving(open_stream):
    times = pd.date_range("2024-10-27", periods=5, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({"at": times, "y": np.arange(5) / 2})[::-1]
    for content, name in ((frame.to_csv(index=False), "a.csv"), (frame.to_parquet(index=False), "a.parquet")):
        chunk = get_first_chunk(open_stream(content, name, time="at"))
        assert [time.isoformat() for time in chunk.X["at"]] == [time.isoformat() for time in times]
        np.testing.assert_array_equal(chunk.time, times.tz_convert(None))
