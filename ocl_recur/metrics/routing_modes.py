"""Routing modes: how a model selected a stored state to predict the held-out rows."""

from collections.abc import Mapping
from typing import Any

PER_ROW_ROUTING = "each row"
BATCH_ROUTED_MODE = "batch_routed"


def get_scores_by_routing_mode(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the held-out scores in a run's `metrics`, keyed by routing mode.

    In results of release 0.1.0, `routed` selected one state per batch. It is returned as `BATCH_ROUTED_MODE`.
    """
    held_out = metrics.get("held_out") or {}
    renamed_modes = {} if held_out.get("routing") == PER_ROW_ROUTING else {"routed": BATCH_ROUTED_MODE}
    return {renamed_modes.get(mode, mode): scores for mode, scores in held_out.get("ways", {}).items()}
