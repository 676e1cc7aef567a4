"""The classes for which a stored concept copies the active concept's prediction.

For example, a sale changes the label of one product, and an unrelated new product appears during the sale. The concept
from before the sale has never seen the new product. It copies the active prediction for it, and inherits those rows
when it recurs. The sale's label may be new too, but it is given for inputs that the stored concept knows, so it counts
as evidence against that concept and is not inherited.

The two concepts agree on all other products. One may predict those better because it has trained longer, which is no
evidence about the sale. So only the rows of the conflicting classes may separate the two.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from ocl_recur.core.jit import kernel
from ocl_recur.drift.input_density import InputDensityModels
from ocl_recur.state import tag_named_tuple

# Of a concept's rows: with more in unseen or conflicting classes, it is a different concept.
MAX_DIFFERING_FRACTION = 0.25
MIN_UNSEEN_SQUARED_DISTANCE = 4.0  # squared Mahalanobis distance of an unseen class from the nearest known class
SAMPLING_NOISE_FACTOR = 2.0  # multiple of a class mean's sampling variance that is added to the distance thresholds
MAX_SHARED_SQUARED_DISTANCE = 0.5  # between the means of a class that two concepts share


@tag_named_tuple("class-masks")
class ClassMasks(NamedTuple):
    """Two boolean masks of concepts × classes."""

    unseen_mask: np.ndarray
    """The active concept's classes that first appeared while the stored concept was inactive."""
    shared_mask: np.ndarray
    """The classes with the same input mean in both concepts, provided that only a few classes conflict."""


def compute_class_masks(input_models: InputDensityModels) -> ClassMasks | None:
    """Return each concept's unseen and shared classes, or None if there are none."""
    class_frequencies = input_models.group_weights[:, 1:]
    active_index = input_models.active_index
    if class_frequencies.shape[1] <= 2 or class_frequencies.all():
        return None
    unseen_mask = (class_frequencies == 0) & (class_frequencies[active_index] > 0)
    shared_mask = np.zeros(class_frequencies.shape, bool)
    active_statistics = input_models.input_statistics[active_index]
    class_counts = np.maximum(active_statistics.group_counts[1:], 1)
    has_other_classes = ((class_frequencies == 0) != (class_frequencies[active_index] == 0)).any(axis=1)
    for k in np.flatnonzero(
        has_other_classes & (unseen_mask @ class_frequencies[active_index] <= MAX_DIFFERING_FRACTION)
    ):
        active_means = active_statistics.group_sums[1:] / class_counts[:, None] @ input_models.whitening_matrices[k].T
        stored_means = input_models.whitened_means[k]
        known_means = stored_means[input_models.group_weights[k] > 0]
        min_distances = cdist(active_means[unseen_mask[k]], known_means, "sqeuclidean").min(axis=1, initial=np.inf)
        unseen_mask[k, unseen_mask[k].copy()] = (
            min_distances
            > MIN_UNSEEN_SQUARED_DISTANCE
            + SAMPLING_NOISE_FACTOR * input_models.feature_count / class_counts[unseen_mask[k]]
        )
        sampling_noise = (
            SAMPLING_NOISE_FACTOR
            * input_models.feature_count
            * (1 / class_counts + 1 / np.maximum(input_models.input_statistics[k].group_counts[1:], 1))
        )
        has_same_mean = (
            np.square(active_means - stored_means[1:]).sum(axis=1) < MAX_SHARED_SQUARED_DISTANCE + sampling_noise
        )
        shared_mask[k] = has_same_mean & (class_frequencies[k] * class_frequencies[active_index] > 0)
        shared_mask[k] &= (
            min(class_frequencies[k] @ shared_mask[k], class_frequencies[active_index] @ shared_mask[k])
            > 1 - MAX_DIFFERING_FRACTION
        )
    unseen_mask[((class_frequencies == 0) @ class_frequencies[active_index] > MAX_DIFFERING_FRACTION)] = False
    return ClassMasks(unseen_mask, shared_mask) if unseen_mask.any() or shared_mask.any() else None


@kernel
def copy_active_predictions(
    unseen_mask: np.ndarray,
    shared_mask: np.ndarray,
    predictions: np.ndarray,
    log_likelihoods: np.ndarray,
    active_index: int,
) -> None:
    """Overwrite each concept's prediction with the active one's where that is an unseen or a shared class.

    `predictions` is rows × states × classes. For an unseen class, the input log-likelihood is copied too.
    """
    concept_count, class_count = unseen_mask.shape
    for i in range(len(predictions)):
        active_class = predictions[i, active_index].argmax()
        for k in range(concept_count if active_class < class_count else 0):
            stored_class = predictions[i, k].argmax()
            if unseen_mask[k, active_class] or (
                shared_mask[k, active_class] and stored_class < class_count and shared_mask[k, stored_class]
            ):
                for c in range(predictions.shape[2]):
                    predictions[i, k, c] = predictions[i, active_index, c]
            if unseen_mask[k, active_class]:
                log_likelihoods[i, k] = log_likelihoods[i, active_index]
