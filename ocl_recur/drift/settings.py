"""The thresholds of the drift tests."""

from dataclasses import dataclass

from ocl_recur.core.settings import Settings


@dataclass(frozen=True)
class DriftSettings(Settings):
    """The keys of `PoolSettings` that the drift controller reads."""

    devolve: float = 8.0
    """The CUSUM threshold: the advantage over the active concept that reactivates a stored concept."""
    rise: float = 10.0
    """The threshold on an increase of the active concept's loss above its mean."""
    shift: float = 12.0
    """The threshold on a shift of the input mean."""
    broken_class: float = 11.0
    """The threshold on a run of errors in one class that used to be predicted correctly."""
    lead: float = 4.0
    """The threshold on the challenger's advantage over every concept."""
    rise_and_lead: float = 7.0
    """The threshold on the sum of the loss increase and the challenger's advantage."""
    blip: int = 24
    """The minimum duration, in rows, of a change that creates a concept."""
    trial: int = 400
    """The validation period, in rows, after which a new concept must differ from every older one. 0 disables it."""
    slow_visit: int = 3000
    """The visit length, in rows, above which the threshold multiplier grows with the square root of the length."""
    most_patience: float = 5.0
    """The maximum threshold multiplier. The tests must be able to reach the thresholds within their window."""
