"""A job is one method on one stream: a `run`, or a cell of a sweep."""

import platform
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ocl_recur.experiments.config import FACTORY_KEYS, MethodSpec, StreamSpec
from ocl_recur.experiments.folds import Fold
from ocl_recur.experiments.heldout import HeldOutEvaluator
from ocl_recur.experiments.horizon_backtest import HorizonBacktest
from ocl_recur.experiments.model_factory import add_categorical_features, create_model, get_image_shape
from ocl_recur.experiments.model_inputs import check_stream_compatible
from ocl_recur.experiments.runner import Runner
from ocl_recur.experiments.stream_source import StreamSource, hash_path
from ocl_recur.experiments.time_delay import TimeDelay
from ocl_recur.methods.bounds import Oracle
from ocl_recur.streams import Scenario
from ocl_recur.streams.chunks import Stream
from ocl_recur.streams.files import FileStream

if TYPE_CHECKING:
    from ocl_recur.estimators.base import BaseEstimator

VERSIONED_PACKAGES = ("ocl-recur", "numpy", "numba", "torch", "river")


@dataclass(frozen=True)
class Job:
    """A picklable description of one run."""

    source: StreamSource
    stream_spec: StreamSpec
    method_spec: MethodSpec
    """With absolute paths, so that any process can import the method."""
    seed: int
    params: dict[str, Any] = field(default_factory=dict)
    """The values of the sweep parameters, already applied to `stream_spec` and `method_spec`."""
    fold_number: int | None = None

    def expand_folds(self) -> list["Job"]:
        """Return one job per fold, or `[self]` if there are no folds."""
        if self.stream_spec.folds is None and self.stream_spec.fold_scheme is not None:
            raise ValueError(f"fold_scheme={self.stream_spec.fold_scheme!r} requires folds to be set")
        return [replace(self, fold_number=index + 1) for index in range(self.stream_spec.folds or 0)] or [self]

    @property
    def fold(self) -> Fold | None:
        if not (self.fold_number and self.stream_spec.folds):
            return None
        return Fold(self.fold_number, self.stream_spec.folds, self.stream_spec.fold_scheme or "cross", self.seed)

    def get_directory_name(self, base_name: str) -> str:
        """Return `base_name`, with the fold number appended if the job has one."""
        return base_name if self.fold_number is None else f"{base_name}-fold-{self.fold_number}"

    def create_manifest(self, initial_checkpoint: Path | None = None) -> dict[str, Any]:
        """Return the contents of `run.json`: every input that determines the results."""
        module_path, _, name = self.method_spec.name.rpartition(":")
        factory_hashes = {
            key: _hash_function_source(function_path)
            for key in FACTORY_KEYS
            if (function_path := getattr(self.method_spec, key))
        }
        return {
            "source": self.source.fingerprint,
            **self.stream_spec.model_dump(exclude={"source", "test"}),
            "test": self.source.test_fingerprint,
            "method": self.method_spec.model_dump(exclude_defaults=True, exclude={*FACTORY_KEYS, "device"})
            | {"name": name},
            **factory_hashes,
            "method file": hash_path(Path(module_path)) if module_path.endswith(".py") else module_path,
            "seed": self.seed,
            "fold": self.fold_number,
            "starting model": initial_checkpoint and hash_path(initial_checkpoint),
            "version": version(VERSIONED_PACKAGES[0]),
        }

    def create_run_info(self) -> dict[str, Any]:
        """Return the value of `Run.info`: display names, and the config and versions needed to reproduce the run."""
        config = self.stream_spec.model_dump(exclude_defaults=True)
        method = {"name": self.method_spec.name} | self.method_spec.model_dump(exclude_defaults=True)
        return {
            "method": self.method_spec.display_name,
            "scenario": self.source.name,
            "seed": self.seed,
            **({} if self.fold_number is None else {"fold": self.fold_number}),
            "params": self.params,
            "config": config | {"methods": [method], "seed": self.seed},
            "versions": {"python": platform.python_version()} | {name: version(name) for name in VERSIONED_PACKAGES},
        }

    def create_runner(
        self, stream: Stream, loaded_checkpoint: "tuple[BaseEstimator, dict[str, Any]] | None" = None
    ) -> Runner:
        """Create a runner for `stream`, with a new model or the `(model, run_metadata)` of `loaded_checkpoint`."""
        shape = getattr(stream, "shape", ())
        output_count = len(classes) if (classes := getattr(stream, "classes", None)) else 1
        model_seed = self.seed if self.fold is None else self.fold.model_seed
        model, run_metadata = loaded_checkpoint or (
            create_model(self.method_spec, model_seed, stream.regression, len(shape) > 1, output_count),
            {},
        )
        if isinstance(stream, FileStream):
            is_embedded = stream.is_free_text if model._backbone and model._backbone.is_text_model else lambda _: False
            add_categorical_features(model, [name for name in stream.categorical if not is_embedded(name)])
        delay = run_metadata.get("delay", 0) if self.stream_spec.delay is None else self.stream_spec.delay
        _check_stream_limits(stream, delay)
        if isinstance(model._method, Oracle) and not (
            stream.concept_column if isinstance(stream, FileStream) else getattr(stream, "concepts", None)
        ):
            raise ValueError(f"the method oracle needs true concepts, which {stream.name} lacks; see --concept")
        if model._method.shuffles_rows and isinstance(delay, str):
            raise ValueError(f"a shuffled stream has no time order, so delay must be a number of rows; got {delay}")
        evaluator = None
        if (spec := self.stream_spec).held_out or spec.test or spec.eval_every or spec.held_out_rows:
            evaluator = HeldOutEvaluator(self.source.open_test_sets(stream), spec.held_out_rows, spec.eval_every)
        if isinstance(delay, str):
            if not isinstance(stream, FileStream) or stream.time_column is None:
                raise ValueError(f"delay={delay} requires a data file with a --time column; or pass a number of rows")
            delay = TimeDelay(stream, delay)
            if (pending_labels := run_metadata.get("overdue")) is not None:
                arrival_rows = model.rows_seen + delay.schedule_pending_labels(pending_labels)
                model.reschedule(dict(zip(pending_labels[:, 0].tolist(), arrival_rows.tolist(), strict=True)))
        runner = Runner(
            model,
            self.create_run_info(),
            delay,
            evaluator,
            stream.schema_fields if isinstance(stream, FileStream) else {},
        )
        runner.image_shape = shape or get_image_shape(model, run_metadata)
        if isinstance(stream, Scenario) and stream.spec.source.images:
            runner.get_extra_metadata = lambda: {"pixel_ranges": stream.spec.source.pixel_ranges}
        check_stream_compatible(model, stream, runner.image_shape)
        runner.fold = self.fold
        if (
            stream.regression
            and isinstance(stream, FileStream)
            and not (model._method.shuffles_rows or runner.image_shape)
        ):
            runner.backtest = HorizonBacktest(stream)
        return runner


def _hash_function_source(function_path: str) -> list[str | None] | str:
    """Return `[file hash, function name]` for `FILE.py:FUNCTION`, and any other `function_path` unchanged."""
    module_path, _, name = function_path.rpartition(":")
    return [hash_path(Path(module_path)), name] if module_path.endswith(".py") else function_path


def _check_stream_limits(stream: Stream, delay: int | str) -> None:
    """Raise `ValueError` now for limits that the model would otherwise reach hours into the run."""
    from ocl_recur.estimators.validation import MAX_DELAY_ROWS
    from ocl_recur.preprocessing.label_encoders import MAX_CLASSES

    if isinstance(delay, int) and delay > MAX_DELAY_ROWS:
        raise ValueError(f"delay must be at most {MAX_DELAY_ROWS:,} rows; got {delay:,}")
    if not isinstance(stream, FileStream):
        return
    if not stream.regression and len(stream.label_summary.value_counts) > MAX_CLASSES:
        raise ValueError(
            f"{stream.table.name}: the label {stream.label!r} has over {MAX_CLASSES:,} classes, like an id; "
            "if it is a regression target, pass --task regression"
        )
