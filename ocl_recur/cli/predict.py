"""`ocl-recur predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from ocl_recur.cli import shared_options as options


def predict(
    context: Context,
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A saved model, or a run directory.")],
    file: Annotated[str, Argument(metavar="FILE", help="A data file, an image directory, or - for standard input.")],
    out: options.OutputFile,
    method: Annotated[str | None, Option(metavar="NAME", help="The model's method, if it is a custom one.")] = None,
    any_time: Annotated[bool, Option("--any-time", help="Treat the rows as an unordered test set.")] = False,
    quantiles: options.Quantiles = None,
    threshold: options.Threshold = None,
    alert_rate: options.AlertRate = None,
    positive: options.PositiveClass = None,
    module: options.Module = None,
    learner: options.Learner = None,
    optimizer: options.Optimizer = None,
    augmentation: options.Augmentation = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    encoding: options.Encoding = None,
    date_format: options.DateFormat = None,
    missing: options.MissingValues = None,
    decimal: options.DecimalSeparator = None,
    header: options.HasHeader = None,
    sheet: options.Sheet = None,
) -> None:
    """Apply a saved model to a file, without training."""
    from ocl_recur.experiments import predict_command
    from ocl_recur.experiments.config import create_method_spec
    from ocl_recur.experiments.decision_rule import DecisionRule
    from ocl_recur.experiments.quantile_columns import parse_quantiles
    from ocl_recur.streams.scenarios.spec import FileFormatSpec

    spec = create_method_spec(context.params)
    file_options = {key: value for key, value in context.params.items() if key in FileFormatSpec.model_fields}
    rule = DecisionRule(threshold, alert_rate, positive)
    row_count = predict_command.predict_file(
        checkpoint, file, out, spec, rule, any_time, parse_quantiles(quantiles), **file_options
    )
    print(f"{out}: {row_count:,} rows")
