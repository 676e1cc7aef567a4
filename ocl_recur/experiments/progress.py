"""Status messages and progress bars. They use standard error, so that standard output contains only results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


def sanitize_line(message: str) -> str:
    """Replace non-printable characters with spaces, because a message may quote terminal escapes from a user's file."""
    return "".join(character if character.isprintable() else " " for character in message)


def print_status(*messages: str) -> None:
    for message in messages:
        print(sanitize_line(message), file=sys.stderr)


@contextmanager
def show_progress_bar(title: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if standard error is a terminal, and yield a function that sets the completed count."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress_bar:
        task = progress_bar.add_task(title, total=total, completed=completed)
        yield lambda count: progress_bar.update(task, completed=count)
