"""One rank's books: its groups, its recent calls, and which of those are not settled."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from rankcheck.diagnosis import MAX_DIVERGENCES, follows_routine
from rankcheck.engine.calls import Call, Caller, Group
from rankcheck.model import AGREED, CREATE, DISPUTED, CallsiteDivergence, Creation, Ending, Site
from rankcheck.settings import Settings

HISTORY = 256
_MAX_RETIRED = 64
_MAX_COUNTED = 4096


class Journal(Protocol):
    """Hears of each change, so that it can outlive the process."""

    def called(self, call: Call) -> None: ...
    def changed(self, call: Call) -> None: ...
    def waits(self, call: Call) -> None: ...
    def rewrite(self) -> None: ...
    def close(self) -> None: ...


class Ledger:
    def __init__(self, rank: int, settings: Settings, clock: Callable[[], float]) -> None:
        self.rank = rank
        self.settings = settings
        self.clock = clock
        self.serial = 0
        self.groups: dict[int, Group] = {}
        self.retired: deque[Group] = deque(maxlen=_MAX_RETIRED)
        self.creations: deque[tuple[Creation, Site]] = deque(maxlen=32)
        self.history: deque[Call] = deque(maxlen=HISTORY)
        self.open: dict[int, Call] = {}  # by serial, oldest first
        self.callers: dict[int, Caller] = {}
        self.splits: dict[tuple[int, int, int], tuple[CallsiteDivergence, Site, list[int]]] = {}
        self.farewells: dict[int, bytes] = {}  # the last states of ranks that have left
        self.ending: Ending | None = None
        self.journal: Journal | None = None
        self.alarm: Callable[[Call], None] = lambda call: None
        self._retired_calls: dict[int, int] = {}

    def close(self, call: Call, status: str = AGREED) -> None:
        call.status = status
        self.open.pop(call.serial, None)
        if self.journal:
            self.journal.changed(call)

    def dispute(self, call: Call) -> None:
        if call.status != DISPUTED and call.serial in self.open:
            call.status = DISPUTED
            if self.journal:
                self.journal.changed(call)
            self.alarm(call)

    def retire(self, group: Group, ending: Ending) -> None:
        group.ending = ending
        group.checked = False
        group.interrupt, group.timeout = (lambda: False), (lambda: None)  # let go of the backend
        if self.groups.pop(group.id, None):
            self.retired.append(group)
            self._count_calls(group, self._retired_calls)

    def calls_by_group(self) -> dict[int, int]:
        """Count the calls on each group that has had any, not counting its creation."""
        counts = dict(self._retired_calls)
        for group in self.groups.values():
            self._count_calls(group, counts)
        return counts

    @staticmethod
    def _count_calls(group: Group, counts: dict[int, int]) -> None:
        if calls := sum(channel.count for lane, channel in group.channels.items() if lane != CREATE):
            key = group.id if len(counts) < _MAX_COUNTED else next(iter(counts))
            counts[key] = counts.get(key, 0) + calls

    def awaited(self) -> Iterator[Call]:
        return (call for caller in list(self.callers.values()) if (call := caller.waits_for))

    def note_split(self, call: Call, other: int, other_rank: int) -> None:
        """Count a call that agreed with one from another site."""
        key = (call.channel.id, call.site.key, other)
        if known := self.splits.get(key):
            known[2][0] += 1
            return
        if len(self.splits) >= MAX_DIVERGENCES:  # a shift makes ever new pairs; the early ones explain it
            live = {channel.id for group in self.groups.values() for channel in group.channels.values()}
            self.splits = {key: entry for key, entry in self.splits.items() if key[0] in live}
            if len(self.splits) >= MAX_DIVERGENCES:
                return
        sites = [c.site.key for c in self.history if c.channel is call.channel and c.serial <= call.serial]
        split = CallsiteDivergence(*key, other_rank, call.request.op, call.sequence, usual=follows_routine(sites))
        self.splits[key] = (split, call.site, [1])

    def split_records(self) -> tuple[CallsiteDivergence, ...]:
        return tuple(replace(split, count=count[0]) for split, _, count in self.splits.values())
