"""The prediction layer of the ordinary pool, with a sequence for each entity."""

import numpy as np

from ocl_recur.concepts.store import ConceptStore
from ocl_recur.core.jit import as_kernel_array
from ocl_recur.methods.base import Setup
from ocl_recur.pool.grouped.filters import NEW_SEQUENCE, EntityField, EntityFilters
from ocl_recur.pool.layer import PredictionLayer
from ocl_recur.pool.predictor import MAX_UNSKETCHED_FEATURES, PoolPredictor
from ocl_recur.pool.router import EMPTY_ROUTING
from ocl_recur.pool.settings import PoolSettings
from ocl_recur.preprocessing.sketch import CountSketch, hash_features
from ocl_recur.rows import Rows

ACTIVE_COLUMN = EntityField.CONCEPT.value  # NumPy indexes faster with a plain integer


class GroupedPredictor(PoolPredictor, tag="grouped-predictor"):
    """Corrects each entity's mixture with the experts. It uses neither the base class's mixture nor its router."""

    def __init__(self, setup: Setup, settings: PoolSettings, store: ConceptStore, filters: EntityFilters) -> None:
        super().__init__(setup, settings, store)
        self.filters, self.sketch = filters, CountSketch()

    def correct_mixture(
        self,
        X: np.ndarray,
        sparse: np.ndarray | None,
        entities: np.ndarray,
        sequences: np.ndarray,
        mixture: np.ndarray,
        mixture_weights: np.ndarray,
        label_table: np.ndarray,
        cached_predictions: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the predictions for `X`, and learn the rows of `label_table`. See `row_path.process_block`."""
        if (layer := self.layer) is None:
            return mixture
        if not self.is_layer_prepared or layer.sizes.sequence_count < len(self.filters.records):
            layer.resize(sequence_count=len(self.filters.records))
            self._prepare_layer(layer, mixture.shape[1])
        pool, active_indices = layer.state.context.pool, self.filters.records[:, ACTIVE_COLUMN][sequences]
        pool.concept_salts[sequences] = pool.concept_ids[active_indices] + 1 if len(self.store.concepts) > 1 else 0
        X = as_kernel_array(hash_features(X))
        sketched_inputs = self.sketch(X) if X.shape[1] > MAX_UNSKETCHED_FEATURES else None
        layer_input = X, sketched_inputs, sparse, mixture, mixture_weights, EMPTY_ROUTING, sequences
        return self._apply_layer(layer, layer_input, entities, label_table, cached_predictions)

    def finish_block(self, block: Rows, labelled_rows: Rows, output_count: int) -> None:
        """Update the scalers, the trees and the history expert."""
        if self.layer is not None and block.X[0].size > MAX_UNSKETCHED_FEATURES:
            self.sketch.update_statistics(as_kernel_array(hash_features(block.X)))
        is_first_block = self.layer is not None and not self.layer.sizes.output_count
        self.update(block, labelled_rows, output_count, False)
        if is_first_block:  # its rows went to the layer's default sequence
            self.reset_sequence(NEW_SEQUENCE)

    def reset_sequence(self, sequence: int) -> None:
        if self.layer is not None and sequence < self.layer.sizes.sequence_count:
            self.layer.reset_sequence(sequence)

    def _refit_trees(self, layer: PredictionLayer) -> None:
        for concept in self.store.concepts:
            self.store.active_concept = concept  # the base class refits only that one
            super()._refit_trees(layer)
