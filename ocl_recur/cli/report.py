"""`ocl-recur report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from ocl_recur.cli import shared_options as options


def report(
    directories: Annotated[list[Path], Argument(metavar="DIR...", help="Run or sweep directories.")],
    out: options.OutputDirectory,
) -> None:
    """Combine runs into one report, with tables and figures."""
    from ocl_recur.reporting.html_report import write_report

    print(f"Report: {write_report(directories, out)}")
