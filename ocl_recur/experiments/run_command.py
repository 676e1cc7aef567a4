"""The `run` command: evaluate one or more methods on one stream, with periodic checkpoints."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ocl_recur.experiments.callbacks import log_final_metrics, open_logger, require_tensorboard
from ocl_recur.experiments.config import FACTORY_KEYS, MethodSpec, RunConfig, StreamSpec, replace_fields
from ocl_recur.experiments.job import Job
from ocl_recur.experiments.journal import TraceJournal
from ocl_recur.experiments.model_factory import create_saved_schema, get_image_shape, get_pixel_ranges, load_model
from ocl_recur.experiments.progress import print_status, show_progress_bar
from ocl_recur.experiments.results import flatten_metrics, write_results
from ocl_recur.experiments.runner import Runner
from ocl_recur.experiments.stream_source import StreamSource
from ocl_recur.storage import results_directory
from ocl_recur.storage.results_directory import (
    CHECKPOINT_FILENAME,
    get_finished_checkpoint_path,
    read_metrics,
    sanitize_directory_name,
)
from ocl_recur.streams.chunks import Stream
from ocl_recur.streams.files import FileStream

MAX_RUNS = 200  # per command: each run holds a lock file, and some systems allow only 256 open files


def run_experiment(
    config: RunConfig,
    base_directory: Path,
    output_directory: Path,
    initial_checkpoint: Path | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
) -> list[dict[str, Any]]:
    """Run every method, seed and fold of `config`, write the results, and return the metrics of each run.

    A single run writes to `output_directory`, and several runs each write to a subdirectory. Paths in `config` are
    relative to `base_directory`. `initial_checkpoint` is a saved model to continue training.
    """
    if tensorboard:
        require_tensorboard()
    specs = [config.merge_into(spec).resolve_paths(base_directory) for spec in config.methods or [MethodSpec()]]
    names = [spec.display_name for spec in specs]
    if duplicate_name := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two methods are named {duplicate_name!r}; set a distinct title for each")
    source = StreamSource(config, base_directory, model_accepts_images=any(spec.accepts_images for spec in specs))
    stream_spec = StreamSpec(**config.model_dump(include=set(StreamSpec.model_fields)))
    if (run_count := len(specs) * config.seeds * (config.folds or 1)) > MAX_RUNS:
        raise ValueError(f"methods × seeds × folds must be at most {MAX_RUNS}; got {run_count:,}. Use a sweep instead")
    seeds = range(config.seed, config.seed + config.seeds)
    jobs = [job for seed in seeds for spec in specs for job in Job(source, stream_spec, spec, seed).expand_folds()]
    run_directories = [output_directory]
    if len(jobs) > 1:
        run_directories = [
            output_directory
            / job.get_directory_name(
                sanitize_directory_name(job.method_spec.display_name) + f"-seed-{job.seed}" * (len(seeds) > 1)
            )
            for job in jobs
        ]
    initial_checkpoint = initial_checkpoint and get_finished_checkpoint_path(initial_checkpoint)
    _check_inputs_not_overwritten(
        [*source.input_paths, *filter(None, [source.test_path, initial_checkpoint])],
        [output_directory, *run_directories],
    )

    # Validate all inputs before modifying the output directory.
    loaded_checkpoint = None
    if initial_checkpoint is None:
        stream = source.open(config.seed)
    else:
        jobs[0], stream, loaded_checkpoint = _load_initial_checkpoint(
            jobs, initial_checkpoint, is_method_explicit=config.methods is not None
        )
    # A file's rows do not depend on the seed, and standard input can be read only once.
    streams = {
        seed: stream if seed == config.seed or isinstance(stream, FileStream) else source.open(seed) for seed in seeds
    }
    runners = [job.create_runner(streams[job.seed], loaded_checkpoint) for job in jobs]
    manifests = {
        directory: job.create_manifest(initial_checkpoint) for directory, job in zip(run_directories, jobs, strict=True)
    }
    shared_fields = {"source": source.fingerprint, "seed": config.seed, "folds": config.folds}
    manifests.setdefault(output_directory, {"command": "run, side by side", **shared_fields})
    with results_directory.acquire_directories(manifests, overwrite):
        print_status(*_describe_stream(stream, source.name))
        try:
            # Pop each runner, so that its model is freed when it finishes.
            results = [
                _run_to_completion(runners.pop(0), job, streams[job.seed], directory, len(seeds) > 1, tensorboard)
                for job, directory in zip(jobs, run_directories, strict=True)
            ]
        except KeyboardInterrupt:
            print_status(f"Interrupted. The same command{', without --overwrite,' * overwrite} resumes.")
            raise
        if len(run_directories) > 1:
            from ocl_recur.reporting.html_report import write_report

            write_report(run_directories, output_directory)
    return results


def _check_inputs_not_overwritten(input_paths: Sequence[Path], output_directories: Sequence[Path]) -> None:
    outputs = {
        (directory / name).resolve() for directory in output_directories for name in results_directory.OUTPUT_FILENAMES
    }
    for path in input_paths:
        if path.resolve() in outputs:
            raise ValueError(f"this run would overwrite its own input {path}; choose another --out")


def _load_initial_checkpoint(
    jobs: Sequence[Job], initial_checkpoint: Path, is_method_explicit: bool
) -> tuple[Job, Stream, tuple[Any, dict[str, Any]]]:
    """Return the job with the saved method, the stream read with the saved schema, and `(model, run_metadata)`."""
    job = jobs[0]
    learner = job.method_spec.learner
    replaces_learner = learner is not None and (":" not in learner or learner.startswith("river."))
    if (
        len(jobs) > 1
        or replaces_learner
        or job.method_spec.model_dump(
            exclude_defaults=True,
            exclude={"name", "title", "device", "group_by", "learning_rate", "optimizer_options", *FACTORY_KEYS},
        )
    ):
        raise ValueError("--from cannot be combined with several methods, method settings, seeds or folds")
    model, run_metadata = load_model(initial_checkpoint, job.method_spec, is_method_explicit)
    job.source.set_image_shape(get_image_shape(model, run_metadata), get_pixel_ranges(run_metadata))
    saved_schema = create_saved_schema(model, run_metadata)
    stream = job.source.open(job.seed, saved_schema)
    if stream.regression != saved_schema.is_regression:
        raise ValueError(
            f"the model in {initial_checkpoint} is {'' if saved_schema.is_regression else 'not '}for regression,"
            " unlike this stream"
        )
    name = model.method if isinstance(model.method, str) else model.method.__name__
    method_spec = (
        job.method_spec
        if is_method_explicit
        else replace_fields(job.method_spec, {"name": name, "title": run_metadata.get("method")})
    )
    return replace(job, method_spec=method_spec), stream, (model, run_metadata)


def _describe_stream(stream: Stream, name: str) -> list[str]:
    """Return status lines with the size of the stream and, for a file, the parsing assumptions."""
    summary = f"{name}: {stream.rows:,} rows"
    if not isinstance(stream, FileStream):
        shape = getattr(stream, "shape", ())
        concept_count = len(getattr(stream, "concepts", ()))
        return [summary + f", {concept_count:,} concepts, images of {' × '.join(map(str, shape))}" * (len(shape) > 1)]
    task = "regression" if stream.regression else f"{len(stream.label_summary.value_counts):,} classes"
    label = "no label" if stream.label is None else f"label {stream.label!r} ({task})"
    return [f"{summary}, {len(stream.features):,} features, {label}", *stream.assumed]


def _run_to_completion(
    runner: Runner, job: Job, stream: Stream, output_directory: Path, show_seed: bool, tensorboard: bool
) -> dict[str, Any]:
    """Start or resume the run in `output_directory`, and return its metrics. A finished run is only read back."""
    name = runner.info["method"]
    journal_path = output_directory / results_directory.JOURNAL_FILENAME
    committed_bytes = 0
    name += f", seed {job.seed}" if show_seed else ""
    name += "" if runner.fold is None else f", fold {runner.fold.number}"
    if not results_directory.find_unfinished_command(output_directory):
        print_status(f"{name}: {output_directory} already contains this run; --overwrite runs it again")
        return read_metrics(output_directory)
    if (output_directory / CHECKPOINT_FILENAME).exists() and journal_path.exists():
        model, run_metadata = load_model(output_directory, job.method_spec)
        if run_metadata.get("journal", float("inf")) <= journal_path.stat().st_size:
            committed_bytes = run_metadata["journal"]
            runner.resume(model, run_metadata)
            print_status(f"{name}: resuming after row {runner.processed_row_count:,}")
    if not committed_bytes:
        (output_directory / CHECKPOINT_FILENAME).unlink(missing_ok=True)
    log_directory = output_directory / results_directory.LOG_DIRECTORY_NAME if tensorboard else None
    with (
        journal_path.open("a+b") as file,
        show_progress_bar(name, stream.rows, runner.processed_row_count) as update_progress,
        open_logger(log_directory, runner.processed_row_count) as runner.callback,
    ):
        runner.journal = TraceJournal(file, committed_bytes)
        runner.checkpoint_path = output_directory / CHECKPOINT_FILENAME
        metrics = write_results(runner.run(stream, update_progress), output_directory)
        if runner.callback is not None:
            log_final_metrics(runner.callback, flatten_metrics(metrics), stream.rows)
    journal_path.unlink()
    return metrics
