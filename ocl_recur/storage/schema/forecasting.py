"""The forecasters, and the calibration of quantiles."""

from numbers import Integral, Real

import numpy as np

from ocl_recur.state import Stateful
from ocl_recur.storage.schema.declaration import Field, Schema

HORIZON_GROUP_COUNT = 12

SCHEMAS = (
    Schema(
        "forecaster",
        rng=Field("rng", np.random.Generator),
        history=Field("history", Stateful),
        model=Field("model", Stateful),
        calibrator=Field("calibrator", Stateful),
        pool_blend=Field("pool_blend", Stateful),
        has_several_series=Field("has_several_series", bool),
        label_count=Field("label_count", Integral),
        next_search_label_count=Field("next_search_label_count", Integral),
        next_grid_check=Field("next_grid_check", Integral),
        trained_row_count=Field("trained_row_count", Integral),
        snapshot_row_count=Field("snapshot_row_count", Integral),
        snapshot_tick=Field("snapshot_tick", Real),
    ),
    Schema(
        "series-history",
        series=Field("series", np.ndarray, shape=(None, 8)),
        values=Field("values", np.ndarray, shape=(None, None)),
        tick_rows=Field("tick_rows", np.ndarray, shape=(None, None)),
        rows=Field("rows", np.ndarray, shape=(None, 10)),
        inputs=Field("inputs", np.ndarray, shape=(None, None)),
        input_kinds=Field("input_kinds", np.ndarray, shape=(None,)),
        lagged_input_count=Field("lagged_input_count", Integral),
        intervals=Field("intervals", np.ndarray, shape=(256,)),
        counters=Field("counters", np.ndarray, shape=(6,)),
        periods=Field("periods", np.ndarray, shape=(2,)),
    ),
    Schema(
        "forecast-model",
        classical_blend=Field("classical_blend", Stateful),
        final_blend=Field("final_blend", Stateful),
        network=Field("network", Stateful),
        scaler_state=Field("scale", np.ndarray, shape=(11, None)),
        arrival_rates=Field("arrival_rates", np.ndarray, shape=(HORIZON_GROUP_COUNT,)),
        normal_equations=Field("normal_equations", np.ndarray, shape=(None, None)),
        coefficients=Field("coefficients", np.ndarray, shape=(None,)),
        huber_threshold=Field("huber_threshold", Real),
        snapshots=Field("snapshots", list),
    ),
    Schema("quantile-network", layers=Field("layers", tuple), step_count=Field("step_count", Integral)),
    Schema(
        "blend",
        weights=Field("weights", np.ndarray, shape=(None, None)),
        covariances=Field("covariances", np.ndarray, shape=(None, None, None)),
        mean_errors=Field("mean_errors", np.ndarray, shape=(None,)),
        example_counts=Field("example_counts", np.ndarray, shape=(None,)),
    ),
    Schema(
        "quantile-calibrator",
        learns_scale=Field("learns_scale", bool),
        histograms=Field("histograms", np.ndarray, shape=(None, 161)),
        entities=Field("entities", np.ndarray, shape=(None, 5)),
    ),
    # These keywords are the keys of its `__getstate__`.
    Schema(
        "residual-calibrator",
        calibrators=Field("calibrators", list),
        cached_predictions=Field("cached_predictions", np.ndarray),
    ),
)
