"""Conversion between user labels and the class indices or target arrays that methods receive."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.preprocessing.input_batch import to_array
from ocl_recur.preprocessing.value_parser import CATEGORY_TYPES, get_natural_sort_key, is_missing
from ocl_recur.rows import UNLABELLED
from ocl_recur.state import Stateful

MAX_CLASSES = 2_000  # twice ImageNet's count; an id or a continuous value used as the label exceeds it quickly


def to_row_list(y: Any, row_count: int, argument_name: str = "y", item_name: str = "label") -> list[Any]:
    """Convert a list, array, tensor, series or data frame to a list of `row_count` values.

    `argument_name` and `item_name` are used in error messages.
    """
    if hasattr(y, "to_pandas"):
        is_arrow = hasattr(y, "__arrow_c_array__") or hasattr(y, "__arrow_c_stream__")
        y = y.to_pandas(integer_object_nulls=True) if is_arrow else y.to_pandas()  # by default, nulls give floats
    if isinstance(y, pd.DataFrame):
        values = y.to_dict("records") if y.shape[1] > 1 else y.squeeze(axis="columns").tolist()
    elif isinstance(y, (pd.Series, pd.Index, pd.api.extensions.ExtensionArray)):
        values = y.tolist()
    elif hasattr(y, "ndim") and y.ndim:
        array = to_array(y)
        values = list(array) if array.dtype.kind in "mM" else array.tolist()  # `tolist` converts dates to integers
    elif isinstance(y, Iterable) and not isinstance(y, (str, bytes, Mapping, set)) and not hasattr(y, "ndim"):
        values = list(y)
    else:
        raise TypeError(f"{argument_name} must contain one {item_name} per row; got a {type(y).__name__}")
    if len(values) != row_count:
        raise ValueError(f"X has {row_count} rows and {argument_name} has {len(values)}")
    return values


def _to_python_value(value: Any) -> Any:
    """Convert a tensor, an array or an Arrow scalar to Python values, and return any other value unchanged."""
    if hasattr(value, "as_py"):
        return value.as_py()
    return value.tolist() if hasattr(value, "ndim") and not isinstance(value, np.generic) else value


def _to_object_array(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))  # `np.array` would unpack tuples


class LabelEncoder(Stateful, tag="classes"):
    """Assigns an index to each class when its first label is delivered.

    Indices follow the order of first occurrence. With a module, the integer label k gets index k if that output exists
    and is unassigned, as a pretrained head expects.
    """

    def __init__(self) -> None:
        self.registered_labels: dict[Hashable, None] = {}
        """An ordered set of all validated classes, including those whose first label is still delayed."""
        self.class_indices: dict[Hashable, int] = {}
        self.labels: list[Hashable] = []
        """The label of each class index. None for a module output that has no class."""
        self.max_class_count: int | None = None

    def register_labels(self, values: list[Any], output_count: int | None, name: Hashable = None) -> list[Any]:
        """Validate and register the classes in `values`, and return the labels with None for missing ones.

        Raise an error, and register none, if the classes would exceed `output_count` (or `MAX_CLASSES` if that is
        None). `name` is the name of the label column, for error messages.
        """
        try:
            if set(values).difference(self.registered_labels) <= {None}:
                return values
        except TypeError:
            pass
        labels = [value if type(value) in (int, str) else self._normalize_label(value) for value in values]
        registered = self.registered_labels | dict.fromkeys(labels)
        registered.pop(None, None)
        subject = "the label" if name is None else f"the label {name!r}"
        if output_count is not None and len(registered) > output_count:
            raise ValueError(
                f"the module has {output_count} outputs, but {subject} has an additional class "
                f"{list(registered)[output_count]!r}"
            )
        if output_count is None and len(registered) > MAX_CLASSES:
            raise ValueError(
                f"{subject} has more than {MAX_CLASSES:,} classes: it looks like an id or a regression target"
            )
        self.registered_labels, self.max_class_count = registered, output_count
        return labels

    def is_label(self, value: Any) -> bool:
        """Return whether `value` is a label rather than a missing value."""
        return self._normalize_label(value) is not None

    def prune_labels(self, pending_labels: Iterable[Any]) -> None:
        """Unregister the classes that have no index and are not in `pending_labels`."""
        self.registered_labels = dict.fromkeys([*self.class_indices, *pending_labels])

    def encode(self, labels: list[Any]) -> np.ndarray:
        """Return the class indices of registered `labels`, with `UNLABELLED` for None. New classes get an index."""
        indices = self.class_indices
        return np.array(
            [UNLABELLED if y is None else indices[y] if y in indices else self._assign_class_index(y) for y in labels]
        )

    def decode(self, indices: np.ndarray) -> np.ndarray:
        """Return the labels of `indices` as an object array, with None for `UNLABELLED`."""
        return _to_object_array([*self.labels, None])[indices]

    def get_sorted_labels(self) -> list[Hashable]:
        return sorted(self.class_indices, key=get_natural_sort_key)

    def _assign_class_index(self, label: Hashable) -> int:
        class_index = len(self.labels)
        if self.max_class_count is not None:
            assigned = set(self.class_indices.values())
            unassigned: dict[Hashable, int] = {
                index: index for index in range(self.max_class_count) if index not in assigned
            }
            class_index = unassigned.get(label, min(unassigned.values()))
        self.labels += [None] * (class_index + 1 - len(self.labels))
        self.labels[class_index], self.class_indices[label] = label, class_index
        return class_index

    @staticmethod
    def _normalize_label(value: Any) -> Hashable:
        """Return `value` as a hashable Python value, or None if it is missing."""
        value = _to_python_value(value)
        if isinstance(value, list) and len(value) == 1:  # a column vector
            value = value[0]
        try:
            hash(value)
        except TypeError:
            raise TypeError(f"a label must be hashable; got {value!r:.60}") from None
        return None if is_missing(value) else value


class RegressionTargetEncoder(Stateful, tag="targets"):
    """Encodes regression targets. The first target fixes the format: a scalar, a fixed-length vector or a dict."""

    def __init__(self) -> None:
        self.target_format: int | list[Hashable] | None = None
        """0 for a scalar, the length of a vector, or the keys of a dict. None before the first target."""

    @property
    def width(self) -> int:
        return _get_target_width(self.target_format)

    def register_labels(self, values: list[Any], output_count: int | None, name: Hashable = None) -> list[Any]:
        """Validate `values` and return them as lists of floats, with None where any element is missing or infinite.

        `output_count` is the required target width, if any. `name` is the name of the target column, for error
        messages.
        """
        target_format = self.target_format
        targets: list[list[float] | None] = []
        for value in values:
            if type(value) is float and target_format == 0:
                targets.append([value] if math.isfinite(value) else None)
                continue
            value_format, target = self._parse_target(_to_python_value(value), name)
            if target is not None:
                target_format = value_format if target_format is None else target_format
                if value_format != target_format and not (_get_target_width(target_format) == len(target) == 1):
                    raise ValueError(
                        f"the targets must be {_describe_target_format(target_format)}, like the first target; "
                        f"got {_describe_target_format(value_format)}"
                    )
            targets.append(target)
        if output_count is not None and target_format is not None and output_count != _get_target_width(target_format):
            raise ValueError(
                f"the module has {output_count} outputs, and the targets are {_describe_target_format(target_format)}"
            )
        self.target_format = target_format
        return targets

    def is_label(self, value: Any) -> bool:
        return self._parse_target(_to_python_value(value), None)[1] is not None

    def prune_labels(self, pending_labels: Iterable[Any]) -> None:
        """Do nothing, because this encoder stores no targets."""

    def encode(self, labels: list[Any]) -> np.ndarray:
        """Return registered targets as an array of shape (rows, width), with NaN for None."""
        missing_target = [math.nan] * self.width
        return np.array([missing_target if target is None else target for target in labels])

    def decode(self, target: list[float]) -> Any:
        """Convert one encoded target to the user's format: a float, an array or a dict."""
        if isinstance(self.target_format, list):
            return dict(zip(self.target_format, target, strict=True))
        return np.array(target) if self.target_format else target[0]

    @staticmethod
    def _parse_target(value: Any, name: Hashable) -> tuple[int | list[Hashable], list[float] | None]:
        """Return the format of `value` and its elements as floats. The latter is None unless all are finite."""
        target_format: int | list[Hashable]
        if isinstance(value, Mapping):
            target_format = sorted(value, key=get_natural_sort_key)
            elements = [value[key] for key in target_format]
        else:
            target_format, elements = (len(value), list(value)) if isinstance(value, (list, tuple)) else (0, [value])
        try:
            if any(isinstance(element, CATEGORY_TYPES) for element in elements):
                raise TypeError
            target = [math.nan if is_missing(element) else float(element) for element in elements]
        except (TypeError, OverflowError):
            subject = "a target" if name is None else f"the target {name!r}"
            raise TypeError(f"{subject} must be a number or a vector of numbers; got {value!r:.60}") from None
        return target_format, target if target and all(map(math.isfinite, target)) else None


def _get_target_width(target_format: int | list[Hashable] | None) -> int:
    return len(target_format) if isinstance(target_format, list) else target_format or 1


def _describe_target_format(target_format: int | list[Hashable]) -> str:
    if isinstance(target_format, list):
        return f"dicts with the keys {target_format}"
    return f"vectors of length {target_format}" if target_format else "scalars"


class LabelDistance(Stateful, tag="label-distance"):
    """Adapts a user's `distance(y, y_pred)` on original labels to a `tasks.Distance` on encoded labels."""

    def __init__(
        self, function: Callable[[Any, Any], float], label_encoder: LabelEncoder | RegressionTargetEncoder
    ) -> None:
        self.function, self.label_encoder = function, label_encoder

    def __call__(self, y: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        y, y_pred = np.broadcast_arrays(y, y_pred)
        if isinstance(self.label_encoder, RegressionTargetEncoder):
            pairs = zip(*(array.reshape(-1, y.shape[-1]).tolist() for array in (y, y_pred)), strict=True)
            decode = self.label_encoder.decode
            return np.reshape(
                [self.compute_distance(decode(target), decode(prediction)) for target, prediction in pairs],
                y.shape[:-1],
            )
        labels = self.label_encoder.labels
        # Call the user's function once for each distinct pair of classes.
        pair_codes, inverse = np.unique(y * len(labels) + y_pred, return_inverse=True)
        distances = [
            self.compute_distance(*(labels[index] for index in divmod(pair_code, len(labels))))
            for pair_code in pair_codes.tolist()
        ]
        return np.array(distances)[inverse].reshape(y.shape)

    def compute_distance(self, y: Any, y_pred: Any) -> float:
        # A stored state may predict a module output that has no class yet, which counts as an error.
        return 1.0 if y_pred is None else float(self.function(y, y_pred))
