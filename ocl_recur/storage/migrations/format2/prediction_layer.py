"""Conversion of format 2's combiner and experts to the arrays of the part `prediction-layer`.

The linear models, the residuals, the run statistics, the neighbours' rows and the combiner's weights carry over. The
forest is fitted on those rows at the next label, each concept's trees on its replay buffer when it is active,
and `trends`, whose inputs have changed, starts again.
"""

import numpy as np

from ocl_recur.storage.migrations.graph import Part
from ocl_recur.storage.schema.pool import OUTPUT_NAMES

COLUMN_COUNT, FIRST_FEATURE, FOREST_TREE_COUNT = 24, 40, 12
MAX_UNSKETCHED_FEATURES, SKETCH_WIDTH = 160, 64
WINDOW_CAPACITY, WINDOW_GROUP_ROWS, MAX_BUDGETED_WINDOW_ROWS = 4096, 64, 2000
MISSING, MAX_MAGNITUDE = -1e30, 1e18
MIN_BLEND_WEIGHT = 1e-4
VOTE_COLUMNS = [OUTPUT_NAMES.index(f"neighbours: {window} vote") for window in ("short", "medium", "long")]
TYPICAL_NEARNESS = 0.3
LOG_RANGE = 6.0  # of the long vote, which now enters by its logarithm
RENAMED_OUTPUTS = {
    "pool": "mixture",
    "base rate": "prior",
    "neighbours: vote of 12": "neighbours: short vote",
    "neighbours: vote of 400": "neighbours: medium vote",
    "neighbours: vote of 3072": "neighbours: long vote",
    "history: last": "external 0",
    "history: linear": "external 1",
    "history: network": "external 2",
}
"""The outputs that have a new name. Those of `UNCHANGED_EXPERTS` keep theirs."""
UNCHANGED_EXPERTS = ("latest-errors", "linear", "runs", "trees")

Arrays = dict[str, np.ndarray]


def create_layer(predictor: Part, expert_names: list[str], experts: dict[str, Part], combiner: Part) -> Part:
    """Return the layer of `predictor`, from its `experts` and its `combiner`."""
    setup, is_classification, feature_count = predictor["setup"], combiner["classifies"], predictor["scale"].shape[1]
    capacity = WINDOW_CAPACITY
    if setup.get("budget") is not None:
        capacity = max(min(MAX_BUDGETED_WINDOW_ROWS, setup["memory"]) // WINDOW_GROUP_ROWS, 1) * WINDOW_GROUP_ROWS
    reduced_feature_count = feature_count if feature_count <= MAX_UNSKETCHED_FEATURES else SKETCH_WIDTH
    arrays = (
        _convert_stackers(combiner, experts.get("neighbours")) if is_classification else _convert_averages(combiner)
    )
    output_count = len(combiner["outputs"])
    if linear := experts.get("linear"):
        arrays |= _convert_linear(linear)
        output_count = max(output_count, linear["targets"].shape[1])
    if residuals := experts.get("latest-errors"):
        arrays["experts.latest_errors.mean_residuals"] = residuals["errors"].T[None]
    if (neighbours := experts.get("neighbours")) and 0 < len(neighbours["points"]) <= reduced_feature_count:
        arrays |= _convert_neighbours(neighbours, is_classification, capacity)
    if runs := experts.get("runs"):
        arrays["context.label_history"] = np.array([[*runs["run"], -1.0]])
        arrays["experts.runs.continuation_counts"] = runs["endings"]
        arrays["experts.runs.transition_counts"] = runs["followers"][:-1]
        arrays["experts.runs.class_counts"] = runs["followers"][-1]
    sizes = {
        "is_classification": is_classification,
        "output_count": output_count,
        "feature_count": feature_count,
        "reduced_feature_count": reduced_feature_count,
        "sparse_key_count": int("experts.linear.sparse.keys" in arrays),
        "window_capacity": capacity,
    }
    return Part("prediction-layer", experts=expert_names, seed=0, sizes=sizes, arrays=arrays)


def _match_columns(names: list[str]) -> tuple[list[int], list[int]]:
    """Return the old and the new indices of the outputs that have the same meaning."""
    pairs = [
        (index, OUTPUT_NAMES.index(RENAMED_OUTPUTS.get(name, name)))
        for index, name in enumerate(names)
        if name in RENAMED_OUTPUTS or name.startswith(UNCHANGED_EXPERTS)
    ]
    return [old for old, _ in pairs], [new for _, new in pairs]


def _convert_stackers(combiner: Part, neighbours: Part | None) -> Arrays:
    """The old blend of (AdaGrad stacker, Kalman stacker, class prior, slow linear model) becomes the first stage."""
    blend = np.exp(combiner["leads"][0, :4] - combiner["leads"][0, :4].max())
    blend /= blend.sum()
    mixture, prior, temperature, slow = map(OUTPUT_NAMES.index, ("mixture", "prior", "temperature", "linear: slow"))
    old_columns, new_columns = _match_columns(combiner["names"])
    weights = np.zeros((2, COLUMN_COUNT))
    old_weights = combiner["weights"][0, :, :2] @ blend[:2]
    weights[:, new_columns] = old_weights[old_columns]
    if neighbours:  # each window's vote was also an input times 3 times its running advantage, and times its nearness
        by_name, (short, medium, long) = dict(zip(combiner["names"], old_weights, strict=True)), VOTE_COLUMNS
        totals = [
            by_name[f"neighbours: vote of {size}"]
            + by_name[f"neighbours: lead of {size}"] * 3 * advantage
            + by_name.get(f"neighbours: nearness of {size}", 0) * TYPICAL_NEARNESS
            for size, advantage in zip((12, 60, 400, 3072), neighbours["counters"][1:], strict=True)
        ]
        weights[:, [short, medium, long]] = totals[0] + totals[1] / 2, totals[1] / 2 + totals[2], totals[3] / LOG_RANGE
    # The old inputs log(mixture / prior), log(runs / prior) and log(prior) are now relative to the anchor.
    weights[:, temperature] = weights[:, prior]
    weights[:, prior] -= weights[:, mixture] + weights[:, OUTPUT_NAMES.index("runs: next")]
    weights[:, mixture] = 0
    blend_weights = np.zeros(COLUMN_COUNT + 3)
    blend_weights[[mixture, prior, slow]] = blend[:2].sum(), *blend[2:]
    blend_weights[COLUMN_COUNT:] = 0.5, 0.5, MIN_BLEND_WEIGHT
    class_counts = combiner["outputs"].reshape(-1)
    return {"stacker.weights": weights, "stacker.blend_weights": blend_weights, "stacker.class_counts": class_counts}


def _convert_averages(combiner: Part) -> Arrays:
    """Each old target state has rows of weights, recent log errors and counters, and then the error covariance.

    An output that has no old column starts as a copy of the mixture's, and the weight of a removed one is shared.
    """
    states = combiner["outputs"]
    if not states.size:
        return {}
    old_columns, new_columns = _match_columns(combiner["names"])
    sources, is_used = np.zeros(COLUMN_COUNT, int), np.zeros(COLUMN_COUNT, bool)
    sources[new_columns], is_used[new_columns] = old_columns, True
    covariances = states[:, 3:][:, sources][:, :, sources]
    system = covariances[:, is_used][:, :, is_used]
    system = system * (1 + 0.02 * np.eye(len(old_columns))) + np.eye(len(old_columns))  # the combiner's ridge
    weights = np.zeros((len(states), COLUMN_COUNT))
    weights[:, is_used] = np.linalg.solve(system, np.ones(len(old_columns)))
    return {
        "averager.statistics": states[:, 2, :3],
        "averager.weights": weights / weights.sum(axis=1, keepdims=True),
        "averager.recent_log_errors": states[:, 1, sources],
        "averager.covariances": covariances,
        "averager.is_used": is_used,
    }


def _convert_linear(linear: Part) -> Arrays:
    statistics = linear["features"].copy()
    statistics[0] = statistics[0].clip(0)  # -1 marked an indicator column
    arrays = {
        "dense": linear["numbers"],
        "feature_statistics": statistics,
        "multipliers": np.divide(1, np.sqrt(statistics[2]), np.zeros(len(statistics.T)), where=statistics[2] > 0),
        "target_statistics": linear["targets"],
        "mean_errors": linear["errors"],
    }
    if len(linear["keys"]["keys"]):
        arrays |= {"sparse.keys": linear["keys"]["keys"], "sparse.weights": linear["keys"]["weights"]}
    return {f"experts.linear.{name}": array for name, array in arrays.items()}


def _convert_neighbours(neighbours: Part, is_classification: bool, capacity: int) -> Arrays:
    """Copy the ring buffer of features × rows to the shared window, oldest row first."""
    seen_count, old_capacity = int(neighbours["counters"][0]), len(neighbours["labels"])
    if not (row_count := min(seen_count, old_capacity, capacity)):
        return {}
    order = np.arange(seen_count - row_count, seen_count) % old_capacity
    points, labels = neighbours["points"].T[order], neighbours["labels"][order]
    vectors = np.zeros((row_count, FIRST_FEATURE + points.shape[1]), np.float32)
    vectors[:, 0] = np.r_[labels[0, 1], labels[:-1, 1]].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)  # the previous label
    vectors[:, FIRST_FEATURE:] = np.where(np.isnan(points), MISSING, points.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE))
    return {
        "context.origin": neighbours["origin"],
        "context.label_history": np.array([[labels[-1, 1], 1, -1]]),
        "context.window.label_count": np.array([row_count]),
        "context.window.vectors": vectors,
        "context.window.weights": labels[:, 0],
        "context.window.classes" if is_classification else "context.window.targets": (
            labels[:, 1] if is_classification else labels[:, 1:]
        ),
        "experts.forest.fit_budget": np.array([float(FOREST_TREE_COUNT * (row_count + 1))]),
    }
