"""The default method and its experts."""

from numbers import Integral

import numpy as np

from ocl_recur.state import Stateful
from ocl_recur.storage.schema.declaration import TRANSIENT, Field, Schema

EXPERT_NAMES = ("latest-errors", "neighbours", "runs", "linear", "trees", "forest", "trends", "history")
OUTPUT_NAMES = (
    *("mixture", *(f"external {index}" for index in range(6)), "prior", "temperature"),
    *("latest-errors: last", "latest-errors: running", "latest-errors: slow"),
    *("neighbours: short vote", "neighbours: medium vote", "neighbours: long vote"),
    *("runs: next", "linear: slow", "linear: fast", "trees: tree"),
    *("forest: static", "forest: temporal", "forest: recent", "trends: moves"),
)
"""The columns of the combiner's arrays, in order."""
LAYER_SIZE_NAMES = (
    *("is_classification", "output_count", "feature_count", "reduced_feature_count", "sparse_key_count"),
    *("concept_count", "sequence_count", "cache_slot_count", "window_capacity"),
)
_TREE_FIELDS = "links thresholds values weights offsets"
_LAYER_FIELDS = {
    "": "routing_penalty last_row_index last_label_delay recovery_label_counts",
    "context.": "origin center inverse_scale temporal_columns label_history last_inputs moving_averages",
    "context.window.": "label_count vectors classes targets weights",
    "experts.latest_errors.": "mean_residuals",
    "experts.neighbours.": "points counters columns quantization log_weights",
    "experts.runs.": "class_counts continuation_counts class_continuation_counts transition_counts",
    "experts.linear.": "dense sparse.keys sparse.weights feature_statistics multipliers target_statistics mean_errors",
    "experts.trees.": "concept_ids fitted_row_counts random_state",
    "experts.trees.trees.": _TREE_FIELDS,
    "experts.forest.": "last_visits importances fit_budget fit_count random_state",
    "experts.forest.trees.": _TREE_FIELDS,
    "experts.trends.": "parameters mean_squares",
    "stacker.": "class_counts weights covariances blend_weights",
    "averager.": "statistics weights recent_log_errors covariances is_used",
    "cache.": "output_counts is_uncertain temporal_features members routing_effect outputs",
}
LAYER_ARRAY_NAMES = tuple(prefix + name for prefix, names in _LAYER_FIELDS.items() for name in names.split())
"""The layer's arrays. One that is absent or short has its initial values there, so a new array needs no migration."""

SCHEMAS = (
    Schema(
        "pool-base",
        settings=Field("settings", Stateful),
        trainer=Field("trainer", Stateful),
        store=Field("store", Stateful),
        controller=Field("manager", Stateful),
        predictor=Field("predictor", Stateful),
        predicted_entry_count=Field("answered", Integral),
        max_block_entries=Field("max_block_entries", Integral),
        pending_outputs=TRANSIENT,
        pending_predictions=TRANSIENT,
        class_masks=TRANSIENT,
        unlabelled_buffer=TRANSIENT,
    ),
    Schema(
        "pool",
        prediction_snapshots=Field("prediction_snapshots", dict),
        masked_classes=Field("masked_classes", list),
        last_action_timestamp=TRANSIENT,
        recalled_name=TRANSIENT,
    ),
    Schema(
        "prediction-snapshot",
        predictor=Field("predictor", Stateful),
        challenger="challenger",
        open_block=Field("open_block", Stateful | None),
        predicted_classes=Field("predicted_classes", list),
        next_concept_id=Field("next_concept_id", Integral),
    ),
    Schema(
        "belief",
        state_ids=Field("ids", list),
        weights=Field("shares", np.ndarray, shape=(None,)),
        mean_error=Field("usual", np.ndarray, shape=(1,)),
        class_weights=TRANSIENT,
        visit_state=TRANSIENT,
    ),
    Schema(
        "prediction-layer",
        expert_names=Field("experts", list, keys=EXPERT_NAMES),
        seed=Field("seed", Integral),
        sizes=Field("sizes", dict, keys=LAYER_SIZE_NAMES),
        arrays=Field("arrays", dict, keys=LAYER_ARRAY_NAMES),
    ),
    Schema(
        "predictor",
        setup=Field("setup", Stateful),
        settings=Field("settings", Stateful),
        store=Field("store", Stateful),
        mixture=Field("belief", Stateful),
        layer=Field("layer", Stateful | None),
        history=Field("history", Stateful | None, is_rebuildable=True),
        scaler_state=Field("scale", np.ndarray, shape=(11, None)),
        next_row_index=Field("now", Integral),
        label_table_builder=TRANSIENT,
        router=TRANSIENT,
        uses_routing=TRANSIENT,
        mixture_parameters=TRANSIENT,
    ),
    Schema(
        "pool-settings",
        devolve="devolve",
        rise="rise",
        shift="shift",
        broken_class="broken_class",
        lead="lead",
        rise_and_lead="rise_and_lead",
        blip="blip",
        trial="trial",
        slow_visit="slow_visit",
        most_patience="most_patience",
        signatures="signatures",
        snapshot_speaks="snapshot_speaks",
        challenger="challenger",
        young="young",
        fewest_steps="fewest_steps",
        most_steps="most_steps",
        calm_block="calm_block",
        mixing="mixing",
        switch="switch",
        temper="temper",
        forecast="forecast",
        routing="routing",
        experts="experts",
    ),
    Schema("restore", learner="learner", task="task"),
    Schema("nearest-rows", replay_buffer="memory"),
    Schema("rehearse"),
    Schema("snapshots", trained_row_count="learned", entries="held", next_row_index="reached"),
    Schema("knowledge", state="state", buffer=Field("buffer", Stateful)),
    Schema(
        "trainer",
        setup=Field("setup", Stateful),
        settings=Field("settings", Stateful),
        forgetting_policy=Field("forgetting", Stateful),
        rng=Field("rng", np.random.Generator),
        store=Field("store", Stateful),
        feature_count=Field("features", Integral),
        output_count=Field("outputs", Integral),
        learner=Field("learner", is_rebuildable=True),
        recent_buffer=Field("recent", is_rebuildable=True),
        challenger=Field("challenger", is_rebuildable=True),
        snapshots=Field("snapshots", is_rebuildable=True),
    ),
    Schema(
        "history-expert",
        setup=Field("setup", Stateful),
        rng=Field("rng", np.random.Generator),
        forecasters=Field("forecasters", list, is_rebuildable=True),
        feature_count=Field("feature_count", Integral),
        input_columns=Field("input_columns", list),
        time_columns=Field("time_columns", list),
        stored_rows=Field("stored_rows", tuple | None),
    ),
)
