"""Inference of the task, classification or regression, from the first labels of a live stream."""

import re
from typing import Any

import pyarrow as pa

from ocl_recur.core.text_parsing import NUMBER_PATTERN
from ocl_recur.estimators.base import CONSTRUCTOR_ARGUMENTS
from ocl_recur.estimators.regressor import PoolRegressor
from ocl_recur.experiments.model_factory import add_categorical_features
from ocl_recur.streams.files.column import NUMERIC_IDENTIFIER_PATTERN
from ocl_recur.streams.files.label_summary import MAX_ASSUMED_CLASSES, LabelSummary

MAX_INFERENCE_LABELS = 500  # enough integer labels for their frequencies to distinguish counts from class codes


class TaskInference:
    """Collects the first labels. Until they determine the task, `regressor` is trained beside the served classifier."""

    def __init__(self, label_name: str, classifier: Any, saved_state: dict[str, Any]) -> None:
        self.label_name = label_name
        self.labels = list(saved_state["labels"])
        if "regressor" in saved_state:
            self.regressor = PoolRegressor.__new__(PoolRegressor)
            self.regressor.__setstate__(saved_state["regressor"])
        else:
            arguments = {name: getattr(classifier, name) for name in CONSTRUCTOR_ARGUMENTS if name != "on_event"}
            self.regressor = PoolRegressor(**arguments)
        self.regressor.backbone, self.regressor.max_pending = classifier.backbone, classifier.max_pending
        if self.regressor._backbone is not None:  # with a shared cache, the backbone runs once per row
            self.regressor._backbone.extractor = classifier._backbone.extractor
        add_categorical_features(self.regressor, classifier.categorical or ())

    def get_state(self) -> dict[str, Any]:
        return {"labels": self.labels, "regressor": self.regressor.__getstate__()}

    def infer_task(self, label: Any) -> str | None:
        """Record `label`, and return the task if it is now determined, or None. The rules match those for files."""
        is_numeric_string = (
            isinstance(label, str)
            and re.match(NUMBER_PATTERN, label)
            and not re.match(NUMERIC_IDENTIFIER_PATTERN, label)
        )
        value = float(label) if is_numeric_string else label
        if type(value) not in (int, float) or not abs(value) < 2**63:
            return "classification" if isinstance(label, str | bool) and not self.labels else None
        is_new = value not in self.labels
        self.labels.append(float(value))
        is_limit_reached = len(self.labels) >= MAX_INFERENCE_LABELS
        # Before the limit, only a non-integer value or the label's name is reliable evidence.
        is_informative = is_limit_reached or value % 1 or (is_new and len(set(self.labels)) <= MAX_ASSUMED_CLASSES)
        if is_informative and LabelSummary([pa.array(self.labels)], self.label_name).is_regression_target:
            return "regression"
        return "classification" if is_limit_reached else None
