import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import wilcoxon

from ocl_recur import PoolClassifier, PoolRegressor
from ocl_recur.experiments import runner
from ocl_recur.experiments.config import MethodSpec, StreamSpec
from ocl_recur.experiments.folds import Fold
from ocl_recur.experiments.job import Job
from ocl_recur.experiments.stream_source import StreamSource

RUN_COMMAND = "run sales.csv --drop at --drop shop"


@pytest.mark.parametrize(("scheme", "models_per_row"), [("cross", 6), ("split", 1)])
def test_training_masks_are_balanced_and_not_periodic(scheme, models_per_row):
    folds = [Fold(number, 7, scheme, seed=3) for number in range(1, 8)]
    masks = np.array([fold.compute_training_mask(0, 7000) for fold in folds])
    assert (masks.sum(axis=0) == models_per_row).all() and (masks.sum(axis=1) == 1000 * models_per_row).all()
    assert abs(masks.reshape(7, -1, 7).mean(axis=1) - models_per_row / 7).max() < 0.05
    assert (
        np.concatenate([folds[0].compute_training_mask(*bounds) for bounds in [(0, 5), (5, 701), (701, 7000)]])
        == masks[0]
    ).all()
    assert (Fold(1, 7, scheme, seed=4).compute_training_mask(0, 7000) != masks[0]).any()


@pytest.mark.parametrize(("label", "scheme"), [("season", "cross"), ("sold", "split"), ("price", "cross")])
def test_fold_is_tested_on_all_rows_and_trained_on_its_mask(label, scheme, run_cli_ok, sales_frame, monkeypatch):
    monkeypatch.setattr(runner, "MAX_CHUNK_ROWS", 250)
    run_cli_ok(
        f"{RUN_COMMAND} --label {label} --method finetune --folds 2 --fold-scheme {scheme} --seed 5 --delay 3 --out out"
    )
    model = (PoolRegressor if label == "price" else PoolClassifier)(Fold(2, 2, scheme, 5).model_seed, method="finetune")
    training_labels = sales_frame[label].astype(object).where(Fold(2, 2, scheme, 5).compute_training_mask(0, 600), None)
    expected = model.prequential(sales_frame.drop(columns=["at", "shop", label]), training_labels, delay=3).y_pred
    trace = pd.read_parquet("out/finetune-fold-2/trace.parquet")
    assert trace["y"].tolist() == sales_frame[label].tolist()
    assert trace["y_pred"][9:].tolist() == pytest.approx(expected[9:].tolist(), abs=1e-4)


def test_methods_on_same_folds_get_paired_test(run_cli_ok, sales_frame):
    command_line = f"{RUN_COMMAND} --label sold --method finetune --method replay --folds 6 --out out"
    assert "6-fold cross" in run_cli_ok(command_line).out
    assert run_cli_ok(command_line).err.count("already contains") == 12
    scores = {
        method: np.array(
            [json.loads(Path(f"out/{method}-fold-{k}/metrics.json").read_text())["accuracy"] for k in range(1, 7)]
        )
        for method in ("finetune", "replay")
    }
    best, other = csv.DictReader(Path("out/tables/ranks-by-accuracy.csv").read_text().splitlines())
    differences = scores[other["method"]] - scores[best["method"]]
    assert (other["pairs"], float(other["difference"])) == ("6", pytest.approx(differences.mean()))
    assert float(other["p"]) == pytest.approx(wilcoxon(differences).pvalue)
    by_fold = pd.read_csv("out/tables/sales-csv-6-fold-cross-by-fold-accuracy.csv")
    assert by_fold["replay"].tolist() == pytest.approx(scores["replay"]) and np.ptp(scores["replay"]) > 0


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [("--folds 1", "folds"), ("--folds 1000", "folds"), ("--fold-scheme split", "requires folds")],
)
def test_invalid_fold_options_are_rejected(options, expected_message, run_cli, sales_frame):
    assert expected_message in run_cli(f"{RUN_COMMAND} {options} --out out").status and not Path("out").exists()


def test_method_is_rarely_significant_against_itself(tmp_path):
    """The simulated accuracy is the luck of the model's seed plus smaller noise from the fold's training rows."""
    spec = StreamSpec(source={"source": {"generator": "sine"}, "schedule": {"visits": 1, "rows": 20}}, folds=8)
    source, rng = StreamSource(spec, tmp_path), np.random.default_rng(0)
    stream = source.open(0)

    def simulate_accuracies(seed):
        jobs = Job(source, spec, MethodSpec(name="ranpac"), seed).expand_folds()
        luck = [np.random.default_rng(job.create_runner(stream).model.seed).normal() for job in jobs]
        return luck + rng.normal(0, 0.3, len(jobs))

    p_values = [wilcoxon(simulate_accuracies(2 * i), simulate_accuracies(2 * i + 1)).pvalue for i in range(60)]
    assert np.mean(np.array(p_values) < 0.05) <= 0.1
