"""The option `--quantiles` of `predict` and `live`, and the names of its output columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def parse_quantiles(text: str | None) -> list[float]:
    """Return the distinct levels in `text`.

    >>> parse_quantiles("0.1, 0.9"), parse_quantiles(None)
    ([0.1, 0.9], [])
    """
    try:
        levels = [] if text is None else list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        levels = [np.nan]
    if not all(0 < level < 1 for level in levels):
        raise ValueError(f"--quantiles must be numbers between 0 and 1, such as 0.1,0.9; got {text!r}")
    return levels


def check_regressor(model: Any, levels: Sequence[float]) -> None:
    if levels and hasattr(model, "classes"):
        raise ValueError("--quantiles needs a regressor; the model is a classifier")


def format_quantile_name(prediction_name: str, level: float) -> str:
    return f"{prediction_name}_q{level}"
