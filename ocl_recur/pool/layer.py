"""The Python side of the row kernel: allocation, growth, resets and saving of the experts' and the combiner's state."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ocl_recur.pool import row_path
from ocl_recur.pool.combiner import stacking
from ocl_recur.pool.experts.registry import ROW_EXPERTS
from ocl_recur.pool.label_table import get_cache_slot_count, has_cache_slots
from ocl_recur.pool.row_path import Block, LayerState
from ocl_recur.pool.row_state.layout import (
    SEQUENCE_AXIS,
    Sizes,
    arrange_arrays,
    get_learned_arrays,
    iterate_arrays,
    reset_state,
    resize_state,
)
from ocl_recur.pool.row_state.view import StateHandle
from ocl_recur.state import Stateful

LAYOUT = LayerState()


class PredictionLayer(Stateful, tag="prediction-layer"):
    """The row experts that `expert_names` selects, and the combiner of their outputs.

    The caller keeps `state.context.pool` current, also after a resize, a reset, a copy or loading.
    """

    def __init__(self, sizes: Sizes, expert_names: Collection[str], seed: int) -> None:
        self.expert_names, self.seed = list(expert_names), seed
        self._set_state(sizes, None)
        self._seed_generators()

    def resize(self, **new_sizes: Any) -> None:
        """Change the named fields of `Sizes`, and keep what was learned."""
        if any(getattr(self.sizes, name) != size for name, size in new_sizes.items()):
            self._set_state(replace(self.sizes, **new_sizes), self.state)

    def set_scaler(self, center: np.ndarray, inverse_scale: np.ndarray) -> None:
        """Set the center and the inverse scale of the reduced features."""
        row_path.update_scaler(self.handle.table, center, inverse_scale)

    def process(self, block: tuple, label_table: np.ndarray, is_first_row_cached: bool = False) -> np.ndarray:
        """Return rows × outputs for the fields of a `Block`, and learn `label_table`. See `process_block`."""
        predictions = block[3].copy()  # a row that is not predicted keeps the mixture's prediction
        arguments: Any = self.sizes.is_classification, label_table, is_first_row_cached, predictions, *block
        if not row_path.process_block(self.handle.table, *arguments):
            self._reserve_capacity(Block(*block).sparse, label_table)
            if not row_path.process_block(self.handle.table, *arguments):
                raise ValueError(f"block must fit {self.sizes}; got the shapes {[array.shape for array in block]}")
        return predictions

    def predict_linear(self, features: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        """Return the linear expert's predictions, as rows × models × outputs."""
        self._reserve_capacity(sparse, None)
        predictions = np.empty((len(features), len(ROW_EXPERTS["linear"].output_kinds), self.sizes.output_count))
        row_path.predict_linear(self.handle.table, self.sizes.is_classification, features, sparse, predictions)
        return predictions

    def reset_recent_state(self, concept_deleted: bool) -> None:
        """Clear the recent rows, the combiner's weights and the experts. See `RowExpert.survives_recall`."""
        state, class_counts = self.state, self.state.stacker.class_counts.copy()
        for name in ("context", "stacker", "averager", "cache"):
            reset_state(getattr(LAYOUT, name), getattr(state, name))
        state.stacker.class_counts[:], state.routing_penalty[:], state.recovery_label_counts[:] = class_counts, 0, 0
        for expert, expert_state in zip(ROW_EXPERTS.values(), state.experts, strict=True):
            if concept_deleted or not expert.survives_recall:
                reset_state(expert.layout, expert_state)
        self._seed_generators()

    def reset_to_mixture(self) -> None:
        """After `reset_recent_state`, make the prediction equal to the mixture's until labels favour the experts."""
        stacking.reset_to_mixture(self.state.stacker)

    def reset_sequence(self, sequence_index: int) -> None:
        """Clear one sequence's history, so that its index can be reused."""
        for _, layout, array in iterate_arrays(LAYOUT, self.state):
            if layout.axes[0] == SEQUENCE_AXIS:
                array[sequence_index] = layout.fill

    def __getstate__(self) -> dict[str, Any]:
        # The row width that predictions have reserved is omitted, so that they do not affect the saved state.
        sizes = replace(self.sizes, sparse_key_count=int(self.state.experts.linear.sparse.keys.any()))
        arrays = get_learned_arrays(LAYOUT, self.state)
        return {"expert_names": self.expert_names, "seed": self.seed, "sizes": asdict(sizes), "arrays": arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.expert_names, self.seed = state["expert_names"], state["seed"]
        self._set_state(Sizes(**state["sizes"]), arrange_arrays(LAYOUT, state["arrays"]), copy=True)

    def _set_state(self, sizes: Sizes, old_state: Any, copy: bool = False) -> None:
        self.sizes, self.state = sizes, resize_state(LAYOUT, sizes, old_state, copy)
        for index, (name, expert) in enumerate(ROW_EXPERTS.items()):
            is_supported = sizes.is_classification or expert.supports_regression
            self.state.is_enabled[index] = is_supported and name in self.expert_names
            if old_state and expert.migrate_state:
                expert.migrate_state(old_state.experts[index], self.state.experts[index])
        self.handle = StateHandle(self.state)

    def _reserve_capacity(self, sparse: np.ndarray, label_table: np.ndarray | None) -> None:
        """Allocate the sparse weights and the cache for delayed labels, which most streams never need."""
        self.resize(sparse_key_count=max(self.sizes.sparse_key_count, sparse.shape[1] // 2))
        if label_table is not None and has_cache_slots(label_table):
            self.resize(cache_slot_count=get_cache_slot_count(self.sizes.output_count))

    def _seed_generators(self) -> None:
        for name, _, array in iterate_arrays(LAYOUT, self.state):
            if name.endswith(".random_state"):
                array[:] = np.random.SeedSequence([self.seed, *name.encode()]).generate_state(1, np.uint64)
