"""Command-line interface. Each command imports its dependencies lazily, to keep `--help` fast."""

import os
import sys

import typer

from ocl_recur.cli import export, listing, live, predict, report, rollback, run, score, study, sweep

app = typer.Typer(
    help="Online continual learning on streams with recurring concepts.",
    rich_markup_mode=None,  # importing rich would double the time of --help
    pretty_exceptions_enable=False,
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    predict.predict,
    live.live,
    rollback.rollback,
    score.score,
    export.export,
    sweep.sweep,
    report.report,
    study.study,
):
    app.command()(command)
app.command("list")(listing.list_available)


def main() -> None:
    """Run the CLI. Input errors print one line without a traceback, unless `OCL_RECUR_TRACEBACK` is set."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]  # an ASCII terminal must not fail a run
    try:
        app(prog_name="ocl-recur")
    except (ValueError, TypeError, OSError, ImportError) as error:
        if os.environ.get("OCL_RECUR_TRACEBACK"):  # for debugging a custom method
            raise
        from ocl_recur.experiments.progress import sanitize_line

        message = str(error)
        if isinstance(error, OSError) and error.filename is not None:
            message = f"{error.filename}: {error.strerror}"
        sys.exit(f"Error: {sanitize_line(message)}")
