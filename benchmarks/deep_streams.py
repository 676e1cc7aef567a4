"""Streams of images whose concepts are sets of classes, domains or labellings."""

from functools import cache
from typing import NamedTuple

import numpy as np

STREAM_KINDS = ("split", "repeating", "domains", "relabelled")
DOMAIN_TRANSFORMS = (
    lambda images: images,
    lambda images: images[:, :, ::-1, ::-1],
    lambda images: 255 - images,
    lambda images: images.mean(axis=1, keepdims=True).round(),
)


class ImageStream(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    concepts: np.ndarray
    test_X: np.ndarray
    test_y: np.ndarray


@cache
def load_images(path: str) -> list[np.ndarray]:
    with np.load(path) as file:
        return [file[name] for name in ("X", "y", "is_test")]


def build_stream(path: str, kind: str, class_count: int, seed: int) -> ImageStream:
    """Return one pass over `class_count` random classes. Each concept is visited once in each of several cycles."""
    (X, y, is_test), rng = load_images(path), np.random.default_rng(seed)
    ranks = rng.permutation(y.max() + 1)[y]
    X, y, is_test = (column[ranks < class_count] for column in (X, ranks, is_test))
    if kind in ("split", "repeating"):
        concept_count, cycle_count = 10 if class_count > 20 else 5, 1 if kind == "split" else 4
        concepts = rng.permutation(class_count)[y] % concept_count
    else:
        concept_count, cycle_count = len(DOMAIN_TRANSFORMS), 5
        concepts = rng.integers(concept_count, size=len(y))
    for concept in range(1, concept_count):
        is_member = concepts == concept
        if kind == "domains":
            X[is_member] = DOMAIN_TRANSFORMS[concept](X[is_member])
        elif kind == "relabelled":  # half of the classes pass their labels round
            new_labels, moved = np.arange(class_count), rng.choice(class_count, class_count // 2, replace=False)
            new_labels[moved[np.arange(len(moved)) - 1]] = moved
            y[is_member] = new_labels[y[is_member]]
    visit_ranks = rng.permuted(np.tile(np.arange(concept_count), (cycle_count, 1)), axis=1)
    cycles = rng.integers(cycle_count, size=len(y))
    order = np.lexsort([rng.random(len(y)), visit_ranks[cycles, concepts], cycles])
    order = order[~is_test[order]]
    return ImageStream(X[order], y[order], concepts[order], X[is_test], y[is_test])
