"""The features and classes of a source. Inside a scenario, features are a float matrix and labels are codes."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.rows import UNLABELLED
from ocl_recur.streams.scenarios.spec import MAX_IMAGE_SIDE_PIXELS

MAX_FEATURES = 3 * MAX_IMAGE_SIDE_PIXELS**2
MAX_CHOICES_IN_ERROR = 12  # keeps an error message to one line


def find_choice_index(requested: Any, choices: Sequence[Any], description: str) -> int:
    """Return the index of `requested` in `choices`, or raise `ValueError` with `description` as the kind of item.

    `requested` also matches as a string, since the keys of a TOML table are always strings.
    """
    names = [str(choice) for choice in choices]
    if str(requested) in names:
        return names.index(str(requested))
    for index, choice in enumerate(choices):
        if choice == requested or (
            isinstance(choice, bool | float) and str(requested) in (str(choice).lower(), f"{choice:g}")
        ):
            return index
    close_matches = difflib.get_close_matches(str(requested), names, n=1)
    listing = ", ".join(map(repr, names[:MAX_CHOICES_IN_ERROR])) + (
        ", ..." if len(names) > MAX_CHOICES_IN_ERROR else ""
    )
    hint = f"did you mean {close_matches[0]!r}?" if close_matches else f"the choices are {listing}"
    raise ValueError(f"there is no {description} {requested!r}: {hint}")


def create_feature_names(shape: tuple[int, ...]) -> list[str]:
    """Return the default names `x0`, `x1`, ... for the features of a flattened row of `shape`."""
    return [f"x{index}" for index in range(int(np.prod(shape)))]


@dataclass
class SourceSchema:
    """Converts between a source's feature names and labels, and the column indices and codes used internally."""

    shape: tuple[int, ...]
    """The shape of a row before flattening. With two or more axes it is an image, with height and width last."""
    classes: list[Any] | None
    """The label for each code; None for regression."""
    feature_names: list[str] = field(default_factory=list)
    categories: dict[int, pd.Index] = field(default_factory=dict)
    """The categories of each non-numeric column, by column index."""

    def __post_init__(self) -> None:
        if np.prod(self.shape) > MAX_FEATURES:
            raise ValueError(f"rows of shape {self.shape} exceed the limit of {MAX_FEATURES:,} values")
        self.feature_names = self.feature_names or create_feature_names(self.shape)

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 1

    def find_numeric_column(self, name: str) -> int:
        """Return the column index of the feature `name`, which must be numeric."""
        if (index := find_choice_index(name, self.feature_names, "feature")) in self.categories:
            raise ValueError(f"the feature {name!r} is not numeric")
        return index

    def find_sort_column(self, feature_name: str | None) -> int | None:
        """Return the index of the column whose quantiles define `within`, `partial` and incremental transitions.

        The default is column 0 for a table. For images it is None, which selects the label.
        """
        if feature_name is not None:
            return find_choice_index(feature_name, self.feature_names, "feature")
        return None if self.is_image else 0

    def encode_label(self, label: Any) -> int:
        if self.classes is None:
            raise ValueError("shares, relabel and absent cannot be set, since a regression has no classes")
        return find_choice_index(label, self.classes, "class")

    def decode_features(self, X: np.ndarray) -> pd.DataFrame:
        """Return `X` as a data frame with named columns, and with category codes replaced by their values."""
        frame = pd.DataFrame(X, columns=self.feature_names, copy=False)
        for index, values in self.categories.items():
            codes = np.nan_to_num(X[:, index], nan=-1).astype(int)
            frame[self.feature_names[index]] = values.array.take(codes, allow_fill=True)
        return frame

    def decode_labels(self, y: np.ndarray) -> np.ndarray:
        """Return the labels of the class codes `y`, with None for unlabelled rows. Regression targets are unchanged."""
        if self.classes is None:
            return y
        if (y == UNLABELLED).any():
            return pd.Series([*self.classes, None], dtype=object).to_numpy()[y]
        return pd.Series(self.classes).to_numpy()[y]
