"""The interface that receives a run's progress, and its implementation for TensorBoard."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ocl_recur.core.extras import get_install_command
from ocl_recur.events import Event

LOG_INTERVAL_ROWS = 256  # rows over which a logged score is averaged


class Callback(Protocol):
    """Receives the scores and the events of a run while it proceeds."""

    def log_scalars(self, scalars: Mapping[str, float], row_count: int) -> None:
        """Receive scores.

        Parameters
        ----------
        scalars
            Values by name, such as `prequential/accuracy`, `prequential/concept` and `held_out/routed`.
        row_count
            The number of rows processed so far.
        """

    def log_event(self, event: Event) -> None:
        """Receive a concept change.

        Parameters
        ----------
        event
            The event.
        """


class TensorBoardLogger:
    """A `Callback` that writes a TensorBoard log. It needs the extra `tensorboard`. Call `close` at the end.

    Parameters
    ----------
    directory
        The log directory.
    resumed_row_count
        The rows that a resumed run has already processed. TensorBoard hides older entries after that row.
    """

    def __init__(self, directory: str | Path, resumed_row_count: int = 0) -> None:
        require_tensorboard()
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(directory, purge_step=resumed_row_count + 1)

    def log_scalars(self, scalars: Mapping[str, float], row_count: int) -> None:
        for name, value in scalars.items():
            self.writer.add_scalar(name, value, row_count)

    def log_event(self, event: Event) -> None:
        # Indentation makes a Markdown code block, so that the names of features and classes stay text.
        self.writer.add_text("events", "    " + " ".join(str(event).split()), event.row)

    def close(self) -> None:
        self.writer.close()


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise ImportError(f"logging to TensorBoard requires its package: {get_install_command('tensorboard')}")


def open_logger(directory: Path | None, resumed_row_count: int = 0) -> AbstractContextManager[Callback | None]:
    """Return a context with a logger for `directory`, or with None if there is no directory."""
    return nullcontext() if directory is None else closing(TensorBoardLogger(directory, resumed_row_count))


def log_trace(callback: Callback, trace: Any, y: np.ndarray, start_row: int) -> None:
    """Pass the events of `trace`, and its mean scores over each `LOG_INTERVAL_ROWS` rows, to `callback`."""
    is_classification = trace.y_pred.dtype == object
    for start in range(0, len(trace), LOG_INTERVAL_ROWS):
        end = min(start + LOG_INTERVAL_ROWS, len(trace))
        scalars = {"prequential/concept": float(trace.concept[end - 1])}
        if len(scored := start + np.flatnonzero(~np.isnan(trace.error[start:end]))):
            scalars["prequential/error"] = float(trace.error[scored].mean())
            if is_classification:
                scalars["prequential/accuracy"] = float(np.mean(trace.y_pred[scored] == y[scored]))
        callback.log_scalars(scalars, start_row + end)
    for event in trace.events:
        callback.log_event(event)


def log_evaluation(callback: Callback, evaluation: Mapping[str, Any]) -> None:
    """Pass each mode's held-out accuracy, averaged over the concepts, to `callback`."""
    scalars = {f"held_out/{mode}": float(np.mean(row)) for mode, row in evaluation.items() if isinstance(row, list)}
    callback.log_scalars(scalars, evaluation["row"])


def log_final_metrics(callback: Callback, flat_metrics: Mapping[str, Any], row_count: int) -> None:
    """Pass the numbers in `flat_metrics`, a result of `flatten_metrics`, to `callback`."""
    scalars = {f"final/{name}": float(value) for name, value in flat_metrics.items() if isinstance(value, Real)}
    callback.log_scalars(scalars, row_count)
