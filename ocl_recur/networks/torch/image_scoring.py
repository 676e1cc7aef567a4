"""The logits of a state's averaged network on images, under each of its labelling heads."""

import torch
from torch import Tensor

from ocl_recur.networks.torch.executor import ModuleExecutor
from ocl_recur.networks.torch.input_transform import InputTransform
from ocl_recur.networks.torch.labelling_heads import LabellingHeads
from ocl_recur.networks.torch.tensors import MASKED_LOGIT


def score_images(
    tensors: dict[str, Tensor], executor: ModuleExecutor, heads: LabellingHeads | None, averages_flips: bool
) -> Tensor:
    """Return rows × heads × outputs for `tensors["inputs"]`, with the tensors that are bound to `executor`."""
    transform, dtype = InputTransform(executor, tensors, None), executor.dtype_reference.dtype
    X = transform.fill_missing(tensors["inputs"])
    views = transform.scale(torch.cat([X, X.flip(3)]) if averages_flips else X)
    logits, features = executor.forward_with_features(views, training=False, needs_features=heads is not None)
    logits = logits.to(dtype).nan_to_num(0, -MASKED_LOGIT, MASKED_LOGIT)
    if heads is None or features is None:
        logits = logits[:, None]
    else:
        features = features.to(dtype).nan_to_num(0, 0, 0)
        logits = heads.apply_heads(logits, features, tensors["mappings"], heads.averaged_deltas)
    return logits.unflatten(0, (-1, len(X))).mean(dim=0)
