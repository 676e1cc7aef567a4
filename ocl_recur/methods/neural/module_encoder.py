"""A user's module as an encoder that several concepts share, each with its own last layer."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from ocl_recur.concepts.buffers import ReplayMemory
from ocl_recur.learners.base import NetworkLearner
from ocl_recur.methods.neural.layers import Dense, Layer, to_tensor
from ocl_recur.methods.neural.shared_layer_pool import SequentialLearner
from ocl_recur.networks.torch.module_state import ModuleState
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful


@dataclass(eq=False)
class EncoderState(Stateful, tag="encoder-state"):
    """One concept's state. Without a `head`, the whole module is its own."""

    encoder: ModuleState
    head: Dense | None = None
    """Replaces the module's last layer once `encoder` is shared, and therefore frozen."""


class ModuleEncoderLearner(SequentialLearner, tag="module-encoder-learner"):
    """Trains a concept's own module with `module_learner`, and the head on a shared one like any other layer."""

    has_low_step_cost = False

    def __init__(self, module_learner: NetworkLearner) -> None:
        super().__init__()
        self.module_learner = module_learner

    @property
    def network(self) -> Any:
        return self.module_learner.network

    def get_replay_batch_size(self) -> int:
        return self.module_learner.get_replay_batch_size()

    def resize(self, feature_count: int, output_count: int) -> None:
        super().resize(feature_count, output_count)
        self.module_learner.resize(feature_count, output_count)

    def create_state(self, rng: np.random.Generator) -> EncoderState:
        return EncoderState(self.module_learner.create_state(rng))

    def get_encoder(self, state: EncoderState) -> ModuleState:
        return state.encoder

    def share_encoder(self, state: EncoderState, rng: np.random.Generator) -> EncoderState | None:
        """Freeze the module of `state`, and return a state that has it and a new head. None if it has no head."""
        if (head_indices := self._find_head_indices()) is None:
            message = "sdr cannot share the module's encoder: its last layer must be a trainable nn.Linear with a bias"
            warnings.warn(message, stacklevel=1)
            return None
        weight, bias = (self.network.get_averaged_tensors(state.encoder)[i].numpy(force=True) for i in head_indices)
        if state.head is None:
            state.head = Dense(weight.shape[1], len(weight), None)
            state.head.weights.values[:] = np.vstack([bias, weight.T])
            state.head.weights.values[0, : self.output_count] += self.network.get_log_prior(state.encoder)
            state.encoder.optimizer = state.encoder.optimizer_state = state.encoder.graphs = None
        return EncoderState(state.encoder, Dense(weight.shape[1], len(weight), None))

    def predict(self, states: Sequence[EncoderState], X: np.ndarray) -> np.ndarray:
        return self.module_learner.predict([self._attach_head(state) for state in states], X)

    def export_module(self, state: EncoderState, is_assigned: np.ndarray | None) -> nn.Module:
        return self.module_learner.export_module(self._attach_head(state), is_assigned)

    def compute_embeddings(self, state: EncoderState, X: np.ndarray) -> np.ndarray:
        return self.network.compute_embeddings(state.encoder, X)

    def set_schedule_position(self, state: EncoderState, row_count: int) -> None:
        super().set_schedule_position(state, row_count)
        if state.head is None:
            self.module_learner.set_schedule_position(state.encoder, row_count)

    def learn(
        self,
        state: EncoderState,
        new_rows: Rows,
        replay_buffer: ReplayMemory | None,
        rng: np.random.Generator,
        step_count: int = 2,
    ) -> None:
        if state.head is None:
            self.module_learner.learn(state.encoder, new_rows, replay_buffer, rng, step_count)
        else:
            super().learn(state, new_rows, replay_buffer, rng, step_count)

    def prepare_training(self, state: EncoderState, X: np.ndarray) -> tuple[list[Layer], np.ndarray]:
        assert state.head is not None
        return [state.head], self.compute_embeddings(state, X)

    def _find_head_indices(self) -> list[int] | None:
        """Return the indices of the last layer's weight and bias among the module's trainable tensors."""
        executor = self.network.executor
        layer, indices = executor.layer_trace.output_layer, {id(p): i for i, p in enumerate(executor.parameters)}
        if not isinstance(layer, nn.Linear) or layer.out_features != executor.output_count:
            return None
        tensor_ids = id(layer.weight), id(layer.bias)
        return [indices[tensor_id] for tensor_id in tensor_ids] if indices.keys() >= set(tensor_ids) else None

    def _attach_head(self, state: EncoderState) -> ModuleState:
        """Return a state for prediction only, which shares the encoder's tensors and has the head as its last layer."""
        if state.head is None:
            return state.encoder
        weights, values = self.network.get_averaged_tensors(state.encoder), state.head.weights.values
        for index, array in zip(self._find_head_indices() or (), (values[1:].T, values[0]), strict=True):
            weights[index] = to_tensor(array).to(weights[index])
        return replace(state.encoder, averaged_weights=weights[: len(state.encoder.weights)], training_prior=None)
