"""`ocl-recur run`."""

from typing import Annotated, Literal

from typer import Context, Option

from ocl_recur.cli import shared_options as options


def run(
    context: Context,
    source: options.Source,
    out: options.OutputDirectory,
    label: options.LabelColumn = None,
    no_label: Annotated[bool, Option("--no-label", help="Find concepts from the inputs alone.")] = False,
    concept: options.ConceptColumn = None,
    time: options.TimeColumn = None,
    group_by: options.GroupColumns = None,
    weight: options.WeightColumn = None,
    delay: Annotated[str | None, Option(metavar="N|1d", help="The label delay, in rows or as a duration.")] = None,
    method: Annotated[list[str] | None, Option(metavar="NAME", help="Repeat it to compare.  [default: pool]")] = None,
    learner: options.Learner = None,
    module: options.Module = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    scale: Annotated[bool | None, Option(help="Scale the module's inputs.  [default: for a table]")] = None,
    budget: Annotated[int | None, Option(metavar="N", help="Total capacity of a method's replay buffers.")] = None,
    memory: Annotated[int | None, Option(metavar="N", help="Capacity of each replay buffer.  [default: 2000]")] = None,
    buffer: Annotated[str | None, Option(metavar="NAME", help="reservoir, balanced or recent.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Labelled rows in a training block.")] = None,
    replay_batch_size: Annotated[int | None, Option(metavar="N", help="Replayed rows in a step.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Optimizer steps for each block.")] = None,
    augmentation: options.Augmentation = None,
    optimizer: options.Optimizer = None,
    learning_rate: Annotated[float | None, Option(metavar="R", help="The learning rate of --optimizer.")] = None,
    seed: options.Seed = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Repeat each method on N consecutive seeds.")] = None,
    start: options.InitialCheckpoint = None,
    held_out: Annotated[bool, Option("--held-out", help="Also test on held-out rows of a scenario.")] = False,
    test: Annotated[str | None, Option(metavar="PATH", help="Your own test set: a file or an image directory.")] = None,
    held_out_rows: Annotated[
        int | None, Option(metavar="N", help="Test rows per concept.  [default: 500, or all]")
    ] = None,
    eval_every: Annotated[int | None, Option(metavar="N", help="Rows between tests.  [default: 1/20 of all]")] = None,
    folds: Annotated[int | None, Option(metavar="K", help="Run K-fold validation: one model for each fold.")] = None,
    fold_scheme: Annotated[
        Literal["cross", "split"] | None, Option(help="Train on all folds but one, or on one.  [default: cross]")
    ] = None,
    size: options.ImageSize = None,
    grey: options.Grayscale = None,
    drop: options.DroppedColumns = None,
    categorical: options.CategoricalColumns = None,
    task: options.Task = None,
    encoding: options.Encoding = None,
    date_format: options.DateFormat = None,
    missing: options.MissingValues = None,
    decimal: options.DecimalSeparator = None,
    header: options.HasHeader = None,
    sheet: options.Sheet = None,
    tensorboard: options.TensorBoard = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Run a test-then-train evaluation on a stream. An interrupted run resumes from its checkpoint."""
    from ocl_recur import methods
    from ocl_recur.experiments import run_command
    from ocl_recur.experiments.config import create_run_config
    from ocl_recur.reporting.terminal import print_comparison, print_results, print_retention

    specs = [{"name": methods.get_importable_name(name)} for name in method or ()]
    flags = {"held_out": held_out or None, "no_label": no_label or None}
    config, base_directory = create_run_config(context.params | flags | {"methods": specs})
    results = run_command.run_experiment(config, base_directory, out, start, overwrite, tensorboard)
    if config.folds is None and config.seeds == 1:
        print_results(results[0])
    if len(results) > 1:
        print_comparison(results)
    print_retention(results)
    print(f"Report: {out / 'report.html'}")
