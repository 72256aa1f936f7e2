"""Read the files that jobs have left behind, and sort them by job. Use what can be used; list the rest."""

from __future__ import annotations

import json
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rankcheck._ranks import MAX_RANKS
from rankcheck.report import Report
from rankcheck.traces.dumps import Dump, is_dump, read_dump
from rankcheck.traces.format import MAGIC, Trace, read_trace
from rankcheck.traces.offline import diagnose_dumps, diagnose_traces
from rankcheck.traces.plain_pickle import load_plain

MAX_BYTES = 32 << 20
MAX_TRACE_BYTES = 8 << 20
_FOREIGN = "it is not a report, a trace or a Flight Recorder dump"
_START_OF_JSON = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{")
_RANK_IN_NAME = re.compile(r"(.*rank[-_]?)(\d+)\D.*|(.*?)(\d+)\D*", re.IGNORECASE | re.DOTALL)


@dataclass
class SavedJob:
    name: str  # a job's id, or what the names of its dumps have in common
    modified: float = 0.0
    reports: list[tuple[float, Report]] = field(default_factory=list)
    at_fault: dict[int, Trace] = field(default_factory=dict)
    live: dict[int, Trace] = field(default_factory=dict)
    dumps: dict[int, Dump] = field(default_factory=dict)

    def report(self) -> Report:
        """Return the latest saved report, or else a diagnosis. Raise ValueError if the files make no sense."""
        if self.reports:
            return max(self.reports, key=lambda saved: saved[0])[1]
        try:
            return diagnose_dumps(self.dumps) if self.dumps else diagnose_traces(self.at_fault, self.live)
        except (LookupError, ValueError, StopIteration) as error:
            raise ValueError(f"the files contradict each other, so some must be damaged ({error!r})") from error


@dataclass
class Saved:
    jobs: dict[str, SavedJob] = field(default_factory=dict)
    unused: list[tuple[Path, str]] = field(default_factory=list)  # each with the reason


def read_saved(paths: Iterable[Path]) -> Saved:
    saved = Saved()
    for path in dict.fromkeys(_files(paths, saved)):
        try:
            _add(saved, path, read_file(path))
        except (OSError, ValueError) as error:
            saved.unused.append((path, _reason(error)))
    return saved


def read_file(path: Path) -> Report | Trace | Dump:
    """Tell a file's kind by its content. Raise OSError or ValueError, with the reason, if it is of no use."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        start = file.read(4096)
        if not start.strip():
            raise ValueError("it is empty")
        if not (start.startswith((MAGIC[: len(start)], b"\x80")) or _START_OF_JSON.match(start)):
            raise ValueError(_FOREIGN)
        limit = MAX_TRACE_BYTES if start.startswith(MAGIC) else MAX_BYTES
        if status.st_size > limit:
            raise ValueError(f"it has {status.st_size:,} bytes, and the limit is {limit >> 20} MiB")
        return parse(start + file.read(limit))


def parse(data: bytes) -> Report | Trace | Dump:
    if data.startswith(MAGIC[: len(data)]):
        return read_trace(data)
    pickled = data.startswith(b"\x80")
    try:
        content = load_plain(data) if pickled else json.loads(data)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is JSON that is cut short or damaged: {error}") from None
    if is_dump(content):
        return read_dump(content)
    if pickled or not isinstance(content, dict) or "format" not in content:
        raise ValueError(_FOREIGN)
    return Report.from_json(data)


def _reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "there is no such file or folder"
    reason = (error.strerror if isinstance(error, OSError) else None) or str(error)
    return reason[:200] if isinstance(error, OSError) or reason.startswith("it") else f"it is damaged: {reason[:200]}"


def _files(paths: Iterable[Path], saved: Saved) -> Iterator[Path]:
    for path in paths:
        try:
            if not path.is_dir():
                yield path
                continue
            for child in sorted(path.iterdir()):
                if child.is_dir():
                    yield from sorted(child.glob("[!.]*")) if child.name.startswith("traces-") else ()
                elif not child.name.startswith("."):  # those are still being written
                    yield child
        except OSError as error:
            saved.unused.append((path, _reason(error)))


def _add(saved: Saved, path: Path, content: Report | Trace | Dump) -> None:
    modified = path.stat().st_mtime
    if isinstance(content, Report):
        job = _job(saved, content.job or path.name)
        job.reports.append((modified, content))
    elif isinstance(content, Trace):
        job, rank = _job(saved, content.header.job), content.header.rank
        traces = job.live if content.replayed or ".live" in path.name else job.at_fault
        if rank not in traces or traces[rank].state.serial < content.state.serial:
            traces[rank] = content
    else:
        prefix, rank = _name_and_rank(path)
        job = _job(saved, f"{prefix}*")
        job.dumps[rank] = max(filter(None, [job.dumps.get(rank), content]), key=_worth)
    job.modified = max(job.modified, modified)


def _job(saved: Saved, name: str) -> SavedJob:
    return saved.jobs.setdefault(name, SavedJob(name))


def _name_and_rank(path: Path) -> tuple[str, int]:
    match = _RANK_IN_NAME.fullmatch(path.name)
    if not match or (rank := int(match[2] or match[4])) >= MAX_RANKS:
        raise ValueError("it is a Flight Recorder dump, which needs its rank in its name, as in trace_rank_3")
    return match[1] or match[3], rank


def _worth(dump: Dump) -> tuple[float, bool]:
    """Of two dumps from one rank take the later, or else the one with stacks."""
    return dump.entries[-1].created if dump.entries else 0.0, any(entry.frames for entry in dump.entries)
