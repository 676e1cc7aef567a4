"""The default pool against the best simple baselines, on public files in their original order.

    python benchmarks/public_files.py streams|series|events

Each is read as NAME.csv.gz from the directory `OCL_RECUR_DATA`. docs/benchmarks.md lists their sources.
"""

import argparse
import os
from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
from river import feature_extraction, linear_model, optim
from scipy.spatial.distance import cdist
from sklearn import ensemble, metrics
from sklearn.linear_model import Ridge
from tables import SCHEDULES, format_scores, load_arrays, print_table, run_river_forest

from ocl_recur import PoolClassifier, PoolRegressor

SEEDS = range(3)
DOWNLOADABLE = ("electricity", "weather")
STREAMS = (*DOWNLOADABLE, "outdoor", "keystroke", "insects", "gas", "chessboard")
SERIES = (("bike", 0), ("bike", 23), ("metro", 0), ("etth1", 0), ("victoria", 23), ("births", 0))
"""Pairs of a name and a label delay in rows. On an hourly series, 23 gives a day-ahead forecast."""
EVENTS = (("flights-late", 300), ("flights-severe", 300), ("headlines", 0))
# Hyperparameter grids. Each baseline is reported with its best setting on each file.
WINDOW_SIZES, NEIGHBOUR_COUNTS, LEARNING_RATES = (50, 500, 3000), (1, 5), (0.01, 0.03, 0.1, 0.5)
QUERY_BATCH_SIZE = 100  # rows per distance matrix of the nearest neighbours
REFIT_COUNT = 45  # fits of ridge and boosting over one series


@cache
def load_file(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the features and the labels, which are the file's last column."""
    if name in DOWNLOADABLE:
        X, y, _ = load_arrays(name)
        return pd.DataFrame(X), y
    frame = pd.read_csv(Path(os.environ["OCL_RECUR_DATA"], f"{name}.csv.gz"))
    if "date" in frame:
        frame["date"] = pd.to_datetime(frame["date"])
    return frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy()


def get_scored_rows(y: np.ndarray) -> slice:
    """Return all rows but the first tenth, which is the initial training set of the refitted baselines."""
    return slice(len(y) // 10, None)


def compute_accuracy(name: str, seed: int, **arguments: object) -> float:
    X, y = load_file(name)
    return 100 * np.mean(PoolClassifier(seed, **arguments).prequential(X, y).y_pred == y)


def compute_mae(name: str, delay: int, seed: int, **arguments: object) -> float:
    X, y = load_file(name)
    return np.abs(PoolRegressor(seed, **arguments).prequential(X, y, delay).y_pred - y)[get_scored_rows(y)].mean()


def score_nearest_neighbours(X: np.ndarray, y: np.ndarray) -> float:
    """Return the best accuracy of sliding-window k-NN, over the grids and over raw and standardised features."""
    class_indices, correct_counts = np.unique(y, return_inverse=True)[1], 0
    for start in range(1, len(y), QUERY_BATCH_SIZE):
        query_rows = np.arange(start, min(start + QUERY_BATCH_SIZE, len(y)))
        reference_rows = np.arange(max(start - WINDOW_SIZES[-1], 0), query_rows[-1])
        deviations, ages = X[reference_rows[0] : start].std(axis=0), query_rows[:, None] - reference_rows
        batch_counts = []
        for scale in (1, np.where(deviations > 0, deviations, 1)):
            distances = cdist(X[query_rows] / scale, X[reference_rows] / scale, "sqeuclidean")
            for window_size, neighbour_count in product(WINDOW_SIZES, NEIGHBOUR_COUNTS):
                window_distances = np.where((ages > 0) & (ages <= window_size), distances, np.inf)
                neighbours = window_distances.argpartition(neighbour_count - 1)[:, :neighbour_count]
                weights = 1 / (np.take_along_axis(window_distances, neighbours, axis=1) + 1e-12) ** 0.5
                votes = np.zeros((len(query_rows), class_indices.max() + 1))
                neighbour_classes = class_indices[reference_rows][neighbours]
                np.add.at(votes, (np.arange(len(query_rows))[:, None], neighbour_classes), weights)
                batch_counts.append(np.sum(votes.argmax(axis=1) == class_indices[query_rows]))
        correct_counts += np.array(batch_counts)
    return 100 * np.max(correct_counts) / len(y)


def compare_on_streams() -> Iterator[list[str]]:
    yield ["stream", "pool", "the last label", "nearest neighbours", "River's forest", "recent replay", "`restart`"]
    for name in STREAMS:
        frame, y = load_file(name)
        X = frame.to_numpy(float)
        accuracies = [
            np.mean([compute_accuracy(name, seed) for seed in SEEDS]),
            100 * np.mean(y[1:] == y[:-1]),
            score_nearest_neighbours(X, y),
            100 * np.mean(run_river_forest(X, y) == y),
            max(
                compute_accuracy(name, 0, method="replay", buffer="recent", memory=size, options={"schedule": schedule})
                for size, schedule in product(WINDOW_SIZES, SCHEDULES)
            ),
            compute_accuracy(name, 0, method="restart"),
        ]
        yield [f"`{name}`", *format_scores(accuracies, max, ".1f")]


def score_lag_baselines(name: str, delay: int) -> list[float]:
    """Return the MAEs of the last known value, the best seasonal naive forecast, and ridge and boosting on lags."""
    X, y = load_file(name)
    seasons, min_lag = (7, 364) if name == "births" else (24, 168), delay + 1
    lags = {min_lag + offset for offset in (0, 1, 2, *seasons)} | set(seasons)
    lagged_targets = {lag: np.r_[np.full(lag, y[0]), y[:-lag]] for lag in lags}
    date_parts = [getattr(X["date"].dt, part) for part in ("hour", "day_of_week", "day_of_year") if "date" in X]
    inputs = np.column_stack([X.select_dtypes("number"), *date_parts, *lagged_targets.values()])
    refit_rows = np.linspace(get_scored_rows(y).start, len(y), REFIT_COUNT + 1).astype(int)

    def score_predictions(predictions: np.ndarray) -> float:
        return np.abs(predictions - y)[get_scored_rows(y)].mean()

    def score_refitted_model(model: object, base_forecast: np.ndarray) -> float:
        """Return the MAE of `model`, fitted to the residuals of `base_forecast` on an expanding window."""
        predictions = base_forecast.astype(float)
        for start, end in pairwise(refit_rows):
            training_rows = slice(start - delay)
            scaled_inputs = inputs / np.maximum(inputs[training_rows].std(axis=0), 1e-3)
            model.fit(scaled_inputs[training_rows], (y - base_forecast)[training_rows])
            predictions[start:end] += model.predict(scaled_inputs[start:end])
        return score_predictions(predictions)

    models = Ridge(), ensemble.HistGradientBoostingRegressor(random_state=0)
    base_forecasts = lagged_targets[min_lag], np.zeros(len(y))
    return [
        score_predictions(lagged_targets[min_lag]),
        min(score_predictions(lagged_targets[season]) for season in seasons),
        *(min(score_refitted_model(model, forecast) for forecast in base_forecasts) for model in models),
    ]


def compare_on_series() -> Iterator[list[str]]:
    yield ["series", "rows ahead", "pool", "the last value", "seasonal naive", "ridge on lags", "boosting on lags"]
    for name, delay in SERIES:
        errors = [np.mean([compute_mae(name, delay, seed) for seed in SEEDS]), *score_lag_baselines(name, delay)]
        yield [f"`{name}`", str(delay + 1), *format_scores(errors, min, ".4g")]


def encode_for_river(X: pd.DataFrame) -> list[dict]:
    """Encode text as a binary bag of words, and any other table as one-hot categories and standardised numbers.

    The hour and the weekday count as categories. A row's scale depends on no later row.
    """
    if "text" in X:
        return [dict.fromkeys(words, 1.0) for words in map(feature_extraction.BagOfWords().transform_one, X["text"])]
    numbers, times = X.select_dtypes("number"), X["date"].dt
    history = numbers.expanding()
    numeric_rows = numbers.sub(history.mean()).div(history.std()).clip(-6, 6).fillna(0).to_dict("records")
    categories = X.select_dtypes(exclude=["number", "datetime"]).assign(hour=times.hour, weekday=times.day_of_week)
    one_hot_rows = [dict.fromkeys(map(str, enumerate(row)), 1.0) for row in categories.itertuples(index=False)]
    return [numeric | one_hot for numeric, one_hot in zip(numeric_rows, one_hot_rows, strict=True)]


def run_river_linear(
    X: pd.DataFrame, y: np.ndarray, delay: int = 0, learning_rate: float | None = None
) -> pd.DataFrame:
    """Return the test-then-train probabilities of River's linear model, with AdaGrad if `learning_rate` is given."""
    is_binary = len(set(y)) == 2
    model_class = linear_model.LogisticRegression if is_binary else linear_model.SoftmaxRegression
    model = model_class(learning_rate and optim.AdaGrad(learning_rate))
    rows, labels, probabilities = encode_for_river(X), y.tolist(), []
    for index, row in enumerate(rows):
        probabilities.append(model.predict_proba_one(row))
        if index >= delay:
            model.learn_one(rows[index - delay], labels[index - delay])
    return pd.DataFrame(probabilities).rename(columns=int if is_binary else str)


def score_probabilities(y: np.ndarray, predictions: pd.DataFrame) -> tuple[float, float]:
    """Return the log-loss, and ROC-AUC for two classes or accuracy for more. `predictions` has a column per class."""
    classes, class_indices = np.unique(y[get_scored_rows(y)], return_inverse=True)
    probabilities = predictions.reindex(columns=classes).fillna(0).to_numpy(float)[get_scored_rows(y)]
    log_loss = -np.log(probabilities[np.arange(len(class_indices)), class_indices].clip(1e-6)).mean()
    if len(classes) == 2:
        return log_loss, metrics.roc_auc_score(class_indices, probabilities[:, 1])
    return log_loss, np.mean(probabilities.argmax(1) == class_indices)


def compare_on_events() -> Iterator[list[str]]:
    yield ["table", "label delay", "log-loss: pool", "River's linear model", "ranking: pool", "River's linear model"]
    for name, delay in EVENTS:
        X, y = load_file(name)
        traces = (PoolClassifier(seed).prequential(X, y, delay) for seed in SEEDS)
        pool_loss, pool_ranking = np.mean([score_probabilities(y, trace.probabilities) for trace in traces], axis=0)
        river_scores = [score_probabilities(y, run_river_linear(X, y, delay, rate)) for rate in LEARNING_RATES]
        river_losses, river_rankings = zip(*river_scores, strict=True)
        yield [
            f"`{name}`",
            str(delay),
            *format_scores([pool_loss, min(river_losses)], min, ".4f"),
            *format_scores([pool_ranking, max(river_rankings)], max, ".3f"),
        ]


TABLES = {"streams": compare_on_streams, "series": compare_on_series, "events": compare_on_events}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    table_rows = TABLES[parser.parse_args().table]()
    print_table(next(table_rows), table_rows)
