"""The Avalanche plugin that connects the concept pool to a strategy's callbacks."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.utils import is_multi_task_module
from avalanche.training.templates import SupervisedTemplate
from torch.nn.functional import pad

from ocl_recur.avalanche.augmenter import ImageAugmenter
from ocl_recur.avalanche.base_pool import MIN_PROBABILITY, BaseStrategyPool
from ocl_recur.avalanche.class_means import has_cope_plugin
from ocl_recur.avalanche.image_pool import ImagePool
from ocl_recur.avalanche.minibatch import extract_class_labels, find_new_row_indices
from ocl_recur.avalanche.output_layer import OutputLayer, trace_image_model
from ocl_recur.avalanche.replay_trainer import ReplayTrainer
from ocl_recur.avalanche.strategy_pool import RECENT_BUDGET_DIVISOR, StrategyPool
from ocl_recur.core.validation import check_integer
from ocl_recur.events import ConceptInfo, Event
from ocl_recur.storage.pickling import Picklable


class ConceptPoolPlugin(Picklable, SupervisedPlugin, tag="avalanche-plugin"):
    """Stores a model state and a replay buffer per concept, and loads the predicted concept into `strategy.model`.

    It reads no task labels. In `eval`, each row is routed to the concepts that match its inputs. A convolutional model
    on images is instead shared by all concepts, with a head for each conflicting labelling, and its minibatches are
    augmented.

    Parameters
    ----------
    mem_size
        The capacity of each concept's replay buffer, in rows.
    batch_size_mem
        The number of replayed rows added to each minibatch: by default 32, or `train_mb_size` if that is larger. 0
        disables replay and the extra steps.
    extra_steps
        The additional steps on replayed rows that a new concept takes per 32 new rows, or per larger batch. Their
        number decays linearly to 0 at the concept's 2,000th row.
    max_concepts
        The maximum number of concepts. Beyond it, the least useful concept is evicted.
    detector
        A River drift detector, in place of the built-in tests for a new concept.
    seed
        The seed of the plugin's random number generator. The global generators are not affected.
    budget
        The total capacity of all replay buffers and of the window of the latest rows, in place of `mem_size`. It
        corresponds to the `mem_size` of `ReplayPlugin`.

    Examples
    --------
    >>> plugin = ConceptPoolPlugin()  # Naive(..., plugins=[plugin])
    >>> plugin.concept, plugin.events
    (0, [])
    """

    caches = ("is_model_traced",)

    def __init__(
        self,
        mem_size: int = 2000,
        batch_size_mem: int | None = None,
        extra_steps: int = 4,
        max_concepts: int = 32,
        detector: Any = None,
        seed: int | None = 0,
        budget: int | None = None,
    ) -> None:
        super().__init__()
        check_integer("mem_size", mem_size, min_value=1, max_value=None)
        check_integer("batch_size_mem", batch_size_mem or 0, min_value=0, max_value=None)
        check_integer("extra_steps", extra_steps, min_value=0, max_value=None)
        check_integer("max_concepts", max_concepts, min_value=2, max_value=None)
        if budget is not None:
            check_integer("budget", budget, min_value=RECENT_BUDGET_DIVISOR, max_value=None)
        self.replay_trainer = ReplayTrainer(batch_size_mem, extra_steps, np.random.default_rng(seed))
        self.pool: BaseStrategyPool = StrategyPool(self.replay_trainer, mem_size, budget, max_concepts, detector)
        self.new_row_indices = np.arange(0)
        """The indices of the new rows in the current minibatch."""
        self.is_model_traced = False

    @property
    def concept(self) -> int:
        """The id of the active concept, whose weights `strategy.model` holds."""
        return self.pool.store.active_concept.id

    @property
    def concepts(self) -> list[ConceptInfo]:
        """The statistics of each concept."""
        return self.pool.describe_concepts()

    @property
    def events(self) -> list[Event]:
        """All decisions so far. Their row indices count only new rows, from the first that the plugin received."""
        return self.pool.store.events

    @property
    def shares_with(self) -> list[int]:
        """The ids of the stored concepts that are compatible with the active one, and whose rows are also replayed."""
        return list(self.pool.shared_replay.compatible_ids)

    @property
    def rows_seen(self) -> int:
        """The number of new rows that the strategy has received, excluding replayed rows and later epochs."""
        return self.pool.rows_seen

    @property
    def stored_rows(self) -> int:
        """The number of rows in the concepts' replay buffers and in the window of the latest rows."""
        return self.pool.stored_rows

    def identify(self, X: torch.Tensor) -> int:
        """Return the id of the concept that best matches `X`, or of the active concept if the inputs are ambiguous.

        Parameters
        ----------
        X
            Rows known to be from one concept. That knowledge amounts to a task label, so `eval` does not use this.
        """
        return self.concept if len(self.pool.store.concepts) == 1 else self.pool.identify_concept(X)

    def predict(
        self, strategy: SupervisedTemplate, X: torch.Tensor, concept: int | Literal["any"] = "any"
    ) -> torch.Tensor:
        """Return the logits for `X` in evaluation mode, without modifying the model.

        Parameters
        ----------
        strategy
            The strategy that has this plugin.
        X
            A batch of model inputs.
        concept
            The id of the concept to predict with. With `"any"`, each row is routed by its inputs, as in `eval`.
        """
        self.pool.attach_strategy(strategy)
        return self.pool.predict_logits(X.to(strategy.device), concept)

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if is_multi_task_module(strategy.model):
            raise TypeError("ConceptPoolPlugin needs a single-head model: a multi-head model depends on task labels")
        if has_cope_plugin(strategy):
            raise TypeError("ConceptPoolPlugin cannot store CoPE's prototypes, which are not part of the model")
        self.pool.attach_strategy(strategy)
        self.pool.epoch_tracker.start_experience(self.rows_seen)

    def before_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if strategy.clock.train_exp_epochs:
            self.pool.start_later_epoch()

    def before_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if not self.is_model_traced:
            self._adapt_to_images(strategy)
        self.new_row_indices, new_rows = (indices := find_new_row_indices(strategy)), None
        if len(indices):
            new_rows = self.pool.create_rows(
                strategy.mb_x.detach().cpu().numpy()[indices], extract_class_labels(strategy.mb_y, indices)
            )
            self.pool.epoch_tracker.record_minibatch(strategy, indices, new_rows)
            if self.replay_trainer.augmenter is not None:
                self.replay_trainer.augmenter.update(new_rows)
        self.pool.start_iteration(indices, new_rows)
        self.replay_trainer.append_replay_rows(strategy, self.pool.shared_replay)

    def before_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.replay_trainer.extend_replay_batch(strategy, self.pool.shared_replay)
        self.pool.before_forward(strategy)

    def after_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.pool.after_forward(strategy, self.new_row_indices)
        self.replay_trainer.adapt_augmentation(strategy, self.pool.store, self.new_row_indices)
        penalty_ids = self.pool.shared_replay.penalty_ids
        self.replay_trainer.penalty_filter.suspend_conflicting_penalties(strategy, self.pool.store, penalty_ids)

    def after_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.replay_trainer.penalty_filter.resume_penalties()
        self.pool.after_update(strategy)
        self.replay_trainer.remove_replay_rows(strategy)

    def after_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.pool.finish_iteration()

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.replay_trainer.penalty_filter.record_experience(strategy, self.rows_seen)
        if strategy.clock.train_exp_epochs > 1:
            self.pool.finish_later_epochs()

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.pool.attach_strategy(strategy)

    def after_eval_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        """Replace the output with the routed prediction.

        This costs a second forward pass, but an exception in the strategy cannot leave a stored state in the model.
        """
        if self.pool.replaces_eval_output:
            logits = self.pool.predict_logits(strategy.mb_x, "any")
            unseen_class_count = max(strategy.mb_output.shape[1] - logits.shape[1], 0)
            strategy.mb_output = pad(logits, (0, unseen_class_count), value=np.log(MIN_PROBABILITY))

    def _adapt_to_images(self, strategy: SupervisedTemplate) -> None:
        """Enable augmentation for a convolutional model. Before the first row, also switch to a shared network.

        That needs a final linear layer for the heads, replay, and the built-in drift tests.
        """
        pool, trainer, self.is_model_traced = self.pool, self.replay_trainer, True
        if not isinstance(pool, StrategyPool) or not (trace := trace_image_model(pool.learner.model, strategy.mb_x)):
            return
        trainer.augmenter = trainer.augmenter or ImageAugmenter(trace.class_count, trainer.rng)
        is_shareable = trainer.replay_batch_size != 0 and pool.controller.detector is None
        if is_shareable and trace.output_layer_name is not None and not pool.rows_seen:
            output_layer, memory = (
                OutputLayer(strategy.model, trace.output_layer_name),
                replace(pool.setup, budget=pool.budget),
            )
            self.pool = ImagePool(trainer, output_layer, strategy.mb_x.shape[1], memory)
            self.pool.attach_strategy(strategy)
