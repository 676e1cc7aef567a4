"""The label table that the kernels read, and the cache slots of rows whose labels are pending."""

from enum import IntEnum

import numpy as np

from ocl_recur.core.jit import as_kernel_array, entry_kernel
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

CACHE_SLOT_COUNT = 1024  # if more rows are pending, only a sample of them is cached
SMALL_CACHE_SLOT_COUNT = 64
MIN_OUTPUTS_FOR_SMALL_CACHE = 128  # from which each slot takes much memory
MEAN_WEIGHT_DECAY_RATE = 0.002  # of the running mean by which each sample weight is divided
MAX_RELATIVE_WEIGHT = 20.0  # so that one row cannot outweigh a thousand others
EMPTY_WEIGHTS = np.empty(0)


class LabelColumn(IntEnum):
    """Columns of the label table, which has one entry per new row or delayed label."""

    ROW_INDEX = 0
    IS_NEW_ROW = 1  # 0 for a delayed label
    SAMPLE_WEIGHT = 2  # relative to the running mean weight; 0 without a label
    CACHE_SLOT = 3  # where the row's predictions are cached until its label arrives, or -1
    FIRST_LABEL = 4  # the class index, or the first of the regression targets


_FIRST_LABEL = LabelColumn.FIRST_LABEL.value  # NumPy indexes faster with a plain integer
EMPTY_LABEL_TABLE = np.empty((0, _FIRST_LABEL + 1))


class BuilderCounter(IntEnum):
    """Indices into `LabelTableBuilder.counters`."""

    NEXT_ROW_INDEX = 0
    LABEL_DELAY = 1  # decaying maximum, in rows
    MEAN_WEIGHT = 2


class LabelTableBuilder(Stateful, tag="entries"):
    """Build the label tables, and assign cache slots to unlabelled rows.

    A delayed label must score the prediction that was made when its row arrived. So each component that learns from its
    own predictions caches them in the row's slot, and reads them when the label arrives.
    """

    def __init__(self, next_row_index: int) -> None:
        self.counters = np.array([next_row_index, 0.0, 0.0])
        self.slot_row_indices = np.full(CACHE_SLOT_COUNT, -1)
        """The stream index of the row cached in each slot, or -1 for a free slot."""

    @property
    def next_row_index(self) -> int:
        return int(self.counters[BuilderCounter.NEXT_ROW_INDEX])

    def clear_cache_slots(self) -> None:
        self.slot_row_indices[:] = -1

    def build_table(self, observed_rows: Rows, output_count: int) -> np.ndarray:
        """Return the `LabelColumn` table of the stream's next entries, and advance the counters past them."""
        y, weights = observed_rows.y, observed_rows.weight
        is_classification = y.ndim == 1
        label_table = np.empty((len(y), _FIRST_LABEL + (1 if is_classification else y.shape[1])))
        if is_classification:
            label_table[:, _FIRST_LABEL] = y
        else:
            label_table[:, _FIRST_LABEL:] = y
        _fill_label_table(
            self.counters,
            self.slot_row_indices,
            get_cache_slot_count(output_count),
            observed_rows.row,
            EMPTY_WEIGHTS if weights is None else as_kernel_array(weights),
            is_classification,
            label_table,
        )
        return label_table


def get_cache_slot_count(output_count: int) -> int:
    return CACHE_SLOT_COUNT if output_count < MIN_OUTPUTS_FOR_SMALL_CACHE else SMALL_CACHE_SLOT_COUNT


def has_cache_slots(label_table: np.ndarray) -> bool:
    return bool((label_table[:, LabelColumn.CACHE_SLOT] >= 0).any())


@entry_kernel
def _fill_label_table(
    counters: np.ndarray,
    slot_row_indices: np.ndarray,
    slot_count: int,
    row_indices: np.ndarray,
    sample_weights: np.ndarray,
    is_classification: bool,
    label_table: np.ndarray,
) -> None:
    """Complete `label_table`, which has its labels.

    A new unlabelled row takes a free or expired slot, and its delayed label frees it.
    """
    for i in range(len(row_indices)):
        row_index, slot = row_indices[i], row_indices[i] % slot_count
        label = label_table[i, LabelColumn.FIRST_LABEL]
        is_labelled = label >= 0 if is_classification else label == label
        weight = (sample_weights[i] if len(sample_weights) else 1.0) * is_labelled
        if weight:
            mean_weight = counters[BuilderCounter.MEAN_WEIGHT] or weight
            update_rate = max(MEAN_WEIGHT_DECAY_RATE, 1 / (counters[BuilderCounter.NEXT_ROW_INDEX] + 1))
            counters[BuilderCounter.MEAN_WEIGHT] = mean_weight + update_rate * (weight - mean_weight)
            weight = min(weight / counters[BuilderCounter.MEAN_WEIGHT], MAX_RELATIVE_WEIGHT)
        is_new_row = row_index >= counters[BuilderCounter.NEXT_ROW_INDEX]
        if is_new_row:
            counters[BuilderCounter.NEXT_ROW_INDEX] = row_index + 1
            uses_slot = not weight and (
                slot_row_indices[slot] < 0
                or row_index - slot_row_indices[slot] > 2 * counters[BuilderCounter.LABEL_DELAY]
            )
            slot_row_indices[slot] = row_index if uses_slot else slot_row_indices[slot]
        else:
            counters[BuilderCounter.LABEL_DELAY] = max(
                counters[BuilderCounter.NEXT_ROW_INDEX] - row_index, 0.999 * counters[BuilderCounter.LABEL_DELAY]
            )
            uses_slot = slot_row_indices[slot] == row_index
            slot_row_indices[slot] = -1 if uses_slot else slot_row_indices[slot]
        label_table[i, LabelColumn.ROW_INDEX] = row_index
        label_table[i, LabelColumn.IS_NEW_ROW] = is_new_row
        label_table[i, LabelColumn.SAMPLE_WEIGHT] = weight
        label_table[i, LabelColumn.CACHE_SLOT] = slot if uses_slot else -1
