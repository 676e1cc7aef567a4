"""The experts that the row kernel drives, and the columns of the output matrix, which has a row per class or target."""

from itertools import accumulate

import numpy as np

from ocl_recur.core.simd import round_up
from ocl_recur.pool.experts import forest, linear, neighbours, residuals, run_length, trees, trends
from ocl_recur.pool.experts.row_expert import OutputKind, RowExpert

ROW_EXPERTS: dict[str, RowExpert] = {
    "latest-errors": residuals.EXPERT,
    "neighbours": neighbours.EXPERT,
    "runs": run_length.EXPERT,
    "linear": linear.EXPERT,
    "trees": trees.EXPERT,
    "forest": forest.EXPERT,
    "trends": trends.EXPERT,
}
MIXTURE_COLUMN, FIRST_EXTERNAL_COLUMN = 0, 1
EXTERNAL_COUNT = 6
"""The columns that are computed outside the kernel: the forecasts of `history`, or the router's class probabilities."""
PRIOR_COLUMN = FIRST_EXTERNAL_COLUMN + EXTERNAL_COUNT
"""The running class prior or target mean."""
TEMPERATURE_COLUMN = PRIOR_COLUMN + 1
"""Holds no output. The stackers use its weight for the logarithm of their anchor."""
EXPERT_BOUNDS = tuple(
    accumulate((len(expert.output_kinds) for expert in ROW_EXPERTS.values()), initial=TEMPERATURE_COLUMN + 1)
)
OUTPUT_NAMES = (
    *("mixture", *(f"external {index}" for index in range(EXTERNAL_COUNT)), "prior", "temperature"),
    *(f"{name}: {output}" for name, expert in ROW_EXPERTS.items() for output in expert.output_kinds),
)
COLUMN_COUNT = round_up(len(OUTPUT_NAMES))
IS_PROBABILITY = np.zeros(COLUMN_COUNT, np.float32)
IS_PROBABILITY[[MIXTURE_COLUMN, FIRST_EXTERNAL_COLUMN, PRIOR_COLUMN]] = OutputKind.PROBABILITY
IS_PROBABILITY[EXPERT_BOUNDS[0] : EXPERT_BOUNDS[-1]] = [
    kind for expert in ROW_EXPERTS.values() for kind in expert.output_kinds.values()
]
