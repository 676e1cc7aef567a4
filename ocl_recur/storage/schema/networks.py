"""Networks and learners."""

from numbers import Integral

import numpy as np

from ocl_recur.state import Stateful
from ocl_recur.storage.schema.declaration import Field, Schema

SCHEMAS = (
    Schema("der++", alpha="alpha", beta="beta", replay_batch_size="replayed"),
    Schema(
        "anchored-state",
        network_state="inner",
        dimensions="size",
        anchor_weights="anchor",
        fisher_diagonal="importance",
        squared_gradient_sum="gathered",
        row_count="rows",
    ),
    Schema(
        "ewc", penalty_strength="strength", consolidation_rows="period", fisher_decay_factor="decay", dimensions="size"
    ),
    Schema("river-learner", model="model", output_count="outputs", raw_row_cache="originals"),
    Schema("learner-base", network="network", task="task", has_low_step_cost="cheap", label_noise="doubt"),
    Schema("mir", replay_batch_size="replayed", candidate_count="candidates"),
    Schema("class-means", network_state="inner", class_means="means", inverse_temperature="sharpness"),
    Schema("ncm", exemplars_per_class="exemplars", class_count="classes"),
    Schema("er", replay_batch_size="replayed"),
    Schema(
        "perceptron-settings",
        first="first",
        second="second",
        ramps="ramps",
        rate="rate",
        decay="decay",
        averaging="averaging",
        lasso="lasso",
        doubt="doubt",
    ),
    Schema(
        "perceptron-state",
        dimensions=Field("size", tuple),
        parameter_state=Field("values", np.ndarray, shape=(4, None)),
        input_scaler_state=Field("scale", np.ndarray, shape=(11, None)),
        target_scaler_state=Field("targets", np.ndarray, shape=(11, None)),
        step_count=Field("steps", Integral),
        schedule_position=Field("settled", Integral),
        unseen_classes=Field("unmet", list),
    ),
    Schema(
        "perceptron",
        is_classification="classifies",
        settings="settings",
        shape="shape",
        step_count="steps",
        date_columns="calendar",
        max_layer_weight_count="widest",
    ),
    Schema("weight-delta", encoded_tensors=Field("parts", list)),
    Schema(
        "module-settings",
        scale="scale",
        rate="rate",
        pretrained_rate="pretrained_rate",
        decay="decay",
        averaging="averaging",
        doubt="doubt",
        exact_weights="exact_weights",
    ),
    Schema(
        "module-network",
        settings=Field("settings", Stateful),
        feature_count=Field("features", Integral),
        output_count=Field("outputs", Integral),
        step_count=Field("steps", Integral),
        signature=Field("signature", dict, keys=("shape", "integers", "tensors", "optimizer")),
        frozen_tensors=Field("frozen", dict),
        base_weights=Field("base", list),
        pretrained_rates=Field("pretrained", list),
        scales_targets=Field("scales_targets", bool),
        initial_output_magnitude=Field("output_size", float | None),
        is_target_scaling_pending=Field("deciding", bool),
        device=Field("device", str),
    ),
    Schema(
        "module-state",
        weights=Field("weights", list),
        buffers=Field("buffers", list),
        averaged_weights=Field("average", list),
        averaged_buffers=Field("average_buffers", list),
        delta=Field("delta", Stateful | None),
        optimizer_state=Field("moments", dict | None, keys=("steps", "second", "state", "param_groups")),
        input_scaler_state=Field("scale", np.ndarray | None),
        target_scaler_state=Field("targets", np.ndarray | None),
        step_count=Field("steps", Integral),
        schedule_position=Field("settled", Integral),
    ),
)
