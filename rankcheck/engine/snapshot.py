"""Write down a rank's books as evidence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from rankcheck.capture import for_reading
from rankcheck.engine.calls import Call, Group
from rankcheck.engine.host import Host
from rankcheck.engine.ledger import Ledger
from rankcheck.helper import AllGather, Transport
from rankcheck.model import (
    BLOCKING,
    CREATE,
    DISPUTED,
    OPEN,
    CallRecord,
    GroupRecord,
    Heard,
    RankState,
    Site,
    SiteRecord,
    Wait,
)

SURVEYED_HISTORY = 64
_QUEUEING_DOUBT = 30.0  # handing a call to the device may be slow, without waiting for any peer
_MAX_OPEN_SHOWN = 16  # on each channel, the oldest: a fault shows there first


def record_call(call: Call, now: float, heard: Iterable[Heard] = ()) -> CallRecord:
    request = call.request
    return CallRecord(
        serial=call.serial,
        group=call.group.id,
        channel=call.channel.id,
        sequence=call.sequence,
        body=call.detail or call.body,
        site=call.site.key,
        manner=request.manner,
        status=call.status,
        age=now - call.time,
        timeout=call.timeout if not call.completed else None,
        forwarded=call.forwarded,
        completed=call.completed,
        on_device=request.on_device,
        peer=call.peer,
        tag=request.tag,
        offered=call.offered,
        has_future=call.has_future,
        heard=(call.counterpart,) if call.counterpart else tuple(heard),
        handling=call.handling,
    )


def record_group(group: Group) -> GroupRecord:
    channels = tuple(channel.id for lane, channel in group.channels.items() if lane != CREATE and "/" not in lane)
    return GroupRecord(group.name, group.spans, group.ending, channels)


def record_site(site: Site) -> SiteRecord:
    return SiteRecord(for_reading(site.frames), site.calls)


class Snapshots:
    def __init__(self, ledger: Ledger, gather: AllGather, host: Host, transport: Transport) -> None:
        self._ledger = ledger
        self._gather = gather
        self._host = host
        self._transport = transport

    def take(self, history: int = 0, with_locals: bool = False) -> RankState:
        """Return this rank's state: in detail, if some `history` is asked for."""
        ledger, now = self._ledger, self._ledger.clock()
        waits, free_threads = self._host.threads(ledger)
        current = {call.serial: call for call in self._oldest_open()}
        for caller in list(ledger.callers.values()):
            if call := caller.waits_for:
                current[call.serial] = call
                if not call.stopped_by:
                    queueing = call.forwarded and call.request.on_device and call.request.manner != BLOCKING
                    doubt = _QUEUEING_DOUBT * queueing
                    waits.append(Wait((call.serial,), now - caller.since, caller.brief, caller.failed, doubt))
                else:
                    free_threads.append("a thread that is about to raise")
        current |= {serial: ledger.open[serial] for wait in waits for serial in wait.serials if serial in ledger.open}
        recent = list(islice(ledger.history, max(len(ledger.history) - history, 0), None))
        groups = {*ledger.groups.values(), *ledger.retired, *(call.group for call in (*current.values(), *recent))}
        records = {serial: record_call(call, now, self._heard(call)) for serial, call in sorted(current.items())}
        state = RankState(
            rank=ledger.rank,
            serial=ledger.serial,
            counts={channel.id: channel.count for group in groups for channel in group.channels.values()},
            groups={group.id: record_group(group) for group in groups},
            calls=tuple(records.values()),
            waits=tuple(waits),
            free_threads=tuple(free_threads),
            creations=tuple(creation for creation, _ in ledger.creations),
            lost=tuple(peer for peer in self._transport.gone & self._transport.cut_off if peer not in ledger.farewells),
            ending=ledger.ending,
        )
        if history:
            sites = {call.site for call in (*current.values(), *recent)}
            sites.update((site for _, site, _ in ledger.splits.values()), (site for _, site in ledger.creations))
            state.detailed = True
            state.device = self._host.device()
            state.history = tuple(records.get(call.serial) or record_call(call, now) for call in recent)
            state.sites = {site.key: record_site(site) for site in sites}
            state.splits = ledger.split_records()
            state.stack = () if ledger.ending else self._host.stack()
            if with_locals and ledger.settings.collect_locals and (call := self._call_in_progress()):
                state.scopes = self._host.scopes(call.thread)
        return state

    def _oldest_open(self) -> Iterable[Call]:
        shown = Counter[tuple[int, str]]()
        for call in self._ledger.open.values():
            shown[key := (call.channel.id, call.status)] += 1
            if shown[key] <= _MAX_OPEN_SHOWN or call.request.is_transfer:
                yield call

    def _heard(self, call: Call) -> Iterable[Heard]:
        if call.status not in (OPEN, DISPUTED) or call.request.is_transfer:
            return ()
        return [Heard(*part) for part in self._gather.heard(call.channel.id, call.sequence)]

    def _call_in_progress(self) -> Call | None:
        """Return the call that a thread is still in. Once it has moved on, its variables would mislead."""
        disputed = next((call for call in self._ledger.open.values() if call.status == DISPUTED), None)
        return next((call for call in self._ledger.awaited() if disputed in (None, call)), None)
