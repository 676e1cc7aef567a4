"""Replay for an Avalanche strategy: rows appended to its minibatches, and additional optimizer steps."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import ClassVar, Protocol

import numpy as np
import torch
from avalanche.training import ER_ACE, ER_AML
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from ocl_recur.avalanche.augmenter import ImageAugmenter
from ocl_recur.avalanche.minibatch import count_prepended_rows
from ocl_recur.avalanche.overrides import override_attributes
from ocl_recur.avalanche.penalties import PenaltyFilter
from ocl_recur.concepts.store import ConceptStore
from ocl_recur.networks.torch.randomness import SEED_LIMIT, fork_global_rngs
from ocl_recur.rows import Rows, joined
from ocl_recur.state import Stateful

DEFAULT_REPLAY_ROWS = 32  # per step, unless the minibatch is larger; with 10, a small network lost over a point
EXTRA_STEP_ROWS = 2000  # a concept's extra steps decay linearly to 0 over this many rows
MIN_BATCH_ROWS = 2  # BatchNorm cannot train on a single row
STEP_CALLBACK_NAMES = (
    "before_forward",
    "after_forward",
    "before_backward",
    "after_backward",
    "before_update",
    "after_update",
)
"""The callbacks of an extra step. It is not an iteration, so clocks, schedulers and periodic evaluations ignore it."""


class ReplaySource(Protocol):
    """The stored rows on which the active concept trains."""

    store: ConceptStore
    active_fraction: ClassVar[float]
    """The fraction of an extra step's rows that are drawn from the active concept alone."""

    def __len__(self) -> int: ...

    @property
    def compatible_ids(self) -> list[int]:
        """The ids of the stored concepts whose rows are replayed."""

    @property
    def penalty_ids(self) -> list[int]:
        """The ids of the concepts towards which another plugin's penalty may pull the model."""

    def sample(self, count: int, rng: np.random.Generator) -> Rows: ...

    def sample_active_concept(self, count: int, rng: np.random.Generator) -> Rows: ...


class ReplayTrainer(Stateful, tag="strategy-replay"):
    """Adds `replay_batch_size` rows to each minibatch, and trains a new concept for `extra_steps` per replay batch."""

    caches = ("column_templates", "minibatch_positions", "replay_batch_positions")

    def __init__(self, replay_batch_size: int | None, extra_steps: int, rng: np.random.Generator) -> None:
        self.replay_batch_size, self.extra_steps, self.rng = replay_batch_size, extra_steps, rng
        self.penalty_filter = PenaltyFilter()
        self.augmenter: ImageAugmenter | None = None
        self.pending_steps = 0.0
        """The fractional extra step that is carried over to the next call."""
        self.extended_inputs: Tensor | None = None
        """The minibatch's inputs after `append_replay_rows`, until the update."""
        self.replay_row_count = 0
        """The number of replayed rows at the end of `extended_inputs`."""
        self.column_templates: list[Tensor] = []
        """The first row of each column of the latest minibatch, for the dtypes and the task label of replayed rows."""
        self.minibatch_positions = self.replay_batch_positions = np.arange(0)
        """The stream positions of the rows added to the minibatch, and to the strategy's replay batch."""

    def append_replay_rows(self, strategy: SupervisedTemplate, source: ReplaySource) -> None:
        """Append replayed rows to the minibatch, as `ReplayPlugin` does, unless the strategy has a replay batch.

        They remain until after the update, so that all losses and other plugins see the same minibatch.
        """
        self.column_templates = [column[:1].clone() for column in strategy.mbatch]
        rows = None if has_replay_batch(strategy) else self._sample_replay_rows(strategy, source)
        if rows:
            strategy.mbatch = list(map(torch.cat, zip(strategy.mbatch, self._create_minibatch(rows), strict=True)))
        strategy.mbatch = self._finish_minibatch(strategy.mbatch, rows)

    def extend_replay_batch(self, strategy: SupervisedTemplate, source: ReplaySource) -> None:
        """Append replayed rows to the replay batch of ER-ACE or ER-AML, whose loss differs from that of new rows."""
        rows = self._sample_replay_rows(strategy, source) if has_replay_batch(strategy) else None
        self.replay_batch_positions = rows.row if rows else np.arange(0)
        if rows:
            columns = strategy.mb_buffer_x, strategy.mb_buffer_y, strategy.mb_buffer_tid
            extended_columns = list(map(torch.cat, zip(columns, self._create_minibatch(rows), strict=True)))
            strategy.mb_buffer_x, strategy.mb_buffer_y, strategy.mb_buffer_tid = self._augment(extended_columns)

    def count_prepended_rows(self, strategy: SupervisedTemplate) -> int:
        """Return the number of rows inserted at the start of the minibatch since `append_replay_rows`."""
        assert self.extended_inputs is not None
        return count_prepended_rows(strategy, self.extended_inputs)

    def adapt_augmentation(
        self, strategy: SupervisedTemplate, store: ConceptStore, new_row_indices: np.ndarray
    ) -> None:
        """Pass the errors on new rows and on the active concept's replayed rows to the augmenter, if there is one.

        Rows of other concepts would also be easier because the model has had longer to learn them.
        """
        if self.augmenter is None:
            return
        is_wrong = strategy.mb_output.argmax(dim=1) != strategy.mb_y
        positions, is_replay_wrong = self.minibatch_positions, is_wrong[self.get_replay_slice(strategy)]
        if len(self.replay_batch_positions):
            positions = self.replay_batch_positions
            is_replay_wrong = (strategy.mb_buffer_out.argmax(dim=1) != strategy.mb_buffer_y)[-len(positions) :]
        self.augmenter.adapt_probability(
            is_wrong[new_row_indices + self.count_prepended_rows(strategy)],
            is_replay_wrong[store.get_concept_ids(positions) == store.active_concept.id],
        )

    def balance_gradients(self, strategy: SupervisedTemplate) -> None:
        """Reweight the output gradients so that replayed rows have half of the total weight, which is unchanged."""
        output, row_count = strategy.mb_output, len(strategy.mb_y)
        is_unbalanced = self.replay_row_count and row_count != 2 * self.replay_row_count
        if is_unbalanced and len(output) == row_count and output.requires_grad:
            weights = output.new_full((row_count, 1), row_count / 2 / (row_count - self.replay_row_count))
            weights[self.get_replay_slice(strategy)] = row_count / 2 / self.replay_row_count
            output.register_hook(weights.mul)

    def remove_replay_rows(self, strategy: SupervisedTemplate) -> None:
        """Remove the replayed rows from the minibatch and the output, before Avalanche's metrics read them."""
        if self.replay_row_count:
            is_kept = torch.ones(len(strategy.mb_y), dtype=torch.bool)
            is_kept[self.get_replay_slice(strategy)] = False
            # SCR concatenates two views of the inputs.
            *strategy.mbatch, strategy.mb_output = (
                column[is_kept.repeat(len(column) // len(is_kept))] for column in (*strategy.mbatch, strategy.mb_output)
            )
        self.extended_inputs, self.replay_row_count = None, 0

    def run_extra_steps(
        self,
        strategy: SupervisedTemplate,
        source: ReplaySource,
        new_row_count: int,
        seen_row_count: int,
        callbacks: Sequence[object] = (),
    ) -> None:
        """Take the extra replay steps due for `new_row_count` new rows of a concept that has `seen_row_count` rows.

        They speed up the training of a new concept, whose errors cannot indicate drift until it has been learned.
        `callbacks` precede the other plugins in each step.
        """
        if self._get_replay_batch_size(strategy) and len(source):
            batch_size = max(self._get_replay_batch_size(strategy), strategy.train_mb_size, DEFAULT_REPLAY_ROWS)
            steps_per_batch = self.extra_steps * max(1 - seen_row_count / EXTRA_STEP_ROWS, 0)
            self.pending_steps += steps_per_batch * new_row_count / batch_size
            step_count, self.pending_steps = divmod(self.pending_steps, 1)
            if step_count:
                # The loss for new rows of ER-ACE or ER-AML assumes that they have only the current classes.
                active_count = batch_size if has_replay_batch(strategy) else int(source.active_fraction * batch_size)
                parts = (source.sample_active_concept, active_count), (source.sample, batch_size - active_count)
                batches = (
                    joined([sample(count, self.rng) for sample, count in parts if count])
                    for _ in range(int(step_count))
                )
                self._train_on_batches(strategy, source, batches, callbacks)

    def train_on_missed_rows(self, strategy: SupervisedTemplate, source: ReplaySource, missed_rows: Rows) -> None:
        """Train for one pass, with replay, on the rows between a concept change and its detection."""
        step_count = max(len(missed_rows) // max(strategy.train_mb_size, MIN_BATCH_ROWS), 1)
        batches = (missed_rows[indices] for indices in np.array_split(np.arange(len(missed_rows)), step_count))
        self._train_on_batches(
            strategy,
            source,
            (self._concatenate_replay_rows(strategy, source, batch) for batch in batches),
        )

    def get_replay_slice(self, strategy: SupervisedTemplate) -> slice:
        """Return the replayed rows' slice of the minibatch. Other plugins may have added rows at either end."""
        assert self.extended_inputs is not None
        end = self.count_prepended_rows(strategy) + len(self.extended_inputs)
        return slice(end - self.replay_row_count, end)

    def _get_replay_batch_size(self, strategy: SupervisedTemplate) -> int:
        return (
            max(strategy.train_mb_size, DEFAULT_REPLAY_ROWS)
            if self.replay_batch_size is None
            else self.replay_batch_size
        )

    def _sample_replay_rows(self, strategy: SupervisedTemplate, source: ReplaySource) -> Rows | None:
        count = self._get_replay_batch_size(strategy)
        return source.sample(count, self.rng) if count and len(source) else None

    def _concatenate_replay_rows(self, strategy: SupervisedTemplate, source: ReplaySource, new_rows: Rows) -> Rows:
        replay_rows = None if has_replay_batch(strategy) else self._sample_replay_rows(strategy, source)
        return joined([new_rows, replay_rows]) if replay_rows else new_rows

    def _create_minibatch(self, rows: Rows) -> list[Tensor]:
        input_template, label_template, *other_templates = self.column_templates
        other_columns = (template.expand(len(rows), *template.shape[1:]) for template in other_templates)
        return [
            torch.from_numpy(rows.X).to(input_template),
            torch.from_numpy(rows.y).to(label_template),
            *other_columns,
        ]

    def _finish_minibatch(self, columns: Sequence[Tensor], replay_rows: Rows | None) -> list[Tensor]:
        """Augment a minibatch that ends with `replay_rows`, and record it."""
        columns = self._augment(columns)
        self.minibatch_positions = replay_rows.row if replay_rows else np.arange(0)
        self.extended_inputs, self.replay_row_count = columns[0], len(self.minibatch_positions)
        return columns

    def _augment(self, columns: Sequence[Tensor]) -> list[Tensor]:
        X, y, *other_columns = columns
        return [X if self.augmenter is None else self.augmenter.augment_images(X, y), y, *other_columns]

    def _train_on_batches(
        self,
        strategy: SupervisedTemplate,
        source: ReplaySource,
        batches: Iterable[Rows],
        callbacks: Sequence[object] = (),
    ) -> None:
        """Run the strategy's own training loop on `batches`, so that its loss and the other plugins' apply."""
        self.penalty_filter.suspend_conflicting_penalties(strategy, source.store, source.penalty_ids)
        plugins = [
            SimpleNamespace(before_forward=lambda strategy: self.extend_replay_batch(strategy, source)),
            *callbacks,
        ]
        plugins += [
            SimpleNamespace(**{name: getattr(plugin, name) for name in STEP_CALLBACK_NAMES if hasattr(plugin, name)})
            for plugin in strategy.plugins
            if not isinstance(plugin, EvaluationPlugin) and getattr(plugin, "replay_trainer", None) is not self
        ]
        minibatches = (
            self._finish_minibatch(self._create_minibatch(batch), batch)
            for batch in batches
            if len(batch) >= MIN_BATCH_ROWS
        )
        with (
            fork_global_rngs(int(self.rng.integers(SEED_LIMIT)), strategy.device),
            override_attributes(
                strategy, plugins=plugins, dataloader=minibatches, mbatch=None, mb_output=None, loss=None
            ),
        ):
            strategy.training_epoch()
        self.penalty_filter.resume_penalties()
        self.extended_inputs, self.replay_row_count = None, 0


def has_replay_batch(strategy: SupervisedTemplate) -> bool:
    return isinstance(strategy, ER_ACE | ER_AML) and strategy.replay_loader is not None
