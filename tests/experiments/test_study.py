import copy
import json

import numpy as np
import pandas as pd
import pytest
from river import drift, tree

from ocl_recur.experiments.study import format_study_summary, run_study
from ocl_recur.experiments.study.criteria import (
    STUDY_MODELS,
    TEST_ROWS,
    StudyData,
    compute_combined_kswin_alarms,
    compute_kswin_alarms,
    split_train_test,
)
from ocl_recur.streams import Scenario, load_scenario


def create_ordered_scenario(frame):
    return Scenario(name="$odd_name_$", source={"data": frame, "label": "y", "shuffle": False})


def test_test_set_is_sampled_from_labelled_rows():
    row = np.arange(5000)
    data = split_train_test(
        create_ordered_scenario(pd.DataFrame({"row": row, "y": np.where(row % 4, row % 3, np.nan)})), 1500, seed=0
    )
    assert (len(data.y), len(data.y_test)) == (1500, TEST_ROWS)
    assert data.X.row.is_monotonic_increasing
    assert sorted([*data.X.row, *data.X_test.row]) == row[row % 4 > 0][:1700].tolist()


def test_algorithm_1_matches_equations():
    full_data = split_train_test(load_scenario("sea"), 1000, seed=0)
    data = StudyData(full_data.X[:30], full_data.y[:30], full_data.X_test[:20], full_data.y_test[:20])
    series = STUDY_MODELS["tree"](data, 0)
    model = tree.HoeffdingTreeClassifier()

    def compute_error(model, x, y):
        return max(model.predict_proba_one(x).values(), default=0) * (model.predict_one(x) != y)

    test_rows = list(zip(data.X_test.to_dict("records"), data.y_test.tolist(), strict=True))
    for t, (x, y) in enumerate(zip(data.X.to_dict("records"), data.y.tolist(), strict=True)):
        previous_model = copy.deepcopy(model)
        model.learn_one(x, y)
        assert series.errors[t] == pytest.approx(compute_error(previous_model, x, y))
        assert series.shifts[t] == pytest.approx(
            sum(compute_error(model, *row) - compute_error(previous_model, *row) for row in test_rows)
        )
    assert series.errors.any() and series.shifts.min() < 0 < series.shifts.max()


@pytest.mark.parametrize(("decimals", "window_size"), [(0, 100), (5, 100), (5, 20), (1, 200)])
def test_kswin_alarms_match_river(decimals, window_size):
    values = (np.random.default_rng(0).normal(size=900) + np.repeat([0, 1, 0, 2, 1, 0], 150)).round(decimals)
    detector = drift.KSWIN(window_size=window_size, stat_size=window_size * 3 // 10, seed=4)
    expected = []
    for value in values:
        detector.update(value)
        expected.append(detector.drift_detected)
    assert compute_kswin_alarms(values, 4, window_size).tolist() == expected
    assert sum(expected) >= 2


def test_combined_kswin_detects_change_in_any_feature_or_label():
    row = np.arange(900)
    X = pd.DataFrame({"number": np.where(row % 9, row > 200, np.nan), "text": np.where(row > 450, "a", "b")})
    alarms = np.flatnonzero(
        compute_combined_kswin_alarms(StudyData(X, (row > 700) * 1, X, row), seed=0, window_size=100)
    )
    assert alarms == pytest.approx([215, 465, 715], abs=5)


def test_study_finds_error_shift_correlation_and_writes_files(tmp_path):
    result = run_study(load_scenario("sine"), tmp_path, rows=2000)
    assert result == json.loads((tmp_path / "study.json").read_text())
    series = pd.read_parquet(tmp_path / "series.parquet")
    for name, model_result in result["models"].items():
        assert (tmp_path / f"study-{name}.png").read_bytes().startswith(b"\x89PNG")
        window_1 = model_result["size"]["window_1"]
        after_warmup = series[250:]
        assert window_1["correlation"] == pytest.approx(
            after_warmup[f"{name}_error"].corr(after_warmup[f"{name}_shift"].abs())
        )
        assert window_1["correlation"] > 0 and model_result["size"]["best_window"]["beyond_chance"]
    assert (series.network_shift != 0).mean() > 0.95
    assert [line.split()[0] for line in format_study_summary(result)[2:6]] == ["tree", "tree", "network", "network"]


def test_subset_matches_study_on_those_features(tmp_path):
    X, y, _ = load_scenario("sea").arrays()
    frame = pd.DataFrame(X[:1200], columns=["a", "b", "c"]).assign(y=y[:1200])
    options = {"models": ["tree"], "window": 50}
    result = run_study(create_ordered_scenario(frame), tmp_path, subsets=["a, b"], **options)
    [subset], signed = (result["models"]["tree"][key] for key in ("subsets", "signed"))
    assert (tmp_path / "study-tree-subsets.png").exists() and "on a, b:" in format_study_summary(result)[-1]
    by_window = signed["kswin_by_window"]["kswin"]
    assert signed["kswin"]["correlation"] == pytest.approx(by_window["normalised"][by_window["sizes"].index(50)])
    with pytest.raises(ValueError, match="another source"):
        run_study(create_ordered_scenario(frame.drop(columns="c")), tmp_path, **options)
    subset_only = run_study(create_ordered_scenario(frame.drop(columns="c")), tmp_path, overwrite=True, **options)[
        "models"
    ]["tree"]
    assert (subset["ratio_trend"], subset["signed"]) == (subset_only["ratio_trend"], subset_only["signed"]["window_1"])
    assert subset["signed"] != signed["window_1"] and not (tmp_path / "study-tree-subsets.png").exists()


@pytest.mark.parametrize("name", STUDY_MODELS)
def test_regression_shifts_sum_to_test_error_reduction(name):
    full_data = split_train_test(load_scenario("building"), 1000, seed=0)
    series = STUDY_MODELS[name](full_data._replace(X_test=full_data.X_test[:20], y_test=full_data.y_test[:20]), 0)
    assert series.errors[0] == full_data.y[0], "a new regressor predicts 0"
    assert 0.6 < -series.shifts.sum() / full_data.y_test[:20].sum() < 1


def test_single_class_stream_has_no_correlation(tmp_path):
    result = run_study(
        create_ordered_scenario(pd.DataFrame({"x": np.ones(1200), "y": "same"})), tmp_path, models=["tree"]
    )
    assert result["models"]["tree"]["signed"]["measure"] == {"correlation": None, "beyond_chance": False}
    assert "none" in format_study_summary(result)[2]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sea", {"window": 5}, "from 20 to 500"),
        ("sea", {"subsets": ["x0,x11"]}, "no feature 'x11'"),
        ("sea", {"subsets": [[]]}, "at least one feature"),
        ("sea", {"rows": 50}, "requires 1,000 labelled rows"),
        ("sea", {"rows": -500}, "requires 1,000 labelled rows"),
        ("sea", {"models": ["forest"]}, "tree and network"),
    ],
)
def test_invalid_arguments_raise_before_writing(name, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_study(load_scenario(name), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
