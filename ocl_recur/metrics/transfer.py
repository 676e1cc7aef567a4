"""Continual-learning metrics of the matrix `R[i, c]`: the accuracy on held-out rows of concept `c` after visit `i`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ocl_recur.metrics.overall import compute_nanmean


@dataclass
class Transfer:
    """Forgetting, backward transfer and forward transfer on held-out rows. NaN where undefined."""

    forgetting: np.ndarray
    """For each visit: `R[·, c]` at the end of its concept's previous visit, minus `R[·, c]` just before this one."""
    backward: float
    """The mean, over concepts other than the last, of the final `R[·, c]` minus that at the end of `c`'s last visit."""
    forward: float
    """The mean, over concepts other than the first, of `R[·, c]` just before `c`'s first visit, minus chance."""


def transfer(R: ArrayLike, visited: ArrayLike, chance: ArrayLike = 0.0) -> Transfer:
    """Compute forgetting, backward transfer and forward transfer from held-out accuracies.

    Parameters
    ----------
    R
        An array of shape (visits, concepts): the accuracy on each concept's held-out rows after each visit.
    visited
        For each visit, the column index of its concept in `R`.
    chance
        The chance-level accuracy: a single number, one per concept, or one per entry of `R`.

    Examples
    --------
    >>> result = transfer([[1.0, 0.5], [0.25, 1.0], [1.0, 0.75]], visited=[0, 1, 0], chance=0.25)
    >>> result.forgetting.tolist(), result.backward, result.forward
    ([nan, nan, 0.75], -0.25, 0.25)
    """
    accuracies, visit_concepts = np.asarray(R, float), np.asarray(visited, int)
    if (
        accuracies.ndim != 2
        or visit_concepts.shape != accuracies.shape[:1]
        or ((visit_concepts < 0) | (visit_concepts >= accuracies.shape[1])).any()
    ):
        raise ValueError(
            "R must have a row for each visit and a column for each concept, and visited a column index per row;"
            f" got R of shape {accuracies.shape} and visited={visited!r:.200}"
        )
    chance_levels = np.broadcast_to(chance, accuracies.shape)
    forgetting, forward_transfers = np.full(len(visit_concepts), np.nan), []
    last_visits: dict[int, int] = {}
    for visit, concept in enumerate(visit_concepts.tolist()):
        if concept in last_visits:
            forgetting[visit] = accuracies[last_visits[concept], concept] - accuracies[visit - 1, concept]
        elif visit:
            forward_transfers.append(accuracies[visit - 1, concept] - chance_levels[visit - 1, concept])
        last_visits[concept] = visit
    backward_transfers = [
        accuracies[-1, concept] - accuracies[visit, concept]
        for concept, visit in last_visits.items()
        if visit < len(visit_concepts) - 1
    ]
    backward, forward = compute_nanmean(np.array(backward_transfers)), compute_nanmean(np.array(forward_transfers))
    return Transfer(forgetting, backward, forward)


def anytime(evaluations: ArrayLike) -> tuple[float, float]:
    """Return the anytime accuracy and the worst-case accuracy: the mean and the minimum over evaluations.

    Parameters
    ----------
    evaluations
        Accuracies of shape (evaluations, concepts), with NaN for a concept that has not occurred yet. The score of an
        evaluation is its mean over concepts.

    Examples
    --------
    >>> anytime([[1.0, np.nan], [0.25, 0.75], [0.5, 1.0]])
    (0.75, 0.5)
    """
    means = np.array([compute_nanmean(row) for row in np.asarray(evaluations, float)])
    return compute_nanmean(means), float(np.fmin.reduce(means, initial=np.nan))


def stability(evaluations: ArrayLike, rows: ArrayLike, trained_until: ArrayLike, current: int) -> tuple[float, float]:
    """Return min-ACC and WC-ACC (De Lange et al., 2023) at the last evaluation.

    min-ACC is each earlier concept's lowest accuracy since it was trained, averaged over those concepts. WC-ACC is the
    mean of the same minima and of the current concept's last accuracy.

    Parameters
    ----------
    evaluations
        Accuracies of shape (evaluations, concepts).
    rows
        The stream position of each evaluation.
    trained_until
        For each concept, the stream position at which its first visit ended. Infinite if it has not occurred.
    current
        The column index of the concept of the last visit.

    Examples
    --------
    >>> stability([[1.0, 0.0], [0.25, 0.5], [0.5, 1.0]], rows=[100, 150, 200], trained_until=[100, 200], current=1)
    (0.25, 0.625)
    """
    accuracies = np.asarray(evaluations, float)
    is_after_training = np.asarray(rows)[:, None] > np.asarray(trained_until)
    minima = np.fmin.reduce(np.where(is_after_training, accuracies, np.nan), axis=0)
    earlier_minima = np.delete(minima, current)
    return compute_nanmean(earlier_minima), compute_nanmean(np.append(earlier_minima, accuracies[-1, current]))
