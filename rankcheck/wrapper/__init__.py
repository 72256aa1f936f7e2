"""Run the engine in a process: the session, the way of one call, start-up and shut-down."""

from rankcheck.wrapper.checked_group import CheckedGroup, group_id, note_creation
from rankcheck.wrapper.process_host import OUTCOMES, Library, exit_now, flush_output, note_fault, note_outcome
from rankcheck.wrapper.registry import Listing, ask_status, listings
from rankcheck.wrapper.session import Session
from rankcheck.wrapper.shutdown import leave
from rankcheck.wrapper.startup import Startup, connect

__all__ = [
    "OUTCOMES",
    "CheckedGroup",
    "Library",
    "Listing",
    "Session",
    "Startup",
    "ask_status",
    "connect",
    "exit_now",
    "flush_output",
    "group_id",
    "leave",
    "listings",
    "note_creation",
    "note_fault",
    "note_outcome",
]
