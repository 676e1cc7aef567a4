"""Mixing of a method's main prediction with that of a challenger trained on recent rows."""

import numpy as np
from scipy.special import expit

from ocl_recur.state import Stateful

DECAY_FACTOR = 0.98  # per row, so that the advantage covers about the last three blocks
LOG_ODDS_PER_ERROR = 0.5  # the increase in the log-odds of the challenger's weight for each error that it avoids


class ChallengerMixer(Stateful, tag="lead"):
    """Weights a challenger by a sigmoid of its advantage: the decayed sum of main errors minus challenger errors.

    >>> mixer = ChallengerMixer()
    >>> mixer.update(np.array([[1.0, 0.0]] * 3))
    >>> mixer.mix_predictions(np.array([[[1.0, 0.0], [0.0, 1.0]]])).round(2)
    array([[0.18, 0.82]])
    """

    def __init__(self) -> None:
        self.challenger_advantage = 0.0

    def update(self, errors: np.ndarray) -> None:
        """Update the advantage with `errors` of shape rows × (main, challenger)."""
        main_errors, challenger_errors = errors.sum(axis=0).tolist()
        decayed_advantage = self.challenger_advantage * DECAY_FACTOR ** len(errors)
        self.challenger_advantage = decayed_advantage + main_errors - challenger_errors

    def mix_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Return the weighted mean of `predictions`, whose shape is rows × (main, challenger) × outputs."""
        challenger_weight = expit(LOG_ODDS_PER_ERROR * self.challenger_advantage)
        return (1 - challenger_weight) * predictions[:, 0] + challenger_weight * predictions[:, 1]
