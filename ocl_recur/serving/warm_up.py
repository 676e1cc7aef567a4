"""Compilation of the kernels before the service reports that it is ready, by a synthetic stream on a scratch model."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache
from typing import Any

import numpy as np

from ocl_recur import methods
from ocl_recur.drift.recurrence_cusum import is_within_expected_error
from ocl_recur.estimators.classifier import PoolClassifier
from ocl_recur.estimators.regressor import PoolRegressor

VISIT_ROWS = 120  # enough for the pool to detect and explain an abrupt change
PUBLISHED_METHOD_ROWS = 1_100  # some of these methods train only on batches of several hundred rows
FEATURE_COUNT = 3
WIDE_FEATURE_COUNT = 300  # above the widths from which inputs are sketched and hashed
SHORT_STREAM_ROWS = 40  # completes two blocks
LABEL_DELAY_ROWS = 3
GROUP_KEY = "entity"


def warm_up_kernels(model: Any) -> None:
    """Load or compile the kernels that `model` needs for any kind of record. `model` is not changed."""
    is_within_expected_error(0.0, 1.0, 0.0)  # only some decisions call it from Python
    is_builtin = isinstance(model.method, str) and model.method in methods.METHODS
    learner = model.learner if isinstance(model.learner, str) else "er"
    method = model.method if is_builtin else "pool"
    arguments = hasattr(model, "classes"), method, learner, model.module is not None
    _train_scratch_models(*arguments, has_groups=False)
    if model._entity_index.group_columns:
        _train_scratch_models(*arguments, has_groups=True)


@cache
def _train_scratch_models(
    is_classification: bool, method: str, learner: str, has_module: bool, has_groups: bool
) -> None:
    estimator_class = PoolClassifier if is_classification else PoolRegressor
    arguments: dict[str, Any] = {"method": method, "learner": learner, "group_by": GROUP_KEY if has_groups else None}
    if has_module:
        from torch import nn

        arguments |= {"module": lambda: nn.Linear(FEATURE_COUNT, 1 + is_classification), "scale": True}
    row_count = 3 * VISIT_ROWS if method == "pool" else PUBLISHED_METHOD_ROWS
    streams = [_generate_rows(row_count, FEATURE_COUNT, has_mixed_types=not has_module)]
    streams += [] if has_module else [_generate_rows(SHORT_STREAM_ROWS, WIDE_FEATURE_COUNT, has_mixed_types=False)]
    for rows in streams:
        model, labels = estimator_class(**arguments), []
        for row_index, (x, target) in enumerate(rows):
            labels.append(target > 0 if is_classification else target)
            x |= {GROUP_KEY: row_index % 2} if has_groups else {}
            model.predict_one(x)
            _ = model.concept
            weight = 2 if row_index > 2.5 * VISIT_ROWS else None  # rows with and without weights reach other kernels
            model.learn_one(x, None if row_index >= VISIT_ROWS // 4 else labels[-1], row_index, w=weight)
            if row_index >= LABEL_DELAY_ROWS:
                model.label(row_index - LABEL_DELAY_ROWS, labels[row_index - LABEL_DELAY_ROWS])


def _generate_rows(row_count: int, feature_count: int, has_mixed_types: bool) -> Iterator[tuple[dict, float]]:
    """Yield features and a target from two alternating concepts, which differ in their inputs and in their labels."""
    for row_index, values in enumerate(np.random.default_rng(0).normal(size=(row_count, feature_count)).tolist()):
        concept = row_index // VISIT_ROWS % 2
        x: dict[str, Any] = {f"x{column}": value + 8 * concept for column, value in enumerate(values)}
        if has_mixed_types:
            x["time"] = datetime(2000, 1, 1) + timedelta(hours=row_index)
            x |= {"text": f"word {row_index % 7}"} if row_index > VISIT_ROWS // 2 else {}
        yield x, values[0] * (1 - 2 * concept)
