"""The default loss on images: cross-entropy with mixing, label smoothing and logit adjustment."""

import torch
from torch import Tensor

from ocl_recur.networks.torch.augmentation import compute_ramp, mix_images
from ocl_recur.networks.torch.training_batch import TrainingBatch
from ocl_recur.networks.torch.training_module import TrainingModule

PRIOR_UPDATE_RATE = 0.05  # the logit adjustment uses the class frequencies of about the latest 20 batches
PRIOR_FLOOR = 0.01  # times the uniform frequency: bounds the adjustment of a class that is absent from the batches


def update_training_prior(running_prior: Tensor, frequencies: Tensor, mappings: Tensor | None) -> Tensor:
    """Move `running_prior` in place towards a batch's `frequencies` (heads × labels), and return it normalized."""
    shared_frequencies = frequencies[0] if mappings is None else frequencies.flatten() @ mappings.flatten(0, 1)
    running_prior.lerp_(shared_frequencies, PRIOR_UPDATE_RATE)
    return running_prior / running_prior.sum()


def compute_logit_adjustment(prior: Tensor) -> Tensor:
    return (prior + PRIOR_FLOOR / len(prior)).log()


def compute_image_loss(module: TrainingModule, batch: TrainingBatch) -> Tensor:
    """Return the loss of each row under the head of its own labelling.

    Adding the logarithm of the batches' class frequencies to the logits (Menon et al., 2021) makes the network learn
    logits for balanced classes, and so removes its bias towards the recent ones.
    """
    settings, state, class_count = module.settings, module.state, batch.class_count
    head_count = 1 if module.labelling_heads is None else module.labelling_heads.count
    target_indices = batch.labelling_indices * class_count + batch.labels
    is_target = target_indices[:, None] == torch.arange(head_count * class_count, device=target_indices.device)
    inputs, targets = batch.inputs, is_target * batch.weights[:, None]
    if settings.mixing and batch.transform.is_automatic and len(inputs) > batch.new_count:
        probabilities = settings.mixing * compute_ramp(batch.replay_counts)
        inputs, targets = mix_images(inputs, targets, probabilities, batch.new_count)
    targets = targets.unflatten(1, (head_count, class_count))
    logits, features = module.compute_shared_outputs(inputs, needs_features=head_count > 1)

    if batch.is_seen_class is not None:
        # Adam would lower the logit of a class that has not appeared at full speed, and so delay learning it later.
        logits = logits.where(batch.is_seen_class, logits.detach())
    if state.training_prior is None:
        state.training_prior = targets.new_zeros(logits.shape[1])
    mappings = module.labelling_mappings
    prior = update_training_prior(state.training_prior[:class_count], targets.mean(dim=0), mappings)
    targets = targets.lerp(
        targets.sum(dim=2, keepdim=True) * (prior if mappings is None else mappings @ prior), settings.smoothing
    )
    logits = logits[:, :class_count] + settings.logit_adjustment * compute_logit_adjustment(prior)
    return -(targets * module.apply_labelling_heads(logits, features).log_softmax(dim=2)).sum() / len(inputs)
