"""The pool's hyperparameters. Each is a key of `options=`, of a config's `options` and of a sweep's parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

from ocl_recur.drift.settings import DriftSettings


@dataclass(frozen=True)
class PoolSettings(DriftSettings, tag="pool-settings"):
    """The keys of `options=` for the pool.

    Thresholds are in nats. They are scaled by a multiplier, which `Event.evidence` reports as `patience`.
    """

    # Drift detection.
    signatures: bool = True
    """Whether each concept has a density model of its inputs, which is used as evidence in addition to the labels."""
    snapshot_speaks: bool = True
    """Whether the active concept is scored by an earlier snapshot, which cannot hide a change by adapting to it."""

    # Training. None selects a value by the cost of a training step.
    challenger: bool | None = None
    """Whether a second model, the challenger, trains on the recent rows."""
    young: int = 3000
    """A model that has seen n rows takes 1 + young / n training steps on each new batch."""
    fewest_steps: int | None = None
    """The minimum number of training steps per batch."""
    most_steps: int | None = None
    """The maximum number of training steps per batch."""
    calm_block: int | None = None
    """The maximum labelled rows per block, reached while no drift occurs. Larger blocks save call overhead."""

    # Prediction.
    mixing: bool = True
    """Whether all states are mixed with per-row weights. Otherwise the active state predicts."""
    switch: float = 2e-3
    """The prior probability of a concept switch at each row."""
    temper: float = 0.4
    """The factor on the input log-likelihood in the mixture, below 1 because the Gaussian models are approximate."""
    forecast: bool = True
    """Whether the mixture favours the concept that is forecast to come next."""
    routing: bool = True
    """Whether a row whose inputs clearly belong to another concept gets that concept's prediction."""
    experts: Sequence[str] | None = None
    """The names of the experts to use. None selects all."""
