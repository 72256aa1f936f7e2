"""Write down what a rank knows, as evidence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from rankcheck.engine.calls import CallLog
from rankcheck.engine.collectives import Collectives
from rankcheck.engine.context import Context
from rankcheck.engine.divergences import CallsiteDivergences
from rankcheck.engine.groups import Groups
from rankcheck.engine.roster import Roster
from rankcheck.model import BLOCKING, DISPUTED, OPEN, Call, Heard, RankState, Site, SiteRecord, Wait

SURVEYED_HISTORY = 64  # calls in a detailed answer; more would make a survey of 64 ranks slow
_QUEUEING_DOUBT = 30.0  # handing a call to the device may be slow, without waiting for any peer
_MAX_OPEN_SHOWN = 16  # on each channel, the oldest: a fault shows there first


@dataclass(frozen=True)
class Snapshot:
    """A rank's state as far as the engine knows it, and what its process needs in order to add the rest."""

    state: RankState
    callers: dict[int, bool]  # each thread that has made a call, and whether it is in one now
    calls: list[Call]  # those in the state
    last_site: Site | None
    locals_of: int | None = None  # the thread whose variables are wanted


class Snapshots:
    """Takes snapshots."""

    def __init__(
        self,
        context: Context,
        log: CallLog,
        groups: Groups,
        roster: Roster,
        collectives: Collectives,
        divergences: CallsiteDivergences,
    ) -> None:
        self._context = context
        self._log = log
        self._groups = groups
        self._roster = roster
        self._collectives = collectives
        self._divergences = divergences

    def take(self, history: int = 0, with_locals: bool = False) -> Snapshot:
        """Return this rank's state: in detail, if some `history` is asked for."""
        log, roster, now = self._log, self._roster, self._context.now
        current = {call.serial: call for call in self._oldest_open()}
        callers, waits, free_threads = {}, [], []
        for thread, caller in list(log.callers.items()):
            call = caller.waits_for
            callers[thread] = call is not None
            if call:
                current[call.serial] = call
                if call.stopped_by:
                    free_threads.append("a thread that is about to raise")
                else:
                    queueing = call.forwarded and call.request.on_device and call.request.manner is not BLOCKING
                    doubt = _QUEUEING_DOUBT * queueing
                    waits.append(Wait((call.serial,), now - caller.since, caller.brief, caller.failed, doubt))
        recent = list(islice(log.history, max(len(log.history) - history, 0), None))
        groups = {*self._groups, *(call.group for call in (*current.values(), *recent))}
        records = {serial: call.record(now, self._heard(call)) for serial, call in sorted(current.items())}
        state = RankState(
            rank=roster.rank,
            serial=log.serial,
            counts={channel.id: channel.count for group in groups for channel in group.channels.values()},
            groups={group.id: group.record() for group in groups},
            calls=tuple(records.values()),
            waits=tuple(waits),
            free_threads=tuple(free_threads),
            creations=tuple(creation for creation, _ in self._groups.creations),
            lost=tuple(roster.cut_off - roster.farewells.keys()),
            ending=roster.own_ending,
        )
        if history:
            sites = {call.site for call in (*current.values(), *recent)}
            sites.update(self._divergences.sites(), (site for _, site in self._groups.creations))
            state.detailed = True
            state.history = tuple(records.get(call.serial) or call.record(now) for call in recent)
            state.sites = {site.key: SiteRecord(site.frames, site.calls) for site in sites}
            state.splits = self._divergences.records()
        wanted = self._call_in_progress() if history and with_locals and self._context.settings.collect_locals else None
        last_site = log.history[-1].site if log.history else None
        return Snapshot(state, callers, list(current.values()), last_site, wanted.thread if wanted else None)

    def _oldest_open(self) -> Iterable[Call]:
        shown = Counter[tuple[int, str]]()
        for call in self._log.open.values():
            shown[key := (call.channel.id, call.status)] += 1
            if shown[key] <= _MAX_OPEN_SHOWN or call.request.is_transfer:
                yield call

    def _heard(self, call: Call) -> Iterable[Heard]:
        if call.status not in (OPEN, DISPUTED) or call.request.is_transfer:
            return ()
        return self._collectives.gather.heard(call.channel.id, call.sequence)

    def _call_in_progress(self) -> Call | None:
        """Return the call that a thread is still in. Once it has moved on, its variables would mislead."""
        disputed = next((call for call in self._log.open.values() if call.status is DISPUTED), None)
        return next((call for call in self._log.awaited() if disputed in (None, call)), None)
