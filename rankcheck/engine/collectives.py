"""Match collectives: post each call's fingerprint, and judge it when the others' are in."""

from __future__ import annotations

from collections.abc import Collection

from rankcheck.engine.calls import Call
from rankcheck.engine.ledger import Ledger
from rankcheck.fingerprint import agree
from rankcheck.helper import MAX_ROUNDS, SHARE, AllGather, Fold, Transport
from rankcheck.model import CLOSED, CREATE, OPEN

MAX_OPEN = MAX_ROUNDS // 2


class Collectives:
    def __init__(self, ledger: Ledger, transport: Transport) -> None:
        self.dropped = 0  # calls that were never compared
        self.gather = AllGather(transport, self._done, self._differ, ledger.settings.mode == "watch")
        self._ledger = ledger
        self._ignore = ledger.settings.ignore

    def post(self, call: Call) -> None:
        request, route = call.request, call.group.route
        detail = call.detail if route.direct else None
        site = call.site.compared_key
        share = (SHARE, call.channel.id, call.sequence, call.body, site, request.checksum, detail)
        self.gather.contribute(route, share, call)
        if len(self._ledger.open) > MAX_OPEN:
            self._drop_oldest()

    def close(self, call: Call, status: str) -> None:
        self.gather.discard(call.channel.id, call.sequence)
        self._ledger.close(call, status)

    def others_are_waiting(self) -> bool:
        return any(entry.owner is None for entry in self.gather.rounds.values())

    def tidy(self) -> None:
        """Drop the rounds that can no longer finish, because a part of them was dropped."""
        for call in list(self._ledger.open.values()):
            if call.status == OPEN and call.sequence < call.channel.last_agreed:
                self._drop(call)
        if len(self.gather.rounds) > len(self._ledger.open):
            groups = (*self._ledger.groups.values(), *self._ledger.retired)
            counts = {channel.id: channel.count for group in groups for channel in group.channels.values()}
            for (channel, sequence), entry in list(self.gather.rounds.items()):
                if entry.owner is None and sequence <= counts.get(channel, 0):
                    self.gather.discard(channel, sequence)

    def _drop_oldest(self) -> None:
        calls = self._ledger.open.values()
        if oldest := next((c for c in calls if c.status == OPEN and c.forwarded and not c.request.is_transfer), None):
            self._drop(oldest)

    def _drop(self, call: Call) -> None:
        self.dropped += 1
        self.close(call, CLOSED)

    def _done(self, call: Call, fold: Fold | None) -> None:
        if fold:
            unequal = len(fold.bodies) > 1 and not agree(frozenset(fold.bodies), self._ignore)
            if unequal or (fold.checksum and "splits" not in self._ignore):
                self._ledger.dispute(call)
                return
            self.gather.discard(call.channel.id, call.sequence)
            if call.site.compared_key and call.request.op != CREATE:
                for site, rank in fold.sites.items():
                    if site != call.site.key:
                        self._ledger.note_split(call, site, rank)
        call.channel.last_agreed = call.sequence
        self._ledger.close(call)

    def _differ(self, call: Call, bodies: Collection[bytes]) -> None:
        if not agree(frozenset(bodies), self._ignore):
            self._ledger.dispute(call)
