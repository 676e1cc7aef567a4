"""`ocl-recur live`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from ocl_recur.cli import shared_options as options


def live(
    context: Context,
    out: Annotated[Path, Option("--out", metavar="DIR", help="The directory to save to and resume from.")],
    label: Annotated[str | None, Option(metavar="KEY", help="The key to predict.")] = None,
    no_label: Annotated[bool, Option("--no-label", help="Find concepts from the inputs alone.")] = False,
    id: Annotated[str | None, Option(metavar="KEY", help="The key that joins a delayed label to its row.")] = None,
    start: options.InitialCheckpoint = None,
    method: Annotated[str | None, Option(metavar="NAME", help="[default: pool]")] = None,
    module: options.Module = None,
    learner: options.Learner = None,
    optimizer: options.Optimizer = None,
    augmentation: options.Augmentation = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    task: options.Task = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="The random seed of a new model.")] = 0,
    group_by: options.GroupColumns = None,
    weight: options.WeightColumn = None,
    drop: options.DroppedColumns = None,
    categorical: options.CategoricalColumns = None,
    quantiles: options.Quantiles = None,
    threshold: options.Threshold = None,
    alert_rate: options.AlertRate = None,
    positive: options.PositiveClass = None,
    max_pending: Annotated[int | None, Option(metavar="N", min=1, help="The limit on rows that await a label.")] = None,
    keep: Annotated[int, Option(metavar="N", min=0, help="The number of older checkpoints to retain.")] = 12,
    overwrite: options.Overwrite = False,
) -> None:
    """Predict on JSON Lines from standard input, and train on their immediate or delayed labels."""
    from ocl_recur.experiments.config import create_method_spec
    from ocl_recur.experiments.decision_rule import DecisionRule
    from ocl_recur.experiments.quantile_columns import parse_quantiles
    from ocl_recur.serving.live_command import serve_stdin
    from ocl_recur.serving.records import RecordSchema

    if no_label == (label is not None):
        raise ValueError("exactly one of --label and --no-label must be given")
    schema = RecordSchema(label, id, weight, tuple(drop or ()))
    spec = create_method_spec(context.params)
    rule = DecisionRule(threshold, alert_rate, positive)
    levels = parse_quantiles(quantiles)
    serve_stdin(out, schema, rule, keep, start, spec, task, seed, categorical or (), overwrite, levels, max_pending)
