"""The `live` command: start, resume and stop the prediction service."""

import signal
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from ocl_recur.experiments.config import MethodSpec
from ocl_recur.experiments.decision_rule import DecisionRule
from ocl_recur.experiments.model_factory import add_categorical_features, create_model, load_model
from ocl_recur.experiments.progress import print_status
from ocl_recur.experiments.quantile_columns import check_regressor
from ocl_recur.experiments.runner import Runner
from ocl_recur.serving.checkpoint_history import archive_checkpoint
from ocl_recur.serving.line_reader import defer_signals
from ocl_recur.serving.record_log import RecordLog
from ocl_recur.serving.records import RecordSchema
from ocl_recur.serving.service import PredictionService
from ocl_recur.serving.standard_streams import StandardStreams
from ocl_recur.serving.warm_up import warm_up_kernels
from ocl_recur.storage import results_directory
from ocl_recur.storage.results_directory import (
    CHECKPOINT_FILENAME,
    HISTORY_DIRECTORY_NAME,
    RECORD_LOG_FILENAME,
    get_finished_checkpoint_path,
)


class ServiceRunner(Runner):
    """Saves the current model of `service`, adds each checkpoint to the history, and logs the records in between."""

    def __init__(self, service: PredictionService, directory: Path, max_older_count: int) -> None:
        super().__init__(service.model, {}, checkpoint_path=directory / CHECKPOINT_FILENAME, requires_checkpoint=True)
        self.service, self.directory, self.max_older_count = service, directory, max_older_count
        self.record_log = RecordLog(directory / RECORD_LOG_FILENAME)
        self.get_extra_metadata = lambda: (
            service.get_checkpoint_metadata() | {"id": self.record_log.renew_checkpoint_id()}
        )
        self.first_history_number = 0

    def recover_state(self, checkpoint_id: str | None) -> None:
        """Learn the records that a killed process logged after its last checkpoint, and save the initial state."""
        self.service.replay_records(self.record_log.recover_records(checkpoint_id))
        self._save_checkpoint()

    def process_line(self, line: bytes) -> None:
        self.service.process_line(line, self.record_log.append_record)

    def _save_checkpoint(self) -> None:
        self.model = self.service.model  # task inference may have replaced it
        super()._save_checkpoint()
        self.record_log.clear()
        number = archive_checkpoint(
            self.directory, self.max_older_count, self.model.rows_seen, self.first_history_number
        )
        self.first_history_number = self.first_history_number or number


def serve_stdin(
    output_directory: Path,
    requested_schema: RecordSchema,
    rule: DecisionRule,
    max_older_checkpoints: int,
    initial_checkpoint: Path | None = None,
    spec: MethodSpec | None = None,
    task: str | None = None,
    seed: int = 0,
    categorical: Sequence[str] = (),
    overwrite: bool = False,
    quantiles: Sequence[float] = (),
    max_pending: int | None = None,
) -> None:
    """Write a prediction to standard output for each record on standard input, until EOF or a signal.

    The model is saved in `output_directory`, and resumed from there if a checkpoint exists. Otherwise it is loaded from
    `initial_checkpoint`, or created from `spec`.
    """
    checkpoint_path = output_directory / CHECKPOINT_FILENAME
    if initial_checkpoint is not None:
        initial_path = results_directory.get_checkpoint_path(initial_checkpoint).resolve()
        is_latest = initial_path == checkpoint_path.resolve()
        if overwrite and (is_latest or initial_path.parent == (output_directory / HISTORY_DIRECTORY_NAME).resolve()):
            raise ValueError(f"--overwrite would delete {initial_checkpoint}, the checkpoint passed as --from")
        initial_checkpoint = None if is_latest else initial_checkpoint
    stored_manifest = {} if overwrite else results_directory.read_manifest(output_directory) or {}
    initial_checkpoint_name = (
        stored_manifest.get("starting model")
        if initial_checkpoint is None
        else str(results_directory.get_checkpoint_path(initial_checkpoint).resolve())
    )
    manifest = {
        "command": "live",
        "label": requested_schema.label_key,
        "id": requested_schema.id_key,
        "seed": seed,
        "starting model": initial_checkpoint_name,
    }

    task = task or ("regression" if quantiles else None)
    is_method_explicit = spec is not None and "name" in spec.model_fields_set
    spec = (spec or MethodSpec()).resolve_paths(Path.cwd())

    def load_or_create_model(path: Path | None) -> tuple[Any, dict[str, Any]]:
        if path is not None:
            model, run_metadata = load_model(get_finished_checkpoint_path(path), spec, is_method_explicit)
        else:
            model = create_model(spec, seed, task == "regression")
            run_metadata = {}
            if task is None and requested_schema.label_key and model._method.regresses and model.module is None:
                run_metadata["opening"] = {"labels": []}
        rule.check_classifier(model)
        check_regressor(model, () if "opening" in run_metadata and task == "regression" else quantiles)
        if task and "opening" not in run_metadata and (task == "regression") == hasattr(model, "classes"):
            raise ValueError(f"the model in {path} does not support --task {task}")
        add_categorical_features(model, categorical)
        model.max_pending = max_pending or model.max_pending
        return model, run_metadata

    # Validate a new model or the initial checkpoint before modifying the output directory.
    initial_model = load_or_create_model(initial_checkpoint) if overwrite or not checkpoint_path.exists() else None
    with results_directory.acquire_directories({output_directory: manifest}, overwrite):
        model, run_metadata = (
            load_or_create_model(output_directory)
            if checkpoint_path.exists() or initial_model is None
            else initial_model
        )
        schema, columns = _merge_saved_columns(requested_schema, run_metadata.get("columns", {}), model.feature_names)
        streams = StandardStreams()
        service = PredictionService(model, run_metadata, schema, streams.write_response, rule, task, quantiles)
        # A signal during the compilation ends the process at once, since there is nothing to save yet.
        warm_up_kernels(service.model)
        if service.task_inference is not None:
            warm_up_kernels(service.task_inference.regressor)
        runner = ServiceRunner(service, output_directory, max_older_checkpoints)
        runner.info, runner.column_roles = {"method": run_metadata.get("method", spec.display_name)}, columns
        runner.recover_state(run_metadata.get("id"))
        _run_service(service, runner, streams)


def _run_service(service: PredictionService, runner: ServiceRunner, streams: StandardStreams) -> None:
    """Process standard input until it ends or the service is stopped, and save the model."""
    with defer_signals(streams.received_signals), redirect_stderr(streams.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_status(f"Warning: {message}")
        try:
            print_status(f"Ready, after {service.model.rows_seen:,} rows. Pending labels: {service.model.pending:,}.")
            for _ in runner.process_chunks(streams.iter_input_lines(), runner.process_line):
                pass
            service.report_metrics()
            expired_text = f" (and {service.model.expired:,} expired)" * bool(service.model.expired)
            print_status(
                f"Saved in {runner.directory}, after {service.model.rows_seen:,} rows."
                f" Pending labels: {service.model.pending:,}{expired_text}. Of {service.line_count:,} lines,"
                f" {service.label_count:,} had a label and {service.error_count:,} were invalid."
            )
        finally:
            for _ in streams.drain_output():
                pass
    if signal.SIGINT in streams.received_signals:
        raise KeyboardInterrupt
    if streams.stdout.is_broken:
        raise OSError("standard output was closed")
    if streams.read_error is not None:
        raise streams.read_error


def _merge_saved_columns(
    requested_schema: RecordSchema, saved_columns: dict[str, Any], feature_names: list[Any]
) -> tuple[RecordSchema, dict[str, Any]]:
    """Merge `requested_schema` with the column roles in the checkpoint, so that excluded columns stay excluded.

    Return the merged record schema, and the column roles to save, from which `create_saved_schema` reads.
    """
    non_feature_columns = [
        saved_columns.get(role) for role in ("label", "concept", "time") if saved_columns.get(role) not in feature_names
    ]
    weight_key = requested_schema.weight_key or saved_columns.get("weight")
    dropped_keys: set[Any] = {
        *requested_schema.dropped_keys,
        *saved_columns.get("drop", ()),
        *non_feature_columns,
        requested_schema.id_key,
    } - {None, requested_schema.label_key, weight_key}
    schema = RecordSchema(
        requested_schema.label_key,
        requested_schema.id_key,
        weight_key,
        tuple(sorted(dropped_keys - {requested_schema.id_key})),
    )
    return schema, saved_columns | {
        "label": requested_schema.label_key or saved_columns.get("label"),
        "weight": weight_key,
        "drop": sorted(dropped_keys - {None if requested_schema.label_key else saved_columns.get("label")}),
        "latest": [],
    }
