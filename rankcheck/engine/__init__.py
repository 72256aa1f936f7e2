"""One rank's checker as a state machine: matching, holds, surveys and verdicts."""

from rankcheck.engine.calls import MAX_REQUESTS, Call, Caller, Request
from rankcheck.engine.engine import Engine, Names
from rankcheck.engine.inquiry import MAX_DETAILED, Question
from rankcheck.engine.ledger import HISTORY, Ledger
from rankcheck.engine.snapshot import Snapshots, record_call, record_group, record_site

__all__ = [
    "HISTORY",
    "MAX_DETAILED",
    "MAX_REQUESTS",
    "Call",
    "Caller",
    "Engine",
    "Ledger",
    "Names",
    "Question",
    "Request",
    "Snapshots",
    "record_call",
    "record_group",
    "record_site",
]
