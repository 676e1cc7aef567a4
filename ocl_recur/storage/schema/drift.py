"""Drift detection. Its statistics are persistent: they are all that is known of a new concept's error and novelty."""

from numbers import Integral, Real

import numpy as np

from ocl_recur.state import Stateful
from ocl_recur.storage.schema.declaration import Field, Schema

SCHEMAS = (
    Schema("error-unit", is_classification="classifies", log_error_sum="logs", error_count="count"),
    Schema(
        "signature",
        group_counts=Field("count", np.ndarray),
        group_sums=Field("sums", np.ndarray),
        outer_product_sum=Field("products", np.ndarray),
        squared_difference_sums=Field("steps", np.ndarray),
    ),
    Schema(
        "manager",
        store=Field("store", Stateful),
        settings=Field("settings", Stateful),
        detector="detector",
        error_scaler=Field("unit", Stateful),
        sketch=Field("sketch", Stateful),
        next_row_index=Field("now", Integral),
        _statistics=Field("statistics", Stateful, is_rebuildable=True),
    ),
    Schema(
        "profile",
        input_statistics=Field("signature", Stateful),
        mean_loss=Field("loss", Real),
        is_confirmed=Field("proven", bool),
    ),
    Schema(
        "change",
        target_id="target",
        start_row="since",
        test_statistics="figures",
        has_label_conflict="conflict",
        changed_class="broken",
        is_loss_increase_only="by_rise_alone",
        has_stale_input_statistics="outdated",
    ),
    Schema(
        "ledger",
        store="store",
        settings="settings",
        concepts="concepts",
        active_index="live",
        next_row_index="now",
        last_decision_row="decided",
        last_change="began",
        longest_visit_rows="long_visit",
        recurrence_cusum="race",
        loss_history="losses",
        class_errors="class_errors",
        input_models="signatures",
    ),
    Schema("race", cusum_state="tracks", pair_statistics="records"),
    Schema("losses", squared_deviation_sum="variation", squared_difference_sum="steps", window="window"),
    Schema("class-errors", class_statistics="table"),
    Schema(
        "signatures",
        sketch="sketch",
        group_count="groups",
        feature_count="width",
        warmup_batches="early",
        row_count="rows",
        input_statistics="each",
        active_index="live",
        active_fitted_row_count="live_fitted_rows",
        recent_window="recent",
        residual_window="residuals",
        whitening_matrices="whiten",
        whitened_means="means",
        log_normalizers="heights",
        group_weights="shares",
        covariances="spreads",
        precisions="precisions",
        fitted_row_count="fitted_rows",
        pooled_within_covariance="pooled",
        pooled_total_covariance="overall",
        noise_variance="damping",
        has_slow_drift="restless",
        autocorrelation_time="memory",
        mean_difference_nats="surprise",
        distinct_mask="distinct",
        has_distinct_concepts="any_distinct",
    ),
    # This keyword is the key of its `__getstate__`, not an attribute.
    Schema("window", content=Field("rows", np.ndarray, shape=(None, None))),
)
