"""Identification of the new rows in a minibatch. Avalanche does not mark replayed or repeated rows."""

import numpy as np
from avalanche.benchmarks.utils.data_loader import MultiDatasetDataLoader, ReplayDataLoader
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from ocl_recur.avalanche.model_state import ModelSnapshot, StrategyModel
from ocl_recur.avalanche.overrides import override_attributes
from ocl_recur.preprocessing.sketch import SKETCH_WIDTH, hash_features

MISSING_FORWARD_HOOK_MESSAGE = (
    "ConceptPoolPlugin needs a strategy that calls `after_forward` before each update; this one never does"
)


def find_new_row_indices(strategy: SupervisedTemplate) -> np.ndarray:
    """Return the indices, in the minibatch just loaded, of the rows that the model has never seen."""
    if strategy.clock.train_exp_epochs:
        return np.arange(0)
    loader, iteration = strategy.dataloader, strategy.clock.train_epoch_iterations
    if not iteration and len(strategy.adapted_dataset) != len(strategy.experience.dataset):
        raise ValueError("this strategy mixes old rows into the experience's data, so new rows are unidentifiable")
    if not isinstance(loader, MultiDatasetDataLoader):
        batch_size, row_count = getattr(loader, "batch_size", None), len(strategy.mb_y)
        return np.arange(
            min(batch_size, len(loader.dataset) - iteration * batch_size, row_count) if batch_size else row_count
        )

    # The minibatch concatenates one batch per dataset: the stream and then the memory, or each task. A small dataset
    # may be oversampled, and its rows are then repeats.
    dataset_count = 1 if isinstance(loader, ReplayDataLoader) else len(loader.datasets)
    indices, start = [np.arange(0)], 0
    for dataset, batch_size in zip(loader.datasets[:dataset_count], loader.batch_sizes, strict=False):
        batch_count = (
            len(dataset) // batch_size if loader.loader_kwargs.get("drop_last") else -(-len(dataset) // batch_size)
        )
        if iteration < batch_count or (batch_count and loader.oversample_small_datasets):
            row_count = min(batch_size, len(dataset) - iteration % batch_count * batch_size)
            indices.append(np.arange(start, start + row_count * (iteration < batch_count)))
            start += row_count
    return np.concatenate(indices)


def predict_rows(strategy: SupervisedTemplate, model: StrategyModel, columns: list[Tensor]) -> np.ndarray:
    """Return the logits for the minibatch `columns`, in evaluation mode.

    The strategy's own output is no prediction: it has dropout, and batch statistics that reveal the other rows.
    """
    if model.class_means is not None:
        return extract_logits(model.forward_with_states([ModelSnapshot({})], columns[0])[0])
    with model.use_eval_mode(), override_attributes(strategy, mbatch=columns, is_training=False):
        return extract_logits(strategy.forward())


def count_prepended_rows(strategy: SupervisedTemplate, X: Tensor) -> int:
    """Return the number of rows inserted before `X` in the minibatch, as DER does with its replayed rows."""
    added_count = len(strategy.mb_y) - len(X)  # SCR extends only the inputs, by a second view
    return added_count if added_count > 0 and strategy.mb_x[added_count:].equal(X) else 0


def extract_class_labels(labels: Tensor, indices: np.ndarray) -> np.ndarray:
    """Return `labels[indices]` as int64, or raise `ValueError` if the labels are not class indices."""
    if labels.ndim != 1 or labels.is_floating_point():
        raise ValueError(f"labels must be one class index per row; got {labels.dtype} of shape {tuple(labels.shape)}")
    classes = labels.cpu().numpy()[indices].astype(np.int64, copy=False)
    if classes.min() < 0:
        raise ValueError(f"labels must be non-negative class indices; got {classes.min()}")
    return classes


def prepare_drift_inputs(X: np.ndarray) -> np.ndarray:
    """Hash `X` to the controller's sketch width. This skips its per-feature scaling, as network inputs are scaled."""
    return hash_features(X, SKETCH_WIDTH)


def extract_logits(output: object) -> np.ndarray:
    """Return the model's `output` as a float32 array of rows × classes."""
    if not isinstance(output, Tensor) or output.ndim != 2:
        raise ValueError("the model must return one tensor of logits, rows × classes")
    return output.detach().float().cpu().numpy()
