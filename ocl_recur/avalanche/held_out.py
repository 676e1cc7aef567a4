"""Conversion of the results of a strategy's `eval` calls to the held-out scores of `metrics.json`."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from ocl_recur.metrics import transfer
from ocl_recur.metrics.overall import compute_nanmean
from ocl_recur.metrics.routing_modes import PER_ROW_ROUTING

POOLED_CONCEPT_NAME = "all"

Evaluation = dict[int, tuple[Hashable, int, int]]
"""By index of a test experience: its true concept or None, its correct predictions, and its rows."""


def summarize_evaluations(evaluations: Mapping[int, Evaluation], row_concepts: Sequence[Hashable]) -> dict | None:
    """Return the value of `Run.held_out`, or None unless there was an evaluation after the last training row.

    `evaluations` is keyed by the number of rows trained before each. `row_concepts` has the true concept of each
    training row. Unless each of those has test rows, the test experiences are pooled.
    """
    if len(row_concepts) not in evaluations:
        return None
    concepts = list(dict.fromkeys(concept for concept, _, _ in evaluations[len(row_concepts)].values()))
    if is_pooled := None in concepts or not set(row_concepts) <= set(concepts):
        concepts, row_concepts = [POOLED_CONCEPT_NAME], [POOLED_CONCEPT_NAME] * len(row_concepts)

    def compute_accuracy(evaluation: Evaluation, concept: Hashable) -> float:
        counts = [counts for name, *counts in evaluation.values() if is_pooled or name == concept]
        return np.divide(*np.sum(counts, axis=0)) if counts else np.nan

    def compute_accuracies(row: int) -> list[float]:
        return [compute_accuracy(evaluations.get(row, {}), concept) for concept in concepts]

    visits = [(concepts.index(concept), len(list(rows))) for concept, rows in groupby(row_concepts)]
    visited, visit_lengths = np.array(visits).T
    R = np.array([compute_accuracies(end_row) for end_row in visit_lengths.cumsum().tolist()])
    transfer_scores, names = transfer(R, visited), list(map(str, concepts))
    scores: dict[str, Any] = {
        "final": compute_nanmean(R[-1, np.unique(visited)]),
        "forgetting": compute_nanmean(transfer_scores.forgetting),
        "backward_transfer": transfer_scores.backward,
        "forgetting_by_visit": transfer_scores.forgetting,
        "R": R,
    }
    return {
        "concepts": names,
        "visited": [names[index] for index in visited],
        "routing": PER_ROW_ROUTING,
        "ways": {"routed": scores},
        "evaluations": [{"row": row, "routed": compute_accuracies(row)} for row in evaluations],
    }
