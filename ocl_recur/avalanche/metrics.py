"""Test-then-train metrics for `EvaluationPlugin`, with or without the pool."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np
from avalanche.benchmarks import CLExperience
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metric_utils import get_metric_name
from avalanche.training.templates import SupervisedTemplate

from ocl_recur.avalanche.class_means import RunningClassMeans, outputs_embeddings
from ocl_recur.avalanche.held_out import Evaluation, summarize_evaluations
from ocl_recur.avalanche.minibatch import extract_class_labels, extract_logits, find_new_row_indices, predict_rows
from ocl_recur.avalanche.model_state import StrategyModel
from ocl_recur.avalanche.plugin import ConceptPoolPlugin
from ocl_recur.core.tasks import Classification
from ocl_recur.experiments.results import Run, score_run, trace_table, write_results
from ocl_recur.metrics import recurrences
from ocl_recur.storage.pickling import Picklable

TEST_STREAM_NAME = "test"


def find_pool_plugin(strategy: SupervisedTemplate) -> ConceptPoolPlugin | None:
    return next((plugin for plugin in strategy.plugins if isinstance(plugin, ConceptPoolPlugin)), None)


class PrequentialMetric(Picklable, PluginMetric, tag="avalanche-metric-base"):
    """Base class that calls `update` with the strategy's logits for each new row, before the row is learned."""

    def __init__(self) -> None:
        super().__init__()
        self.class_means: RunningClassMeans | None = None
        self.reset()

    def update(self, strategy: SupervisedTemplate, logits: np.ndarray, y: np.ndarray) -> None:
        raise NotImplementedError

    def before_training_iteration(self, strategy: SupervisedTemplate) -> None:
        if plugin := find_pool_plugin(strategy):  # it has already appended replayed rows to the minibatch
            if len(indices := plugin.new_row_indices):
                self.update(strategy, plugin.pool.predict_new_rows(), extract_class_labels(strategy.mb_y, indices))
            return
        if self.class_means is None and outputs_embeddings(strategy):
            self.class_means = RunningClassMeans()
        model = StrategyModel(strategy.model, self.class_means)
        if len(indices := find_new_row_indices(strategy)):
            y = extract_class_labels(strategy.mb_y, indices)
            self.update(strategy, predict_rows(strategy, model, [column[indices] for column in strategy.mbatch]), y)
        if self.class_means is not None:
            model.update_class_means(strategy.mb_x, strategy.mb_y)

    def create_metric_values(
        self, strategy: SupervisedTemplate, values_by_name: dict[str, float], suffix: str = ""
    ) -> list[MetricValue]:
        """Return a `MetricValue` for each value that is not NaN, named in Avalanche's convention plus `suffix`."""
        names = {name: get_metric_name(name, strategy, add_task=False) + suffix for name in values_by_name}
        return [
            MetricValue(self, names[name], float(value), strategy.clock.train_iterations)
            for name, value in values_by_name.items()
            if not np.isnan(value)
        ]


class PrequentialAccuracy(PrequentialMetric, tag="prequential-accuracy"):
    """Logs `Prequential_Acc_Exp` and the cumulative `Prequential_Acc_Stream` after each experience's first epoch.

    Each row counts once, with the prediction that the strategy made before it first trained on that row.

    Examples
    --------
    >>> PrequentialAccuracy().result() is None  # EvaluationPlugin(PrequentialAccuracy(), loggers=...)
    True
    """

    def reset(self) -> None:
        self.correct_count = self.row_count = 0
        self.last_logged_counts = 0, 0

    def result(self) -> float | None:
        """Return the accuracy on all rows so far, or None before the first row."""
        return self.correct_count / self.row_count if self.row_count else None

    def update(self, strategy: SupervisedTemplate, logits: np.ndarray, y: np.ndarray) -> None:
        self.correct_count += int(np.count_nonzero(logits.argmax(axis=1) == y))
        self.row_count += len(y)

    def after_training_epoch(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        logged_correct_count, logged_row_count = self.last_logged_counts
        self.last_logged_counts = self.correct_count, self.row_count
        if logged_row_count == self.row_count:
            return []
        accuracies = {
            "Prequential_Acc_Exp": (self.correct_count - logged_correct_count) / (self.row_count - logged_row_count),
            "Prequential_Acc_Stream": self.correct_count / self.row_count,
        }
        return self.create_metric_values(strategy, accuracies)


def named_concept(experience: CLExperience) -> Hashable:
    """Return the `concept` attribute of `experience`, or None. This is the default for `concept_of`."""
    return getattr(experience, "concept", None)


class RecurrenceMetrics(PrequentialMetric, tag="recurrence-metrics"):
    """Logs each visit's accuracy, forgetting, return drop and recovery, and keeps the trace for `result` and `write`.

    Parameters
    ----------
    concept_of
        A function that returns the true concept of an experience, or None. The default reads the `concept` that
        `as_benchmark` and `recur` set. For an online experience, it is called with the original experience.

    Examples
    --------
    >>> RecurrenceMetrics(concept_of=lambda experience: experience.task_label).result() is None
    True
    """

    def __init__(self, concept_of: Callable[[CLExperience], Hashable] = named_concept) -> None:
        super().__init__()
        # The default is stored as None, so that a pickle does not depend on its import path.
        self.get_true_concept = None if concept_of is named_concept else concept_of
        self.task = Classification()

    def reset(self) -> None:
        self.trace_columns: dict[str, list] = {name: [] for name in ("y", "y_pred", "concept", "error", "true_concept")}
        self.pool_plugin: ConceptPoolPlugin | None = None
        self.first_row = 0
        self.true_concept: Hashable = None
        self.correctness_by_concept: dict[Hashable, list[list[bool]]] = {}
        """For each concept, the per-row correctness in up to three visits: the best earlier, the previous, the last."""
        self.remaining_subexperience_count = 0
        self.evaluations: dict[int, Evaluation] = {}
        """The results of `eval` on the test stream, by the number of rows trained before it."""

    def result(self) -> dict[str, Any] | None:
        """Return the content of `metrics.json`, or None before the first row."""
        return score_run(self._build_run({})) if self.trace_columns["y"] else None

    def write(self, out: str | Path, **info: Any) -> dict[str, Any]:
        """Write the files of `ocl-recur run`, and return the metrics.

        They include `final_accuracy` if the test stream was evaluated after the last training row.

        Parameters
        ----------
        out
            The output directory.
        **info
            Run metadata. Reports identify a run by `method`, `scenario` and `seed`.
        """
        return write_results(self._build_run(info), out)

    def before_training_exp(self, strategy: SupervisedTemplate) -> None:
        experience = getattr(strategy.experience, "origin_experience", None) or strategy.experience
        if not self.remaining_subexperience_count or getattr(strategy.experience, "is_first_subexp", True):
            # Count the subexperiences: Avalanche never sets `is_last_subexp` if they divide the experience evenly.
            self.remaining_subexperience_count = getattr(strategy.experience, "sub_stream_length", None) or 1
        self.remaining_subexperience_count -= 1
        concept = (self.get_true_concept or named_concept)(experience)
        if concept != self.true_concept and concept is not None:
            *earlier_visits, previous_visit = self.correctness_by_concept.get(concept, [[]])
            best_visits = sorted(filter(None, earlier_visits), key=np.mean)[-1:]
            self.correctness_by_concept[concept] = [*filter(None, [*best_visits, previous_visit]), []]
        self.true_concept = concept
        if not self.trace_columns["y"]:
            self.pool_plugin = find_pool_plugin(strategy)
            self.first_row = self.pool_plugin.rows_seen if self.pool_plugin else 0

    def update(self, strategy: SupervisedTemplate, logits: np.ndarray, y: np.ndarray) -> None:
        y_pred = logits.argmax(axis=1)
        logits = np.pad(logits, ((0, 0), (0, max(y.max() + 1 - logits.shape[1], 0))), constant_values=-np.inf)
        error = self.task.compute_errors(self.task.apply_output_activation(logits[:, None]), y)[0][:, 0]
        predicted_concept = self.pool_plugin.concept if self.pool_plugin else 0
        new_values: list[list] = [
            y.tolist(),
            y_pred.tolist(),
            [predicted_concept] * len(y),
            error.tolist(),
            [self.true_concept] * len(y),
        ]
        for column, values in zip(self.trace_columns.values(), new_values, strict=True):
            column.extend(values)
        if self.true_concept is not None:
            self.correctness_by_concept[self.true_concept][-1] += (y == y_pred).tolist()

    def after_training_epoch(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        if self.remaining_subexperience_count or self.true_concept is None or strategy.clock.train_exp_epochs:
            return []
        # A NaN entry, passed as a row of another concept, separates consecutive visits.
        is_correct = np.concatenate([[np.nan, *visit] for visit in self.correctness_by_concept[self.true_concept]])
        statistics = recurrences(np.isnan(is_correct).astype(int), is_correct)
        values = {
            "Visit_Acc": statistics.score.value[-1],
            "Visit_Forgetting": statistics.forgetting.value[-1],
            "Return_Drop": statistics.return_drop.value[-1],
            "Recovery_Rows": statistics.least_recovery[-1],
        }
        return self.create_metric_values(strategy, values, f"/Concept{self.true_concept}")

    def before_eval_exp(self, strategy: SupervisedTemplate) -> None:
        if strategy.experience.origin_stream.name == TEST_STREAM_NAME:
            concept = (self.get_true_concept or named_concept)(strategy.experience)
            evaluation = self.evaluations.setdefault(len(self.trace_columns["y"]), {})
            evaluation[strategy.experience.current_experience] = concept, 0, 0

    def after_eval_iteration(self, strategy: SupervisedTemplate) -> None:
        if strategy.experience.origin_stream.name == TEST_STREAM_NAME:
            evaluation, index = self.evaluations[len(self.trace_columns["y"])], strategy.experience.current_experience
            concept, correct_count, row_count = evaluation[index]
            is_correct = extract_logits(strategy.mb_output).argmax(axis=1) == strategy.mb_y.cpu().numpy()
            evaluation[index] = concept, correct_count + int(is_correct.sum()), row_count + len(is_correct)

    def _build_run(self, info: dict[str, Any]) -> Run:
        events = [event for event in self.pool_plugin.events if event.row >= self.first_row] if self.pool_plugin else []
        info = {"method": "avalanche-pool" if self.pool_plugin else "avalanche"} | info
        trace = trace_table(**self.trace_columns)
        held_out = summarize_evaluations(self.evaluations, self.trace_columns["true_concept"])
        has_concepts = bool(self.pool_plugin)
        return Run(
            trace, events=events, has_concepts=has_concepts, first_row=self.first_row, held_out=held_out, info=info
        )
