"""Statistics of a label column, from which the task (classification or regression) is inferred."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocl_recur.streams.files.table import Table

MAX_ASSUMED_CLASSES = 10  # integers with at most this many distinct values are classes, unless the name says otherwise
MAX_NONCONSECUTIVE_CLASSES = 20  # more distinct integers are classes only if they are consecutive codes from 0 or 1
MIN_CLASS_CODE_DENSITY = 0.9  # fraction of the integers up to the maximum that consecutive codes must use
# Count data has a smooth, peaked histogram: a high ratio of the largest to the smallest frequency, and a high
# correlation between the frequencies of neighbouring values.
MIN_COUNT_FREQUENCY_RATIO = 5
MIN_COUNT_FREQUENCY_CORRELATION = 0.6
MAX_ID_LIKE_CLASSES = 100  # beyond this many distinct values, a name such as `id` or `code` does not imply classes
MAX_COUNTED_VALUES = 100_000  # counting stops at this many distinct values, to bound memory use
MIN_ID_ROWS = 20  # fewer labels can all be distinct by chance
MIN_ID_UNIQUE_FRACTION = 0.9  # distinct values per row, above which a column resembles an identifier
CLASS_NAME_PATTERN = re.compile(r"\b(label|class|category|code|type|cluster|group|digit|id)\b")
REGRESSION_NAME_PATTERN = re.compile(
    r"\b(count|cnt|age|price|cost|amount|total|quantity|qty|units|sales|demand|revenue|salary|income|duration"
    r"|days|hours|minutes|seconds|visits|number of)\b|^(n|num) "
)


class LabelSummary:
    """The value counts and the numeric type of a label column, computed from its `batches`."""

    def __init__(self, batches: Iterable[pa.Array], column_name: str = "") -> None:
        self.normalized_name = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", column_name).lower()
        self.labelled_row_count = self.counted_row_count = 0
        self.value_counts: Counter[Any] = Counter()
        self.is_numeric = self.is_integral = True
        for batch in batches:
            self.is_numeric = pa.types.is_integer(batch.type) or pa.types.is_floating(batch.type)
            if not len(values := batch.filter(pc.is_finite(batch)) if self.is_numeric else batch.drop_null()):
                continue
            self.labelled_row_count += len(values)
            if pa.types.is_floating(values.type):
                self.is_integral = self.is_integral and pc.all(pc.equal(values, pc.floor(values))).as_py()
            if len(self.value_counts) < MAX_COUNTED_VALUES:
                self.value_counts.update(values.to_pylist())
                self.counted_row_count += len(values)

    @property
    def has_fractions(self) -> bool:
        return self.is_numeric and not self.is_integral

    @property
    def _is_mostly_unique(self) -> bool:
        return MIN_ID_ROWS <= self.counted_row_count < len(self.value_counts) / MIN_ID_UNIQUE_FRACTION

    def check_not_identifier(self, message_prefix: str, allow_regression: bool = False) -> None:
        """Raise `ValueError` if the column resembles a row identifier.

        A regression target can also be distinct in every row, so with `allow_regression` it passes unless the column
        is named like an id.
        """
        has_id_name = self.normalized_name.split()[-1:] == ["id"]
        if self._is_mostly_unique and (has_id_name or not (allow_regression and self.is_regression_target)):
            hint = "; if it is a regression target, pass --task regression" if self.is_numeric else ""
            raise ValueError(f"{message_prefix} differs in nearly every row, like an id{hint}")
        if has_id_name and allow_regression and len(self.value_counts) > MAX_ID_LIKE_CLASSES:
            raise ValueError(f"{message_prefix} looks like an id; if it is not, pass --task")

    @property
    def is_regression_target(self) -> bool:
        """Whether the labels have fractions, or are integers whose column name or histogram suggests regression."""
        if self.has_fractions or not self.is_numeric or len(self.value_counts) <= 2:
            return self.has_fractions
        values, counts = np.array(sorted(self.value_counts.items()), float).T
        has_consecutive_codes = values[0] in (0, 1) and len(values) >= MIN_CLASS_CODE_DENSITY * values[-1]
        if CLASS_NAME_PATTERN.search(self.normalized_name):
            return len(values) > MAX_ID_LIKE_CLASSES and not has_consecutive_codes
        if REGRESSION_NAME_PATTERN.search(self.normalized_name) or len(values) <= MAX_ASSUMED_CLASSES:
            return bool(REGRESSION_NAME_PATTERN.search(self.normalized_name))
        if self._is_mostly_unique:
            return bool(values[-1] - values[0] >= 2 * self.counted_row_count)  # dense values are a row counter
        deviations = counts - counts.mean()
        is_count_data = (
            counts.max() >= MIN_COUNT_FREQUENCY_RATIO * counts.min()
            and deviations[1:] @ deviations[:-1] > MIN_COUNT_FREQUENCY_CORRELATION * deviations @ deviations
        )
        return bool(is_count_data or (len(values) > MAX_NONCONSECUTIVE_CLASSES and not has_consecutive_codes))


def summarize_labels(table: Table, column_name: str, known_classes: Sequence[str] = ()) -> LabelSummary:
    """Summarize the label column `column_name`, and configure its parser to merge spelling variants of a class.

    Variants differ in letter case, Unicode form or a trailing full stop. Each is replaced by its spelling in
    `known_classes`, or else by the most frequent one. A column that is declared categorical is not changed.
    """
    column = table.columns[column_name]
    is_categorical = column_name in table.categorical_columns
    is_na_resolved = table.has_native_nulls or is_categorical or "NA" in {*known_classes, *column.text_missing_markers}
    if column.marker_counts["NA"] and column.dtype == pa.string() and not is_na_resolved:
        raise ValueError(
            f"{table.name}: the label {column_name!r} has 'NA' in {column.marker_counts['NA']:,} rows, which could be"
            f" a class or no label; pass --missing NA for no label, or --categorical {column_name!r} for a class"
        )
    column.canonical_spellings, column.text_missing_markers = {}, column.text_missing_markers - set(known_classes)
    # A unit such as `$` implies a regression target, as the name `amount` does.
    name = "amount" if column.units else column_name
    summary = LabelSummary((batch[0] for batch in table.batches([column_name])), name)
    if column.dtype == pa.string() and not is_categorical:
        canonical_by_key, known_labels = dict[str, str](), set(known_classes)
        for label in [*known_classes, *(label for label, _ in summary.value_counts.most_common())]:
            key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
            if (canonical := canonical_by_key.setdefault(key, label)) != label and label not in known_labels:
                column.canonical_spellings[label] = canonical
                summary.value_counts[canonical] += summary.value_counts.pop(label)
    return summary
