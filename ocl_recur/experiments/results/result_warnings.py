"""Warnings about properties of the data that make the metrics of a run misleading."""

import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ocl_recur.metrics.encoding import EncodedColumn

SORTEDNESS_THRESHOLD = 0.99  # the label changes 100 times less often than in shuffled rows
LOW_RECALL_THRESHOLD = 0.05  # a rare class with a lower recall triggers a warning
MIN_RARE_CLASS_ROWS = 5  # a class with fewer rows cannot be expected to be learned


def generate_data_warnings(
    row_scores: np.ndarray, sortedness: float, columns: dict[str, EncodedColumn | None]
) -> Iterator[str]:
    """Yield warnings about the absence of scored rows, rows sorted by label, and near-duplicate category names.

    `columns` maps a plural description, such as "labels", to each column to check for near-duplicates.
    """
    if np.isnan(row_scores).all():
        yield "No row has a label that could be scored."
    if sortedness >= SORTEDNESS_THRESHOLD:
        yield (
            f"The rows are {'sorted' if np.isclose(sortedness, 1) else 'almost sorted'} by label, so this score means"
            " nothing: repeating the last label is almost always correct. Provide the rows in chronological order."
        )
    for description, column in columns.items():
        if column is not None and (duplicates := _find_near_duplicate_names(column)):
            # Escape names that differ only in Unicode normalization, since they render identically.
            quote = ascii if len({unicodedata.normalize("NFC", name) for name in duplicates}) == 1 else repr
            yield (
                f"{quote(duplicates[0])} and {quote(duplicates[1])} count as two {description}."
                " Use one spelling if they are the same."
            )


def generate_rare_class_warnings(scores: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning if a rare class has a very low recall, which accuracy does not reveal."""
    row_counts = scores.get("rare_classes", {})
    missed_classes = [
        name
        for name, row_count in row_counts.items()
        if row_count >= MIN_RARE_CLASS_ROWS and scores["recall"][name] < LOW_RECALL_THRESHOLD
    ]
    if missed_classes:
        name = max(missed_classes, key=row_counts.__getitem__)
        correct_count = round(scores["recall"][name] * row_counts[name])
        other_classes_note = f" Likewise for {len(missed_classes) - 1:,} more: see the recall by class." * (
            len(missed_classes) > 1
        )
        yield (
            f"The run found {f'only {correct_count:,}' if correct_count else 'none'} of the {row_counts[name]:,} rows"
            f" of the rare class {name!r}.{other_classes_note} Accuracy hides that: always predicting the majority"
            " class scores"
            f" {scores['final_majority_accuracy']:.3f}."
        )


def _find_near_duplicate_names(column: EncodedColumn) -> tuple[str, str] | None:
    """Return two categories that differ only in case, Unicode form or a trailing period, or None.

    Single letters are ignored, because a difference in their case is often intended.
    """
    name_by_key: dict[str, str] = {}
    for name in column.categories:
        if isinstance(name, str) and len(key := unicodedata.normalize("NFKC", name).casefold().rstrip(".")) > 1:
            if key in name_by_key:
                return name_by_key[key], name
            name_by_key[key] = name
    return None
