"""The plugin's pool for convolutional models: one network, and a head for each conflicting labelling."""

from types import SimpleNamespace
from typing import Any, ClassVar, Literal, cast

import numpy as np
import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.nn.functional import pad

from ocl_recur.avalanche.averaged_weights import AveragedWeights
from ocl_recur.avalanche.base_pool import MIN_PROBABILITY, BaseStrategyPool
from ocl_recur.avalanche.epochs import EpochPositions
from ocl_recur.avalanche.head_training import HeadTrainingHook
from ocl_recur.avalanche.minibatch import MISSING_FORWARD_HOOK_MESSAGE
from ocl_recur.avalanche.model_state import StrategyModel
from ocl_recur.avalanche.output_layer import OutputLayer
from ocl_recur.avalanche.replay_trainer import ReplayTrainer
from ocl_recur.concepts.buffers import ClassBalancedBuffer
from ocl_recur.core.tasks import Classification
from ocl_recur.events import ConceptInfo
from ocl_recur.methods.base import Setup
from ocl_recur.networks.torch.labelling_heads import LabellingHeads
from ocl_recur.networks.torch.tensors import MASKED_LOGIT
from ocl_recur.pool.shared.tracker import ConceptTracker
from ocl_recur.rows import UNLABELLED, Rows
from ocl_recur.state import Stateful


class CommonReplay(Stateful, tag="common-replay"):
    """One class-balanced buffer for all concepts, as a `ReplaySource`."""

    active_fraction: ClassVar[float] = 0.5  # a new concept has few of the buffer's rows

    def __init__(self, tracker: ConceptTracker, capacity: int) -> None:
        self.tracker, self.store, self.buffer = tracker, tracker.store, ClassBalancedBuffer(capacity)

    def __len__(self) -> int:
        return len(self.buffer)

    @property
    def compatible_ids(self) -> list[int]:
        return [concept.id for concept in self.store.concepts if concept is not self.store.active_concept]

    @property
    def penalty_ids(self) -> list[int]:
        """Another plugin's copy of the model has its head folded in, so it is comparable only under head 0."""
        concepts = [] if self.store.active_concept.model.head else self.store.concepts
        return [concept.id for concept in concepts if not concept.model.head]

    def sample(self, count: int, rng: np.random.Generator) -> Rows:
        return self.buffer.sample(count, rng)

    def sample_active_concept(self, count: int, rng: np.random.Generator) -> Rows:
        is_active = self.store.get_concept_ids(self.buffer.get_encoded_rows().row) == self.store.active_concept.id
        return self.buffer.take(rng.choice(np.flatnonzero(is_active | ~is_active.any()), count))


class ImagePool(BaseStrategyPool, tag="image-pool"):
    """Runs the estimator's `ConceptTracker` on the averaged weights, and trains each row under its labelling's head."""

    caches = ("strategy", "model", "new_rows", "new_row_logits", "loaded_positions", "step_hook")
    shared_replay: CommonReplay

    def __init__(
        self, replay_trainer: ReplayTrainer, output_layer: OutputLayer, channel_count: int, memory: Setup
    ) -> None:
        """`memory` gives `budget`, `buffer_capacity` and `max_concepts`."""
        super().__init__(replay_trainer)
        self.output_layer, self.average, self.epoch_tracker = output_layer, AveragedWeights(), EpochPositions()
        self.tracker = ConceptTracker(channel_count, memory.max_concepts, [])
        self.store = self.tracker.store
        self.shared_replay = CommonReplay(self.tracker, memory.budget or memory.buffer_capacity)
        self.capacity_per_concept = None if memory.budget else memory.buffer_capacity
        self.training_prior = torch.zeros(0)
        """The class frequencies of the latest steps, for the logit adjustment."""
        self.new_rows: Rows | None = None
        self.loaded_positions: tuple[np.ndarray, np.ndarray] | None = None
        """Indices in the loaded minibatch, and the stream positions of their rows, where these are known."""
        self.step_hook: HeadTrainingHook | None = None

    @property
    def stored_rows(self) -> int:
        return len(self.shared_replay)

    @property
    def replaces_eval_output(self) -> bool:
        return True

    def describe_concepts(self) -> list[ConceptInfo]:
        return [self.store.describe_concept(concept, self.tracker.next_row_index) for concept in self.store.concepts]

    def identify_concept(self, X: Tensor) -> int:
        self._attach_module(self.output_layer.module)
        logits = self._score_images(X.to(self.output_layer.layer.weight.device))
        return self.tracker.readout.identify_concept(logits, X.detach().cpu().numpy())

    def predict_logits(self, X: Tensor, concept: int | Literal["any"]) -> Tensor:
        readout, logits = self.tracker.readout, self._score_images(X)
        if concept == "any":
            probabilities = readout.predict_any_concept(logits, X.detach().cpu().numpy())
        else:
            probabilities = readout.predict_as_concept(logits, self.store[concept])
        return torch.from_numpy(np.log(probabilities.clip(MIN_PROBABILITY))).to(self.output_layer.layer.weight)

    def attach_strategy(self, strategy: SupervisedTemplate) -> None:
        self.strategy = strategy
        self._attach_module(strategy.model)

    def start_iteration(self, indices: np.ndarray, new_rows: Rows | None) -> None:
        self.output_layer.unfold_head()
        self.average.discard_overwritten_weights(self.model)
        self.new_rows = new_rows
        if new_rows is None:
            self.loaded_positions = self.epoch_tracker.find_positions(self.strategy)
            return
        if new_rows.y.max() >= (output_count := self.output_layer.layer.out_features):
            raise ValueError(f"labels must be below the model's {output_count} outputs; got {new_rows.y.max()}")
        self.loaded_positions = indices, new_rows.row
        self.new_row_logits = self._score_images(self.strategy.mb_x[indices])

    def predict_new_rows(self) -> np.ndarray:
        labels = np.full(len(self.new_row_logits), UNLABELLED)  # a minibatch is predicted before any of its labels
        return np.log(self.tracker.readout.predict_sequence(self.new_row_logits, labels).clip(MIN_PROBABILITY))

    def before_forward(self, strategy: SupervisedTemplate) -> None:
        """Test the new rows for a change first, so that they are trained under the head of their labelling."""
        if (rows := self.new_rows) is not None:
            self.tracker.readout.predict_sequence(self.new_row_logits, rows.y, is_complete=True)
            setup = Setup(cast(Any, None), Classification())  # names each class by its index
            self._sync_heads(self.tracker.update(rows, self.new_row_logits, setup))
            self.shared_replay.buffer.add(rows, self.replay_trainer.rng)
            self.tracker.sync_buffer(self.shared_replay.buffer, self.capacity_per_concept)
        self._start_step(strategy, self.loaded_positions)

    def after_update(self, strategy: SupervisedTemplate) -> None:
        assert self.step_hook is not None
        self.step_hook.finish_step(self.average.update(self.model, self._count_concept_rows()))
        self.step_hook = None

    def finish_iteration(self) -> None:
        if self.new_rows is not None:
            if self.new_rows.row[-1] >= self.tracker.next_row_index or self.step_hook is not None:
                raise TypeError(MISSING_FORWARD_HOOK_MESSAGE)
            callbacks = SimpleNamespace(before_forward=self._start_step, after_update=self.after_update)
            self.replay_trainer.run_extra_steps(
                self.strategy, self.shared_replay, len(self.new_rows), self._count_concept_rows(), [callbacks]
            )
        self.output_layer.fold_active_head()

    def _count_concept_rows(self) -> int:
        return self.store.describe_concept(self.store.active_concept, self.rows_seen).rows

    def _attach_module(self, module: nn.Module) -> None:
        """Match the tracker and the heads to the module's current size and device."""
        if self.step_hook is not None:  # an exception has interrupted its step
            self.step_hook.handle.remove()
        self.model, self.output_layer.module = StrategyModel(module), module
        self.average.discard_overwritten_weights(self.model)
        weight = self.output_layer.layer.weight
        if self.output_layer.heads is not None:
            self.output_layer.heads.move_to_device(weight.device)
        self.training_prior = pad(self.training_prior.to(weight.device), (0, len(weight) - len(self.training_prior)))
        self.tracker.resize(len(weight))
        self._sync_heads()

    def _start_step(self, strategy: SupervisedTemplate, positions: tuple[np.ndarray, np.ndarray] | None = None) -> None:
        self.step_hook = HeadTrainingHook(
            strategy, self.replay_trainer, self.output_layer, self.training_prior, positions
        )

    def _score_images(self, X: Tensor) -> np.ndarray:
        """Return the averaged network's logits, as rows × heads × classes."""
        with torch.no_grad():
            logits = self.output_layer.compute_head_logits(
                lambda: self.model.forward_with_states([self.average.state], X)
            )
        return logits.nan_to_num(0, -MASKED_LOGIT, MASKED_LOGIT).cpu().double().numpy()

    def _sync_heads(self, created_head: int | None = None) -> None:
        if len(self.tracker.labellings.is_used) == 1:
            return
        weight = self.output_layer.layer.weight
        if self.output_layer.heads is None:
            self.output_layer.heads = LabellingHeads(len(weight), weight.shape[1], weight.detach().float())
        self.output_layer.heads.resize(len(weight))
        self.tracker.sync_heads(self.output_layer.heads, created_head)
