"""The test-then-train loop shared by `run`, `live`, sweep cells and `run_with_held_out`."""

import io
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd

from ocl_recur.experiments.callbacks import Callback, log_evaluation, log_trace
from ocl_recur.experiments.folds import Fold
from ocl_recur.experiments.horizon_backtest import HorizonBacktest
from ocl_recur.experiments.journal import TraceJournal
from ocl_recur.experiments.model_inputs import accepts_images, to_model_input
from ocl_recur.experiments.named_factories import describe_named_factories
from ocl_recur.experiments.progress import print_status
from ocl_recur.experiments.results.run_record import Run, sample_rows, trace_table
from ocl_recur.experiments.shuffled_stream import ShuffledStream
from ocl_recur.experiments.time_delay import TimeDelay
from ocl_recur.methods.bounds import Oracle
from ocl_recur.streams.chunks import Chunk, Stream

if TYPE_CHECKING:
    from ocl_recur.estimators.base import BaseEstimator
    from ocl_recur.estimators.trace import Trace

MAX_CHUNK_ROWS = 2048  # rows between checkpoint opportunities; large enough to amortize the call overhead
MIN_CHECKPOINT_INTERVAL_SECONDS = 2.0  # bounds the work lost in a crash, unless the model is slow to save
MAX_CHECKPOINT_TIME_FRACTION = 0.05  # of the wall-clock time of a run


class Evaluator(Protocol):
    """Evaluates the model on other data at each of `evaluation_rows`, and appends the result to `evaluations`."""

    evaluation_rows: np.ndarray
    evaluations: list[dict[str, Any]]

    def evaluate(self, model: Any, row_index: int) -> None: ...

    def summarize_evaluations(self, model: Any) -> dict[str, Any]: ...


@dataclass
class Runner:
    """Feeds a stream to a model, with periodic checkpoints.

    `process_chunks` accepts any iterable, including an infinite one, and retains no rows. `run` processes a finite
    stream and returns its record.
    """

    model: "BaseEstimator"
    info: dict[str, Any]
    """The value of `Run.info`."""
    delay: int | TimeDelay = 0
    evaluator: Evaluator | None = None
    column_roles: dict[str, Any] = field(default_factory=dict)
    """The role of each file column, saved in the checkpoint so that later files are read in the same way."""
    fold: Fold | None = None
    """If set, the model receives only the training labels of this fold. The trace contains all labels."""
    checkpoint_path: Path | None = None
    requires_checkpoint: bool = False
    """Whether a failure to save the model raises. Otherwise the run continues without a checkpoint."""
    get_extra_metadata: Callable[[], dict[str, Any]] = dict
    """Returns additional metadata to save in the checkpoint."""
    journal: TraceJournal | None = None
    callback: Callback | None = None
    image_shape: tuple[int, ...] = ()
    """The shape of one row, if rows are images."""
    backtest: HorizonBacktest | None = None
    processed_row_count: int = 0
    cpu_seconds: float = 0.0

    def resume(self, model: "BaseEstimator", run_metadata: dict[str, Any]) -> None:
        """Restore the model, the stream position and the evaluations from a checkpoint of the same run."""
        self.model = model
        self.processed_row_count = run_metadata["done"]
        self.cpu_seconds = run_metadata["cpu_seconds"]
        if self.evaluator is not None:
            self.evaluator.evaluations = run_metadata.get("evaluations", [])
        if self.backtest is not None:
            self.backtest.results = run_metadata.get("backtests", [])

    def process_chunks(self, chunks: Iterable[Any], process_chunk: Callable[[Any], Any] | None = None) -> Iterator[Any]:
        """Test and then train on each `Chunk`, and yield its trace immediately.

        If `process_chunk` is given, it is applied to each item instead, and items may have any type. A None item
        signals an idle stream, which is an opportunity to save a checkpoint.
        """
        next_checkpoint_time, is_saved = time.monotonic(), True
        for chunk in chunks:
            if chunk is not None:
                yield (process_chunk or self._predict_and_train)(chunk)
                is_saved = False
                if self.evaluator is not None and self.processed_row_count in self.evaluator.evaluation_rows:
                    self.evaluator.evaluate(self.model, self.processed_row_count)
                    if self.callback is not None:
                        log_evaluation(self.callback, self.evaluator.evaluations[-1])
                if self.backtest is not None and self.processed_row_count in self.backtest.origin_rows:
                    self.backtest.evaluate(self.model, self.processed_row_count)
            if not is_saved and (save_start_time := time.monotonic()) >= next_checkpoint_time:
                self._save_checkpoint()
                is_saved = True
                next_checkpoint_time = time.monotonic() + max(
                    MIN_CHECKPOINT_INTERVAL_SECONDS, (time.monotonic() - save_start_time) / MAX_CHECKPOINT_TIME_FRACTION
                )
        self._save_checkpoint()

    def run(self, stream: Stream, on_progress: Callable[[int], None] = lambda _: None) -> Run:
        """Process the remaining rows of `stream`, and return the record of the entire run."""
        self.image_shape = self.image_shape or getattr(stream, "shape", ())
        self.journal = self.journal or TraceJournal(io.BytesIO())
        if self.model._method.shuffles_rows and not isinstance(stream, ShuffledStream):
            shuffled_stream = ShuffledStream(stream, self.model.seed)
            return shuffled_stream.restore_order(self.run(shuffled_stream, on_progress))
        samples = list[pd.DataFrame]()
        for _ in self.process_chunks(self._iter_remaining_chunks(stream, samples)):
            on_progress(self.processed_row_count)
        trace, events = self.journal.read()
        costs = {"cpu_seconds": self.cpu_seconds, "model_bytes": _measure_pickled_bytes(self.model)}
        costs |= {"steps": self.model.steps, "stored_rows": self.model.stored_rows}
        if self.model.module is not None:
            network = self.model._network
            costs |= {"forward_rows": network.forward_row_count, "backward_rows": network.backward_row_count}
        flags = {
            "bound": self.model._method.is_bound,
            "auxiliary_model": getattr(self.model._method, "uses_auxiliary_model", False),
        }
        return Run(
            trace,
            stream.regression,
            events,
            pd.concat(samples),
            self.model.has_concepts,
            delay=self.delay if isinstance(self.delay, int) else 0,
            first_row=self.model.rows_seen - self.processed_row_count,
            held_out=None if self.evaluator is None else self.evaluator.summarize_evaluations(self.model),
            forecasts=None if self.backtest is None else self.backtest.summarize(),
            info=self.info | flags | costs | {"concept_names": getattr(stream, "concepts", [])},
        )

    def _iter_remaining_chunks(self, stream: Stream, feature_samples: list[pd.DataFrame]) -> Iterator[Chunk]:
        """Yield the unprocessed chunks, and append feature samples of all chunks to `feature_samples`.

        Chunk boundaries depend only on the stream, so a resumed run is bit-identical to an uninterrupted one.
        """
        start = 0
        evaluation_rows = np.empty(0, int) if self.evaluator is None else self.evaluator.evaluation_rows
        if self.backtest is not None:
            evaluation_rows = np.union1d(evaluation_rows, self.backtest.origin_rows)
        # Individual pixels do not explain a CNN's predictions, so the report gets no feature sample of them.
        should_sample = len(self.image_shape) < 2 or not accepts_images(self.model)
        for chunk in stream.chunks():
            feature_samples.append(sample_rows(chunk.X if should_sample else chunk.X.iloc[:, :0], start, stream.rows))
            end = start + len(chunk.y)
            boundaries = np.union1d(
                [*range(start, end, MAX_CHUNK_ROWS), end],
                evaluation_rows[(start < evaluation_rows) & (evaluation_rows < end)],
            )
            yield from (
                chunk[first_row - start : end_row - start]
                for first_row, end_row in pairwise(boundaries)
                if first_row >= self.processed_row_count
            )
            start = end

    def _predict_and_train(self, chunk: Chunk) -> "Trace":
        """Run prequential evaluation on `chunk`, append the trace to the journal, and return the trace."""
        end = self.processed_row_count + len(chunk.y)
        delays = None if isinstance(self.delay, int) else self.delay.compute_row_delays(self.processed_row_count, end)
        training_labels = (
            chunk.y
            if self.fold is None
            else np.where(self.fold.compute_training_mask(self.processed_row_count, end), chunk.y, np.array(None))
        )
        # The series name appears in error messages about labels.
        y = pd.Series(training_labels, name=self.column_roles.get("label"), dtype=training_labels.dtype)
        X = to_model_input(self.model, chunk.X, self.image_shape)
        if isinstance(self.model._method, Oracle) and chunk.concept is not None:
            self.model._method.add_true_concepts(chunk.concept)
        # Thread time excludes a Dask worker's other threads, but would miss torch's thread pool.
        clock = time.thread_time if self.model.module is None else time.process_time
        start_time = clock()
        trace = self.model.prequential(X, y, self.delay if delays is None else delays, w=chunk.weight)
        self.cpu_seconds += clock() - start_time
        if self.callback is not None:
            log_trace(self.callback, trace, chunk.y, self.processed_row_count)
        self.processed_row_count = end
        if self.journal is not None:
            extra_columns: dict[str, Any] = {
                "true_concept": chunk.concept,
                "visit": chunk.visit,
                "time": chunk.time,
                "delay": delays,
                "entity": trace.entity,
            }
            if trace.probabilities is not None:  # float32, because they dominate the size of a many-class trace
                extra_columns["probabilities"] = trace.probabilities.astype(np.float32)
            self.journal.append(
                trace_table(chunk.y, trace.y_pred, trace.concept, trace.error, **extra_columns), trace.events
            )
        return trace

    def _save_checkpoint(self) -> None:
        """Save the model with the metadata needed to resume this run or to continue on a later file."""
        if self.checkpoint_path is None:
            return
        run_metadata: dict[str, Any] = {
            "method": self.info["method"],
            "delay": self.delay,
            "columns": self.column_roles,
        }
        run_metadata |= self.get_extra_metadata() | {
            "done": self.processed_row_count,
            "shape": self.image_shape,
            "cpu_seconds": self.cpu_seconds,
            "factories": describe_named_factories(self.model),
            "evaluations": getattr(self.evaluator, "evaluations", []),
            "backtests": getattr(self.backtest, "results", []),
        }
        if isinstance(self.delay, TimeDelay):
            pending_labels = self.delay.get_pending_labels(
                self.model.rows_seen - self.processed_row_count, self.processed_row_count
            )
            run_metadata |= {"delay": self.delay.duration_text, "overdue": pending_labels}
        try:
            self.model.save(
                self.checkpoint_path, extra={"run": run_metadata | {"journal": self.journal and self.journal.commit()}}
            )
        except (TypeError, ValueError) as error:
            if self.requires_checkpoint:
                raise
            self.checkpoint_path.unlink(missing_ok=True)  # a stale one could be mistaken for the final model
            self.checkpoint_path = None
            print_status(
                f"{self.info['method']}: cannot save a checkpoint, so an interrupted run will restart: {error}"
            )


def _measure_pickled_bytes(model: "BaseEstimator") -> int | None:
    """Return the pickled size of `model` in bytes, or None if it cannot be pickled.

    Pickle is used because it also supports River models. The bytes are never loaded.
    """
    try:
        return len(pickle.dumps(model))
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
        return None
