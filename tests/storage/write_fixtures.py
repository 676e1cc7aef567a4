"""Write the fixtures of a released format, with that release on the path and the `avalanche` extra installed:

    PYTHONPATH=RELEASE python tests/storage/write_fixtures.py tests/storage/format-2

`fixtures.tar.xz` holds the stored files, and `expected.json` what each returned. Never rewrite a released format's.
"""

import json
import pickle
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import stored_strategies
from avalanche.checkpointing import save_checkpoint
from river import compose
from stored_models import FORMAT_2_MODELS, create_classification_stream, create_table_stream

from ocl_recur import PoolClassifier, metrics
from ocl_recur.metrics import river as river_metrics

RUN_ROW_COUNT = 523


def write_models(directory):
    expected = {}
    for name, spec in FORMAT_2_MODELS.items():
        model = spec.create_trained_model()
        if spec.is_pickled:
            (directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
        else:
            model.save(directory / f"{name}.safetensors", extra={"name": name, "array": np.arange(3)})
        expected[name] = {"results": spec.query_model(model), "error": spec.compute_resumed_error(model)}
    return expected


def write_strategies(directory):
    expected = {}
    for name in stored_strategies.STRATEGIES:
        strategy = stored_strategies.create_trained_strategy(name)
        save_checkpoint(strategy, directory / f"avalanche-{name}.pkl")
        if name == "default":
            (directory / "plugin.pickle").write_bytes(pickle.dumps((strategy.model, strategy.plugins[0])))
        results = stored_strategies.query_strategy(strategy)
        accuracy, concept = stored_strategies.resume_strategy(strategy)
        expected[f"avalanche-{name}"] = {"results": results, "accuracy": accuracy, "concept": concept}
    return expected


def write_pickles(directory):
    """Write a pipeline, the objects that a model returns, and the River metrics."""
    X, y = create_classification_stream()
    pipeline = compose.Discard("noise") | PoolClassifier(method="finetune")
    for x, label in zip(X[:300], y[:300], strict=True):
        pipeline.learn_one({"a": x[0], "b": x[1], "noise": 1.0}, label)

    model = PoolClassifier(memory=150)
    trace = model.prequential(X[:1700], y[:1700])
    trace_metrics = [river_metrics.TraceMetric(), river_metrics.TraceMetric(metrics.kappa_m)]
    concept_metrics = [getattr(river_metrics, name)() for name in ("ContextF1", "Forgetting", "ReturnDrop", "Recovery")]
    for index, (label, prediction, concept) in enumerate(zip(y.tolist(), trace.y_pred, trace.concept, strict=False)):
        for metric in trace_metrics:
            metric.update(label, prediction)
        for metric in concept_metrics:
            metric.update(label, prediction, concept=index // 400 % 2, believed=concept)

    objects = {
        "pipeline": pipeline,
        "trace": (trace, model.concepts, model.forecast()),
        "river-metrics": trace_metrics + concept_metrics,
    }
    for name, value in objects.items():
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(value))
    return {
        "trace": {"error": float(np.nanmean(trace.error)), "events": [str(event) for event in trace.events]},
        "river-metrics": [metric.get() for metric in objects["river-metrics"]],
    }


def write_command_outputs(directory):
    """Write the directories of `run` and of `live`. The last three records of `live` have no label yet."""

    def run_command(line, stdin=""):
        command = [sys.executable, "-m", "ocl_recur", *line.split()]
        subprocess.run(command, cwd=directory, input=stdin.encode(), check=True)

    frame, y = create_table_stream()
    frame.assign(side=y, note="unused")[:RUN_ROW_COUNT].round(3).to_csv(directory / "monday.csv", index=False)
    run_command("run monday.csv --label side --drop note --time at --delay 5h --out run")

    X, y = create_classification_stream()
    labels = [*(y[:200] == "east").astype(int).tolist(), None, None, None]
    records = [{"order": index, "a": X[index, 0], "b": X[index, 1], "side": y} for index, y in enumerate(labels)]
    run_command("live --label side --id order --out live", "".join(json.dumps(record) + "\n" for record in records))
    for name in ("monday.csv", "run/report.html", "run/.lock", "live/.lock"):
        (directory / name).unlink(missing_ok=True)


def write_fixtures(output_directory):
    output_directory.mkdir()
    archive_path = output_directory / "fixtures.tar.xz"
    with tempfile.TemporaryDirectory() as name, tarfile.open(archive_path, "w:xz", preset=9) as archive:
        directory = Path(name)
        expected = write_models(directory) | write_strategies(directory) | write_pickles(directory)
        write_command_outputs(directory)
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name)
    lines = (f"{json.dumps(name)}: {json.dumps(results)}" for name, results in expected.items())
    (output_directory / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
