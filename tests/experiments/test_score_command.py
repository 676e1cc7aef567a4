import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from ocl_recur.experiments.results import write_results
from ocl_recur.experiments.score_command import score_file
from ocl_recur.reporting import html_report


@pytest.fixture
def score_csv(tmp_path, monkeypatch):
    monkeypatch.setattr(html_report, "write_run_report", lambda *arguments: None)  # slow, and tested separately

    def write_and_score(text, **options):
        (tmp_path / "rows.csv").write_text(text, encoding="utf-8")
        return score_file(tmp_path / "rows.csv", "y", out=tmp_path / "out", **{"prediction": "p"} | options)

    return write_and_score


def test_scores_match_river_on_predicted_rows(score_csv):
    from river import datasets, metrics, naive_bayes

    model = naive_bayes.GaussianNB()
    accuracy = metrics.Accuracy()
    kappa = metrics.CohenKappa()
    rows = []
    for x, y in datasets.Phishing():
        rows.append({"y": y, "p": (prediction := model.predict_one(x))})
        if prediction is not None:
            accuracy.update(y, prediction)
            kappa.update(y, prediction)
        model.learn_one(x, y)
    scores = score_csv(pd.DataFrame(rows).to_csv(index=False))
    assert (scores["accuracy_where_predicted"], scores["kappa_where_predicted"]) == approx(
        (accuracy.get(), kappa.get())
    )
    assert scores["accuracy"] == approx(accuracy.get() * 1249 / 1250)


@pytest.mark.parametrize(
    "rows",
    [
        "1,1.0 0,0.0 1, 0,1.0",
        "1.0,1 0.0,0 1.0,NA 0.0,1",
        "True,1 False,0 True,nan False,1",
        "1,true 0,false 1, 0,true",
        "1,1.0 2,2.0 other, other,1.0",
        "01,1 02,2 01, 02,1",
        "true,TRUE false,FALSE true,None false,TRUE",
    ],
)
def test_labels_and_predictions_may_use_different_encodings(rows, score_csv):
    assert score_csv("\n".join(["y,p", *rows.split()]))["accuracy"] == 0.5


@pytest.mark.parametrize("variant", ["Café", "café.", "ｃａｆé"])
def test_spelling_variants_are_merged_or_reported(variant, score_csv, capsys):
    scores = score_csv(f"y,p\ncafé,{variant}\ntea,tea\ncafé,café\n{variant},café\n")
    assert scores["recall"] == {"café": 1, "tea": 1}
    assert "usual spelling" in capsys.readouterr().err
    [label_warning] = score_csv(f"y,p\ncafé,{variant}\ntea,tea\n", categorical=["y", "p"])["warnings"]
    [concept_warning] = score_csv(f"y,p,c\na,a,café\nA,A,{variant}\n", concept="c")["warnings"]
    assert "count as two labels" in label_warning and "count as two concepts" in concept_warning


def test_na_is_prediction_only_if_it_is_class(score_csv):
    assert score_csv("y,p\nEU,NA\nEU,EU\nAS,AS\n")["accuracy_where_predicted"] == 1
    with pytest.raises(ValueError, match="could be a class or no label"):
        score_csv(text := "y,p\nNA,NA\nEU,NA\nEU,EU\n")
    assert score_csv(text, categorical=["y"])["recall"] == {"EU": 0.5, "NA": 1}
    assert score_csv(text, missing=["NA"])["accuracy"] == 0.5


def test_concept_alarm_and_feature_columns_are_scored(score_csv):
    row_indices = np.arange(1200)
    x = np.random.default_rng(0).normal(size=1200)
    concept = row_indices // 300 % 2
    y = ((x > 0) != concept).astype(int)
    columns = {"y": y, "p": y, "c": concept, "b": concept + 5, "a": np.isin(row_indices, [50, 310, 620]), "x": x}
    text = pd.DataFrame(columns | {"dirty": [*[1] * 1199, "oops"]}).to_csv(index=False)
    scores = score_csv(text, concept="C", believed="b", alarm="a")
    assert (scores["context_f1"], scores["visits"], scores["differences"][0]["rule"][0][0]) == (1, 4, "x")
    assert [scores["detection"][key] for key in ("true_positives", "false_positives", "misses", "delay")] == [
        2,
        1,
        1,
        15,
    ]


@pytest.mark.parametrize(
    ("negative_label", "positive_label", "header", "options"),
    [
        ("0", "1", "q,r", {"probability": ["q"]}),
        ("No", "Yes", "q,r", {"probability": ["Q"]}),
        ("False", "True", "q,r", {"probability": ["0=r"]}),
        ("0.0", "1.0", "probability_1,probability_0", {}),
        ("down", "up", "PROBABILITY_UP,Probability Down", {}),
        ("<=50K", ">50K", "a=b,r", {"probability": ["<=50K=r", ">50K=a=b"]}),
    ],
)
def test_probability_columns_are_matched_to_classes(
    negative_label, positive_label, header, options, score_csv, tmp_path
):
    scores = score_csv(
        f"y,{header}\n{negative_label},0.1,0.9\n{negative_label},0.4,0.6\n"
        f"{positive_label},0.35,0.65\n{positive_label},0.8,0.2",
        prediction=None,
        **options,
    )
    assert scores["log_loss"] == approx(-np.log([0.9, 0.6, 0.35, 0.8]).mean())
    assert (scores["accuracy"], scores["roc_auc"], scores["average_precision"]) == approx((0.75, 0.75, 5 / 6))
    rescored = score_file(tmp_path / "out/trace.parquet", "y", "y_pred", out=tmp_path / "again")
    assert rescored["log_loss"] == scores["log_loss"]


def test_long_trace_is_stored_without_dictionary_encoding(score_csv, tmp_path):
    row_indices = np.arange(70_000)
    frame = pd.DataFrame({"y": np.array(["b", "a"])[row_indices % 2], "p": "a", "c": row_indices // 100})
    assert score_csv(frame.to_csv(index=False), concept="c")["concepts"] == 700
    stored = pd.read_parquet(tmp_path / "out/trace.parquet").set_axis(frame.columns, axis=1)
    pd.testing.assert_frame_equal(stored, frame)


@pytest.mark.parametrize(("rows", "mae"), [("1.5,1 2.5,4.5 3,3", 2.5 / 3), ("3,3.5 4,4 5,4", 0.5)])
def test_regression_is_inferred_and_scored_by_mae(rows, mae, score_csv):
    scores = score_csv("\n".join(["y,p", *rows.split()]))
    assert (scores["task"], scores["mae"], scores["accuracy"]) == ("regression", approx(mae), None)


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        ("y,q\n1,1\n", {}, "no column 'p'"),
        ("y,p\n1,0.9\n0,0.2\n", {}, "probabilities"),
        ("y,p\nup,1\ndown,0\n", {}, "same encoding"),
        ("y,p\n1,\n0,\n", {}, "'p' has no values"),
        ("y,p\n01,1\n1,1\nx,2\n", {"categorical": ["y"]}, "could be the label"),
        ("y,p\nup,up\n", {"task": "regression"}, "must be numeric"),
        ("y,p,a\n1,1,maybe\n", {"alarm": "a"}, "'maybe'"),
        ("y,p,t\n1,1,soon\n", {"time": "t"}, "neither dates nor numbers"),
        ("y,p\n1,1\n", {"prediction": None}, "--prediction"),
        ("y,p,q\n1,1,90\n0,0,10\n", {"probability": ["q"]}, "contains 90 in row 1"),
        ("y,p,q\n1,1,high\n0,0,low\n", {"probability": ["q"]}, "must be numeric"),
        ("y,p,q\na,a,0.9\nb,b,0.1\n", {"probability": ["q"]}, "as in b=q"),
        ("y,p,q\na,a,0.9\nb,b,0.1\n", {"probability": ["c=q"]}, "no row has the label 'c'"),
        ("y,p,q\na,a,0.9\nb,b,0.1\n", {"probability": ["a=q", "a=q"]}, "two columns"),
        ("y,p,q\na,a,0.9\nb,b,0.1\n", {"probability": ["a=r"]}, "no column 'r'"),
        ("y,p,q\na,a,1\nb,b,0.1\nc,c,0\n", {"probability": ["a=q"]}, "row 2 sum to 0.1.*'b' has no column"),
        ("y,p,q\n1.5,1,0.9\n", {"probability": ["q"], "task": "regression"}, "has no probabilities"),
        ("y,p\n1,1\n", {"delay": -1}, "at least 0"),
        ("y,p\n" + "".join(f"id{i},id{i}\n" for i in range(500)), {}, "like an id"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_invalid_input_raises_and_writes_nothing(text, options, expected_message, score_csv, tmp_path):
    with pytest.raises(ValueError, match=expected_message):
        score_csv(text, **options)
    assert not (tmp_path / "out").exists()


def test_score_overwrites_only_its_own_results(score_csv, create_run, tmp_path):
    score_csv("y,p\n1,1\n0,0\n")
    assert score_csv("y,p\n1,1\n0,1\n")["accuracy"] == 0.5
    with pytest.raises(ValueError, match="would be overwritten"):
        score_file(tmp_path / "out" / "trace.parquet", "y", "y_pred", out=tmp_path / "out")
    (tmp_path / "out" / "run.json").unlink()  # release 0.1.0 wrote no manifest
    score_csv("y,p\n1,1\n0,0\n")
    (tmp_path / "out" / "run.json").unlink()
    write_results(create_run(), tmp_path / "out", report=False)
    with pytest.raises(ValueError, match=r"an unknown command; choose another --out$"):
        score_csv("y,p\n1,1\n")


def test_rescored_trace_matches_run_without_heavy_imports(create_run, tmp_path):
    metrics = write_results(create_run(), tmp_path, report=False)
    code = """
import sys
from ocl_recur.experiments.score_command import score_file
scores = score_file("trace.parquet", "y", "y_pred", "true_concept", "concept", out="again")
heavy = {"torch", "numba", "river", "scipy.stats"} & set(sys.modules)
print([scores[key] for key in ("accuracy", "context_f1", "recovery")], heavy)
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.strip() == f"{[metrics[key] for key in ('accuracy', 'context_f1', 'recovery')]} set()"
    assert (tmp_path / "again" / "report.html").exists()
