"""The base class of methods with a concept pool and one active concept: creation, reuse, merging and eviction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ocl_recur.concepts.store import Concept, ConceptStore
from ocl_recur.core.validation import check_boolean
from ocl_recur.events import ConceptInfo, Event, Forecast
from ocl_recur.methods.base import BlockPredictions, Method, Setup
from ocl_recur.methods.parts.lead import ChallengerMixer
from ocl_recur.methods.parts.mistakes import ErrorMetric
from ocl_recur.methods.parts.model import STEPS_PER_BLOCK, Model
from ocl_recur.networks.base import ModelState
from ocl_recur.rows import Rows

ERROR_WINDOW_ROWS = 200  # labelled rows in a concept's running error rate


class PoolMethod[Profile](Method, tag="pool-method-base"):
    """A concept pool that predicts with the active concept's model.

    Subclasses implement `update`, and `create_profile` if their concepts have profiles. A full pool evicts the least
    recently active concept.

    A concept's model adapts slowly, because training is delayed until a row's concept is known and old rows are
    replayed. With `scout`, an auxiliary model is fine-tuned on every block without delay, and is mixed into the
    prediction according to its recent advantage. It affects no decision. River models, which do not replay, get none.
    """

    has_steps_option = True
    uses_learning_rate_decay: ClassVar[bool] = True
    """Whether a model's learning rate decays with its row count. False if the method can miss an increase in error."""

    def __init__(self, setup: Setup, scout: bool = False) -> None:
        super().__init__(setup)
        self.store: ConceptStore[Profile] = ConceptStore(
            self.create_model(), self.create_profile(), setup.max_concepts, self.events
        )
        self.last_row_index = 0
        """The stream index of the most recent row."""
        self.error_metric = ErrorMetric(self.task.is_classification)
        self.uses_auxiliary_model = check_boolean("scout", scout) and hasattr(self.learner, "network")
        self.auxiliary_model: ModelState = None
        self.auxiliary_mixer = ChallengerMixer()

    @property
    def active_concept(self) -> Concept[Profile]:
        return self.store.active_concept

    @property
    def pool(self) -> list[Concept[Profile]]:
        return self.store.concepts

    def create_profile(self) -> Any:
        """Return the initial profile of a new concept: the data by which the method recognizes it."""
        return None

    def update(self, block: Rows, errors: np.ndarray) -> None:
        """Train on `block` and make any concept decision. `errors` holds the prequential error of each labelled row."""
        raise NotImplementedError

    def create_model(self) -> Model:
        return Model(self.setup.create_buffer(), self.uses_learning_rate_decay)

    def open_concept(self, since: int, model: Model | None = None, **evidence: float) -> None:
        """Evolve: create a new concept and make it the active one.

        Parameters
        ----------
        since
            The stream index of the first row after the change.
        model
            The new concept's model. By default, an untrained one.
        **evidence
            Statistics to store in the event's `evidence`.
        """
        new_concept = self.store.create_concept(model or self.create_model(), self.create_profile())
        self._switch_concept("evolve", new_concept, since, evidence)
        if evicted_concept := self.store.select_eviction_candidate(lambda concept: concept.last_active_row):
            self.evict(evicted_concept)

    def return_to(self, concept: Concept[Profile], since: int, **evidence: float) -> None:
        """Devolve: reactivate a stored concept. Nothing happens if it is already active.

        Parameters
        ----------
        concept
            An element of `pool`.
        since
            The stream index of the first row after the change.
        **evidence
            Statistics to store in the event's `evidence`.
        """
        if concept is not self.active_concept:
            self._switch_concept("devolve", concept, since, evidence)

    def merge(self, source: Concept[Profile], target: Concept[Profile], **evidence: float) -> None:
        """Merge the concept `source` into `target`. Models cannot be averaged, so the target's model is kept."""
        target.visit_count += source.visit_count
        target.last_active_row = max(source.last_active_row, target.last_active_row)
        self.store.remove_concept(source, self._create_event("merge", source, target.id, None, evidence))
        self.on_concept_removed(source, target)

    def evict(self, concept: Concept[Profile], **evidence: float) -> None:
        """Remove `concept` from the pool, and record an `evict` event."""
        self.store.remove_concept(concept, self._create_event("evict", concept, None, None, evidence))
        self.on_concept_removed(concept, None)

    def add_event_evidence(self, **evidence: float) -> None:
        """Add statistics to the `evidence` of the event that activated the current concept."""
        switch_event = next(event for event in reversed(self.events) if event.target == self.active_concept.id)
        switch_event.evidence |= {name: float(value) for name, value in evidence.items()}

    def on_concept_removed(self, concept: Concept[Profile], merge_target: Concept[Profile] | None) -> None:
        """Run after `concept` has been merged or evicted, so that a subclass can update its own records of it."""

    def get_inactive_concepts(self) -> list[Concept[Profile]]:
        return [concept for concept in self.pool if concept is not self.active_concept]

    def probabilities(self, models: Sequence[Model], X: np.ndarray) -> np.ndarray:
        """Return the predictions of `models`, as rows × models × outputs.

        An untrained model is replaced by the most recently active trained one.

        Parameters
        ----------
        models
            The models to evaluate, such as each concept's `model`.
        X
            Encoded rows.
        """
        states = [model.state for model in models]
        if any(state is None for state in states):
            trained_concepts = [concept for concept in self.pool if concept.model.state is not None]
            fallback_state = max(trained_concepts, key=lambda concept: concept.last_active_row).model.state
            states = [fallback_state if state is None else state for state in states]
        return self.learner.predict(states, self.match_feature_count(X))

    def predict_classes(self, models: Sequence[Model], rows: Rows) -> np.ndarray:
        """Return the class that each of `models` predicts for the labelled `rows`, as rows × models."""
        return self.error_metric.discretize_predictions(self.probabilities(models, rows.X), rows.y)

    def compute_accuracies(self, concepts: Sequence[Concept[Profile]], rows: Rows) -> np.ndarray:
        """Return the accuracy of each concept's model on the labelled `rows`."""
        predictions = self.probabilities([concept.model for concept in concepts], rows.X)
        return 1 - self.error_metric.compute_errors(predictions, rows.y).mean(axis=0)

    def predict(self, X: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        if self.auxiliary_model is None or not len(X):
            return super().predict(X, sparse)
        return self.auxiliary_mixer.mix_predictions(self._predict_with_auxiliary_model(X))

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self.predict_with_concept(self.active_concept, X)

    def predict_with_concept(self, concept: Concept[Profile], X: np.ndarray) -> np.ndarray:
        return self.probabilities([concept.model], X)[:, 0]

    def predict_as_concept(self, X: np.ndarray, concept_id: int) -> np.ndarray:
        concept = self.store[concept_id]
        return self.predict_with_concept(concept, X) if self.outputs and len(X) else self.predict(X)

    def step(self, block: Rows) -> BlockPredictions:
        """Predict `block`, update the active concept's error rate, call `update`, and train the auxiliary model."""
        predictions, errors = self._evaluate_block(block)
        block, concept = self.resize_for_block(block), self.active_concept
        self.last_row_index = concept.last_active_row = max(self.last_row_index, int(block.row.max()))
        if len(errors):
            concept.tested_count += len(errors)
            window_size = min(concept.tested_count, ERROR_WINDOW_ROWS)
            concept.mean_error += (float(errors.mean()) - concept.mean_error) * len(errors) / window_size
        self.update(block, errors)
        if self.outputs and all(stored.model.state is None for stored in self.pool):
            self.active_concept.model.state = self.learner.create_state(self.rng)
        if self.uses_auxiliary_model and len(errors):
            self._train_auxiliary_model(block[block.labelled])
        return predictions

    @property
    def concept(self) -> int:
        return self.active_concept.id

    def describe_concepts(self) -> list[ConceptInfo]:
        next_row_index = self.last_row_index + 1
        infos = [
            replace(self.store.describe_concept(concept, next_row_index), rows=self.count_assigned_rows(concept))
            for concept in self.pool
        ]
        return infos if self.task.is_classification else [replace(info, accuracy=None) for info in infos]

    def count_assigned_rows(self, concept: Concept[Profile]) -> int:
        """Return the number of rows that have been assigned to `concept`."""
        return concept.model.row_count

    def forecast_next_concept(self) -> Forecast | None:
        return self.store.forecast_next_concept(self.last_row_index)

    def _evaluate_block(self, block: Rows) -> tuple[BlockPredictions, np.ndarray]:
        """Return the predictions for `block`, and the errors on its labelled rows without the auxiliary model.

        This also updates the error metric and the auxiliary model's mixture weight.
        """
        is_labelled = block.labelled
        self.error_metric.update(y := block.y[is_labelled])
        if self.auxiliary_model is None:
            block_predictions = self.predict_pending_rows(block)
            model_predictions = block_predictions.predictions[:, None]
        else:
            model_predictions = self._predict_with_auxiliary_model(block.X)
            mixed_predictions = self.auxiliary_mixer.mix_predictions(model_predictions)
            block_predictions = BlockPredictions(mixed_predictions, np.full(len(block), self.concept))
        if not (self.outputs and len(y)):
            return block_predictions, np.ones(len(y), bool)
        errors = self.error_metric.compute_errors(model_predictions[is_labelled], y)
        if self.auxiliary_model is not None:
            self.auxiliary_mixer.update(errors)
        return block_predictions, errors[:, 0]

    def _predict_with_auxiliary_model(self, X: np.ndarray) -> np.ndarray:
        """Return the predictions of the method itself and of the auxiliary model, as rows × 2 × outputs."""
        X = self.match_feature_count(X)
        return np.concatenate([self.predict_known(X)[:, None], self.learner.predict([self.auxiliary_model], X)], axis=1)

    def _train_auxiliary_model(self, new_rows: Rows) -> None:
        """Fine-tune the auxiliary model without replay or, if there is none yet, copy the active model."""
        if self.auxiliary_model is not None:
            self.learner.set_schedule_position(self.auxiliary_model, 0)
            self.learner.learn(
                self.auxiliary_model, new_rows, None, self.rng, self.setup.steps_per_block or STEPS_PER_BLOCK
            )
        elif self.active_concept.model.row_count:
            self.auxiliary_model = self.learner.copy(self.active_concept.model.state)

    def _switch_concept(self, kind: str, target: Concept[Profile], start_row: int, evidence: dict[str, float]) -> None:
        """Activate `target` with an event of type `kind`, and reset the auxiliary model's mixture weight."""
        event = self._create_event(kind, self.active_concept, target.id, int(start_row), evidence)
        self.store.activate_concept(target, event)
        target.last_active_row, self.auxiliary_mixer = self.last_row_index, ChallengerMixer()

    def _create_event(
        self, kind: str, source: Concept, target_id: int | None, start_row: int | None, evidence: dict
    ) -> Event:
        statistics: dict = {name: float(value) for name, value in evidence.items()}
        return Event(kind, self.last_row_index, source.id, target_id, start_row, statistics)
