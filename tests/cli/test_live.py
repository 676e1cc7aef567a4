import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier, PoolRegressor, load
from ocl_recur.experiments.decision_rule import DecisionRule, count_stored_labels
from ocl_recur.serving.alerts import AlertPolicy
from ocl_recur.serving.checkpoint_history import archive_checkpoint, list_checkpoints

LIVE_COMMAND = "live --label y --id id --out saved"


def encode_records(records):
    return b"".join(
        (record if isinstance(record, bytes) else json.dumps(record).encode()) + b"\n" for record in records
    )


@pytest.fixture
def run_live(run_cli, monkeypatch):
    def run_live(records, command_line=LIVE_COMMAND):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(encode_records(records))))
        result = run_cli(command_line)
        result.responses = [json.loads(response) for response in result.out.splitlines()]
        result.predictions = [response["y_pred"] for response in result.responses]
        return result

    return run_live


def iter_delayed_records(x, y, delay):
    """Yield each row, followed by the label of the row `delay` positions earlier."""
    for row, value in enumerate(x):
        yield {"id": row, "x": value}
        if row >= delay:
            yield {"id": row - delay, "y": y[row - delay]}


def load_saved_model():
    return load("saved/checkpoint.safetensors")


X = np.random.default_rng(0).normal(size=1200).round(3).tolist()
Y = ["up" if (x > 0) != (400 <= row < 800) else "down" for row, x in enumerate(X)]


def test_delayed_labels_and_restart_match_python_api(run_live):
    records = list(iter_delayed_records(X, Y, 20))
    expected = PoolClassifier().prequential(pd.DataFrame({"x": X}), Y, delay=20)
    first = run_live(records[:901])
    second = run_live(records[901:])
    assert first.predictions + second.predictions == expected.y_pred.tolist()
    assert [response["id"] for response in first.responses + second.responses] == list(range(len(X)))
    assert second.responses[-1]["probability_up"] == pytest.approx(expected.probabilities["up"].iloc[-1], abs=1e-5)
    assert expected.events and all(str(event) in first.err + second.err for event in expected.events)
    assert (load_saved_model().rows_seen, load_saved_model().pending) == (len(X), 20)


@pytest.mark.parametrize(
    ("invalid_line", "expected_message", "has_response"),
    [
        (b'{"x": 1,', "not valid JSON", False),
        (b"[1, 2]", "not a JSON object", False),
        (b"\xff\xfe\0\x1b[2J", "not UTF-8", False),
        (b"[" * 100_000, "not valid JSON", False),
        (b'{"x": "' + b"a" * 3_000_000 + b'"}', "bytes long", False),
        ({"y": "up"}, "no features and no id", False),
        ({"id": 3, "y": None}, "only the id 3", False),
        ({"id": "nobody", "y": "up"}, "no pending row has the id 'nobody'", False),
        ({"id": 0, "y": "down"}, "no pending row has the id 0", False),
        ({"id": 0, "x": 1, "y": "down"}, "is already labelled", True),
        ({"id": [1], "x": 1}, "an id must be a string or a number", True),
        ({"x": 1, "y": {"a": 1}}, "a class must be a string or a number", True),
        ({"x": 1, "y": 0.25}, "must be an integer", True),
        (b'{"x":' + b'{"a":' * 40 + b"1" + b"}" * 41, "more than 32", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_line_is_reported_and_leaves_model_unchanged(run_live, invalid_line, expected_message, has_response):
    rows = [{"id": row, "x": X[row], "y": Y[row]} for row in range(40)]
    clean = run_live(rows, "live --label y --id id --out clean")
    result = run_live([*rows[:20], invalid_line, *rows[20:]])
    [error_line] = [message for message in result.err.splitlines() if message.startswith("Line 21: ")]
    assert expected_message in error_line and error_line.isprintable() and result.status == 0
    assert result.responses[:20] + result.responses[20 + has_response :] == clean.responses
    assert (load_saved_model().rows_seen, load_saved_model().pending) == (40, 0)


def test_nested_records_and_missing_keys_are_supported(run_live):
    records = [b'\xef\xbb\xbf{"meta": {"id": "first"}, "user": {}, "outcome": null, "odd\\ud800": NaN}\r', b" "]
    for row, x in enumerate(X[:300]):
        meta = {"id": f"r{row}", "sent": "2024-01-01"}
        records.append({"meta": meta, "user": {"age": x, "tags": ["new"] * (row % 2)}, "outcome": {"y": None}})
        records.append({"meta": meta, "outcome": {"y": [1, "1", 1.0][row % 3] if x > 0 else 0}})
    result = run_live(records, "live --label outcome.y --id meta.id --drop meta.sent --out saved")
    assert "0 were invalid" in result.err and result.responses[1]["meta.id"] == "r0"
    assert (
        np.mean(
            [str(prediction) == str(int(x > 0)) for prediction, x in zip(result.predictions[1:], X, strict=False)][100:]
        )
        > 0.9
    )
    assert len(load_saved_model().classes) == 2 and load_saved_model().pending == 1
    assert not any(str(name).startswith(("meta", "outcome")) for name in load_saved_model().feature_names)


@pytest.mark.parametrize(("name", "convert_label"), [("y", float), ("y", str), ("price", round), ("y", round)])
def test_regression_is_inferred_from_labels_without_losing_rows(run_live, name, convert_label):
    y = [convert_label(value) for value in [500, 400, *(1000 + 300 * x + 0.5 for x in X[2:])]]
    y[:2] = [500, 400] if convert_label is not str else ["500", "400"]
    records = [
        {name if key == "y" else key: value for key, value in record.items()}
        for record in iter_delayed_records(X, y, 30)
    ]
    command_line = f"live --label {name} --id id --out saved"
    predictions = run_live(records[:32], command_line).predictions + run_live(records[32:], command_line).predictions
    expected = PoolRegressor().prequential(pd.DataFrame({"x": X}), np.array(y, float), delay=30).y_pred
    assert predictions[0] is None
    np.testing.assert_allclose(predictions[600:], expected[600:], rtol=1e-4)


def test_integer_labels_are_classes_unless_task_is_set(run_live):
    rows = [{"x": x, "y": int(x > 0) + int(x > 1)} for x in X[:600]]
    assert "The task is classification" in run_live(rows).err and load_saved_model().classes == [0, 1, 2]
    assert "does not support --task regression" in run_live([], f"{LIVE_COMMAND} --task regression").status
    run_live(rows[:50], f"{LIVE_COMMAND} --task regression --overwrite")
    assert isinstance(load_saved_model(), PoolRegressor)


def test_live_continues_from_run_and_predict_uses_its_checkpoint(run_live, run_cli_ok, run_cli, sales_frame):
    sales_frame = sales_frame.assign(at=sales_frame["at"].astype("datetime64[s]").astype(int), order=range(600))
    sales_frame[:500].to_csv("early.csv", index=False)
    run_cli_ok("run early.csv --label sold --concept season --time at --drop order --out run")
    sales_frame[500:501].to_csv("next.csv", index=False)
    run_cli_ok("predict run next.csv --out predictions.csv")
    command_line = "live --label sold --from run --out saved"
    result = run_live(sales_frame[500:].to_dict("records"), command_line)
    assert result.responses[0]["probability_yes"] == pytest.approx(pd.read_csv("predictions.csv")["probability_yes"][0])
    assert load_saved_model().feature_names == ["at", "price", "shop"]
    assert "after 600 rows" in run_live([], command_line).err.splitlines()[0]
    run_cli_ok("predict saved next.csv --out predictions.csv")
    for other_command in ("live --label sold --out run", "live --label shop --out saved", "run sine --out saved"):
        assert "choose another --out" in run_cli(other_command).status


def test_text_and_dates_are_parsed_as_in_files(run_live, run_cli_ok):
    days = pd.date_range("2024-01-10 08:30", periods=8)

    def create_records(date_format, city="Zürich"):
        return [{"at": day.strftime(date_format), "city": city, "sold": day.day % 2} for day in days]

    def get_responses(records, options=""):
        return run_live(records, f"live --label sold --task classification --out saved --overwrite {options}").responses

    iso_records, day_first_records = create_records("%Y-%m-%dT%H:%M"), create_records("%d/%m/%Y %H:%M")
    assert get_responses(create_records("%d %b %Y %I:%M %p", " Zu\u0308rich ")) == get_responses(iso_records)
    assert run_live(day_first_records, "live --label sold --out other").err.count("'at' is read as text") == 1
    pd.DataFrame(day_first_records).to_csv("days.csv", index=False)
    run_cli_ok("run days.csv --out run")
    assert get_responses(day_first_records, "--from run") == get_responses(iso_records, "--from run")


def test_predict_parses_file_like_live_records(run_live, run_cli_ok, run_cli):
    words = [f"w{number}" for number in np.random.default_rng(0).integers(60, size=1500)]
    run_live([{"size": 1, "has": {word: 1}, "y": int(word[1:]) % 2 == 0} for word in words])
    records = [{"size": 1, "has": {word: 1}} for word in sorted(set(words))]
    Path("new.jsonl").write_bytes(encode_records(records))
    run_cli_ok("predict saved new.jsonl --out predictions.csv")
    np.testing.assert_allclose(
        pd.read_csv("predictions.csv")["probability_True"],
        load_saved_model().predict_proba_many(records)[True],
        atol=1e-5,
    )
    Path("new.jsonl").write_bytes(encode_records([{"size": 1, "has": ["w1"]}]))
    assert "as a list" in run_cli("predict saved new.jsonl --out predictions.csv").status


def test_live_responds_immediately_and_loses_no_row_to_kill_or_sigterm(run_live):
    def send_rows(process, rows):
        for row in rows:
            process.stdin.write(encode_records([{"id": row, "x": X[row], "y": Y[row]}]))
            assert json.loads(process.stdout.readline())["id"] == row

    def start_process():
        command_line = [sys.executable, "-m", "ocl_recur", *LIVE_COMMAND.split()]
        return subprocess.Popen(command_line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    with start_process() as process:
        send_rows(process, range(30))
        process.kill()
    assert "after 30 rows" in run_live([]).err.splitlines()[0]
    if sys.platform != "win32":  # which has no SIGTERM between processes
        with start_process() as process:
            send_rows(process, range(30, 60))
            process.send_signal(signal.SIGTERM)
            assert process.wait() == 0
        assert load_saved_model().rows_seen == 60


def read_saved_bytes():
    return b"".join(path.read_bytes() for path in Path("saved").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("dropped_key", "private_fields"),
    [
        ("email", {"email": "secret"}),
        ("email", {"email.work": "secret", "email": {"home": ["secret"]}}),
        ("user.email", {"user.email": "secret", "user": {"email": "secret", "age": 3}}),
        ("a.b.email", {"a.b": {"email": "secret"}}),
        ("to.email", {"to": [{"email": "secret", "age": 3}]}),
        ("to.1", {"to": ["public", "secret"]}),
    ],
)
def test_dropped_key_is_not_saved_while_task_is_undecided(run_live, dropped_key, private_fields):
    records = [record | private_fields for record in iter_delayed_records(X[:20], [0, 1] * 10, 2)]
    result = run_live(records, f"{LIVE_COMMAND} --drop {dropped_key}")
    assert "task is" not in result.err and load_saved_model().rows_seen >= 20 and b"secret" not in read_saved_bytes()


@pytest.mark.parametrize("labels", [Y, [int(x > 0) for x in X], X], ids=["classes", "undecided", "regression"])
def test_resent_records_are_learned_and_scored_once(run_live, labels):
    records = list(iter_delayed_records(X[:200], labels, 20))
    clean = run_live(records, "live --label y --id id --out clean")
    run_live(records[:250])
    resent = run_live([dict(reversed(record.items())) for record in records[101:]])
    assert (load_saved_model().rows_seen, load_saved_model().pending) == (200, 20)
    assert len(resent.responses) == sum("x" in record for record in records[101:])
    assert resent.responses[-1] == pytest.approx(clean.responses[-1])
    assert resent.err.splitlines()[-2] == clean.err.splitlines()[-2]


def test_crash_loses_no_record_and_is_not_repeated_forever(run_live, monkeypatch):
    records = [record | {"email": "secret"} for record in iter_delayed_records(X[:200], Y, 20)]
    clean = run_live(records, "live --label y --id id --drop email --out clean")
    predict_proba_one = PoolClassifier.predict_proba_one

    def crash_on_poison(model, x):
        if "poison" in x:
            raise MemoryError
        return predict_proba_one(model, x)

    monkeypatch.setattr(PoolClassifier, "predict_proba_one", crash_on_poison)
    for lines in ([*records[:300], {"poison": 1}], []):
        with pytest.raises(MemoryError):
            run_live(lines, f"{LIVE_COMMAND} --drop email")
        assert Path("saved/records.partial").exists() and b"secret" not in read_saved_bytes()
    resumed = run_live(records[300:])
    assert resumed.responses[-30:] == clean.responses[-30:] and load_saved_model().rows_seen == 200
    assert resumed.err.splitlines()[-2] == clean.err.splitlines()[-2] and not Path("saved/records.partial").exists()


def test_expired_rows_are_reported(run_live):
    result = run_live([{"id": row, "x": X[row]} for row in range(30)], f"{LIVE_COMMAND} --max-pending 10")
    assert "Warning: more than max_pending=10 rows" in result.err and "10 (and 20 expired)" in result.err


def test_default_positive_class_is_rare_despite_balanced_buffer():
    (model := PoolClassifier(method="replay", buffer="balanced", memory=20)).learn_many(np.c_[X], np.greater(X, 1.5))
    counts = count_stored_labels(model)
    assert counts[False] > 10 * counts[True]


def test_id_reused_with_other_features_is_a_new_row(run_live):
    records = [record for row in range(30) for record in ({"id": 1, "x": X[row]}, {"id": 1, "y": Y[row]})]
    result = run_live([*records, {"id": 1, "x": 7}, {"id": 1, "x": 8}])
    assert "30 had a label and 0 were invalid" in result.err and "Line 62 replaces the pending row" in result.err


def test_switch_to_regression_retains_pending_rows_of_any_size(run_live):
    rows = [json.dumps({"id": row, "x": X[row]}).encode() + b" " * 1_000_000 for row in range(25)]
    run_live(rows)
    result = run_live([{"id": row, "y": X[row]} for row in range(25)])
    assert isinstance(load_saved_model(), PoolRegressor) and "25 had a label and 0 were invalid" in result.err


def test_rollback_restores_checkpoint_from_before_corrupt_labels(run_live, run_cli_ok, run_cli):
    run_live([{"x": x, "y": x > 0} for x in X[:300]])
    expected = load_saved_model().predict_proba_one({"x": 1.0})
    run_live([{"x": x, "y": x < 0} for x in X[300:600]])
    number = next(line.split(":")[0] for line in run_cli_ok("rollback saved").out.splitlines() if "300 rows" in line)
    assert "must be one of" in run_cli("rollback saved --to 99").status
    assert "after 300 rows" in run_cli_ok(f"rollback saved --to {number}").out
    assert run_live([{"x": 1.0}]).responses[0]["probability_True"] == expected[True]
    assert "after 600 rows" in run_cli_ok("rollback saved").out
    run_live([{"x": 1.0}], f"{LIVE_COMMAND} --overwrite --keep 0")
    assert [entry.row_count for entry in list_checkpoints(Path("saved"))] == [1]


def test_checkpoint_history_is_bounded_and_covers_all_ages(tmp_path):
    for row_count in range(1, 400):
        (path := tmp_path / "checkpoint.safetensors").unlink(missing_ok=True)
        path.write_text(str(row_count))
        os.utime(path, (0, 2 * row_count))
        archive_checkpoint(tmp_path, 12, row_count, protected_number=123)
    row_counts = np.array([entry.row_count for entry in list_checkpoints(tmp_path)])
    ages = 400 - row_counts
    assert len(ages) == 13 and {1, 123, 399} <= {*row_counts} and (ages[:-1] / ages[1:]).max() <= 4
    path.unlink(), path.write_text("two months later"), os.utime(path, (0, 60 * 86_400))
    archive_checkpoint(tmp_path, 12, 400)
    assert [entry.row_count for entry in list_checkpoints(tmp_path)] == [399, 400]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("stalled_stream", "signal_name"), [("stdout", "SIGTERM"), ("stderr", "SIGHUP")])
def test_stalled_reader_blocks_neither_save_nor_signal(run_cli, monkeypatch, stalled_stream, signal_name):
    """The output for the repeated row fills the pipe. The signal is sent when that row has been saved."""
    pipe_ends, saved_row_counts = os.pipe(), []
    lines = encode_records([{"x": 1, "y": "up"}, *({"id": "a" * 900, "x": 1, "y": "up"} for _ in range(2000))])

    def stop_after_save():
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and saved_row_counts[-1:] != [2]:
            time.sleep(0.05)
            if Path("saved/checkpoint.safetensors").exists():
                saved_row_counts.append(load_saved_model().rows_seen)
        os.kill(os.getpid(), getattr(signal, signal_name))

    with open(pipe_ends[0], "rb"), open(pipe_ends[1], "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(source := io.BytesIO(lines)))
        patch.setattr(sys, stalled_stream, pipe)
        patch.setattr("ocl_recur.serving.standard_streams.SHUTDOWN_TIMEOUT_SECONDS", 0)
        previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
        (thread := threading.Thread(target=stop_after_save)).start()
        status = run_cli(LIVE_COMMAND).status
        thread.join()
        signal.signal(signal.SIGHUP, previous_handler)
        assert status == 0 and saved_row_counts[-1] == 2 and source.tell() < len(lines)


def generate_rare_events(row_count, rare_label, common_label):
    """Return records of which 7% have `rare_label`, whose probability is seldom above one half."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count).round(3)
    is_rare = x + rng.logistic(size=row_count) > 3
    return [{"x": x, "y": rare_label if is_rare else common_label} for x, is_rare in zip(x, is_rare, strict=True)]


@pytest.mark.parametrize(("rare_label", "common_label"), [(1, 0), (0, 1), ("fraud", "ok")])
def test_threshold_and_alert_rate_find_rare_class(run_live, run_cli_ok, run_cli, rare_label, common_label):
    frame = pd.DataFrame(records := generate_rare_events(3000, rare_label, common_label))
    is_alert = np.array(run_live(records, f"{LIVE_COMMAND} --alert-rate 0.1").predictions)[1000:] == rare_label
    assert is_alert.mean() == pytest.approx(0.1, abs=0.01) and (frame.y[1000:] == rare_label)[is_alert].mean() > 0.15
    responses = pd.DataFrame(run_live(records[:100], f"{LIVE_COMMAND} --threshold 0.1").responses)
    frame.to_csv("rows.csv", index=False)
    run_cli_ok("predict saved rows.csv --threshold 0.1 --out threshold.csv")
    for output in (responses, pd.read_csv("threshold.csv")):
        assert (output.y_pred == rare_label).equals(output[f"probability_{rare_label}"] >= 0.1)
        assert (output.y_pred_probability < 0.5).any()
    for option, label in (("", rare_label), (f"--positive {common_label}", common_label)):
        run_cli_ok(f"predict saved rows.csv --alert-rate 0.05 {option} --out rate.csv")
        output = pd.read_csv("rate.csv")
        scores, is_alert = output[f"probability_{label}"], output.y_pred == label
        assert is_alert.sum() == 150 and scores[is_alert].min() >= scores[~is_alert].max()
    for options, message in (
        ("--threshold 2", "from 0 to 1"),
        ("--threshold 0.1 --alert-rate 0.1", "mutually exclusive"),
        ("--threshold 0.1 --positive other", "must be one of"),
    ):
        assert message in run_cli(f"predict saved rows.csv {options} --out invalid.csv").status


@pytest.mark.parametrize("scores", [np.full(5000, 0.2), np.linspace(0, 0.4, 5000) + np.resize(X, 5000) / 10])
def test_alert_rate_holds_for_tied_and_trending_scores(scores):
    policy = AlertPolicy(DecisionRule(alert_rate=0.05), {0: 90, 1: 10}, {})
    alerts = [policy.select_class({0: 1 - score, 1: score}, is_new_row=True) for score in scores]
    assert np.mean(alerts) == pytest.approx(0.05, abs=0.006)


def test_running_metrics_score_served_predictions_across_restart(run_live):
    frame = pd.DataFrame(generate_rare_events(600, "fraud", "ok"))
    records, command_line = list(iter_delayed_records(frame.x, frame.y, 50)), f"{LIVE_COMMAND} --threshold 0.1"
    first, second = run_live(records[:700], command_line), run_live(records[700:], command_line)
    served = pd.DataFrame(first.responses + second.responses).join(frame)[:550].dropna(subset="y_pred").fillna(0)
    is_fraud, is_alert = served.y == "fraud", served.y_pred == "fraud"
    probabilities = np.where(is_fraud, served.probability_fraud, served.probability_ok).clip(np.finfo(float).eps)
    assert f"log loss {-np.log(probabilities).mean():.4f}" in second.err
    assert f"precision {is_fraud[is_alert].mean():.3f} and recall {is_alert[is_fraud].mean():.3f}" in second.err
    result = run_live([{"x": x, "y": 2 * x} for x in X[:50]], f"{LIVE_COMMAND} --overwrite")
    assert f"(MAE) {np.abs(np.array(result.predictions[1:]) - 2 * np.array(X[1:50])).mean():.4g}" in result.err


COMPILATION_CHECK_SOURCE = """
import gc
from numba.core.dispatcher import Dispatcher
from ocl_recur.cli import main
from ocl_recur.serving import live_command

def print_signatures(message):
    kernels = [value for value in gc.get_objects() if issubclass(type(value), Dispatcher)]
    print(sorted(f"{kernel.py_func.__name__}{signature}" for kernel in kernels for signature in kernel.overloads))

live_command.print_status = print_signatures
main()
"""


def test_no_kernel_is_loaded_or_compiled_after_ready(tmp_path):
    """The integer labels are classes at first and then regression targets, so that both models are used."""
    records = [
        record | ({"at": str(np.datetime64(20_000 + record["id"], "D")), "note": f"shop {X[record['id']]:.1f}"})
        if "x" in record
        else record
        for record in iter_delayed_records(
            X[:900], [(label == "up") + row // 450 / 2 for row, label in enumerate(Y)], 5
        )
    ]
    command_line = [sys.executable, "-c", COMPILATION_CHECK_SOURCE, *LIVE_COMMAND.split()]
    result = subprocess.run(command_line, input=encode_records(records), capture_output=True, cwd=tmp_path, check=True)
    at_ready, at_exit = (line.split(b", ") for line in result.stdout.splitlines() if line.startswith(b"["))
    assert at_ready == at_exit and b"The task is regression" in result.stderr
