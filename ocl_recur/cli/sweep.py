"""`ocl-recur sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ocl_recur.cli import shared_options as options


def sweep(
    config: Annotated[Path, Argument(metavar="CONFIG", help="A TOML file, or the name of a bundled config.")],
    out: options.OutputDirectory,
    workers: Annotated[int | None, Option(metavar="N", min=1, help="Local processes.  [default: one per core]")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to use instead.")] = None,
    tensorboard: options.TensorBoard = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Run methods x scenarios x seeds x parameters on Dask. A repeated call runs only the missing cells."""
    from ocl_recur.experiments import sweep_command

    results = sweep_command.run_sweep(config, out, workers, scheduler, overwrite, tensorboard)
    print(sweep_command.format_sweep_summary(results))
    if "final_accuracy" in results:
        from ocl_recur.reporting.terminal import print_retention

        print()
        print_retention(sweep_command.read_finished_metrics(out))
    print(f"Results: {out / 'results.parquet'}")
    if failed_count := int(results["error"].notna().sum()):
        raise ValueError(f"{failed_count:,} of {len(results):,} cells failed; see the column `error`")
