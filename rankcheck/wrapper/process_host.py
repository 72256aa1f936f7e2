"""The engine's host in a real process."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from rankcheck._console import say
from rankcheck.capture import Describer, main_stack, scopes_of, survey_threads
from rankcheck.engine import Ledger
from rankcheck.model import Frame, RankState, Scope, Wait
from rankcheck.report import Report, first_on_host, output_folder, publish_report, show_report
from rankcheck.settings import Settings
from rankcheck.traces import Header, save_trace

OUTCOMES = "_RANKCHECK_OUTCOMES"  # a folder in which a launcher of ours wants to hear how each rank fared


@dataclass(frozen=True)
class Library:
    """What an adapter knows about its array library."""

    error: type[Exception] | None = None  # its users' `except` should catch our errors too
    device: Callable[[], str] = lambda: "cpu"
    describe: Describer = lambda value: None


def note_outcome(event: str, **facts: Any) -> None:
    if folder := os.environ.get(OUTCOMES):
        with contextlib.suppress(OSError), open(os.path.join(folder, f"{os.getpid()}.jsonl"), "a") as log:
            log.write(json.dumps({"event": event, **facts}) + "\n")


def note_fault(report: Report) -> None:
    if OUTCOMES in os.environ:
        note_outcome("fault", report=json.loads(report.to_json()))


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def exit_now(status: int = 1) -> NoReturn:
    """End without running exit handlers."""
    flush_output()
    os._exit(status)


class ProcessHost:
    def __init__(
        self, settings: Settings, library: Library, header: Callable[[int], Header], last_act: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._library = library
        self._header = header
        self._last_act = last_act

    def threads(self, ledger: Ledger) -> tuple[list[Wait], list[str]]:
        return survey_threads(ledger)

    def stack(self) -> tuple[Frame, ...]:
        return main_stack()

    def scopes(self, thread: int) -> tuple[Scope, ...]:
        return scopes_of(thread, self._library.describe)

    def device(self) -> str:
        return self._library.device()

    def publish(self, report: Report, occasion: str, states: list[RankState]) -> Report:
        # Traces first: once the report is out, another rank may raise and the launcher kill this one.
        with contextlib.suppress(OSError):
            folder = output_folder(self._settings.directory, report.job)
            for index, state in enumerate(states):
                save_trace(folder, self._header(state.rank), state, overwrite=index == 0)
        report = publish_report(report, self._settings.directory, occasion)
        note_fault(report)
        return report

    def warn(self, report: Report) -> None:
        show_report(report)

    def say_once(self, topic: str, text: str) -> None:
        note_outcome(topic, text=text)
        with first_on_host(f"{self._header(0).job}-{topic}") as first:
            if first:
                say(text)

    def terminate(self) -> None:
        self._last_act()
        exit_now()
