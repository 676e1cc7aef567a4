"""Reference methods that get what no online learner has: a shuffled stream, or the true concepts."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from ocl_recur.core.validation import check_parameter
from ocl_recur.events import ConceptInfo
from ocl_recur.methods.base import BlockPredictions, Method, Setup
from ocl_recur.methods.baselines import Finetune, Replay
from ocl_recur.methods.parts.model import Model
from ocl_recur.rows import Rows

MAX_TRUE_CONCEPTS = 1000  # each gets a network and a buffer; more suggest a column of ids


class Joint(Replay, tag="joint"):
    """A bound: `replay` on the shuffled stream, where there is nothing to forget.

    A run shuffles its whole stream, and `learn_many` and `prequential` shuffle the rows of one call. A trace is in the
    original order.

    Parameters
    ----------
    steps
        Gradient steps per block.
    schedule
        `"restart"`, `"decay"` or `"constant"`, as for `finetune`.
    """

    is_bound = shuffles_rows = True

    def __init__(self, setup: Setup, steps: float = Finetune.steps_per_block, schedule: str = "decay") -> None:
        super().__init__(setup, steps, schedule)


class Oracle(Method, tag="oracle"):
    """A bound: one network and one replay buffer for each true concept, which it is told before it predicts a row.

    A new concept starts from the network that was trained last. It bounds what recognizing concepts can give the
    network, and not what an ensemble or shared layers can add.

    Parameters
    ----------
    concepts
        The true concept of each row of the stream. A run supplies them from its scenario or its concept column.
    """

    is_bound = regresses = has_steps_option = True

    def __init__(self, setup: Setup, concepts: Iterable[Any] = ()) -> None:
        super().__init__(setup)
        self.models: dict[int, Model] = {}
        self.last_trained_id = 0
        self.ids_by_name: dict[str, int] = {}
        self.visit_start_rows: list[int] = []
        self.visit_concept_ids: list[int] = []
        self.known_row_count = 0
        """The number of rows whose concept has been supplied."""
        is_valid = isinstance(concepts, Iterable) and not isinstance(concepts, str)
        self.add_true_concepts(check_parameter("concepts", concepts, is_valid, "one true concept for each row"))

    def add_true_concepts(self, concepts: Iterable[Any]) -> None:
        """Append the true concepts of the next rows. A missing value continues the current visit."""
        for concept in concepts.tolist() if hasattr(concepts, "tolist") else concepts:
            if not self.visit_start_rows or (concept is not None and concept == concept):
                concept_id = self.ids_by_name.setdefault(_format_concept_name(concept), len(self.ids_by_name))
                if concept_id >= MAX_TRUE_CONCEPTS:
                    raise ValueError(f"the method oracle supports at most {MAX_TRUE_CONCEPTS:,} true concepts")
                if self.visit_concept_ids[-1:] != [concept_id]:
                    self.visit_start_rows.append(self.known_row_count)
                    self.visit_concept_ids.append(concept_id)
            self.known_row_count += 1

    def find_concept_id(self, true_concept: Any) -> int | None:
        """Return the id of `true_concept`, or None if none of its rows has been trained on."""
        concept_id = self.ids_by_name.get(_format_concept_name(true_concept))
        return concept_id if concept_id in self.models else None

    def get_concept_ids(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the true concept's id at each stream position. Beyond the known rows, the last visit continues."""
        concept_ids = self.visit_concept_ids or [0]
        return np.array([concept_ids[bisect_right(self.visit_start_rows, row) - 1] for row in row_indices.tolist()])

    @property
    def concept(self) -> int:
        next_row = max([self.processed_row_count, *(int(rows.row.max()) + 1 for rows in self.pending_block_parts)])
        return int(self.get_concept_ids(np.array([next_row]))[0])

    def describe_concepts(self) -> list[ConceptInfo]:
        next_row_index = self.processed_row_count
        visit_counts, last_rows = Counter[int](), {}
        end_rows = [*self.visit_start_rows[1:], self.known_row_count]
        for concept_id, start_row, end_row in zip(
            self.visit_concept_ids, self.visit_start_rows, end_rows, strict=False
        ):
            if start_row < next_row_index:
                visit_counts[concept_id] += 1
                last_rows[concept_id] = min(end_row, next_row_index) - 1
        return [
            ConceptInfo(concept_id, model.row_count, visit_counts[concept_id], last_rows[concept_id], None)
            for concept_id, model in self.models.items()
        ]

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        return self._predict_with_concept(X, self.concept)

    def predict_as_concept(self, X: np.ndarray, concept_id: int) -> np.ndarray:
        check_parameter("concept", concept_id, concept_id in {*self.models, self.concept}, "the id of a stored concept")
        return self._predict_with_concept(X, concept_id) if self.outputs and len(X) else self.predict(X)

    def get_concept_state(self, concept_id: int) -> Any:
        return self.models[concept_id].state if concept_id in self.models else None

    def predict_pending_rows(self, rows: Rows) -> BlockPredictions:
        concept_ids, predictions = self.get_concept_ids(rows.row), np.empty((len(rows), self.outputs))
        for concept_id in np.unique(concept_ids).tolist() if self.outputs else ():
            is_member = concept_ids == concept_id
            predictions[is_member] = self._predict_with_concept(rows.X[is_member], concept_id)
        return BlockPredictions(predictions, concept_ids)

    def train(self, block: Rows) -> None:
        new_rows = block[block.labelled]
        concept_ids = self.get_concept_ids(new_rows.row)
        for concept_id in dict.fromkeys(concept_ids.tolist()):
            if concept_id not in self.models:
                model = Model(self.setup.create_buffer())
                model.state = self.learner.copy(self.models[self.last_trained_id].state) if self.models else None
                self.models[concept_id] = model
                self.reallocate_budget()
            self.models[concept_id].partial_fit(new_rows[concept_ids == concept_id], self)
            self.last_trained_id = concept_id

    def _predict_with_concept(self, X: np.ndarray, concept_id: int) -> np.ndarray:
        model = self.models.get(concept_id) or self.models[self.last_trained_id]
        return self.learner.predict([model.state], self.match_feature_count(X))[:, 0]

    def _append_rows(self, rows: Rows, return_predictions: bool) -> list[BlockPredictions]:
        if (last_row := rows.row.max(initial=-1)) >= self.known_row_count:
            raise ValueError(
                f"the method oracle has no true concept for row {last_row}: pass options={{'concepts': ...}} with one"
                " for each row"
            )
        return super()._append_rows(rows, return_predictions)


def _format_concept_name(concept: Any) -> str:
    """Return the text that identifies `concept`. A column with missing values turns the integer 1 into 1.0."""
    return str(int(concept) if isinstance(concept, float) and concept.is_integer() else concept)
