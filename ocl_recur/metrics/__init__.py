"""Metrics as pure functions of labels, predictions and concepts. `ocl_recur.metrics.river` wraps them for River."""

from ocl_recur.metrics.correlation import cross_correlation
from ocl_recur.metrics.detection import detection
from ocl_recur.metrics.intervals import mean_interval, series_interval, wilson
from ocl_recur.metrics.naive import (
    cumulative_gain,
    kappa_m,
    kappa_temporal,
    last_target,
    majority,
    mean_target,
    no_change,
    q_statistic,
)
from ocl_recur.metrics.overall import accuracy, agreement, balanced_accuracy, distances, hits, kappa, mae, recall, rmse
from ocl_recur.metrics.probabilities import calibration, precision_recall, probability_scores, roc_auc
from ocl_recur.metrics.recognition import context_f1, recognition, with_hindsight
from ocl_recur.metrics.recurrence import recurrences, transitions, visits
from ocl_recur.metrics.seasonality import season_of, seasonal_naive
from ocl_recur.metrics.transfer import anytime, stability, transfer

__all__ = [
    "accuracy",
    "agreement",
    "anytime",
    "balanced_accuracy",
    "calibration",
    "context_f1",
    "cross_correlation",
    "cumulative_gain",
    "detection",
    "distances",
    "hits",
    "kappa",
    "kappa_m",
    "kappa_temporal",
    "last_target",
    "mae",
    "majority",
    "mean_interval",
    "mean_target",
    "no_change",
    "precision_recall",
    "probability_scores",
    "q_statistic",
    "recall",
    "recognition",
    "recurrences",
    "rmse",
    "roc_auc",
    "season_of",
    "seasonal_naive",
    "series_interval",
    "stability",
    "transfer",
    "transitions",
    "visits",
    "wilson",
    "with_hindsight",
]
