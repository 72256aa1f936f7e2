"""The states of a call, and the one table of their transitions. Only the engine moves a call.

A call has two states at once, because it may be forwarded before it has been compared. Its `Status` says how
far the comparison has come, and its `Stage` how far the call itself has. An event may change both.
"""

from __future__ import annotations

from enum import Enum
from typing import Any, Final


class Manner(str, Enum):
    """How a call behaves when it is not checked. The values are part of the trace format."""

    BLOCKING = "blocking"  # the host waits for it
    ASYNC = "async"  # it returns a handle
    STREAM = "stream"  # it returns at once, and later work on the device waits for it


class Status(str, Enum):
    """How far a call's comparison has come. The values are part of the trace format."""

    OPEN = "open"
    AGREED = "agreed"
    DISPUTED = "disputed"
    CLOSED = "closed"  # reported, abandoned or dropped


class Stage(str, Enum):
    """How far a call has come on its way through the backend."""

    HELD = "held"  # it waits for the other ranks' fingerprints
    BLOCKED = "blocked"  # they differ, and it waits for the verdict
    RELEASED = "released"  # it waits only for earlier calls of other threads
    FORWARDED = "forwarded"
    COMPLETED = "completed"
    WITHHELD = "withheld"  # a fault stopped it before the backend had it


class CallEvent(str, Enum):
    """What can happen to a call."""

    AGREE = "agree"  # the fingerprints fit
    DIFFER = "differ"  # they do not
    CLOSE = "close"  # it will never be compared
    RELEASE = "release"  # holding it is of no more use
    EXPIRE = "expire"  # it has waited as long as it may
    FORWARD = "forward"
    COMPLETE = "complete"
    STOP = "stop"  # a verdict names it


BLOCKING, ASYNC, STREAM = Manner
OPEN, AGREED, DISPUTED, CLOSED = Status
HELD, BLOCKED, RELEASED, FORWARDED, COMPLETED, WITHHELD = Stage
AGREE, DIFFER, CLOSE, RELEASE, EXPIRE, FORWARD, COMPLETE, STOP = CallEvent

# An event that a row lacks leaves that state as it is. Each stage that waits for other ranks has EXPIRE.
TRANSITIONS: Final[dict[Status | Stage, dict[CallEvent, Any]]] = {
    OPEN: {AGREE: AGREED, DIFFER: DISPUTED, CLOSE: CLOSED, STOP: CLOSED},
    DISPUTED: {AGREE: AGREED, CLOSE: CLOSED, STOP: CLOSED},
    AGREED: {},
    CLOSED: {},
    HELD: {AGREE: RELEASED, CLOSE: RELEASED, RELEASE: RELEASED, EXPIRE: RELEASED, DIFFER: BLOCKED, STOP: WITHHELD},
    BLOCKED: {AGREE: RELEASED, CLOSE: RELEASED, EXPIRE: RELEASED, STOP: WITHHELD},
    RELEASED: {FORWARD: FORWARDED, DIFFER: BLOCKED, STOP: WITHHELD},
    FORWARDED: {COMPLETE: COMPLETED},
    COMPLETED: {},
    WITHHELD: {},
}
