"""Held-out evaluation of every concept during a run: the accuracy matrix R, anytime and worst-case accuracy."""

import copy
from collections import deque
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ocl_recur.core.validation import check_integer
from ocl_recur.experiments.callbacks import Callback
from ocl_recur.experiments.heldout_file import FileWithTestSet
from ocl_recur.experiments.model_inputs import concatenate_inputs, to_model_input
from ocl_recur.experiments.results import Run
from ocl_recur.experiments.runner import Runner
from ocl_recur.methods.base import Method
from ocl_recur.methods.bounds import Oracle
from ocl_recur.metrics import anytime, stability, transfer
from ocl_recur.metrics.overall import compute_nanmean
from ocl_recur.metrics.routing_modes import PER_ROW_ROUTING
from ocl_recur.reporting.trace_columns import dictionary_decode_column
from ocl_recur.streams.chunks import Stream
from ocl_recur.streams.scenarios.scenario import Scenario
from ocl_recur.streams.scenarios.schedule import Visit

DEFAULT_HELD_OUT_ROWS = 500  # per concept, excluding the few-shot rows; estimates accuracy to about ±4 points
FEW_SHOT_ROWS = 64  # labelled rows from which a copy of the model infers the concept: four training blocks
# Evenly spaced evaluations, in addition to those at the end of each visit; also the maximum number of post-change
# evaluations.
PERIODIC_EVALUATION_COUNT = 20
MAX_PERIODIC_EVALUATIONS = 100_000  # allows one after every step of the published protocols
POST_CHANGE_OFFSET_ROWS = 50  # offset into a visit of the evaluation that measures the drop after a change
ROUTING_MODES = ("informed", "routed", "live", "hindsight")
CONTINUOUS_MODES = ("routed", "live")  # scored at every evaluation, not only at the end of a visit


class HeldOutEvaluator:
    """Evaluate a model on held-out rows shortly after a visit starts, at its end, and every `interval_rows` rows.

    The model is not modified. Accuracy is computed for each routing mode, which selects the state that predicts:

    - `routed`: the state is selected for each row from its inputs, as for a shuffled test set.
    - `live`: the current model, which treats each row as the next row of the stream.
    - `informed`: the stored state that a copy of the model activates after a concept's first `FEW_SHOT_ROWS` rows.
      The copy is discarded, so the model does not train on these rows, and they are not scored.
    - `hindsight`: the maximum over the other modes and all stored states, which is only an upper bound.

    The last two require a model copy per concept and a prediction pass per state, so they are computed only at the end
    of a visit. They therefore have no score over the evaluations, which would not be comparable with the others'.
    """

    def __init__(
        self, scenario: Stream | FileWithTestSet, rows_per_concept: int | None = None, interval_rows: int | None = None
    ) -> None:
        if not isinstance(scenario, Scenario | FileWithTestSet):
            raise ValueError(f"held-out accuracy requires a scenario or --test; {scenario.name} is a data file")
        if scenario.regression or not (scenario.concepts or scenario.has_test_set):
            raise ValueError(
                f"held-out accuracy requires classes, and true concepts or a test set, which {scenario.name} lacks"
            )
        for name, value in (("rows", rows_per_concept), ("every", interval_rows)):
            if value is not None:
                check_integer(name, value, max_value=None)
        self.scenario = scenario
        self.rows_per_concept = rows_per_concept or (None if scenario.has_test_set else DEFAULT_HELD_OUT_ROWS)
        """None for all rows of the user's test set."""
        self.concept_names = scenario.concepts or ["all"]
        self.visits = scenario.visits or [Visit(0, 0, scenario.rows)]
        for concept in range(len(self.concept_names)):
            scenario.held_out(concept, 1)  # raises before the run if a concept has no held-out rows
        self.interval_rows = interval_rows or max(scenario.rows // PERIODIC_EVALUATION_COUNT, 1)
        if scenario.rows // self.interval_rows > MAX_PERIODIC_EVALUATIONS:
            raise ValueError(
                f"the evaluation interval must allow at most {MAX_PERIODIC_EVALUATIONS:,} evaluations;"
                f" got {self.interval_rows:,} for {scenario.rows:,} rows"
            )
        self.visit_end_rows = np.array([visit.start + visit.rows for visit in self.visits])
        visit_indices = np.unique(np.linspace(0, len(self.visits) - 1, PERIODIC_EVALUATION_COUNT).round().astype(int))
        post_change_rows = [
            self.visits[i].start + min(POST_CHANGE_OFFSET_ROWS, self.visits[i].rows) for i in visit_indices
        ]
        periodic_rows = np.arange(self.interval_rows, scenario.rows + 1, self.interval_rows)
        self.periodic_rows = periodic_rows if len(periodic_rows) else self.visit_end_rows[-1:]
        self.evaluation_rows = np.unique([*self.visit_end_rows, *post_change_rows, *self.periodic_rows])
        self.evaluations: list[dict[str, Any]] = []
        self._test_set: _HeldOutSet | None = None

    def evaluate(self, model: Any, row_index: int) -> None:
        """Append to `evaluations` the per-concept accuracies of each routing mode that is due at `row_index`."""
        test_set = self._get_test_set(model)
        live_correctness = test_set.compute_correctness(model)
        has_router = type(model._method).predict_any_concept is not Method.predict_any_concept
        routed_correctness = test_set.compute_correctness(model, "any") if has_router else live_correctness
        if is_oracle := isinstance(model._method, Oracle):
            routed_correctness = self._compute_oracle_correctness(model, live_correctness)
        scores = {
            "live": test_set.compute_concept_accuracies(live_correctness),
            "routed": test_set.compute_concept_accuracies(routed_correctness),
        }
        if row_index in self.visit_end_rows:
            correctness_by_state = {info.id: test_set.compute_correctness(model, info.id) for info in model.concepts}
            scores["informed"] = []
            for concept_index, concept_slice in enumerate(test_set.concept_slices):
                shot_count = min(FEW_SHOT_ROWS, (concept_slice.stop - concept_slice.start) // 2)
                shot_slice = slice(concept_slice.start, concept_slice.start + shot_count)
                correctness = routed_correctness if is_oracle else live_correctness
                if len(correctness_by_state) > 1 and not is_oracle:
                    state_id = _infer_concept(model, *test_set.get_rows(shot_slice))
                    correctness = correctness_by_state.get(state_id, live_correctness)
                scores["informed"].append(test_set.compute_concept_accuracies(correctness, shot_count)[concept_index])
            scores["hindsight"] = np.fmax.reduce(
                [*scores.values(), *map(test_set.compute_concept_accuracies, correctness_by_state.values())]
            ).tolist()
            scores["chance"] = test_set.compute_concept_accuracies(test_set.compute_guess_correctness(model.classes))
        self.evaluations.append({"row": row_index} | dict.fromkeys(ROUTING_MODES) | scores)

    def _compute_oracle_correctness(self, model: Any, live_correctness: np.ndarray) -> np.ndarray:
        """Return each row's correctness under its true concept's state, or else under the live one."""
        test_set, correctness = self._get_test_set(model), live_correctness.copy()
        # A scenario's rows carry the index of their concept, and a file's rows its name.
        for index, name in enumerate(self.scenario.concepts):
            concept_id = model._method.find_concept_id(index if isinstance(self.scenario, Scenario) else name)
            rows = test_set.concept_slices[index]
            correctness[rows] = test_set.compute_correctness(model, concept_id, rows)
        return correctness

    def summarize_evaluations(self, model: Any) -> dict[str, Any]:
        """Return the value of `Run.held_out`. Call it after the stream has ended."""
        names = {
            "concepts": self.concept_names,
            "visited": [self.concept_names[visit.concept] for visit in self.visits],
        }
        settings = {"routing": PER_ROW_ROUTING, "shots": FEW_SHOT_ROWS, "every": self.interval_rows}
        scores_by_mode = {mode: self._summarize_mode(mode) for mode in ROUTING_MODES}
        return names | settings | {"ways": scores_by_mode, "evaluations": self.evaluations}

    def _summarize_mode(self, mode: str) -> dict[str, Any]:
        """Return the matrix R of one routing mode, and the scores that follow from its evaluations."""
        visited = [visit.concept for visit in self.visits]
        first_starts, first_ends = np.full((2, len(self.concept_names)), np.inf)
        np.minimum.at(first_starts, visited, [visit.start for visit in self.visits])
        np.minimum.at(first_ends, visited, self.visit_end_rows)
        at_visit_ends = [evaluation for evaluation in self.evaluations if evaluation["hindsight"]]
        R = np.array([evaluation[mode] for evaluation in at_visit_ends])
        transfer_scores = transfer(R, visited, [evaluation["chance"] for evaluation in at_visit_ends])
        anytime_accuracy = worst_case_accuracy = min_acc = wc_acc = np.nan
        if mode in CONTINUOUS_MODES:
            rows = np.array([evaluation["row"] for evaluation in self.evaluations])
            scores = np.array([evaluation[mode] for evaluation in self.evaluations])
            seen_scores = np.where(rows[:, None] > first_starts, scores, np.nan)
            # The other evaluations cluster around the changes, and would bias a mean over time.
            anytime_accuracy = anytime(seen_scores[np.isin(rows, self.periodic_rows)])[0]
            worst_case_accuracy = anytime(seen_scores)[1]
            min_acc, wc_acc = stability(scores, rows, first_ends, visited[-1])
        return {
            "final": compute_nanmean(R[-1, np.isfinite(first_starts)]),
            "anytime": anytime_accuracy,
            "worst_case": worst_case_accuracy,
            "min_acc": min_acc,
            "wc_acc": wc_acc,
            "forgetting": compute_nanmean(transfer_scores.forgetting),
            "backward_transfer": transfer_scores.backward,
            "forward_transfer": transfer_scores.forward,
            "forgetting_by_visit": transfer_scores.forgetting,
            "R": R,
        }

    def _get_test_set(self, model: Any) -> "_HeldOutSet":
        """Return the held-out set, which is sampled and cached on the first call."""
        if self._test_set is None:
            row_count = self.rows_per_concept and self.rows_per_concept + FEW_SHOT_ROWS
            datasets = (self.scenario.held_out(concept, row_count) for concept in range(len(self.concept_names)))
            self._test_set = _HeldOutSet([(to_model_input(model, X, self.scenario.shape), y) for X, y in datasets])
        return self._test_set


class _HeldOutSet:
    """The held-out rows of all concepts, concatenated so that the model predicts them in one call."""

    def __init__(self, concept_datasets: list[tuple[Any, np.ndarray]]) -> None:
        inputs, labels = zip(*concept_datasets, strict=True)
        self.X = concatenate_inputs(inputs)
        self.y = np.concatenate(labels).astype(object)
        self.concept_slices = [slice(*bounds) for bounds in pairwise(np.cumsum([0, *map(len, labels)]).tolist())]

    def get_rows(self, row_slice: slice) -> tuple[Any, np.ndarray]:
        return self.X[row_slice], self.y[row_slice]

    def compute_correctness(
        self, model: Any, concept: int | str | None = None, rows: slice | None = None
    ) -> np.ndarray:
        """Return 1 for each correctly predicted row, 0 for an incorrect one, and NaN for an unlabelled one."""
        X, y = (self.X, self.y) if rows is None else self.get_rows(rows)
        is_correct = np.asarray(model.predict_many(X, concept), object) == y if model.classes else 0.0
        return np.where(pd.notna(y), is_correct, np.nan)

    def compute_guess_correctness(self, classes: list[Any]) -> np.ndarray:
        """Return each row's expected correctness under a uniform guess among `classes`, those that a model knows."""
        is_known = pd.Series(self.y).isin(classes).to_numpy()
        return np.where(pd.notna(self.y), is_known / max(len(classes), 1), np.nan)

    def compute_concept_accuracies(self, correctness: np.ndarray, skipped_row_count: int = 0) -> list[float]:
        """Return the mean of `correctness` for each concept, excluding its first `skipped_row_count` rows."""
        return [
            compute_nanmean(correctness[concept_slice][skipped_row_count:]) for concept_slice in self.concept_slices
        ]


def _infer_concept(model: Any, X: Any, y: np.ndarray) -> int:
    """Return the id of the concept that is active after a copy of `model` has trained on `X` and `y`."""
    # Exclude the callback, which would otherwise receive events that are not part of the run.
    memo: dict[int, Any] = {id(model.on_event): None, id(model._events): deque()}
    # No decision depends on the pool's experts, which are most of its state.
    memo[id(getattr(getattr(model._method, "predictor", None), "layer", None))] = None
    model_copy = copy.deepcopy(model, memo)
    model_copy.on_event = None  # newer Python versions ignore the memo for plain functions
    model_copy.learn_many(X, y)
    return model_copy.concept


def run_with_held_out(
    model: Any, scenario: Scenario, rows: int | None = None, every: int | None = None, callback: Callback | None = None
) -> Run:
    """Test-then-train `model` on a scenario, with held-out evaluations. The evaluations do not affect the trace.

    Parameters
    ----------
    model
        A `PoolClassifier`.
    scenario
        A classification scenario with true concepts, or with a test set in `source.test`.
    rows
        The number of scored held-out rows per concept: by default 500, or all of `source.test`. The `informed` mode
        uses 64 more to select its state.
    every
        The number of rows between evaluations; by default 1/20 of the stream. The end of each visit is also evaluated.
    callback
        Receives the scores and events during the run, for example a `TensorBoardLogger`.
    """
    info = {"method": getattr(model.method, "__name__", model.method), "scenario": scenario.name, "seed": scenario.seed}
    run = Runner(model, info, evaluator=HeldOutEvaluator(scenario, rows, every), callback=callback).run(scenario)
    return replace(run, trace=pa.table(list(map(dictionary_decode_column, run.trace.columns)), run.trace.column_names))
