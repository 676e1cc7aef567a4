"""Standard input, output and error of a service that must save and obey signals while a reader is stalled."""

import io
import os
import select
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import TextIO

from ocl_recur.serving.line_reader import POLL_TIMEOUT_SECONDS, iter_lines

SHUTDOWN_TIMEOUT_SECONDS = 1.0  # after a signal, the time that a slow reader has to take the remaining output


class NonBlockingWriter(io.TextIOBase):
    """Buffers text until the reader of `stream` accepts it. Text for a closed stream is discarded."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.unsent, self.is_broken = stream, bytearray(), False
        self.descriptor: int | None = None
        """None if the stream cannot be polled, as on Windows. Then `send` blocks."""
        with suppress(io.UnsupportedOperation):
            self.descriptor = stream.fileno() if os.name == "posix" else None

    def write(self, text: str) -> int:
        self.unsent += text.encode(self.stream.encoding, "replace")
        return len(text)

    def send(self, timeout_seconds: float = 0) -> bool:
        """Write the buffered text until the reader stalls for `timeout_seconds`. Return whether all is written."""
        try:
            while self.unsent:
                if self.descriptor is None:
                    print(self.unsent.decode(self.stream.encoding), end="", file=self.stream, flush=True)
                    self.unsent.clear()
                elif select.select([], [self.descriptor], [], timeout_seconds)[1]:
                    # A writable pipe accepts `PIPE_BUF` bytes without blocking.
                    del self.unsent[: os.write(self.descriptor, self.unsent[: select.PIPE_BUF])]
                else:
                    return False
        except OSError:
            self.is_broken = True
            self.unsent.clear()
        return True


class StandardStreams:
    """Reads the next line only when all output has been written, so a stalled reader pauses the input."""

    def __init__(self) -> None:
        self.received_signals: list[int] = []
        self.stdout, self.stderr = NonBlockingWriter(sys.stdout), NonBlockingWriter(sys.stderr)
        self.read_error: OSError | None = None
        self._shutdown_deadline = 0.0

    def write_response(self, response: str) -> None:
        self.stdout.write(response)
        self.stdout.send()

    def iter_input_lines(self) -> Iterator[bytes | None]:
        """Yield each line, and None while waiting, until EOF, a signal, a read error or a closed standard output."""
        source = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        self.stderr.send()
        try:
            for line in iter_lines(source, lambda: self.received_signals or self.stdout.is_broken):
                yield line
                if not (yield from self.drain_output()):
                    return
        except OSError as error:  # such as a terminal that has hung up
            self.read_error = error

    def drain_output(self) -> Generator[None, None, bool]:
        """Yield None until all output is written, and return True. Return False if the shutdown timeout expires."""
        while not self.stderr.send(POLL_TIMEOUT_SECONDS) & self.stdout.send(POLL_TIMEOUT_SECONDS):
            if self.received_signals:
                self._shutdown_deadline = self._shutdown_deadline or time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
                if time.monotonic() > self._shutdown_deadline:
                    return False
            yield None
        return True
