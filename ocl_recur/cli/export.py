"""`ocl-recur export`."""

from typer import Context

from ocl_recur.cli import shared_options as options


def export(
    context: Context,
    source: options.Source,
    out: options.OutputFile,
    label: options.LabelColumn = None,
    concept: options.ConceptColumn = None,
    time: options.TimeColumn = None,
    weight: options.WeightColumn = None,
    seed: options.Seed = None,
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
) -> None:
    """Write the rows of a stream to a file, as the learner receives them."""
    from ocl_recur.experiments import export_command
    from ocl_recur.experiments.config import create_run_config

    print(f"{out}: {export_command.export_stream(*create_run_config(context.params), out):,} rows")
