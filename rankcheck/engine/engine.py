"""One rank's checker, as a state machine. The caller provides locking, waiting and time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from rankcheck._ranks import to_spans
from rankcheck._records import pack, unpack
from rankcheck.engine.calls import Call, Caller, Group, Request, with_names
from rankcheck.engine.collectives import Collectives
from rankcheck.engine.host import Host
from rankcheck.engine.inquiry import Inquiry, Question
from rankcheck.engine.ledger import Ledger
from rankcheck.engine.roster import Roster
from rankcheck.engine.snapshot import SURVEYED_HISTORY, Snapshots
from rankcheck.engine.transfers import Transfers
from rankcheck.engine.verdicts import Verdict, Verdicts
from rankcheck.engine.watchdog import Watchdog
from rankcheck.fingerprint import CollectiveFingerPrint
from rankcheck.helper import (
    ANSWER,
    ASK,
    DOWN,
    FAREWELL,
    GO,
    NUDGE,
    OFF,
    SHARE,
    TELL,
    TRANSFER,
    UP,
    WITNESS,
    Message,
    Surveys,
    Transport,
)
from rankcheck.model import AGREED, CLOSED, DISPUTED, OPEN, Creation, Ending, Site
from rankcheck.settings import Settings

_MAX_EXPIRED_HOLDS = 3
_LONGEST_DISPUTE = 60.0
_ALERT_SECONDS = 0.3
_TIDY_SECONDS = 0.25

Names = tuple[str | None, str | None, str | None]  # label, FSDP module, call site


class Engine:
    def __init__(self, settings: Settings, transport: Transport, host: Host, clock: Callable[[], float]) -> None:
        self.off = ""  # why checking has stopped
        self.ledger = ledger = Ledger(transport.rank, settings, clock)
        self.roster = Roster(transport.rank)
        self.collectives = Collectives(ledger, transport)
        self.transfers = Transfers(ledger, transport)
        self.snapshots = Snapshots(ledger, self.collectives.gather, host, transport)
        self.verdicts = Verdicts(ledger, self.collectives, self.snapshots, host)
        self._surveys = Surveys(transport, clock, self._answer, self._obey)
        self.inquiry = Inquiry(ledger, self.roster, self._surveys, self.verdicts, host)
        self.watchdog = Watchdog(ledger, self.roster, transport, self.inquiry)
        self._transport = transport
        self._host = host
        self._strict = settings.mode != "watch"
        self._alert_until = self._tidied_at = 0.0
        self._said_dropped = False
        gather = self.collectives.gather
        self.handlers: dict[int, Callable[[int, Message], None]] = {
            SHARE: gather.on_part,
            UP: gather.on_part,
            DOWN: gather.on_down,
            WITNESS: gather.on_witness,
            ASK: self._on_ask,
            ANSWER: self._surveys.on_answer,
            TELL: self._surveys.on_tell,
            TRANSFER: self.transfers.on_transfer,
            GO: self.transfers.on_go,
            NUDGE: self.watchdog.on_nudge,
            FAREWELL: self._on_farewell,
            OFF: lambda peer, message: self.stand_down(message[1], quietly=True),
        }

    # Groups.

    def add_group(self, number: int, name: str, members: Sequence[int], timeout: float | None) -> Group:
        group = self.ledger.groups[number] = Group(number, name, members, self.ledger.rank, timeout)
        group.checked = not self.off
        group.broken_by = self.verdicts.ends_job
        return group

    def greet(self, rendezvous: int, members: Sequence[int], sequence: int) -> Call:
        """Start an all-gather that only proves that the members reach each other. No survey sees it."""
        group = Group(rendezvous, "", members, self.ledger.rank, None)
        channel = group.channel("hello")
        channel.count = sequence
        call = Call(0, group, channel, Request(CollectiveFingerPrint(op="hello"), 0), Site(()), 0, 0.0)
        self.collectives.post(call)
        return call

    def note_creation(self, name: str, members: Sequence[int], number: int, site: Site) -> None:
        self.ledger.creations.append((Creation(name, to_spans(members), number, site.key), site))

    def remove_group(self, group: Group, ending: Ending) -> None:
        self.ledger.retire(group, ending)
        if ending.how == "unwrapped":
            self._release_all(group)
        self.transfers.forget({channel.id for channel in group.channels.values()})
        for call in [c for c in self.ledger.open.values() if c.group is group and c.request.is_transfer]:
            if call.status == OPEN:
                self.ledger.close(call, CLOSED)

    # The life of a call: post, then wait while `holds`, then `forwarded` or raise `stopped_by`.

    def post(
        self,
        group: Group,
        request: Request,
        site: Site,
        caller: Caller,
        names: Names | None = None,
        handling: Ending | None = None,
    ) -> Call:
        ledger, verdicts = self.ledger, self.verdicts
        channel = group.channels.get(request.lane) or group.channel(request.lane)
        channel.count += 1
        ledger.serial = serial = ledger.serial + 1
        caller.since = now = ledger.clock()
        call = Call(serial, group, channel, request, site, caller.thread, now)
        if verdicts.latest:
            call.stopped_by = (
                verdicts.pending_error or group.broken_by or verdicts.stopped_rounds.get((channel.id, channel.count))
            )
            if call.stopped_by:
                call.status = CLOSED
                if (channel.id, channel.count) not in verdicts.stopped_rounds:
                    channel.count -= 1  # the call was never made
                return call
        if request.detail:
            call.detail = with_names(request.detail, *names) if names else request.detail
        if names:
            call.body = with_names(request.body, *names)
        if handling:
            call.handling = handling
        if self._strict and (request.hold == math.inf or site.expired_holds < _MAX_EXPIRED_HOLDS):
            call.hold_until = now + request.hold
        site.calls += 1
        caller.waits_for = ledger.open[serial] = call
        ledger.history.append(call)
        if ledger.journal:
            ledger.journal.called(call)
        if request.is_transfer:
            self.transfers.post(call)
        else:
            channel.unforwarded.append(call)
            self.collectives.post(call)
            if request.on_device:
                self.watchdog.saw_device_call(call)
        return call

    def holds(self, call: Call) -> bool:
        """Say whether a call must wait longer. When it need not, it counts as forwarded or stopped."""
        status = call.status
        if status != AGREED:
            if call.stopped_by:
                self.withdraw(call)
                return False
            if status == DISPUTED and self.ledger.clock() - call.time < _LONGEST_DISPUTE + (call.timeout or 0):
                return True
            if status == OPEN and call.hold_until:
                if self.ledger.clock() < call.hold_until:
                    return True
                call.hold_until = 0.0
                call.site.expired_holds += 1
        queue = call.channel.unforwarded
        if len(queue) > 1 and not call.request.is_transfer:
            # Other threads' earlier calls go first, and must not make this one block.
            ahead = [other for other in queue[:] if other.serial < call.serial and other.thread != call.thread]
            for earlier in ahead:
                earlier.hold_until = 0.0
            if ahead:
                return True
        call.forwarded = not call.stopped_by
        return False

    def withdraw(self, call: Call) -> None:
        """Give up a call's place in its channel's order, once the backend has it or never will."""
        if call in call.channel.unforwarded:
            call.channel.unforwarded.remove(call)

    # Time and messages.

    def tick(self) -> None:
        if self.off:
            return
        now = self.ledger.clock()
        self._surveys.tick(now)
        self.inquiry.tick(now)
        self.watchdog.tick(now)
        if now - self._tidied_at > _TIDY_SECONDS:
            self._tidied_at = now
            self.collectives.tidy()
            self.transfers.tidy()
        if self.collectives.dropped and not self._said_dropped:
            self._said_dropped = True
            self._host.say_once("dropping", f"rank {self.ledger.rank} is too far ahead, so some calls are not compared")
        if self.transfers.is_overrun():
            self.stand_down(f"rank {self.ledger.rank} has thousands of receives behind one from any source")
        if self.verdicts.latest:
            self.verdicts.wake_the_stuck(now)
            if self.verdicts.must_terminate(now):
                self.say_farewell(Ending("exited", ours=True))
                self._host.terminate()

    def is_needed_promptly(self) -> bool:
        """Say whether a peer may be waiting on this rank's reply while no caller here is listening."""
        if self.ledger.clock() < self._alert_until:
            return True
        if not self._strict or not self.ledger.open:
            return False
        newest = next(reversed(self.ledger.open.values()))
        return bool(self.transfers.behind_any_source) or (newest.forwarded and not newest.group.route.direct)

    def on_message(self, peer: int, message: Message) -> None:
        if not self.off:
            self.handlers[message[0]](peer, message)
        elif message[0] not in (OFF, FAREWELL):
            self._transport.send((peer,), (OFF, self.off))

    def on_gone(self, peer: int) -> None:
        if not self.off:
            self._surveys.on_gone(peer)
            if peer not in self.ledger.farewells:
                self.watchdog.on_departure(peer, killed=True)

    def on_broken(self, peer: int) -> None:
        low, high = sorted((self.ledger.rank, peer))
        self.stand_down(f"the helper lost messages between rank {low} and rank {high}")

    def stand_down(self, reason: str, quietly: bool = False) -> None:
        """Stop checking, here and everywhere, and let every call go."""
        if self.off:
            return
        self.off = reason
        for group in self.ledger.groups.values():
            group.checked = False
        self._release_all(None)
        try:
            self._transport.send(self._transport.connected(), (OFF, reason))
        finally:
            if not quietly:
                self._host.say_once("off", f"the job goes on unchecked: {reason}")

    def say_farewell(self, ending: Ending) -> None:
        self.ledger.ending = ending
        self._transport.send(self._transport.connected(), (FAREWELL, pack(self.snapshots.take(SURVEYED_HISTORY))))

    def _release_all(self, group: Group | None) -> None:
        for call in list(self.ledger.open.values()):
            if group in (None, call.group):
                self.collectives.close(call, CLOSED)

    def _on_farewell(self, peer: int, message: Message) -> None:
        self.ledger.farewells[peer] = message[1]
        self.watchdog.on_departure(peer, killed=False)

    def _on_ask(self, peer: int, message: Message) -> None:
        self.watchdog.was_asked(peer)
        self._surveys.on_ask(peer, message)

    def _answer(self, asked: Any) -> tuple[bytes, dict[int, bytes]]:
        question, ledger = Question(*asked), self.ledger
        self.watchdog.was_asked(ledger.rank)
        self._alert_until = ledger.clock() + _ALERT_SECONDS
        state = self.snapshots.take(SURVEYED_HISTORY * (ledger.rank in question.detailed), question.with_locals)
        return pack(state), {rank: ledger.farewells[rank] for rank in question.farewells if rank in ledger.farewells}

    def _obey(self, order: Any) -> None:
        match order:
            case ("verdict", verdict):
                self.verdicts.carry_out(unpack(Verdict, verdict))
            case ("said", topic):
                self.inquiry.note_said(topic)
            case ("stand_down", reason):
                self.stand_down(reason)
            case ("unwrap", number) if number in self.ledger.groups:
                self.remove_group(self.ledger.groups[number], Ending("unwrapped"))
            case (("release" | "settle") as action, channel, sequence, rank) if rank in (None, self.ledger.rank):
                for call in [c for c in self.ledger.open.values() if (c.channel.id, c.sequence) == (channel, sequence)]:
                    call.hold_until = 0.0
                    if action == "settle":
                        self.collectives.close(call, AGREED)
