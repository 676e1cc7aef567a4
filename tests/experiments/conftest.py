import numpy as np
import pandas as pd
import pytest

from ocl_recur.events import Event
from ocl_recur.experiments.results.run_record import Run, sample_rows, trace_table


@pytest.fixture
def create_run():
    """Return a factory of runs with two concepts in six visits of `rows` rows.

    Predictions are wrong for `error_rows` rows after each change, and for 1% of the other rows.
    """

    def create(method="model", seed=0, error_rows=10, rows=200, names=("day", "night"), feature="x", time=None, **info):
        rng = np.random.default_rng(seed)
        row_indices = np.arange(6 * rows)
        concept = row_indices // rows % 2
        x = rng.normal(size=len(row_indices))
        y = (x > 0) != concept
        is_error = (row_indices % rows < error_rows) | (rng.random(len(row_indices)) < 0.01)
        predicted_concepts = np.maximum(row_indices - 5, 0) // rows % 2
        true_concepts = np.array(names, object)[concept]
        trace = trace_table(y, y != is_error, predicted_concepts, is_error * 0.9, true_concept=true_concepts, time=time)
        events = [
            Event("devolve" if i > 1 else "evolve", i * rows + 4, 1 - i % 2, i % 2, i * rows) for i in range(1, 6)
        ]
        sample = sample_rows(pd.DataFrame({feature: x}), 0, len(row_indices))
        return Run(
            trace, events=events, sample=sample, info={"method": method, "scenario": "shifts", "seed": seed} | info
        )

    return create
