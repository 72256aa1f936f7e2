"""What the engine needs of the process that it runs in."""

from __future__ import annotations

from typing import Protocol

from rankcheck.engine.ledger import Ledger
from rankcheck.model import Frame, RankState, Scope, Wait
from rankcheck.report import Report


class Host(Protocol):
    def threads(self, ledger: Ledger) -> tuple[list[Wait], list[str]]:
        """Return the waits that no hook sees, and the names of the threads that may yet make a call."""

    def stack(self) -> tuple[Frame, ...]:
        """Return where the program is."""

    def scopes(self, thread: int) -> tuple[Scope, ...]:
        """Return the plain local variables of a thread's innermost user frames."""

    def device(self) -> str:
        """Name the device that this rank works on."""

    def publish(self, report: Report, occasion: str, states: list[RankState]) -> Report:
        """Print and save a report once on this host, save traces, and return the report with its path."""

    def warn(self, report: Report) -> None:
        """Print a warning."""

    def say_once(self, topic: str, text: str) -> None:
        """Print a line, unless a rank on this host has printed one on this topic."""

    def terminate(self) -> None:
        """End the process with a failure status."""
