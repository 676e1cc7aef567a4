import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier, load
from ocl_recur.storage import results_directory
from ocl_recur.streams import load_scenario, shipped
from ocl_recur.streams.files import read_frame

COLUMN_OPTIONS = "--label sold --concept season --time at"
SCENARIO_TOML = 'concepts = 2\n[source]\ngenerator = "sine"\n[schedule]\nvisits = 2\nrows = 100\n'


def read_metrics_json(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def read_predictions(*runs):
    traces = pd.concat([pd.read_parquet(f"{directory}/trace.parquet") for directory in runs])
    return [None if pd.isna(label) else label for label in traces["y_pred"]]


def test_run_matches_python_api_and_writes_files(run_cli_ok, sales_frame):
    result = run_cli_ok(f"run sales.csv {COLUMN_OPTIONS} --seed 3 --out out", write_report=True)
    expected = PoolClassifier(seed=3, categorical=["shop"]).prequential(
        sales_frame[["at", "price", "shop"]], sales_frame["sold"]
    )
    trace = pd.read_parquet("out/trace.parquet")
    metrics = read_metrics_json("out")
    assert read_predictions("out") == expected.y_pred.tolist()
    assert trace["concept"].tolist() == expected.concept.tolist()
    np.testing.assert_allclose(trace["error"], expected.error, atol=1e-5)
    assert trace["time"].tolist() == sales_frame["at"].tolist()
    assert metrics["accuracy"] == (expected.y_pred == sales_frame["sold"]).mean()
    assert [(visit["concept"], visit["visit"]) for visit in metrics["recurrences"]] == [(0, 1), (1, 1), (0, 2)]
    assert [event["row"] for event in metrics["events"]] == [event.row for event in expected.events]
    assert f"{metrics['accuracy']:.3f}" in result.out
    assert "forgetting" in result.out
    assert "<svg" in Path("out/report.html").read_text()
    assert load("out/checkpoint.safetensors").rows_seen == len(sales_frame)


def test_config_runs_several_methods_with_relative_paths(run_cli_ok, custom_method):
    Path("custom/small.toml").write_text(SCENARIO_TOML)
    tree = '{name = "finetune", title = "A tree", learner = "river.tree.HoeffdingTreeClassifier"}'
    Path("custom/run.toml").write_text(
        f'source = "small.toml"\nmethods = ["custom_method.py:Custom", "finetune", {tree}]'
    )
    result = run_cli_ok("run custom/run.toml --out out")
    runs = {read_metrics_json(path.parent)["run"]["method"]: path.parent for path in Path("out").glob("*/metrics.json")}
    assert set(runs) == {"Custom", "finetune", "A tree"}
    assert read_predictions(runs["Custom"]) == read_predictions(runs["finetune"]) != read_predictions(runs["A tree"])
    assert all(name in result.out and name in Path("out/report.html").read_text() for name in runs)
    assert "A tree: cannot save a checkpoint" in result.err


def test_demo_is_repeatable_and_pool_outperforms_baselines(run_cli_ok):
    command_line = f"run {Path(__file__).parents[2] / 'configs' / 'demo.toml'} --out demo"
    assert run_cli_ok(command_line).out == run_cli_ok(command_line).out
    pool, *baselines = (read_metrics_json(f"demo/{name}")["accuracy"] for name in ("pool", "replay", "finetune"))
    assert pool > max(baselines) + 0.02


def test_held_out_evaluation_does_not_change_predictions(run_cli_ok):
    Path("small.toml").write_text(SCENARIO_TOML)
    run_cli_ok("run small.toml --out plain")
    run_cli_ok("run small.toml --held-out --out tested")
    assert read_predictions("tested") == read_predictions("plain")
    assert all(np.shape(scores["R"]) == (4, 2) for scores in read_metrics_json("tested")["held_out"]["ways"].values())


def test_score_and_report_accept_run_output(run_cli_ok, sales_frame):
    run_cli_ok(f"run sales.csv {COLUMN_OPTIONS} --out out")
    run_cli_ok(
        "score out/trace.parquet --label y --prediction y_pred --concept true_concept --believed concept --out scored"
    )
    for key in ("accuracy", "kappa", "context_f1"):
        assert read_metrics_json("scored")[key] == read_metrics_json("out")[key]
    assert run_cli_ok("report out scored --out both").out.strip() == "Report: both/report.html"


def test_regression_is_inferred_from_label(run_cli_ok, sales_frame):
    run_cli_ok("run sales.csv --label price --drop at --out out")
    metrics = read_metrics_json("out")
    assert metrics["task"] == "regression"
    assert metrics["mae"] < metrics["no_change_mae"]


def test_file_sorted_by_label_gets_warning(run_cli_ok, sales_frame):
    sales_frame.sort_values("sold").to_csv("sorted.csv", index=False)
    assert "means nothing" in run_cli_ok("run sorted.csv --label sold --method finetune --out out").out


@pytest.mark.parametrize(("delay", "delay_rows"), [("10", 10), ("1d", 23), ("90min", 1)])
def test_label_delay_in_rows_or_as_duration(run_cli_ok, sales_frame, delay, delay_rows):
    run_cli_ok(f"run sales.csv {COLUMN_OPTIONS} --delay {delay} --method finetune --out out")
    model = PoolClassifier(method="finetune")
    assert (
        read_predictions("out")
        == model.prequential(
            sales_frame[["at", "price", "shop"]], sales_frame["sold"], delay=delay_rows
        ).y_pred.tolist()
    )


def test_consecutive_files_match_single_run(run_cli_ok, sales_frame):
    """The later files have only numeric shop codes, and the second ends before the first file's labels are due."""
    sales_frame = sales_frame.drop(range(305, 311))
    sales_frame.to_csv("all.csv", index=False)
    run_cli_ok(f"run all.csv {COLUMN_OPTIONS} --delay 1d --out all")
    for day, rows in enumerate([sales_frame[:300], sales_frame[300:310], sales_frame[310:].rename(columns=str.upper)]):
        rows.to_csv("day.csv", index=False)
        run_cli_ok(f"run day.csv --out day{day} " + (f"--from day{day - 1}" if day else f"{COLUMN_OPTIONS} --delay 1d"))
    assert read_predictions("day0", "day1", "day2") == read_predictions("all")
    single_run_model, last_day_model = (load(f"{name}/checkpoint.safetensors") for name in ("all", "day2"))
    assert last_day_model.feature_names == ["at", "price", "shop"]
    np.testing.assert_allclose(
        last_day_model.predict_proba_many(sales_frame[:50]),
        single_run_model.predict_proba_many(sales_frame[:50]),
        atol=1e-5,
    )


def test_predict_appends_predictions_and_preserves_input_columns(run_cli_ok, run_cli, sales_frame):
    run_cli_ok(f"run sales.csv {COLUMN_OPTIONS} --out out")
    new_rows = sales_frame[400:].drop(columns="sold").assign(note=["=1+1", "007"] * 100, junk=[1, 2, 3, "n/a"] * 50)
    new_rows.assign(account="1" * 25).to_csv("new.csv", index=False)
    run_cli_ok("predict out/checkpoint.safetensors new.csv --out predictions.csv")
    output = pd.read_csv("predictions.csv", keep_default_na=False)
    model = load("out/checkpoint.safetensors")
    assert output["y_pred"].tolist() == model.predict_many(new_rows[["at", "price", "shop"]]).tolist()
    np.testing.assert_allclose(output["y_pred_probability"], model.predict_proba_many(new_rows).max(axis=1), atol=1e-5)
    np.testing.assert_allclose(
        output[["probability_no", "probability_yes"]], model.predict_proba_many(new_rows), atol=1e-5
    )
    assert output[["note", "junk"]][:4].to_dict("list") == {"note": ["'=1+1", "007"] * 2, "junk": [*"123", "n/a"]}
    assert Path("predictions.csv").read_text().count("1" * 25) == len(new_rows)
    new_rows.drop(columns="price").to_csv("new.csv", index=False)
    assert "no column 'price'" in run_cli("predict out new.csv --out predictions.csv").status


def test_predict_with_model_trained_on_arrays(run_cli_ok):
    X = np.random.default_rng(0).normal(size=(300, 2))
    model = PoolClassifier()
    model.learn_many(X, X[:, 0] > 0)
    model.save("model")
    pd.DataFrame(X, columns=["b", "a"]).to_csv("new.csv", index=False)
    run_cli_ok("predict model new.csv --out predictions.parquet")
    assert pd.read_parquet("predictions.parquet")["y_pred"].tolist() == model.predict_many(X).tolist()


def test_results_are_replaced_only_with_overwrite(run_cli_ok, run_cli, sales_frame):
    command_line = "run sales.csv --label sold --method finetune --out out"
    run_cli_ok(command_line)
    Path("out/notes.txt").write_text("user file")
    files_before = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert "already contains this run" in run_cli_ok(command_line).err
    assert "another seed" in run_cli(f"{command_line} --seed 1").status
    assert "no column" in run_cli(f"{command_line} --drop nothing --overwrite").status
    assert "its own input" in run_cli(f"{command_line} --from out --overwrite").status
    with results_directory.lock_directory(Path("out")), pytest.MonkeyPatch.context() as patch:
        patch.setattr(results_directory, "LOCK_TIMEOUT_SECONDS", 0)
        assert "another command" in run_cli(f"{command_line} --overwrite").status
    sales_frame[:500].to_csv("sales.csv", index=False)
    assert "another source" in run_cli(command_line).status
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == files_before
    run_cli_ok(f"{command_line} --overwrite")
    assert (read_metrics_json("out")["rows"], Path("out/notes.txt").read_text()) == (500, "user file")


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("run sales.csv --label solt", "no column 'solt'; did you mean 'sold'"),
        ("run sales.csv --label at", "the label 'at' differs in nearly every row"),
        ("run missing.csv", "there is no file missing.csv"),
        ("run missing.toml", "missing.toml: No such file"),
        ("run stager", "did you mean 'stagger'"),
        ("run sine --label x", "'label' requires a data file"),
        ("run sine --method pol", "no method 'pol'"),
        ("run sine --learner river.tree.Oak", "'river.tree.Oak' is not a River class"),
        ("run sine --delay soon", "got 'soon'"),
        ("run sine --seed -1", "seed"),
        ("run sales.csv --delay 1d", "requires a data file with a --time column"),
        ("run sales.csv --delay 1d --time price", "neither dates nor Unix seconds"),
        ("run sales.csv --from sales.csv", "not an ocl_recur checkpoint"),
        ("run bad.toml", "bad.toml: unknown key 'method': did you mean 'methods'"),
        ("sweep bad.toml", "bad.toml: unknown key 'source'"),
        ("export sine", "must end in .csv"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(run_cli, sales_frame, command_line, expected_message):
    Path("bad.toml").write_text('source = "sine"\nmethod = "pool"')
    status = run_cli(f"{command_line} --out out").status
    assert expected_message in status
    assert "\n" not in status
    assert not Path("out").exists()


def test_class_limit_is_checked_before_run(run_cli):
    rows = np.arange(9000)
    pd.DataFrame({"who": [f"u{row // 3}" for row in rows], "y": rows % 2}).to_csv("many.csv", index=False)
    assert "'who' has over 2,000 classes" in run_cli("run many.csv --label who --out out").status
    assert not Path("out").exists()


def test_export_writes_learner_input_rows(run_cli_ok, run_cli):
    Path("small.toml").write_text(SCENARIO_TOML)
    for name in ("a.csv", "a.parquet"):
        run_cli_ok(f"export small.toml --seed 2 --out {name}")
        rows = read_frame(name)
        X, y, concept = load_scenario("small.toml", 2).arrays()
        assert list(rows)[-2:] == ["y", "concept"]
        np.testing.assert_array_equal(rows, np.column_stack([X, y, concept]))
    run_cli_ok("export a.csv --out b.csv")
    assert Path("b.csv").read_bytes() == Path("a.csv").read_bytes()
    assert "also the input" in run_cli("export a.csv --out ./a.csv").status


def test_list_prints_one_name_per_line(run_cli_ok):
    assert [line.split()[0] for line in run_cli_ok("list scenarios").out.splitlines()] == list(shipped())
    assert {"pool", "finetune", "replay"} <= {line.split()[0] for line in run_cli_ok("list methods").out.splitlines()}


def test_lightweight_commands_avoid_heavy_imports(sales_frame, tmp_path):
    script = """
import sys
from ocl_recur.cli import app

def assert_not_imported(line, *names):
    app(line.split(), standalone_mode=False)
    assert not set(names) & set(sys.modules), (line, set(names) & set(sys.modules))

for line in ("--help", "list methods", "list scenarios"):
    assert_not_imported(line, "numpy", "rich")
assert_not_imported("export sales.csv --out a.csv", "torch", "numba", "avalanche", "distributed")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_score_reads_probabilities_written_by_predict(run_cli_ok, sales_frame):
    run_cli_ok(f"run sales.csv {COLUMN_OPTIONS} --out out")
    run_cli_ok("predict out sales.csv --out predictions.csv")
    assert "ROC-AUC" in run_cli_ok("score predictions.csv --label sold --out scored").out
    output = pd.read_csv("predictions.csv")
    true_class_probabilities = np.where(output["sold"] == "yes", output["probability_yes"], output["probability_no"])
    assert read_metrics_json("scored")["log_loss"] == pytest.approx(-np.log(true_class_probabilities).mean(), rel=1e-4)
    assert read_metrics_json("scored")["accuracy"] == (output["y_pred"] == output["sold"]).mean()
