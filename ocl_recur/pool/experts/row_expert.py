"""The interface of an expert that the row kernel drives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class OutputKind(IntEnum):
    """What an output means in classification. In regression every output is a prediction of the targets."""

    SCORE = 0
    """A term to add to the logits."""
    PROBABILITY = 1
    """A class distribution. The combiner's regret bound holds against each of these."""


@dataclass(frozen=True)
class RowExpert:
    """A state layout and two row kernels.

    `predict_row(state, context, row, outputs)` writes `outputs[output, k]`, where k indexes `output_kinds` and `output`
    is a class or a target. They start as NaN, which abstains. Otherwise it writes only to its scratch arrays.

    `update_row(state, context, row, label, outputs)` learns the label. `outputs` and the scratch arrays are those of
    `predict_row` for the same row, unless `row.is_delayed`. The row is already the latest one of `context.window`.
    """

    layout: Any
    output_kinds: Mapping[str, OutputKind]
    predict_row: Callable
    update_row: Callable
    supports_regression: bool = True
    survives_recall: bool = False
    """Whether its state stays when the user recalls a concept. Deleting a concept resets every expert."""
    migrate_state: Callable[[Any, Any], None] | None = None
    """Called with the old and the resized state, if keeping each value at its index is not enough."""
