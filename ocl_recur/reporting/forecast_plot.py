"""Plot of a regression run's last forecast, with its interval."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ocl_recur.reporting.figure_layout import create_subplots
from ocl_recur.reporting.formatting import format_display_text
from ocl_recur.reporting.horizon_table import format_interval_name
from ocl_recur.reporting.style import COLORS, FOREGROUND_COLOR

TARGET_STYLE: dict[str, Any] = {"color": FOREGROUND_COLOR, "linewidth": 0.7}
FORECAST_STYLE: dict[str, Any] = {"color": COLORS[0]}
INTERVAL_STYLE: dict[str, Any] = FORECAST_STYLE | {"alpha": 0.25, "linewidth": 0}
MAX_NAME_LENGTH = 28  # characters that fit beside a panel


def plot_forecasts(forecasts: Mapping[str, Any]) -> Figure:
    """Plot a panel for each series of `metrics["forecasts"]`."""
    legend_entries = [
        ("target", Line2D([], [], **TARGET_STYLE)),
        ("forecast", Line2D([], [], **FORECAST_STYLE)),
        (format_interval_name(forecasts), Patch(**INTERVAL_STYLE)),
    ]
    names = [format_display_text(series["name"] or "", MAX_NAME_LENGTH) for series in forecasts["series"]]
    figure, panels = create_subplots(names, f"{forecasts['unit']} ahead", legend_entries)
    for axes, series in zip(panels, forecasts["series"], strict=True):
        horizons, y, y_pred, lower, upper = (
            np.array(series[key], float) for key in ("horizon", "y", "y_pred", "lower", "upper")
        )
        axes.fill_between(horizons, lower, upper, **INTERVAL_STYLE)
        axes.plot(horizons, y, **TARGET_STYLE)
        axes.plot(horizons, y_pred, **FORECAST_STYLE)
    return figure
