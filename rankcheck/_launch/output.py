"""Pass the ranks' output on in whole lines, each with its rank in front."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import select
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from rankcheck._console import encodable

OUT, ERR = "out", "err"
Sink = Callable[[str, str], None]  # takes OUT or ERR, and text

_LONGEST_LINE = 1 << 20
_MAX_READS = 64  # at one go, so that a flood does not keep the launcher from its deadline
_KEPT_LINES = 200
_KEPT_WIDTH = 1000
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\n|\r(?!\Z))")  # progress bars end their lines with \r
_RANKS_FILE = re.compile(rf"(\d+)\.({OUT}|{ERR})")


def to_console(stream: str, text: str) -> None:
    """Write to this process's own stream. If that is closed, the job still has to be seen to its end."""
    console = sys.stdout if stream == OUT else sys.stderr
    try:
        console.write(encodable(text, console))
        console.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), console.fileno())  # or the flush at exit would change our status
    except (OSError, ValueError, AttributeError):
        pass


class _Source:
    def __init__(self, descriptor: int, rank: int | None, stream: str, is_pipe: bool) -> None:
        self.descriptor = descriptor
        self.stream = stream
        self.can_wake = is_pipe
        self._prefix = "" if rank is None else f"[rank {rank}] "
        self._torch_prefix = f"[rank{rank}]: "
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._rest = ""

    def read(self, final: bool) -> list[str]:
        # A pipe holds less than this, but a file can have any amount left when its rank has ended.
        backlog = os.fstat(self.descriptor).st_size >> 16 if final else 0
        for _ in range(_MAX_READS + backlog):
            try:
                data = os.read(self.descriptor, 1 << 16)
            except BlockingIOError:
                break
            if not data:
                self.can_wake = False
                break
            self._rest += self._decoder.decode(data)
        whole = max(self._rest.rfind("\n"), self._rest.rfind("\r", 0, -1)) + 1
        lines = _LINE.findall(self._rest, 0, whole + 1) if whole else []
        self._rest = self._rest[sum(map(len, lines)) :]
        if self._rest and (final or len(self._rest) > _LONGEST_LINE):
            lines.append(self._rest + "\n")
            self._rest = ""
        return [self._prefix + line.removeprefix(self._torch_prefix) for line in lines]


class Output:
    """Follows pipes, and the files `<rank>.out` and `<rank>.err` that appear in a folder."""

    def __init__(self, folder: Path, sink: Sink) -> None:
        self._folder = folder
        self._sink = sink
        self._sources: list[_Source] = []
        self._followed: set[str] = set()
        self._last = {stream: deque[str](maxlen=_KEPT_LINES) for stream in (OUT, ERR)}

    def pipe(self, rank: int | None, stream: str) -> int:
        """Return the writing end of a new pipe, which the caller closes."""
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._sources.append(_Source(reading, rank, stream, is_pipe=True))
        return writing

    def forward(self, seconds: float = 0.0, final: bool = False) -> None:
        """Wait up to `seconds` for output, and pass on what there is."""
        if pipes := [source.descriptor for source in self._sources if source.can_wake]:
            poller = select.poll()
            for pipe in pipes:
                poller.register(pipe, select.POLLIN)
            poller.poll(1000 * seconds)
        elif seconds:
            time.sleep(seconds)
        self._follow_new_files()
        # Files first: what a launcher says is mostly about what its ranks have just said.
        for source in sorted(self._sources, key=lambda source: source.can_wake):
            if lines := source.read(final):
                self._last[source.stream].extend(
                    line if len(line) <= _KEPT_WIDTH else line[:_KEPT_WIDTH] + "...\n" for line in lines[-_KEPT_LINES:]
                )
                self._sink(source.stream, "".join(lines))

    def last_lines(self, stream: str) -> str:
        return "".join(self._last[stream])

    def close(self) -> None:
        self.forward(final=True)
        while self._sources:
            os.close(self._sources.pop().descriptor)

    def _follow_new_files(self) -> None:
        with contextlib.suppress(OSError):
            for name in sorted(set(os.listdir(self._folder)) - self._followed):
                if match := _RANKS_FILE.fullmatch(name):
                    descriptor = os.open(self._folder / name, os.O_RDONLY)
                    self._sources.append(_Source(descriptor, int(match[1]), match[2], is_pipe=False))
                self._followed.add(name)
