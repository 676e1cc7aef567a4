"""The study of Bugnicourt, Mokadem, Morvan and Bebeshina: does the measure predict the model shift of a row?"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ocl_recur import measure
from ocl_recur.core.atomic_write import write_bytes_atomically
from ocl_recur.core.validation import check_integer, check_parameter
from ocl_recur.experiments.progress import sanitize_line
from ocl_recur.experiments.results.json_values import to_json_value
from ocl_recur.experiments.study.criteria import (
    STUDY_MODELS,
    ModelSeries,
    compute_combined_kswin_alarms,
    split_train_test,
)
from ocl_recur.experiments.study.plots import render_study_png, render_subsets_png
from ocl_recur.metrics import cross_correlation
from ocl_recur.storage import results_directory
from ocl_recur.storage.results_directory import STUDY_FILENAME
from ocl_recur.streams.chunks import Stream
from ocl_recur.streams.scenarios.schema import find_choice_index

DEFAULT_STUDY_ROWS = 10_000  # as in the paper
DEFAULT_WINDOW_SIZE = 100  # the paper's, which is KSWIN's default
MEASURE_WINDOW_SIZES = (*range(1, 11), 16, 20, 50, 100, 200, 500)  # the fine and coarse sweeps of the paper's figure 3
KSWIN_WINDOW_SIZES = (20, 50, 100, 200, 500)  # with a smaller window, the KS test is never significant
MAX_FEATURE_SUBSETS = 8  # each subset adds a figure panel, and takes as long as the study on all features
MAX_LAG_ROWS = 200
WARMUP_ROWS = 250  # excluded from centred correlations, because a new model's first shifts dominate all later ones
# Blocks in the permutation test. With 10,000 rows a block spans five windows, which preserves the autocorrelation that
# the window introduces.
PERMUTATION_BLOCK_COUNT = 20


def _apply_weighted_window(values: np.ndarray, window_size: int) -> np.ndarray:
    return measure.weighted_window(values, measure.window_weights(window_size))


def _compute_cross_correlation(
    criterion: np.ndarray, shift: np.ndarray, seed: int, max_lag: int = 0
) -> dict[str, np.ndarray]:
    """Cross-correlate `criterion` with `shift` after the warm-up, with a block-permutation confidence band."""
    block_size = (len(shift) - WARMUP_ROWS) // PERMUTATION_BLOCK_COUNT
    return asdict(cross_correlation(criterion[WARMUP_ROWS:], shift[WARMUP_ROWS:], max_lag, block=block_size, seed=seed))


def _correlate_criteria_with_shift(
    shift: np.ndarray, errors: np.ndarray, alarms_by_window: dict[int, np.ndarray], window_size: int, seed: int
) -> dict[str, Any]:
    """Correlate the measure and KSWIN with `shift`, by lag and by window size (the paper's figures 2 and 3).

    `alarms_by_window` maps each window size to KSWIN's alarms.
    """

    def correlate_by_window(criteria: dict[int, np.ndarray]) -> dict[str, Any]:
        results = [_compute_cross_correlation(criterion, shift, seed) for criterion in criteria.values()]
        keys = ("raw", "normalised", "low", "high")
        concatenated = {key: np.concatenate([result[key] for result in results]) for key in keys}
        return {"sizes": list(criteria), **concatenated}

    # Smoothing alone raises a correlation with a slow series, so KSWIN is also given the measure's window.
    kswin = {
        "kswin": alarms_by_window,
        "kswin_windowed": {size: _apply_weighted_window(alarms, size) for size, alarms in alarms_by_window.items()},
    }
    criteria = {"measure": _apply_weighted_window(errors, window_size)} | {
        name: variants[window_size] for name, variants in kswin.items()
    }
    by_lag = {
        name: _compute_cross_correlation(criterion, shift, seed, MAX_LAG_ROWS) for name, criterion in criteria.items()
    }
    by_window = correlate_by_window({size: _apply_weighted_window(errors, size) for size in MEASURE_WINDOW_SIZES})
    kswin_by_window = {name: correlate_by_window(variants) for name, variants in kswin.items()}
    measure_correlations, *kswin_correlations = (
        np.nan_to_num(abs(result["normalised"][: MAX_LAG_ROWS + 1])) for result in by_lag.values()
    )
    return {
        **{name: _assess_significance(result, MAX_LAG_ROWS) for name, result in by_lag.items()},
        "ahead_of_kswin": (measure_correlations > np.max(kswin_correlations, axis=0)).mean(),
        "window_1": _assess_significance(by_window, 0),
        "best_window": _find_best_window(by_window),
        "best_kswin_window": max(
            map(_find_best_window, kswin_by_window.values()), key=lambda best: np.nan_to_num(abs(best["correlation"]))
        ),
        "by_lag": by_lag,
        "by_window": by_window,
        "kswin_by_window": kswin_by_window,
    }


def _find_best_window(correlations: dict[str, Any]) -> dict[str, Any]:
    """Return the window size with the largest absolute correlation, with that correlation and its significance."""
    index = int(np.nan_to_num(abs(correlations["normalised"])).argmax())
    return {"size": correlations["sizes"][index], **_assess_significance(correlations, index)}


def _assess_significance(correlations: dict[str, np.ndarray], index: int) -> dict[str, Any]:
    """Return the normalized correlation at `index`, and whether it lies outside the permutation band."""
    value = correlations["normalised"][index]
    return {
        "correlation": value,
        "beyond_chance": value < correlations["low"][index] or value > correlations["high"][index],
    }


def _compute_error_shift_ratio(series: ModelSeries) -> np.ndarray:
    """Return error / shift for each row (the paper's figure 4, at window size 1), or NaN where either is 0."""
    is_defined = (series.errors != 0) & (series.shifts != 0)
    return np.divide(series.errors, series.shifts, out=np.full(len(is_defined), np.nan), where=is_defined)


def _compute_ratio_trend(ratio: np.ndarray, split_rows: np.ndarray) -> float:
    """Return the rank correlation of `abs(ratio)` with the number of rows since the last tree split or the start."""
    if not len(rows := np.flatnonzero(~np.isnan(ratio))):
        return np.nan
    rows_since_split = rows - np.concatenate([[0], split_rows])[np.searchsorted(split_rows, rows, "right")]
    return cross_correlation(
        stats.rankdata(rows_since_split), stats.rankdata(abs(ratio[rows])), 0, permutations=0
    ).normalised[0]


def run_study(
    stream: Stream,
    out: str | Path,
    rows: int = DEFAULT_STUDY_ROWS,
    models: Sequence[str] = tuple(STUDY_MODELS),
    seed: int = 0,
    *,
    window: int = DEFAULT_WINDOW_SIZE,
    subsets: Sequence[str | Sequence[str]] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Run Algorithm 1 of the measure's paper, and return the contents of `out/study.json`.

    Parameters
    ----------
    stream
        A `Scenario` or a `FileStream`.
    out
        The output directory, which also receives `series.parquet` and the figures. docs/study.md describes them.
    rows
        The number of labelled rows to use, from the start of the stream.
    models
        `"tree"`, `"network"` or both.
    seed
        The random seed of the test set, the models and the permutations.
    window
        The window size of the measure and of KSWIN, in rows.
    subsets
        Feature subsets. The study is repeated on each one.
    overwrite
        Whether to replace another study in `out`.
    """
    are_models_valid = bool(models) and set(models) <= set(STUDY_MODELS)
    check_parameter("models", models, are_models_valid, f"one or both of {' and '.join(STUDY_MODELS)}")
    check_integer("window", window, KSWIN_WINDOW_SIZES[0], KSWIN_WINDOW_SIZES[-1])
    check_integer("the number of subsets", len(subsets), 0, MAX_FEATURE_SUBSETS)
    data = split_train_test(stream, rows, seed)
    out = Path(out)
    feature_subsets = [_resolve_feature_subset(subset, list(data.X.columns)) for subset in subsets]
    digest = hashlib.sha256(pd.util.hash_pandas_object(data.X).to_numpy().tobytes() + data.y.tobytes()).hexdigest()
    manifest = {"source": digest, "seed": seed, "model": sorted(models), "window": window, "subset": feature_subsets}
    result: dict[str, Any] = {"stream": stream.name, "seed": seed, "rows": len(data.y), "window": window, "models": {}}
    with results_directory.acquire_directories({out: {"command": "study", **manifest}}, overwrite):
        for stale_name in (
            STUDY_FILENAME,
            *(f"study-{name}{suffix}.png" for name in STUDY_MODELS for suffix in ("", "-subsets")),
        ):
            (out / stale_name).unlink(missing_ok=True)
        alarms = {
            size: compute_combined_kswin_alarms(data, seed, size) for size in sorted({*KSWIN_WINDOW_SIZES, window})
        }
        series_columns = {"kswin": alarms[window]}
        for name in models:
            datasets = (data, *map(data.select_features, feature_subsets))
            series, *subset_series = (STUDY_MODELS[name](dataset, seed) for dataset in datasets)
            windowed = _apply_weighted_window(series.errors, window)
            ratio = _compute_error_shift_ratio(series)
            title = f"{stream.name}: {name}"
            result["models"][name] = model_result = {
                "C": windowed @ series.shifts,
                "C_shuffled": np.random.default_rng(seed).permutation(windowed) @ series.shifts,
                "ratio_trend": _compute_ratio_trend(ratio, series.split_rows),
                "grew": series.split_rows,
                "signed": _correlate_criteria_with_shift(series.shifts, series.errors, alarms, window, seed),
                "size": _correlate_criteria_with_shift(abs(series.shifts), series.errors, alarms, window, seed),
                "subsets": [
                    _summarize_subset(features, values, seed)
                    for features, values in zip(feature_subsets, subset_series, strict=True)
                ],
            }
            for number, values in enumerate([series, *subset_series]):
                prefix = f"{name}_subset_{number}" if number else name
                series_columns |= {f"{prefix}_error": values.errors, f"{prefix}_shift": values.shifts}
            write_bytes_atomically(
                out / f"study-{name}.png",
                render_study_png(title, model_result, windowed, series.shifts, ratio, alarms[window]),
            )
            if subset_series:
                write_bytes_atomically(
                    out / f"study-{name}-subsets.png",
                    render_subsets_png(
                        title, model_result["subsets"], list(map(_compute_error_shift_ratio, subset_series))
                    ),
                )
        write_bytes_atomically(out / "series.parquet", pd.DataFrame(series_columns).to_parquet())
        write_bytes_atomically(out / STUDY_FILENAME, json.dumps(result := to_json_value(result)).encode())
    return result


def _resolve_feature_subset(subset: str | Sequence[str], features: list[str]) -> list[str]:
    """Return the `features` that `subset` selects. It is a sequence of names or a comma-separated string."""
    if isinstance(subset, str):
        subset = [subset] if subset in features else [name.strip() for name in subset.split(",")]
    if not subset:
        raise ValueError("each item of subsets must have at least one feature")
    return list(dict.fromkeys(features[find_choice_index(name, features, "feature")] for name in subset))


def _summarize_subset(features: list[str], series: ModelSeries, seed: int) -> dict[str, Any]:
    """Return the statistics of the paper's figures 4 and 5 for one feature subset, at window size 1."""
    shifts = {"signed": series.shifts, "size": abs(series.shifts)}
    significance = {
        kind: _assess_significance(_compute_cross_correlation(series.errors, shift, seed), 0)
        for kind, shift in shifts.items()
    }
    return {
        "features": features,
        "ratio_trend": _compute_ratio_trend(_compute_error_shift_ratio(series), series.split_rows),
        "grew": series.split_rows,
        **significance,
    }


def format_study_summary(result: dict[str, Any]) -> list[str]:
    """Format the result of `run_study` as lines to print."""

    def format_correlation(significance: dict[str, Any]) -> str:
        value = significance["correlation"]
        return "none" if value is None else f"{value:+.3f}{'*' * significance['beyond_chance']}"

    def format_best_window(significance: dict[str, Any]) -> str:
        return f"{significance['size']}: {format_correlation(significance)}"

    def format_trend(scores: dict[str, Any]) -> str:
        return "ratio trend " + ("none" if scores["ratio_trend"] is None else f"{scores['ratio_trend']:+.2f}")

    format_row = "{:8}{:7}{:>11}{:>9}{:>10}{:>10}{:>14}{:>14}{:>7}".format
    window = result["window"]
    lines = [
        f"{result['stream']}, {result['rows']:,} rows: centred correlation with the model shift at lag 0",
        format_row(
            "model", "shift", f"window {window}", "KSWIN", "windowed", "window 1", "best window", "best KSWIN", "ahead"
        ),
    ]
    for name, scores in result["models"].items():
        for kind in ("signed", "size"):
            shift_scores = scores[kind]
            correlations = (
                format_correlation(shift_scores[key]) for key in ("measure", "kswin", "kswin_windowed", "window_1")
            )
            best_windows = (
                format_best_window(shift_scores["best_window"]),
                format_best_window(shift_scores["best_kswin_window"]),
            )
            lines.append(format_row(name, kind, *correlations, *best_windows, f"{shift_scores['ahead_of_kswin']:.0%}"))
    lines.append(f"* outside the 95% band of chance. Ahead: of both KSWIN series, at lags -{MAX_LAG_ROWS} to 0.")
    for name, scores in result["models"].items():
        lines.append(f"{name}: C = {scores['C']:.3g} ({scores['C_shuffled']:.3g} if shuffled), {format_trend(scores)}")
        lines += [
            f"  on {', '.join(subset['features'])}: {format_correlation(subset['signed'])} signed,"
            f" {format_correlation(subset['size'])} size, {format_trend(subset)}"
            for subset in scores["subsets"]
        ]
    return list(map(sanitize_line, lines))
