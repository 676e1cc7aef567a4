"""MM-PRec (Abad, Gomes and Menasalvas, 2016)."""

from collections import deque

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.tasks import compute_softmax
from ocl_recur.core.validation import check_boolean, check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import Alarm
from ocl_recur.methods.parts.equivalence import MergingPool
from ocl_recur.methods.parts.markov_models import HiddenMarkov
from ocl_recur.methods.parts.reactive import ACCURACY_TOLERANCE
from ocl_recur.methods.parts.space import DIMENSION_COUNT, Space
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

ROWS_PER_STEP, SEQUENCE_LENGTH = 8, 6  # rows pooled into one HMM observation, and observations in a sequence
MAX_TRAINING_SEQUENCES, MIN_TRAINING_SEQUENCES = 16, 2  # for one meta-model
MIN_WARNING_ROWS = 4  # a shorter warning is ignored
ERROR_STD = 0.4  # the approximate standard deviation of one row's error
FEATURE_STD = 0.7  # the approximate standard deviation of one coordinate of the shared `Space`
STABLE_SAMPLING_INTERVAL = 3  # sequence lengths between two training sequences from a stable period
FUZZY_RULES = np.array([[0, 0, 0], [1, 1, 0], [2, 2, 2]])
"""The output set (0 low, 1 medium, 2 high) for each fuzzy set of the agreement (rows) and size difference (columns)."""
DEFUZZIFICATION_GRID_SIZE = 51  # points at which the output membership is evaluated for its centroid
MIN_TRANSITION_PRIOR = 0.1  # the prior of a concept that has never followed the active one


class MetaModel(Stateful, tag="mm-prec-examples"):
    """Recent training sequences, and the hidden Markov model fitted to them. `hmm` is None until there are enough."""

    def __init__(self) -> None:
        self.sequences: deque[np.ndarray] = deque(maxlen=MAX_TRAINING_SEQUENCES)
        self.hmm: HiddenMarkov | None = None

    def add_sequence(self, sequence: np.ndarray) -> None:
        self.sequences.append(sequence)
        if len(self.sequences) >= MIN_TRAINING_SEQUENCES:
            self.hmm = HiddenMarkov(np.array(self.sequences))


class MMPRec(MergingPool[tuple[MetaModel, MetaModel]], tag="mm-prec"):
    """Learns the patterns that precede each concept, and switches to a predicted concept before a drift is confirmed.

    A sequence summarizes the inputs and errors of the last 48 rows. Each concept has two hidden Markov models, one of
    the warnings that preceded it and one of its stable periods. For an early switch, a concept's posterior must reach
    `confidence`, and its model must be accurate on the warning window. Otherwise the method acts as a `PlainPool`.
    Models merge by a fuzzy similarity computed from their agreement and their numbers of training rows.

    Based on the paper's abstract, which gives the hidden Markov models and the fuzzy similarity; no code was found. All
    details are our own.

    Parameters
    ----------
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    confidence
        The minimum posterior probability for switching to a concept during a warning.
    similarity
        The fuzzy similarity at which two models are merged.
    steer
        Whether the method may switch concepts before a drift is confirmed.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(
        self,
        setup: Setup,
        detector: object = "page-hinkley",
        zone: int = 32,
        confidence: float = 0.9,
        similarity: float = 0.65,
        steer: bool = True,
        scout: bool = True,
    ) -> None:
        super().__init__(setup, detector, zone, similarity, scout)
        self.min_posterior = check_positive("confidence", confidence, exclusive_max=1)
        self.uses_drift_forecast = check_boolean("steer", steer)
        self.feature_space = Space()
        self.recent_observations = np.zeros((ROWS_PER_STEP * SEQUENCE_LENGTH, DIMENSION_COUNT + 1))
        self.warning_sequence: np.ndarray | None = None
        """The observation sequence of the current warning, or None outside a warning."""
        self.concept_prediction: tuple[Concept, float] | None = None
        self.stable_row_count = 0

    def create_profile(self) -> tuple[MetaModel, MetaModel]:
        """Return two meta-models: of the warnings that precede the concept, and of its stable periods."""
        return MetaModel(), MetaModel()

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """Run the detector, and turn a warning into a drift if the meta-models predict the next concept."""
        alarm = super().detect_drift(new_rows, errors)
        if not self.uses_drift_forecast:
            return alarm
        self.feature_space.update(new_rows.X)
        observations = np.column_stack([self.feature_space(new_rows.X) / FEATURE_STD, errors / ERROR_STD])
        window_size = len(self.recent_observations)
        self.recent_observations = np.concatenate([self.recent_observations, observations])[-window_size:]
        sequence = self.recent_observations.reshape(SEQUENCE_LENGTH, ROWS_PER_STEP, -1).sum(axis=1) / ROWS_PER_STEP**0.5
        if alarm.suspects < MIN_WARNING_ROWS:
            self.warning_sequence, self.stable_row_count = None, self.stable_row_count + len(new_rows)
            if self.stable_row_count >= STABLE_SAMPLING_INTERVAL * window_size:
                self.active_concept.profile[1].add_sequence(sequence)
                self.stable_row_count = 0
            return alarm
        self.warning_sequence = sequence
        self.concept_prediction = self.predict_next_concept(sequence, self.delay_buffer.get_recent_rows(alarm.suspects))
        return Alarm(True, alarm.suspects) if self.concept_prediction else alarm

    def predict_next_concept(self, sequence: np.ndarray, warning_window: Rows) -> tuple[Concept, float] | None:
        """Return the most probable next concept given `sequence`, with its posterior probability.

        Returns None if the posterior is below `min_posterior`, or if the concept is not accurate on `warning_window`.
        """
        warning_hmms = {concept: hmm for concept in self.get_inactive_concepts() if (hmm := concept.profile[0].hmm)}
        if not warning_hmms or not (stable_hmm := self.active_concept.profile[1].hmm):
            return None
        transitions = self.store.transitions.compute_probabilities(self.active_concept.id)
        priors = [1.0, *(max(transitions.get(concept.id, 0), MIN_TRANSITION_PRIOR) for concept in warning_hmms)]
        hmms = [stable_hmm, *warning_hmms.values()]
        log_likelihoods = np.array([hmm.compute_log_likelihood(sequence) for hmm in hmms])
        posteriors = compute_softmax(np.log(priors) + log_likelihoods)[1:]
        best_concept = list(warning_hmms)[posteriors.argmax()]
        if posteriors.max() < self.min_posterior:
            return None
        active_accuracy, accuracy = self.compute_accuracies([self.active_concept, best_concept], warning_window)
        is_accurate = accuracy > active_accuracy and accuracy >= best_concept.accuracy - ACCURACY_TOLERANCE
        return (best_concept, float(posteriors.max())) if is_accurate else None

    def is_ready_to_choose(self, warning_row_count: int) -> bool:
        return bool(self.concept_prediction) or super().is_ready_to_choose(warning_row_count)

    def choose(self, zone: Rows) -> None:
        previous_concept = self.active_concept
        if self.concept_prediction:
            self.return_to(self.concept_prediction[0], zone.row[0], posterior=self.concept_prediction[1])
        else:
            self.choose_concept_by_accuracy(zone, self.evaluate_concepts(zone))
        if self.warning_sequence is not None and self.active_concept is not previous_concept:
            self.active_concept.profile[0].add_sequence(self.warning_sequence)
        self.warning_sequence, self.concept_prediction, self.stable_row_count = None, None, 0
        self.merge_equivalent_concepts(keep_best_model=False)

    def compute_similarity(self, older: Concept, newer: Concept) -> float:
        """Return the fuzzy similarity of two models, from their agreement and their numbers of training rows."""
        smaller_count, larger_count = sorted((older.model.row_count, newer.model.row_count))
        return compute_fuzzy_similarity(
            super().compute_similarity(older, newer), 1 - smaller_count / max(larger_count, 1)
        )


def compute_fuzzy_similarity(agreement: float, relative_size_difference: float) -> float:
    """Return a similarity in [0, 1] by min-max inference on three triangular sets per input, and the centroid rule.

    >>> inputs = [(1, 0), (0.95, 1), (0.75, 0), (0.4, 0)]
    >>> [round(compute_fuzzy_similarity(agreement, difference), 2) for agreement, difference in inputs]
    [0.84, 0.67, 0.5, 0.16]
    """
    agreement_memberships = _compute_memberships(np.array(2 * agreement - 1))
    difference_memberships = _compute_memberships(np.array(relative_size_difference))
    firing_strengths = np.minimum.outer(agreement_memberships, difference_memberships).reshape(-1, 1)
    grid = np.linspace(0, 1, DEFUZZIFICATION_GRID_SIZE)
    output_membership = np.minimum(_compute_memberships(grid)[FUZZY_RULES.ravel()], firing_strengths).max(axis=0)
    return float(output_membership @ grid / output_membership.sum())


def _compute_memberships(values: np.ndarray) -> np.ndarray:
    """Return the memberships of `values` in the triangular sets low, medium and high, which peak at 0, ½ and 1."""
    return np.maximum(1 - 2 * np.abs(np.subtract.outer([0, 0.5, 1], values.clip(0, 1))), 0)
