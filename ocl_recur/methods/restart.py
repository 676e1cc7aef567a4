"""The baseline for methods that reuse models: drift detection without reuse."""

from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import create_detector
from ocl_recur.methods.parts.reactive import Reactive
from ocl_recur.rows import Rows


class Restart(Reactive[None], tag="restart"):
    """At every detected drift, discards the model and trains a new one on the rows since the change.

    Parameters
    ----------
    detector
        `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    """

    regresses = True

    def __init__(self, setup: Setup, detector: object = "page-hinkley") -> None:
        super().__init__(setup, create_detector(detector), zone=2)

    def choose(self, zone: Rows) -> None:
        self.open_concept(zone.row[0])
        for concept in self.get_inactive_concepts():
            self.evict(concept)
