"""Tell a launcher of ours how this rank fared."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from rankcheck.report import Report

OUTCOMES = "_RANKCHECK_OUTCOMES"  # a folder in which a launcher of ours wants to hear how each rank fared


def note_outcome(event: str, **facts: Any) -> None:
    if folder := os.environ.get(OUTCOMES):
        with contextlib.suppress(OSError), open(os.path.join(folder, f"{os.getpid()}.jsonl"), "a") as log:
            log.write(json.dumps({"event": event, **facts}) + "\n")


def note_fault(report: Report) -> None:
    if OUTCOMES in os.environ:
        note_outcome("fault", report=json.loads(report.to_json()))
