"""Metrics of concept identification: a system's states against the true concepts (section 4.2 of the survey)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_recur.events import Event
from ocl_recur.metrics.encoding import ColumnLike, EncodedColumn, check_consistent_length, encode_column

MATCH_THRESHOLD = 0.8  # the survey's threshold for a state's precision and recall


@dataclass
class Recognition:
    """Scores based on `F1(s, c)`, the F1 score of "state s is active" as a predictor of "the true concept is c".

    The literature calls a true concept a context, and a predicted concept a state.
    """

    context_f1: float
    """C-F1: the mean over contexts of the highest F1 of any state."""
    state_f1: float
    """The mean over states of the highest F1 on any context, weighted by the states' row counts."""
    matched_states: int
    """`s≈c`: the number of states whose precision and recall on one context are both above 0.8."""
    context_of: dict[Any, Any]
    """A mapping from each state to the context on which it has its highest F1."""


def recognition(contexts: ColumnLike, states: ColumnLike) -> Recognition:
    """Score the predicted concepts against the true concepts.

    Rows with an unknown context are ignored. A row with no state lowers the recall of its context.

    Parameters
    ----------
    contexts
        The true concept of each row. None or NaN marks an unknown concept.
    states
        The predicted concept of each row: the id of the system's active state.

    Examples
    --------
    >>> result = recognition([0, 0, 0, 0, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1, 1, 1, 1, 2])
    >>> round(result.context_f1, 4), round(result.state_f1, 4), result.matched_states
    (0.7386, 0.6922, 0)
    """
    contexts, states = encode_column(contexts), encode_column(states)
    check_consistent_length(contexts, states)
    context_row_counts = np.bincount(contexts.codes[contexts.valid_mask])
    is_valid = contexts.valid_mask & states.valid_mask
    if not is_valid.any():
        return Recognition(np.nan, np.nan, 0, {})
    # The non-zero entries of the confusion matrix of contexts × states.
    flat_indices, joint_counts = np.unique(
        contexts.codes[is_valid].astype(np.int64) * len(states.categories) + states.codes[is_valid], return_counts=True
    )
    context_codes, state_codes = np.divmod(flat_indices, len(states.categories))
    state_row_counts = np.bincount(state_codes, joint_counts)
    precision, recall = joint_counts / state_row_counts[state_codes], joint_counts / context_row_counts[context_codes]
    f1 = 2 * joint_counts / (context_row_counts[context_codes] + state_row_counts[state_codes])
    best_f1_by_context, best_f1_by_state = np.zeros(len(context_row_counts)), np.zeros(len(state_row_counts))
    np.maximum.at(best_f1_by_context, context_codes, f1)
    np.maximum.at(best_f1_by_state, state_codes, f1)
    is_best_for_state = f1 == best_f1_by_state[state_codes]
    state_ids = EncodedColumn(state_codes[is_best_for_state], states.categories).tolist()
    best_contexts = EncodedColumn(context_codes[is_best_for_state], contexts.categories).tolist()
    return Recognition(
        context_f1=float(best_f1_by_context[context_row_counts > 0].mean()),
        state_f1=float(np.average(best_f1_by_state, weights=state_row_counts)),
        matched_states=int(((recall > MATCH_THRESHOLD) & (precision > MATCH_THRESHOLD)).sum()),
        context_of=dict(zip(state_ids, best_contexts, strict=True)),
    )


def context_f1(contexts: ColumnLike, states: ColumnLike) -> float:
    """Return C-F1: the mean over true concepts of the F1 score of the best-matching predicted concept.

    Parameters
    ----------
    contexts
        The true concept of each row. None or NaN marks an unknown concept.
    states
        The predicted concept of each row: the id of the system's active state.

    Examples
    --------
    >>> round(context_f1(range(6), [0] * 6), 4)
    0.2857
    """
    return recognition(contexts, states).context_f1


def with_hindsight(states: ColumnLike, events: Iterable[Event]) -> EncodedColumn:
    """Return `states` with each merged id replaced by its final id, as SELeCT and FiCSUM do before computing C-F1.

    Parameters
    ----------
    states
        The predicted concept of each row: the id of the system's active state.
    events
        The model's events. Only those of kind `"merge"` are used.

    Examples
    --------
    >>> with_hindsight([0, 1, 2], [Event("merge", row=5, source=2, target=1), Event("merge", 9, 1, 0)]).tolist()
    [0, 0, 0]
    """
    states = encode_column(states)
    final_ids: dict[Any, Any] = {}
    for event in reversed([event for event in events if event.kind == "merge"]):
        final_ids[event.source] = final_ids.get(event.target, event.target)
    return EncodedColumn(states.codes, [final_ids.get(state, state) for state in states.categories]).sort_categories()
