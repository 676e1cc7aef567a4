"""`ocl-recur score`."""

from typing import Annotated

from typer import Context, Option

from ocl_recur.cli import shared_options as options


def score(
    context: Context,
    file: options.InputFile,
    label: Annotated[str, Option(metavar="COL", help="The column of true labels.")],
    out: options.OutputDirectory,
    prediction: Annotated[
        str | None, Option(metavar="COL", help="The column of predictions.  [default: the most probable class]")
    ] = None,
    probability: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=COL", help="A class's probabilities. Repeatable.  [default: the columns probability_CLASS]"
        ),
    ] = None,
    concept: options.ConceptColumn = None,
    believed: Annotated[str | None, Option(metavar="COL", help="The column of predicted concepts.")] = None,
    alarm: Annotated[str | None, Option(metavar="COL", help="True or 1 where a drift detector fired.")] = None,
    time: options.TimeColumn = None,
    delay: Annotated[int, Option(metavar="N", min=0, help="The system's label delay, in rows.")] = 0,
    max_delay: Annotated[int, Option(metavar="N", min=0, help="The maximum detection delay, in rows.")] = 200,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="The system's name in reports.")] = None,
    categorical: options.CategoricalColumns = None,
    task: options.Task = None,
    encoding: options.Encoding = None,
    date_format: options.DateFormat = None,
    missing: options.MissingValues = None,
    decimal: options.DecimalSeparator = None,
    header: options.HasHeader = None,
    sheet: options.Sheet = None,
) -> None:
    """Compute the metrics and write the report for predictions from any system."""
    from ocl_recur.experiments.score_command import score_file
    from ocl_recur.reporting.terminal import print_results

    print_results(score_file(**{key: value for key, value in context.params.items() if value is not None}))
    print(f"Report: {out / 'report.html'}")
