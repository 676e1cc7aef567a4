"""Detection and removal of the random augmentation of a map-style data set, so that held-out rows have none."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

# An augmentation that applies to one call in ten goes unnoticed by 16 × 4 calls with a probability of 0.1%.
PROBE_ITEM_COUNT, PROBE_REPEAT_COUNT = 16, 4


def load_input(dataset: Any, index: int) -> np.ndarray:
    """Return the input of an item as an array. A Pillow image gets its channels first."""
    x = dataset[index][0]
    return np.atleast_3d(x).transpose(2, 0, 1) if hasattr(x, "getbands") else np.atleast_1d(np.asarray(x))


def remove_augmentation(dataset: Any) -> Any:
    """Return `dataset` if its items are deterministic, or else a shallow copy without its random transforms.

    Those are found among the steps of a torchvision-style `transform`, also inside a `Subset` or a `ConcatDataset`.
    Raise `ValueError` if that leaves the items random, or changes their shape.
    """
    if _has_deterministic_items(dataset):
        return dataset
    plain_dataset = _copy_without_random_transforms(dataset)
    if not _has_deterministic_items(plain_dataset) or any(
        load_input(plain_dataset, index).shape != load_input(dataset, index).shape
        for index in _select_probe_indices(dataset)
    ):
        raise ValueError(
            "the Dataset augments its inputs at random, in a way that cannot be removed from the held-out rows:"
            " pass a Dataset without augmentation as source.test"
        )
    return plain_dataset


def _select_probe_indices(dataset: Any) -> list[int]:
    return np.linspace(0, len(dataset) - 1, PROBE_ITEM_COUNT).astype(int).tolist()


def _is_deterministic(function: Callable[[], Any]) -> bool:
    first_result = np.array(function(), float)
    return all(
        np.array_equal(first_result, np.asarray(function(), float), equal_nan=True)
        for _ in range(PROBE_REPEAT_COUNT - 1)
    )


def _has_deterministic_items(dataset: Any) -> bool:
    return all(_is_deterministic(partial(load_input, dataset, index)) for index in _select_probe_indices(dataset))


def _copy_without_random_transforms(dataset: Any) -> Any:
    plain_dataset = copy.copy(dataset)
    if hasattr(dataset, "dataset"):
        plain_dataset.dataset = _copy_without_random_transforms(dataset.dataset)
    if hasattr(dataset, "datasets"):
        plain_dataset.datasets = [_copy_without_random_transforms(part) for part in dataset.datasets]
    if callable(transform := getattr(dataset, "transform", None)):
        steps, random_steps = _flatten_transform(transform), set[int]()
        plain_dataset.transform = partial(_record_random_steps, steps, random_steps)
        for index in _select_probe_indices(dataset):
            plain_dataset[index]
        plain_dataset.transform = partial(_apply_steps, [step for i, step in enumerate(steps) if i not in random_steps])
    return plain_dataset


def _flatten_transform(transform: Any) -> list[Callable[[Any], Any]]:
    if type(transform).__name__ not in ("Compose", "Sequential"):
        return [transform]
    return [step for part in getattr(transform, "transforms", transform) for step in _flatten_transform(part)]


def _record_random_steps(steps: list[Callable[[Any], Any]], random_steps: set[int], x: Any) -> Any:
    """Apply `steps` to `x`, and add to `random_steps` the index of each step whose result varies."""
    for index, step in enumerate(steps):
        if not _is_deterministic(partial(_apply_steps, [copy.deepcopy, step], x)):
            random_steps.add(index)
        x = step(x)
    return x


def _apply_steps(steps: list[Callable[[Any], Any]], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x
