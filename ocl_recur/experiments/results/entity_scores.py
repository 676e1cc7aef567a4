"""The metrics of a run whose stream interleaves several entities."""

from collections import Counter
from typing import Any

import numpy as np

from ocl_recur import metrics
from ocl_recur.experiments.results.run_record import Run
from ocl_recur.metrics.encoding import EncodedColumn, divide_or_nan
from ocl_recur.metrics.seasonality import concatenate_series
from ocl_recur.reporting.trace_columns import factorize_column

MAX_LISTED_ENTITIES = 50


def has_entity_concepts(concepts: EncodedColumn, entities: EncodedColumn) -> bool:
    """Return whether `concepts` changes less often within the entities than along the stream."""
    codes_by_entity = concepts.codes[np.argsort(entities.codes, kind="stable")]
    return bool(np.count_nonzero(np.diff(codes_by_entity)) < np.count_nonzero(np.diff(concepts.codes)))


def compute_entity_no_change_accuracy(y: EncodedColumn, delay: np.ndarray | int, entities: EncodedColumn) -> float:
    """Return the accuracy of predicting the latest label that has arrived for the row's own entity."""
    labels, delays = concatenate_series(np.where(y.valid_mask, y.codes, np.nan), delay, entities.codes)
    correct_count = int(np.count_nonzero(metrics.last_target(labels, delays) == labels))
    return correct_count / max(int(np.count_nonzero(y.valid_mask)), 1)


def summarize_entities(run: Run, entities: EncodedColumn, row_scores: np.ndarray) -> dict[str, Any]:
    """Return the number of entities, and the scores of those with the lowest accuracy or the highest MAE."""
    row_indices = np.flatnonzero(entities.valid_mask)
    codes, scores, count = entities.codes[row_indices], row_scores[row_indices], len(entities.categories)
    means = divide_or_nan(np.bincount(codes, np.nan_to_num(scores), count), np.bincount(codes, scores == scores, count))
    row_counts, last_rows = np.bincount(codes, minlength=count), np.zeros(count, int)
    np.maximum.at(last_rows, codes, row_indices)
    worst_codes = np.argsort(-means if run.regression else means, kind="stable")[:MAX_LISTED_ENTITIES]
    last_concepts = [None] * len(worst_codes)
    if run.has_concepts and "concept" in run.trace.column_names:
        last_concepts = factorize_column(run.trace["concept"])[last_rows[worst_codes]].tolist()
    change_counts = Counter(event.entity for event in run.events)
    worst = [
        {"name": (name := entities.categories[code]), "rows": row_counts[code]}
        | {"mae" if run.regression else "accuracy": means[code], "changes": change_counts[name], "concept": concept}
        for code, concept in zip(worst_codes.tolist(), last_concepts, strict=True)
    ]
    return {"count": count, "worst": worst}
