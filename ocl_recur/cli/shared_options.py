"""Arguments and options shared by several commands. An option that is also a config key has that key's name."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Source = Annotated[str, Argument(metavar="SOURCE", help="A scenario, a TOML or data file, an image directory, or -.")]
InputFile = Annotated[str, Argument(metavar="FILE", help="A data file, or - for standard input.")]
OutputDirectory = Annotated[Path, Option("--out", metavar="DIR", help="The output directory.")]
OutputFile = Annotated[Path, Option("--out", metavar="FILE", help="The file to write: .csv, .csv.gz or .parquet.")]
LabelColumn = Annotated[str | None, Option(metavar="COL", help="The column to predict.  [default: the last]")]
ConceptColumn = Annotated[str | None, Option(metavar="COL", help="A column of true concepts, used for scoring only.")]
TimeColumn = Annotated[str | None, Option(metavar="COL", help="A column of dates or numbers: each row's time.")]
GroupColumns = Annotated[
    list[str] | None, Option(metavar="COL", help="A column that tells series or entities apart. Repeatable.")
]
DroppedColumns = Annotated[list[str] | None, Option(metavar="COL", help="A column to exclude. Repeatable.")]
CategoricalColumns = Annotated[
    list[str] | None, Option(metavar="COL", help="A column to read as categories. Repeatable.")
]
Task = Annotated[Literal["classification", "regression"] | None, Option(help="[default: from the labels]")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The file's encoding, such as cp1252.  [default: detected]")
]
DateFormat = Annotated[str | None, Option(metavar="FORMAT", help="The date format, such as %d/%m/%Y.")]
MissingValues = Annotated[
    list[str] | None, Option(metavar="TEXT", help="An additional missing-value marker. Repeatable.")
]
DecimalSeparator = Annotated[Literal[".", ","] | None, Option(help="The decimal separator, if it is ambiguous.")]
HasHeader = Annotated[bool | None, Option("--header/--no-header", help="Whether the first row is a header.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook, or the file in a zip.")]
WeightColumn = Annotated[str | None, Option(metavar="COL", help="A column of sample weights for training.")]
InitialCheckpoint = Annotated[Path | None, Option("--from", metavar="CHECKPOINT", help="Continue from a saved model.")]
Module = Annotated[
    str | None, Option(metavar="NAME", help="resnet18, slim-resnet18, small-cnn, or FILE.py:FUNCTION for your own.")
]
Learner = Annotated[str | None, Option(metavar="NAME", help="A built-in learner, FILE.py:Class or a River classifier.")]
Optimizer = Annotated[
    str | None, Option(metavar="NAME", help="For a module: sgd, adamw and so on, or FILE.py:FUNCTION.")
]
Augmentation = Annotated[str | None, Option(metavar="NAME", help="auto, none or FILE.py:FUNCTION.  [default: auto]")]
Backbone = Annotated[
    str | None, Option(metavar="NAME", help="A frozen network, such as timm:resnet18.a1_in1k, or FILE.py:FUNCTION.")
]
Device = Annotated[str | None, Option(metavar="D", help="The device of the module or backbone.  [default: cpu]")]
ImageSize = Annotated[int | None, Option(metavar="N", help="Resize images to this side length, in pixels.")]
Grayscale = Annotated[bool | None, Option("--grey", help="Read images as grayscale.")]
Seed = Annotated[int | None, Option(metavar="N", help="The seed of the scenario and the model.  [default: 0]")]
TensorBoard = Annotated[bool, Option("--tensorboard", help="Also write a TensorBoard log of each run.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Restart, and replace the existing results in DIR.")]
Threshold = Annotated[float | None, Option(metavar="P", help="Predict the positive class from this probability.")]
AlertRate = Annotated[float | None, Option(metavar="R", help="Predict the positive class for this fraction of rows.")]
PositiveClass = Annotated[str | None, Option(metavar="CLASS", help="The positive class.  [default: the rarest]")]
Quantiles = Annotated[str | None, Option(metavar="0.1,0.9", help="Also predict these quantiles of the target.")]
