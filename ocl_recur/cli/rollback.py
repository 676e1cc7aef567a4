"""`ocl-recur rollback`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def rollback(
    directory: Annotated[Path, Argument(metavar="DIR", help="The --out directory of `live`.")],
    to: Annotated[int | None, Option(metavar="N", help="The number of the checkpoint to restore.")] = None,
) -> None:
    """List the older checkpoints of `live`, or restore one."""
    from ocl_recur.serving.checkpoint_history import list_checkpoints, restore_checkpoint

    if not (entries := list_checkpoints(directory)):
        raise ValueError(f"{directory} contains no checkpoint history of `live`")
    for entry in entries if to is None else [restore_checkpoint(directory, to)]:
        prefix = "" if to is None else "Restored "
        print(f"{prefix}{entry.number}: saved {entry.saved_at.astimezone():%F %T %Z}, after {entry.row_count:,} rows")
