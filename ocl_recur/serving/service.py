"""A service that predicts one record at a time, and trains on the labels."""

import io
import json
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stderr, suppress
from typing import Any

from ocl_recur.experiments.decision_rule import DecisionRule, count_stored_labels
from ocl_recur.experiments.predict_command import CONFIDENCE_COLUMN, PREDICTION_COLUMN
from ocl_recur.experiments.progress import print_status
from ocl_recur.experiments.quantile_columns import format_quantile_name
from ocl_recur.experiments.results.json_values import to_json_value
from ocl_recur.reporting.trace_columns import PROBABILITY_PREFIX, format_class_label
from ocl_recur.serving.alerts import AlertPolicy
from ocl_recur.serving.feature_values import FeatureValueConverter
from ocl_recur.serving.received_rows import ReceivedRows, compute_row_digest
from ocl_recur.serving.records import Record, RecordSchema, validate_identifier
from ocl_recur.serving.running_metrics import RunningMetrics
from ocl_recur.serving.task_inference import TaskInference

MISSING_LABEL_WARNING_LINES = 10_000  # after this many lines without a label, --label is probably misspelled
INVALID_RECORD_ERRORS = (ValueError, TypeError, OverflowError, RecursionError)


class PredictionService:
    """Predicts and trains `model` on JSON lines.

    `run_metadata` is that of the model's checkpoint, and includes the result of `get_checkpoint_metadata`. If it has
    the key "opening", the task is undecided, and a regressor may replace `model`.
    """

    def __init__(
        self,
        model: Any,
        run_metadata: dict[str, Any],
        schema: RecordSchema,
        write_response: Callable[[str], object],
        rule: DecisionRule,
        task: str | None = None,
        quantiles: Sequence[float] = (),
    ) -> None:
        self.quantiles = quantiles
        self.schema, self.write_response, self.rule = schema, write_response, rule
        self.allows_fractional_classes = task == "classification"
        self.line_count = self.label_count = self.error_count = 0
        self.received_rows = ReceivedRows(run_metadata.get("row_digests", b""))
        self.value_converter = FeatureValueConverter(model, run_metadata.get("columns", {}))
        self._set_model(model, run_metadata)
        self.task_inference: TaskInference | None = None
        if schema.label_key is not None and (saved_inference := run_metadata.get("opening")):
            self.task_inference = TaskInference(schema.label_key, model, saved_inference)
            for line in bytes(saved_inference.get("lines", b"")).split(b"\n"):  # format 2 stored lines, not a regressor
                with suppress(*INVALID_RECORD_ERRORS):
                    _train_model(self.task_inference.regressor, _parse_target(schema.parse_line(line)))
            if task or rule != DecisionRule():
                self._set_task(self.task_inference, task or "classification")
        rule.check_classifier(self.model)

    def process_line(self, line: bytes, log_record: Callable[[Record], None]) -> None:
        """Log one line, write its prediction, and then train on it. An invalid line is reported on standard error."""
        self.line_count += 1
        if not line.strip():
            return
        try:
            log_record(record := self.schema.parse_line(line))
            self._process_record(record)
        except INVALID_RECORD_ERRORS as error:
            self.error_count += 1
            print_status(f"Line {self.line_count:,}: {error!s:.300}")
        if self.line_count == MISSING_LABEL_WARNING_LINES and self.schema.label_key and not self.label_count:
            print_status(f"No record has had a label under the key {self.schema.label_key!r} yet.")
        if self.metrics.is_report_due:
            self.report_metrics()

    def replay_records(self, records: Iterable[Record]) -> None:
        """Process the logged `records` of an earlier process again, without repeating their responses and messages."""
        write_response, self.write_response = self.write_response, lambda _: None
        with redirect_stderr(io.StringIO()):
            for record in records:
                with suppress(*INVALID_RECORD_ERRORS):
                    self._process_record(record)
        self.write_response, self.label_count = write_response, 0

    def report_metrics(self) -> None:
        if self.metrics.has_unreported_scores:
            print_status(self.metrics.create_report(self.alerts.positive_class, self.rule != DecisionRule()))

    def get_checkpoint_metadata(self) -> dict[str, Any]:
        """Return the state that a restart needs in addition to the model."""
        return {
            "records": True,
            "row_digests": self.received_rows.get_state(),
            "metrics": self.metrics.get_state(self.model._pending_labels.rows_by_id),
            "alerts": self.alerts.get_state(),
        } | ({} if self.task_inference is None else {"opening": self.task_inference.get_state()})

    def _set_model(self, model: Any, run_metadata: dict[str, Any]) -> None:
        self.model = model
        model.on_event = lambda event: print_status(str(event))
        self._probability_keys: dict[Any, str] = {}
        self._classes_by_text = {format_class_label(label): label for label in getattr(model, "classes", ())}
        self._is_classification = hasattr(model, "classes")
        pending_ids = model._pending_labels.rows_by_id
        self.metrics = RunningMetrics(self._is_classification, pending_ids, run_metadata.get("metrics", {}))
        class_counts = count_stored_labels(model) if self._is_classification else {}
        self.alerts = AlertPolicy(self.rule, class_counts, run_metadata.get("alerts", {}))

    def _set_task(self, task_inference: TaskInference, task: str) -> None:
        self.task_inference = None
        if task_inference.labels:
            print_status(f"The task is {task} (set it with --task).")
        if task == "regression":
            self._set_model(task_inference.regressor, {})

    def _process_record(self, record: Record) -> None:
        x, y, id, _ = record
        digest = compute_row_digest(record) if x and id is not None else b""
        is_resent = digest in self.received_rows.digests and self.model._pending_labels.has_id(id)
        prediction = self._write_prediction(record, not is_resent) if x else None
        self._validate_record(record)
        if is_resent and y is None:
            raise ValueError(f"the row with the id {id!r} was already received")
        is_pending = id in self.model._pending_labels.rows_by_id
        if self.task_inference is not None and (task := self.task_inference.infer_task(y)):
            self._set_task(self.task_inference, task)
            prediction = prediction if self._is_classification else None
        if self.task_inference is not None:
            with suppress(*INVALID_RECORD_ERRORS):  # such as a non-numeric label
                _train_model(self.task_inference.regressor, _parse_target(record))
        record = record._replace(y=self._normalize_class(y)) if self._is_classification else _parse_target(record)
        _train_model(self.model, record if self.schema.label_key else record._replace(id=None))  # no label will follow
        if digest:
            self.received_rows.add_digest(digest)
        if self.model._label_encoder.is_label(record.y):
            self._record_label(record.y, self.metrics.pending_predictions.pop(id, None) if is_pending else prediction)
        elif x and id is not None and self.schema.label_key:
            self.metrics.store_prediction(id, prediction or array("d"), self.model.pending)
            if is_pending:
                print_status(f"Line {self.line_count:,} replaces the pending row with the id {id!r:.300}.")

    def _validate_record(self, record: Record) -> None:
        """Raise `ValueError` unless `record` is a new row, or has the label of a pending row."""
        x, y, id, _ = record
        validate_identifier("an id", id)
        queue = self.model._pending_labels
        if not x and id is None:
            raise ValueError("the record has no features and no id" + " (see --id)" * (self.schema.id_key is None))
        if not x and y is None:
            raise ValueError(
                f"the record has only the id {id!r}: no features and no label under {self.schema.label_key!r}"
            )
        if not x and id not in queue.rows_by_id:
            raise ValueError(f"no pending row has the id {id!r}")
        if y is not None and id in queue.labelled_ids:
            raise ValueError(f"the row with the id {id!r} is already labelled")

    def _record_label(self, y: Any, prediction: array | None) -> None:
        self.label_count += 1
        self.metrics.score_prediction(prediction, y)
        if self._is_classification:
            self._classes_by_text.setdefault(format_class_label(y), y)
            self.alerts.count_label(y)

    def _write_prediction(self, record: Record, is_new_row: bool) -> array:
        """Write one response line, even if the model rejects the record, and return the encoded prediction.

        The features of `record` are converted in place.
        """
        response = {} if self.schema.id_key is None else {self.schema.id_key: record.id}
        try:
            record.x.update(self.value_converter.convert_record(record.x))
            y_pred, probabilities = self._predict_row(record.x, is_new_row)
            response |= {PREDICTION_COLUMN: y_pred} | self._format_probabilities(y_pred, probabilities)
            response |= self._predict_quantiles(record.x) if self.quantiles else {}
            response |= {"concept": self.model._predict_row_concept(record.x)} if self.model.has_concepts else {}
        finally:
            response.setdefault(PREDICTION_COLUMN, None)
            self.write_response(json.dumps(to_json_value(response)) + "\n")
        return self.metrics.encode_prediction(y_pred, probabilities)

    def _predict_row(self, x: dict[str, Any], is_new_row: bool) -> tuple[Any, dict[Any, float]]:
        """Return the prediction, which is None before the first label, and the class probabilities."""
        if not self._is_classification:
            return self.model.predict_one(x) if self.model._method.outputs else None, {}
        probabilities = self.model.predict_proba_one(x)
        return self.alerts.select_class(probabilities, is_new_row) if probabilities else None, probabilities

    def _predict_quantiles(self, x: dict[str, Any]) -> dict[str, Any]:
        values = self.model.predict_quantiles_one(x, self.quantiles).reshape(len(self.quantiles), -1).tolist()
        return {
            format_quantile_name(PREDICTION_COLUMN, level): self.model._label_encoder.decode(targets)
            for level, targets in zip(self.quantiles, values, strict=True)
        }

    def _format_probabilities(self, y_pred: Any, probabilities: dict[Any, float]) -> dict[str, float]:
        for label in probabilities.keys() - self._probability_keys.keys():
            self._probability_keys[label] = PROBABILITY_PREFIX + format_class_label(label)
        fields = {self._probability_keys[label]: probability for label, probability in probabilities.items()}
        return fields and {CONFIDENCE_COLUMN: probabilities[y_pred]} | fields

    def _normalize_class(self, y: Any) -> Any:
        """Convert `y` to the classifier's label type, so that 1, 1.0 and "1" are one class."""
        if y is None:
            return None
        validate_identifier("a class", y)
        if (text := format_class_label(y)) in self._classes_by_text:
            return self._classes_by_text[text]
        if isinstance(y, float) and not (y.is_integer() or self.allows_fractional_classes):
            raise ValueError(f"a numeric class label must be an integer; got {y} (see --task)")
        return int(y) if isinstance(y, float) and y.is_integer() else y


def _parse_target(record: Record) -> Record:
    """Return `record` with a label such as "12.5" converted to a float."""
    with suppress(ValueError):
        return record._replace(y=float(record.y)) if isinstance(record.y, str) else record
    return record


def _train_model(model: Any, record: Record) -> None:
    """Train on a row or on a delayed label."""
    x, y, id, weight = record
    if x:
        model.learn_one(x, y, id, w=weight)
    elif not model.label(id, y, weight):
        raise ValueError(f"the label of the id {id!r} is missing or not finite; got {y!r}")
