"""The engine's working objects: groups, channels, calls, and the threads that make them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from rankcheck._ranks import to_spans
from rankcheck.fingerprint import CollectiveFingerPrint, checksum, from_bytes, to_bytes
from rankcheck.helper import Route
from rankcheck.model import BLOCKING, CREATE, DISPUTED, OPEN, STREAM, TRANSFERS, Ending, Heard, Site, stable_hash
from rankcheck.report import Report

MAX_REQUESTS = 512  # that an adapter keeps for one group
COLLECTIVE_HOLD = 1.0
TRANSFER_HOLD = 0.25  # shorter, since two ranks that both start with irecv must each sit this out


class Request:
    """A call's metadata, encoded once. Adapters keep these, since programs repeat their calls."""

    def __init__(
        self,
        fingerprint: CollectiveFingerPrint,
        position: int,
        backend: str = "",
        manner: str = BLOCKING,
        *,
        on_device: bool = False,
        peer: int | None = None,
        tag: int = 0,
        timeout: float | None = None,
        held: bool = True,
    ) -> None:
        """`position` is the caller's rank in the group; `peer` is a global rank. `backend` picks the channel."""
        self.op = fingerprint.op
        self.is_transfer = self.op in TRANSFERS
        self.lane = CREATE if self.op == CREATE else f"{backend}/transfers" if self.is_transfer else backend
        splits = fingerprint.splits
        self.body = to_bytes(replace(fingerprint, splits=None) if splits else fingerprint)
        self.detail = to_bytes(fingerprint) if splits else None
        self.checksum = checksum(position, splits) if splits else 0
        self.manner = manner
        self.on_device = on_device
        self.peer = peer
        self.tag = tag
        self.timeout = timeout
        bounded = TRANSFER_HOLD if self.is_transfer else COLLECTIVE_HOLD
        self.hold = 0.0 if not held else math.inf if manner == BLOCKING else bounded
        self.is_new = True


@lru_cache(maxsize=2048)
def with_names(body: bytes, label: str | None, module: str | None, callsite: str | None) -> bytes:
    return to_bytes(replace(from_bytes(body), label=label, module=module, callsite=callsite))


class Channel:
    """What a backend orders."""

    __slots__ = ("count", "id", "last_agreed", "unforwarded")

    def __init__(self, number: int) -> None:
        self.id = number
        self.count = 0
        self.last_agreed = 0
        self.unforwarded: list[Call] = []


class Group:
    checked = True
    ending: Ending | None = None
    broken_by: Report | None = None

    def __init__(self, number: int, name: str, members: Sequence[int], rank: int, timeout: float | None) -> None:
        self.id = number
        self.name = name
        self.members = members
        self.spans = to_spans(members)
        self.route = Route(rank, members)
        self.channels: dict[str, Channel] = {}
        self.timeout: Callable[[], float | None] = lambda: timeout  # an adapter may know of changes
        self.interrupt: Callable[[], bool] = lambda: False  # wakes calls stuck in the backend, if it can

    def channel(self, lane: str) -> Channel:
        if lane not in self.channels:
            self.channels[lane] = Channel(stable_hash(self.id, lane))
        return self.channels[lane]


class Call:
    status: str = OPEN
    hold_until = 0.0
    forwarded = False
    completed = False
    offered = False
    made_early = False  # by a later call of its thread, which a signal handler made
    peer: int | None = None
    counterpart: Heard | None = None  # of a send or receive that is disputed
    handling: Ending | None = None
    stopped_by: Report | None = None
    detail: bytes | None = None
    own_timeout: float | None = None
    has_future = False  # so a callback may make further calls when it ends

    def __init__(
        self, serial: int, group: Group, channel: Channel, request: Request, site: Site, thread: int, time: float
    ) -> None:
        self.serial = serial
        self.group = group
        self.channel = channel
        self.sequence = channel.count
        self.request = request
        self.body = request.body
        self.site = site
        self.thread = thread
        self.time = time

    @property
    def timeout(self) -> float | None:
        return self.own_timeout or self.request.timeout or self.group.timeout()

    @property
    def must_be_matched(self) -> bool:
        """A posted receive, or a group that connects lazily, may rightly stay unmatched for hours."""
        request = self.request
        lazy = (request.is_transfer and request.manner != STREAM) or (
            request.op == CREATE and request.manner != BLOCKING
        )
        return self.status == DISPUTED or not lazy


@dataclass(slots=True)
class Caller:
    """A thread that has made a call."""

    thread: int
    waits_for: Call | None = None
    since: float = 0.0
    brief: bool = False
    failed: bool = False
    # The call that it is held in, or was when a signal came, with the means to make it.
    pending: tuple[Call, Callable[..., Any], tuple[Any, ...]] | None = None
    keeps: object = None  # the handle of a call that a signal made it leave behind
