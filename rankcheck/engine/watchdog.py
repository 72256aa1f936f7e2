"""Decide when a survey is wanted, and get word of that to the one rank that should lead it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rankcheck.engine.calls import Call
from rankcheck.engine.inquiry import Inquiry, rest_between_surveys
from rankcheck.engine.ledger import Ledger
from rankcheck.engine.roster import Roster
from rankcheck.helper import NUDGE, WIDTH, Message, Transport, family, patience

_FIRST_LOOK = 0.5
_FIRST_LOOK_AFTER_A_DEPARTURE = 0.02
_LONGEST_PAUSE = 2.0
_LONGEST_OVERDUE_HOLD = 10.0
_MAX_TURNS = 1024


class Watchdog:
    def __init__(self, ledger: Ledger, roster: Roster, transport: Transport, inquiry: Inquiry) -> None:
        self._ledger = ledger
        self._roster = roster
        self._transport = transport
        self._inquiry = inquiry
        self._asked_at = -_LONGEST_PAUSE
        self._nudged: tuple[float, int, bool, Sequence[int]] | None = None  # when, whom, urgently, among whom
        self._last_on_device: Call | None = None
        self._turns: set[tuple[int, int]] = set()
        self._order_check_at: float | None = None
        ledger.alarm = lambda call: self.want(True, call.group.members)

    def was_asked(self, leader: int) -> None:
        self._asked_at = self._ledger.clock()
        self._nudged = None
        self._roster.unresponsive.discard(leader)

    def want(self, urgent: bool, members: Sequence[int] = (), detailed: bool = False) -> None:
        if self._nudged and self._nudged[2] >= urgent and not detailed:
            return
        superior = self._superior(members)
        if superior is None:
            self._inquiry.request(urgent, detailed)
        else:
            self._nudged = (self._ledger.clock(), superior, urgent, members)
            self._transport.send((superior,), (NUDGE, urgent, detailed))

    def on_nudge(self, peer: int, message: Message) -> None:
        self.want(message[1], detailed=message[2])

    def on_departure(self, peer: int, killed: bool) -> None:
        if self._nudged and self._nudged[1] == peer:
            self._nudge_again()
        needed = next((call for call, _ in self._watched() if peer in call.group.members), None)
        if needed or (killed and self._roster.whole):  # in a tree, those who wait may not have noticed
            self.want(True, needed.group.members if needed else ())

    def saw_device_call(self, call: Call) -> None:
        """Have the order of calls compared whenever this rank moves between device groups in a new way."""
        last, self._last_on_device = self._last_on_device, call
        if last and last.group is not call.group and len(self._turns) < _MAX_TURNS:
            turn = (last.site.key, call.site.key)
            if turn not in self._turns:
                self._turns.add(turn)
                self._order_check_at = self._order_check_at or call.time + _FIRST_LOOK / 2

    def tick(self, now: float) -> None:
        if self._order_check_at and now > self._order_check_at and self._last_on_device:
            self._order_check_at = None
            self.want(False, self._last_on_device.group.members, detailed=True)
        if self._nudged and now - self._nudged[0] > self._patience_with_superior():
            self._roster.unresponsive.add(self._nudged[1])
            self._nudge_again()
        for call, since in self._watched():
            age, timeout = now - since, call.timeout if now - since > _FIRST_LOOK else None
            if timeout and age > timeout + (0 if call.request.on_device else _LONGEST_OVERDUE_HOLD):
                call.hold_until = 0.0  # no verdict has come, so leave it to the backend
            marks = [since + self._first_look(call), since + self._ledger.settings.warn_after]
            marks += [since + timeout] if timeout else []
            if age > _FIRST_LOOK:
                marks.append(self._asked_at + min(max(age / 2, _FIRST_LOOK), _LONGEST_PAUSE))
            if any(self._asked_at < mark <= now for mark in marks):
                self.want(False, call.group.members)

    def _watched(self) -> Iterator[tuple[Call, float]]:
        for caller in list(self._ledger.callers.values()):
            if (call := caller.waits_for) and not call.stopped_by:
                yield call, caller.since
        unsettled = self._ledger.open.values()
        for calls in (unsettled, reversed(unsettled)):
            if call := next((call for call in calls if call.must_be_matched), None):
                yield call, call.time

    def _first_look(self, call: Call) -> float:
        departed = self._ledger.farewells.keys() | self._transport.gone
        needed = call.group.members if call.peer is None else (call.peer,)
        return _FIRST_LOOK_AFTER_A_DEPARTURE if departed and not departed.isdisjoint(needed) else _FIRST_LOOK

    def _nudge_again(self) -> None:
        if nudged := self._nudged:
            self._nudged = None
            self.want(nudged[2], nudged[3])

    def _ancestors(self) -> tuple[int, ...]:
        return family(self._ledger.rank, self._roster.ranks).ancestors if self._roster.whole else ()

    def _superior(self, members: Sequence[int]) -> int | None:
        """Return the next rank up that can be expected to answer, or None if this one should lead."""
        lowest = self._roster.ranks[:WIDTH] if self._roster.whole else sorted(members)[:WIDTH]
        away = (self._transport.gone, self._ledger.farewells, self._roster.unresponsive)
        ranks = (rank for rank in (*self._ancestors(), *lowest) if rank < self._ledger.rank)
        return next((rank for rank in ranks if not any(rank in some for some in away)), None)

    def _patience_with_superior(self) -> float:
        # Ranks nearer the top give up first, so that a frozen leader gets one successor and not thousands.
        size = len(self._roster.ranks)
        place = 0.4 * len(self._ancestors()) + 0.02 * min(self._ledger.rank, WIDTH)
        return rest_between_surveys(size) + patience(size - 1) + place
