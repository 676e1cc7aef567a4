"""The `sweep` command: run methods × scenarios × seeds × parameters, with one Dask task per cell."""

import json
import math
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from ocl_recur.core.atomic_write import write_bytes_atomically
from ocl_recur.experiments.callbacks import log_final_metrics, open_logger, require_tensorboard
from ocl_recur.experiments.cluster import map_jobs, require_dask
from ocl_recur.experiments.config import (
    BUILTIN_CONFIG_DIRECTORY,
    MAX_SWEEP_CELLS,
    NETWORK_KEYS,
    EvaluationSpec,
    MethodSpec,
    SweepConfig,
    read_config,
    replace_fields,
)
from ocl_recur.experiments.job import Job
from ocl_recur.experiments.progress import print_status, show_progress_bar
from ocl_recur.experiments.results import flatten_metrics, write_results
from ocl_recur.experiments.stream_source import StreamSource
from ocl_recur.reporting.summary_tables import BOUND_SUFFIX
from ocl_recur.storage import results_directory
from ocl_recur.storage.results_directory import (
    CELLS_DIRECTORY_NAME,
    LOG_DIRECTORY_NAME,
    LOG_FILE_PATTERN,
    METRICS_FILENAME,
    SWEEP_MARKER_FILENAME,
    TRACE_FILENAME,
    read_metrics,
)
from ocl_recur.streams.files.table import STDIN_PATH

SWEEP_MANIFEST = {"command": "sweep"}
LEADING_COLUMNS = ["method", "scenario", "seed", "accuracy", "error"]
SUMMARY_METRICS = ("accuracy", "mae", "forgetting", "return_drop", "context_f1")
ESTIMATOR_KEYS = set(MethodSpec.model_fields) - {"name", "title", "options", "learner_options"}


def run_sweep(
    config_path: Path,
    output_directory: Path,
    worker_count: int | None = None,
    scheduler_address: str | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
) -> pd.DataFrame:
    """Run the cells missing from `output_directory`, and return the contents of `results.parquet`.

    The `error` column contains the message of each failed cell.
    """
    if worker_count is not None and scheduler_address is not None:
        raise ValueError("--workers and --scheduler are mutually exclusive: a cluster has its own workers")
    require_dask()
    if tensorboard:
        require_tensorboard()
    builtin_path = BUILTIN_CONFIG_DIRECTORY / f"{config_path.name}.toml"
    if not config_path.is_file() and not config_path.suffix and builtin_path.is_file():
        config_path = builtin_path
    cells = _create_cell_jobs(
        read_config(SweepConfig, config_path), config_path.absolute().parent, output_directory / CELLS_DIRECTORY_NAME
    )
    # Hash the input files now, since they may change while the sweep runs.
    manifests = {cell_directory: job.create_manifest() for cell_directory, job in cells.items()}
    errors: dict[Path, str] = {}
    with results_directory.acquire_directories({output_directory: SWEEP_MANIFEST}, overwrite):
        for cell_directory in _find_finished_cells(output_directory):
            if overwrite:
                results_directory.delete_results(cell_directory)
            else:  # a finished cell that is not part of this sweep would be dropped from results.parquet
                results_directory.check_manifest_matches(cell_directory, manifests.get(cell_directory, SWEEP_MANIFEST))
        pending_cells = {
            cell_directory: job
            for cell_directory, job in cells.items()
            if not (cell_directory / METRICS_FILENAME).exists()
        }
        print_status(f"{len(cells):,} cells, {len(pending_cells):,} to run")
        (output_directory / SWEEP_MARKER_FILENAME).touch()
        try:
            with show_progress_bar("cells", len(pending_cells)) as update_progress:
                for completed_count, (cell_directory, outcome) in enumerate(
                    map_jobs(
                        partial(run_cell, tensorboard=tensorboard), pending_cells, worker_count, scheduler_address
                    ),
                    1,
                ):
                    if isinstance(outcome, str):
                        errors[cell_directory] = outcome
                        print_status(
                            f"{cell_directory.relative_to(output_directory / CELLS_DIRECTORY_NAME)} failed: {outcome}"
                        )
                    else:
                        _write_cell_results(cell_directory, manifests[cell_directory], outcome)
                    update_progress(completed_count)
        finally:
            results = _build_results_frame(cells, errors)
            write_bytes_atomically(
                output_directory / results_directory.SWEEP_RESULTS_FILENAME, results.to_parquet(index=False)
            )
        (output_directory / SWEEP_MARKER_FILENAME).unlink()
    return results


def read_finished_metrics(output_directory: Path) -> list[dict[str, Any]]:
    """Return the metrics of the finished cells of a sweep."""
    return [read_metrics(cell_directory) for cell_directory in _find_finished_cells(output_directory)]


def _find_finished_cells(output_directory: Path) -> list[Path]:
    return sorted(path.parent for path in output_directory.glob(f"{CELLS_DIRECTORY_NAME}/*/*/*/{METRICS_FILENAME}"))


def run_cell(job: Job, tensorboard: bool = False) -> dict[str, bytes]:
    """Run `job` and return the contents of its result files by name, so that workers need no shared file system."""
    stream = job.source.open(job.seed)
    runner = job.create_runner(stream)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        with open_logger(directory / LOG_DIRECTORY_NAME if tensorboard else None) as runner.callback:
            metrics = write_results(runner.run(stream), directory, report=False)
            if runner.callback is not None:
                log_final_metrics(runner.callback, flatten_metrics(metrics), stream.rows)
        # metrics.json is last, because it marks the cell as finished.
        paths = *directory.glob(LOG_FILE_PATTERN), directory / TRACE_FILENAME, directory / METRICS_FILENAME
        return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def _create_cell_jobs(config: SweepConfig, base_directory: Path, cells_directory: Path) -> dict[Path, Job]:
    """Expand `config` to a job for each cell, keyed by the cell's directory."""
    grids = [config.parameters | method.parameters for method in config.methods]
    shared_fields = config.model_dump(include=set(EvaluationSpec.model_fields), exclude_defaults=True)
    stream_specs = [
        replace_fields(stream_spec, shared_fields | stream_spec.model_dump(exclude_defaults=True))
        for stream_spec in config.scenarios
    ]
    cell_count = sum(stream_spec.folds or 1 for stream_spec in stream_specs) * len(config.seeds)
    cell_count *= sum(math.prod(map(len, grid.values())) for grid in grids)
    if cell_count > MAX_SWEEP_CELLS:
        raise ValueError(f"this sweep exceeds the limit of {MAX_SWEEP_CELLS:,} cells")
    specs = [config.merge_into(method).resolve_paths(base_directory) for method in config.methods]
    used_directories = set()
    accepts_images = any(
        spec.accepts_images or not grid.keys().isdisjoint(NETWORK_KEYS) for spec, grid in zip(specs, grids, strict=True)
    )
    cells: dict[Path, Job] = {}
    for stream_spec in stream_specs:
        if stream_spec.source == STDIN_PATH:
            raise ValueError("a sweep cannot read standard input: save it as a file")
        source = StreamSource(stream_spec, base_directory, accepts_images)
        for spec, grid in zip(specs, grids, strict=True):
            for job in _expand_grid(Job(source, stream_spec, spec, 0), grid, config.seeds, base_directory):
                variant = "_".join([spec.display_name, *(f"{key}={value}" for key, value in job.params.items())])
                cell_directory = (
                    cells_directory
                    / results_directory.sanitize_directory_name(source.name)
                    / results_directory.sanitize_directory_name(variant)
                    / f"seed-{job.seed}"
                )
                if cell_directory in used_directories:
                    raise ValueError(
                        f"{variant} on {source.name} with seed {job.seed} is duplicated; "
                        "set a distinct title for each method, and a distinct name for each scenario"
                    )
                used_directories.add(cell_directory)
                cells |= {
                    cell_directory.with_name(fold_job.get_directory_name(cell_directory.name)): fold_job
                    for fold_job in job.expand_folds()
                }
    return cells


def _expand_grid(job: Job, grid: dict[str, list[Any]], seeds: list[int], base_directory: Path) -> Iterator[Job]:
    """Yield a job for each combination of `grid` values and each seed.

    A grid key is `delay`, an estimator argument, or otherwise an option of the method.
    """
    for values in product(*grid.values()):
        params = dict(zip(grid, values, strict=True))
        stream_spec = replace_fields(job.stream_spec, {key: value for key, value in params.items() if key == "delay"})
        settings = {key: value for key, value in params.items() if key in ESTIMATOR_KEYS}
        options = {key: value for key, value in params.items() if key not in (*ESTIMATOR_KEYS, "delay")}
        method_spec = replace_fields(
            job.method_spec, settings | {"options": job.method_spec.options | options}
        ).resolve_paths(base_directory)
        yield from (Job(job.source, stream_spec, method_spec, seed, params) for seed in seeds)


def _write_cell_results(cell_directory: Path, manifest: dict[str, Any], files: dict[str, bytes]) -> None:
    results_directory.write_manifest(cell_directory, manifest)
    for name, content in files.items():
        (cell_directory / name).parent.mkdir(exist_ok=True)
        write_bytes_atomically(cell_directory / name, content)


def _build_results_frame(cells: dict[Path, Job], errors: dict[Path, str]) -> pd.DataFrame:
    """Return a row for each finished or failed cell, with its flattened metrics and a column per parameter."""
    rows, params = [], []
    for cell_directory, job in cells.items():
        if cell_directory in errors or (cell_directory / METRICS_FILENAME).exists():
            metrics: dict[str, Any] = (
                {"run": job.create_run_info()} if cell_directory in errors else read_metrics(cell_directory)
            )
            json_fields = {
                key: json.dumps(metrics["run"][key], default=str) for key in ("params", "config", "versions")
            }
            rows.append(
                dict.fromkeys(LEADING_COLUMNS)
                | flatten_metrics(metrics)
                | json_fields
                | {"error": errors.get(cell_directory)}
            )
            params.append(job.params)
    results = pd.DataFrame(rows or None, columns=None if rows else LEADING_COLUMNS)
    for name, values in pd.DataFrame(params).items():
        has_mixed_types = pd.api.types.infer_dtype(values).startswith("mixed")  # such as delays of 0 and "1d"
        results[f"param_{name}" if name in results else name] = (
            values.map(str, na_action="ignore") if has_mixed_types else values
        )
    return results.astype({"accuracy": float, "error": "string"})


def format_sweep_summary(results: pd.DataFrame) -> str:
    """Format the main metrics of each method on each scenario, averaged over seeds and folds."""
    metric_names = [name for name in SUMMARY_METRICS if name in results and results[name].notna().any()]
    if not metric_names:
        return "No cell has a score."
    if "bound" in results:
        results = results.assign(
            method=results["method"].mask(results["bound"].eq(True), results["method"] + BOUND_SUFFIX)
        )
    group_columns = ["scenario", "method", *(["params"] if (results["params"] != "{}").any() else [])]
    means = results.astype(dict.fromkeys(metric_names, float)).groupby(group_columns, sort=False)[metric_names].mean()
    return means.to_string(float_format="{:.3f}".format, na_rep="-")
