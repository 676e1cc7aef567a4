import csv
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from pytest import approx

from ocl_recur.events import Event
from ocl_recur.experiments.results import Run, trace_table, write_results
from ocl_recur.reporting import sections
from ocl_recur.reporting.comparison import build_ranking_table, load_runs
from ocl_recur.reporting.html_report import write_report
from ocl_recur.reporting.terminal import print_results

pytestmark = pytest.mark.filterwarnings("error")


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data + "\n"


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_single_run_report_is_offline_page_with_time_axis(create_run, tmp_path):
    rc_params_before = dict(matplotlib.rcParams.items()) | {"backend": None}
    write_results(
        create_run(time=np.datetime64("2021-01-01", "us") + np.arange(1200) * np.timedelta64(1, "D")), tmp_path
    )
    page = ParsedPage(tmp_path / "report.html")
    assert page.tags.count("svg") == 3 and all(link.startswith("#") for link in page.links)
    for expected_text in (
        "true concept",
        "predicted",
        "devolve",
        "measure",
        "forgetting",
        "Recovery",
        "transitions",
        "\n2023\n",
    ):
        assert expected_text in page.text
    assert re.search(r"Why the concepts differ.*day.*night.*x \(0\.[78]", page.text, re.DOTALL)
    assert "2021-07-24T00:00:00" in page.text, "the first decision's time"
    assert dict(matplotlib.rcParams.items()) | {"backend": None} == rc_params_before


def test_user_text_is_escaped_in_page_and_exports(create_run, tmp_path):
    names = ("<b>$a_b_c$</b>", "_=1+1 & 50% 日本\x01")
    for method in ("=SUM(A1)", "<script>x</script>"):
        run = create_run(method, names=names, feature="<img src=x>", scenario="../../up")
        write_results(run, tmp_path / "runs" / str(len(method)), report=False)
    page = ParsedPage(write_report([tmp_path / "runs"], tmp_path / "out"))
    assert not {"b", "script", "img"} & set(page.tags)
    assert all(name in page.text for name in (names[0], "<script>x</script>", "<img src=x>"))
    assert {path.name for path in tmp_path.iterdir()} == {"runs", "out"}
    svg_text = "".join(ElementTree.parse(tmp_path / "out/figures/up-over-time.svg").getroot().itertext())
    assert names[0] in svg_text and names[1][:-1] in svg_text
    assert "'=SUM(A1)" in [row["method"] for row in read_csv_rows(tmp_path / "out/tables/up-by-method.csv")]
    assert r"\_=1+1 \& 50\%" in (tmp_path / "out/tables/up-true-transitions.tex").read_text(encoding="utf-8")


def test_comparison_has_means_ranks_and_paired_test(create_run, tmp_path):
    accuracy = {}
    for method, error_rows in {"slow": 60, "fast": 5, "medium": 30}.items():
        for seed in range(7):
            metrics = write_results(
                create_run(method, seed, error_rows + seed), tmp_path / f"{method}/{seed}", report=False
            )
            accuracy.setdefault(method, []).append(metrics["accuracy"])
    write_report([tmp_path], tmp_path)
    ranks = read_csv_rows(tmp_path / "tables/ranks-by-accuracy.csv")
    assert [(row["method"], float(row["mean rank"])) for row in ranks] == [("fast", 1), ("medium", 2), ("slow", 3)]
    assert float(ranks[2]["p"]) == approx(2 * 2 / 2**7), "all seven pairs agree, and there are two tests"
    assert float(ranks[2]["difference"]) == approx(np.mean(accuracy["slow"]) - np.mean(accuracy["fast"]))
    fast_row, *_, majority, no_change = read_csv_rows(tmp_path / "tables/shifts-by-method.csv")
    half_width = 2.446912 * np.std(accuracy["fast"], ddof=1) / 7**0.5
    assert float(fast_row["accuracy high"]) == approx(np.mean(accuracy["fast"]) + half_width)
    assert (majority["method"], no_change["method"]) == ("majority baseline", "no-change baseline")
    visits = {(row["method"], row["visit"]): row for row in read_csv_rows(tmp_path / "tables/shifts-by-visit.csv")}
    assert float(visits["slow", "2"]["recovery"]) == approx(63, abs=1) and not visits["slow", "1"]["forgetting"]
    assert len(list((tmp_path / "figures").glob("*.svg"))) == 3


def test_items_omitted_from_oversized_page_are_exported(create_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "MAX_PAGE_BYTES", 0)
    for method in "ab":
        write_results(create_run(method), tmp_path / method, report=False)
    page = ParsedPage(write_report([tmp_path], tmp_path))
    assert "svg" not in page.tags and "By method" in page.text and "next to this page" in page.text
    assert len(list((tmp_path / "figures").iterdir())) == 3 and read_csv_rows(tmp_path / "tables/shifts-by-visit.csv")


def test_skipping_hard_stream_does_not_improve_rank(create_run, tmp_path):
    for method, seed, error_rows in [("all", 0, 10), ("all", 1, 150), ("some", 0, 20)]:
        write_results(create_run(method, seed, error_rows), tmp_path / f"{method}{seed}", report=False)
    assert [row[0] for row in build_ranking_table(load_runs([tmp_path]), "accuracy").rows] == ["all", "some"]


def test_only_runs_that_differ_in_seed_are_averaged(create_run, tmp_path):
    runs = {
        "a": create_run("duplicate"),
        "b": create_run("duplicate", error_rows=50),
        "c": create_run("pool", params={"memory": 5, "delay": 3}, config={"delay": 3}),
        "d": create_run("scored", scenario="predictions.csv"),
    }
    runs["d"].info["seed"] = None
    for name, run in runs.items():
        write_results(run, tmp_path / name, report=False)
    assert [
        (compared_run.method, compared_run.scenario, compared_run.seed)
        for compared_run in load_runs([tmp_path, tmp_path / "a"])
    ] == [
        (f"duplicate in {tmp_path / 'a'}", "shifts", 0),
        (f"duplicate in {tmp_path / 'b'}", "shifts", 0),
        ("pool (memory=5)", "shifts, delay 3", 0),
        ("scored", "shifts", 0),
    ]


def test_long_run_with_many_changes_has_small_report(tmp_path):
    rng = np.random.default_rng(0)
    row_indices = np.arange(300_000)
    y = rng.integers(300, size=len(row_indices))
    trace = trace_table(
        y,
        y * (row_indices % 3 > 0),
        row_indices // 37 % 500,
        rng.random(len(row_indices)),
        true_concept=row_indices // 100 % 50,
    )
    write_results(Run(trace, events=[Event("devolve", row, 0, 1) for row in range(0, len(row_indices), 37)]), tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 500_000
    assert "The last 24 of 3,000 visits" in ParsedPage(tmp_path / "report.html").text


@pytest.mark.parametrize(
    "run",
    [
        Run(trace_table(["a"], [None], [0], [np.nan])),
        Run(trace_table([None] * 3, [None] * 3, [0, 1, 0], time=[5, 5, 5])),
        Run(trace_table([1e9, 2e9, 1e9, 5.0], [None, 1e9, np.inf, 0], true_concept=[0, 1, 0, None]), regression=True),
    ],
)
def test_minimal_runs_have_report(run, tmp_path):
    write_results(run, tmp_path)
    page = ParsedPage(tmp_path / "report.html")
    assert "svg" in page.tags and not re.search(r"\b(nan|None)\b", page.text)


def test_error_names_directory_without_results(tmp_path):
    with pytest.raises(ValueError, match="contains no results"):
        write_report([tmp_path], tmp_path / "out")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        write_report([tmp_path / "nowhere"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_log_loss_ranking_comes_first_with_rare_class(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.random(3000) < (true_probabilities := rng.beta(0.2, 5, 3000))
    for method, probabilities in {"flat": np.full(3000, 0.04), "sharp": true_probabilities}.items():
        trace = trace_table(y, probabilities > 0.1, probabilities={False: 1 - probabilities, True: probabilities})
        write_results(Run(trace, info={"method": method}), tmp_path / method, report=False)
    text = ParsedPage(write_report([tmp_path], tmp_path)).text
    assert text.index("Ranks by log-loss") < text.index("Ranks by accuracy") and "flat: The run found none" in text
    best_methods = [
        read_csv_rows(tmp_path / f"tables/ranks-by-{score}.csv")[0]["method"] for score in ("log-loss", "accuracy")
    ]
    assert best_methods == ["sharp", "flat"]
    assert read_csv_rows(tmp_path / "tables/stream-by-method-probabilities.csv")[-1]["method"] == "base rate baseline"


def test_decision_sentences_escape_user_text(create_run, tmp_path, capsys):
    run = create_run()
    run.first_row = 4
    run.events[-1].reason = "Now <script>[red]shop is higher.\x1b[2J"
    print_results(metrics := write_results(run, tmp_path))
    page = ParsedPage(tmp_path / "report.html")
    output = capsys.readouterr().out
    expected_sentence = "Row 1,000: back to concept 1. Now <script>[red]shop is higher."
    assert (
        metrics["events"][-1]["text"].startswith(expected_sentence)
        and expected_sentence in page.text
        and expected_sentence in output
    )
    assert "script" not in page.tags and "\x1b" not in output + page.text


def test_format_1_decisions_are_rendered_as_sentences(tmp_path):
    assert re.search(
        r"Row [\d,]+: left concept 0 for the new concept 1\.",
        ParsedPage(write_report(Path(__file__).parents[2] / "storage" / "format-1" / "run", tmp_path)).text,
    )
