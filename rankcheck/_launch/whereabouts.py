"""Say where each rank of a job is, once its time is up."""

from __future__ import annotations

import contextlib
import faulthandler
import linecache
import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rankcheck._console import printable
from rankcheck._launch.family import send
from rankcheck._launch.outcomes import Outcomes
from rankcheck._ranks import fold, name_ranks
from rankcheck._secrets import scrub
from rankcheck.diagnosis import describe_status
from rankcheck.model import Frame, make_frames, module_from_path
from rankcheck.wrapper import ask_status

_STACKS = "stacks"  # boot/sitecustomize.py has this name and the signal too
_ASK = signal.SIGURG  # ignored by a process that has no handler for it
_SURVEY_SECONDS = 5.0
_STACK_SECONDS = 2.0
_MAX_ASKED = 3
_MAX_UNRANKED = 8
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Whereabouts(NamedTuple):
    text: str
    lines: dict[Frame, list[int]]  # the ranks at each of the user's lines


def answer_with_stack(folder: Path) -> None:
    """Let `locate` see this process even when it has no helper, or its interpreter is stuck."""
    faulthandler.register(_ASK, os.open(folder / _STACKS, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600))


def locate(folder: Path, started: Mapping[int, int], alive: Sequence[int]) -> Whereabouts:
    """Survey the job, and add the ranks that no helper speaks for. `started` maps ranks to process ids."""
    outcomes = Outcomes(folder)
    survey, surveyed = _survey(outcomes, alive)
    pids = {event["rank"]: pid for pid, event in reversed(list(outcomes.events("started")))} | dict(started)
    pids |= {event["rank"]: pid for pid, event in outcomes.events("checking")}
    stacks = {rank: _stack_of(pid, folder) for rank, pid in pids.items() if pid in alive}
    joined, left = outcomes.ranks("checking"), outcomes.ranks("left")

    def word(rank: int) -> str:
        if rank not in stacks:
            return "ended" if rank in joined else "ended before it had joined the others"
        if not stacks[rank]:
            return "alive, but not answering"
        if any(frame.function == "init_process_group" for frame in stacks[rank]):
            return "in init_process_group" + _word_place(stacks[rank])
        if rank in joined or outcomes.why_unchecked():
            return ("past the end of its group" if rank in left else "running") + _word_place(stacks[rank])
        return "not yet at init_process_group" + _word_place(stacks[rank])

    rows = [f"  {name_ranks(ranks)}: {text}" for text, ranks in fold(pids.keys() - surveyed, word).items()]
    if not pids:  # the program starts its own ranks, and none has said which it is
        unranked = {pid: _stack_of(pid, folder) for pid in alive[:_MAX_UNRANKED]}
        rows = [f"  process {pid}: running{_word_place(stack)}" for pid, stack in unranked.items() if stack]
    text = "\n".join(filter(None, [survey.rstrip(), *map(printable, rows)]))
    lines = fold(stacks, lambda rank: _users_frame(stacks[rank]))
    return Whereabouts(text or "  No Python process answered.", {at: ranks for at, ranks in lines.items() if at})


def _survey(outcomes: Outcomes, alive: Sequence[int]) -> tuple[str, set[int]]:
    for listing in [listing for listing in outcomes.listings() if listing.pid in alive][:_MAX_ASKED]:
        with contextlib.suppress(OSError):
            evidence = ask_status(listing, _SURVEY_SECONDS)
            if evidence.states:
                return describe_status(evidence), {rank for rank, state in evidence.states.items() if not state.ending}
    return "", set()


def _stack_of(pid: int, folder: Path) -> list[Frame]:
    """Return the main thread's frames, innermost first."""
    try:
        log = (folder / _STACKS).open(errors="replace")
    except OSError:
        return []
    with log:
        log.seek(0, os.SEEK_END)
        send([pid], _ASK)
        dump, deadline = "", time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = log.read()
            if dump and not more:
                break
            dump += more
    main_thread = dump.rpartition("(most recent call first):")[2]
    return [Frame(_unescape(file), int(line), function) for file, line, function in _FRAME.findall(main_thread)]


def _unescape(file: str) -> str:
    """Undo faulthandler's escapes of what is not ASCII."""
    return re.sub(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda code: chr(int(code[0][2:], 16)), file)


def _users_frame(stack: list[Frame]) -> Frame | None:
    marked = make_frames([(frame.file, frame.line, frame.function, module_from_path(frame.file)) for frame in stack])
    return next((frame for frame, mark in zip(stack, marked) if mark.user), stack[0] if stack else None)


def _word_place(stack: list[Frame]) -> str:
    if not (frame := _users_frame(stack)):
        return ""
    function = "" if frame.function == "<module>" else f" in {frame.function}"
    source = scrub(linecache.getline(frame.file, frame.line).strip())[:100]
    return f", at {frame.file.removeprefix(os.getcwd() + os.sep)}:{frame.line}{function}   {source}".rstrip()
