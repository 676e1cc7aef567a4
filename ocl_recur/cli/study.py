"""`ocl-recur study`."""

from enum import StrEnum
from typing import Annotated

from typer import Context, Option

from ocl_recur.cli import shared_options as options


class StudyModel(StrEnum):
    tree = "tree"
    network = "network"


def study(
    context: Context,
    source: options.Source,
    out: options.OutputDirectory,
    label: options.LabelColumn = None,
    seed: options.Seed = None,
    rows: Annotated[int, Option(metavar="N", min=1, help="The number of stream rows to use.")] = 10_000,
    model: Annotated[list[StudyModel] | None, Option(help="Repeatable.  [default: both]")] = None,
    window: Annotated[int, Option(metavar="N", help="The window size of the measure and KSWIN, in rows.")] = 100,
    subset: Annotated[
        list[str] | None, Option(metavar="COL,...", help="Also study this feature subset. Repeatable.")
    ] = None,
    drop: options.DroppedColumns = None,
    categorical: options.CategoricalColumns = None,
    encoding: options.Encoding = None,
    date_format: options.DateFormat = None,
    missing: options.MissingValues = None,
    decimal: options.DecimalSeparator = None,
    header: options.HasHeader = None,
    sheet: options.Sheet = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Analyze how the error-based measure correlates with the model shift."""
    from ocl_recur.experiments.config import create_run_config
    from ocl_recur.experiments.stream_source import StreamSource
    from ocl_recur.experiments.study import format_study_summary, run_study

    config, base_directory = create_run_config(context.params)
    stream = StreamSource(config, base_directory).open(config.seed)
    models = list(dict.fromkeys(map(str, model or StudyModel)))
    result = run_study(stream, out, rows, models, config.seed, window=window, subsets=subset or (), overwrite=overwrite)
    print(*format_study_summary(result), sep="\n")
