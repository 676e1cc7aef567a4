"""Interruptible line reading, with bounded memory, from a pipe that may be idle."""

import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

MAX_LINE_BYTES = 2_000_000  # the same limit as for a row of a CSV file
READ_BUFFER_BYTES = 16_384  # bytes per read; lines that are already read are still processed after a signal
POLL_TIMEOUT_SECONDS = 0.1
# Other signals whose default action ends the process: from a terminal, a batch scheduler, or a Windows console.
OPTIONAL_STOP_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


def iter_lines(source: BinaryIO, should_stop: Callable[[], object]) -> Iterator[bytes | None]:
    """Yield each line as soon as it is complete, and None after each poll timeout, until EOF or `should_stop()`.

    An oversized line is truncated but remains longer than `MAX_LINE_BYTES`, so that the caller can reject it.
    `source.read` must return the available bytes without waiting for more, as an unbuffered file does.
    """
    read_permit = threading.Semaphore()
    blocks = queue.SimpleQueue[bytes | OSError]()
    partial_line = bytearray()

    def read_blocks() -> None:  # runs in a thread, because not every platform can poll a pipe with a timeout
        try:
            while read_permit.acquire() and (block := source.read(READ_BUFFER_BYTES)):
                blocks.put(block)
            blocks.put(b"")
        except OSError as error:
            blocks.put(error)

    threading.Thread(target=read_blocks, daemon=True).start()
    while True:
        try:
            block = blocks.get(timeout=POLL_TIMEOUT_SECONDS)
        except queue.Empty:
            if should_stop():
                return
            yield None
            continue
        if isinstance(block, OSError):
            raise block
        if not block:
            if partial_line:
                yield bytes(partial_line)
            return
        *line_endings, remainder = block.split(b"\n")
        for line_ending in line_endings:
            yield bytes(partial_line + line_ending)
            partial_line.clear()
        if len(partial_line) <= MAX_LINE_BYTES:
            partial_line += remainder
        if should_stop():
            return
        read_permit.release()


@contextmanager
def defer_signals(received: list[int]) -> Iterator[None]:
    """Append each stop signal to `received`, so that none interrupts the model in the middle of a row.

    One of `OPTIONAL_STOP_SIGNALS` that is ignored, as SIGHUP is under nohup, remains ignored.
    """
    optional_signals = [getattr(signal, name) for name in OPTIONAL_STOP_SIGNALS if hasattr(signal, name)]
    fatal_signals = [number for number in optional_signals if signal.getsignal(number) == signal.SIG_DFL]
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda number, _: received.append(number))
        for signal_number in (signal.SIGTERM, signal.SIGINT, *fatal_signals)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
