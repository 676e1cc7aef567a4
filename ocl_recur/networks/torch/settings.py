"""The hyperparameters for a user's module."""

from dataclasses import dataclass

from ocl_recur.core.settings import Settings


@dataclass(frozen=True)
class ModuleSettings(Settings, tag="module-settings"):
    """Hyperparameters for a user's module. The field names are the keys of `options={"network": ...}`."""

    scale: bool = False
    """Whether inputs are standardized."""
    rate: float = 0.1
    """The default optimizer's learning rate for a randomly initialized layer is `rate / sqrt(fan_in)`."""
    pretrained_rate: float = 0.02
    """Its learning rate for the top pretrained layer, relative to the standard deviation of that layer's weights."""
    decay: float = 0.05
    """Its weight decay, which applies only to randomly initialized layers."""
    averaging: float = 0.35
    """The update rate of the weights' moving average, which is used for prediction. 1 disables averaging."""
    doubt: float = 0.3
    """`LossSpec.label_noise` after the warm-up. It discounts improbable labels, which keeps class boundaries sharp."""
    exact_weights: int = 1_000_000
    """Snapshots of a module with more trainable weights than this are stored as quantized deltas."""

    # The image recipe. 0 or False removes an ingredient.
    muon_rate: float = 0.01
    """Muon's learning rate for the hidden layers of a module that starts from random weights. 0 selects AdamW."""
    pull_rate: float = 0.01
    """After each step of that optimizer, the weights move this fraction of the way to their average."""
    centering: bool = True
    """Whether such a module's pixels are standardized, if they go directly into a convolution."""
    mixing: float = 0.7
    """The probability of CutMix or mixup for a row that has been replayed often."""
    smoothing: float = 0.1
    """The label smoothing."""
    logit_adjustment: float = 1.0
    """The factor on the logarithm of the batches' class frequencies, which is added to the logits in training."""
    flip_averaging: bool = True
    """Whether a prediction is the mean over an image and its mirror image, while a flip keeps every label."""
