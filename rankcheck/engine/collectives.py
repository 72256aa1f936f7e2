"""Match collectives: send each call's fingerprint, and compare when the others' are in."""

from __future__ import annotations

import weakref
from collections.abc import Collection

from rankcheck.engine.calls import CallLog
from rankcheck.engine.context import Context
from rankcheck.engine.divergences import CallsiteDivergences
from rankcheck.engine.groups import Groups
from rankcheck.fingerprint import agree
from rankcheck.helper import MAX_ROUNDS, AllGather, Route, Share, Up
from rankcheck.model import AGREE, CLOSE, CREATE, DIFFER, OPEN, Call, CallEvent, Group

_MAX_OPEN = MAX_ROUNDS // 2  # beyond this the oldest call is dropped, before a peer would stop listening


class Collectives:
    """Compares the nth call of each channel with the other members' nth calls."""

    def __init__(self, context: Context, log: CallLog, groups: Groups, divergences: CallsiteDivergences) -> None:
        self.dropped = 0  # calls that were never compared
        self.gather = AllGather(context.outbox, self._done, self._differ, witnessed=not context.is_strict)
        self._rank = context.rank
        self._ignore = context.settings.ignore
        self._log = log
        self._groups = groups
        self._divergences = divergences
        self._routes: weakref.WeakKeyDictionary[Group, Route] = weakref.WeakKeyDictionary()

    def route(self, group: Group) -> Route:
        return self._routes.get(group) or self._routes.setdefault(group, Route(self._rank, group.members))

    def post(self, call: Call) -> None:
        route = self.route(call.group)
        detail = call.detail if route.direct else None
        share = Share(call.channel.id, call.sequence, call.body, call.site.compared_key, call.request.checksum, detail)
        self.gather.contribute(route, share, call)
        if len(self._log.open) > _MAX_OPEN:
            self._drop_oldest()

    def close(self, call: Call, event: CallEvent) -> None:
        """End a call's comparison without waiting for its round."""
        self.gather.discard(call.channel.id, call.sequence)
        self._log.move(call, event)

    def others_are_waiting(self) -> bool:
        return any(entry.owner is None for entry in self.gather.rounds.values())

    def tidy(self) -> None:
        """Drop the rounds that can no longer finish, because a part of them was dropped."""
        for call in list(self._log.open.values()):
            if call.status is OPEN and call.sequence < call.channel.last_agreed:
                self._drop(call)
        if len(self.gather.rounds) > len(self._log.open):
            counts = {channel.id: channel.count for group in self._groups for channel in group.channels.values()}
            for (channel, sequence), entry in list(self.gather.rounds.items()):
                if entry.owner is None and sequence <= counts.get(channel, 0):
                    self.gather.discard(channel, sequence)

    def _drop_oldest(self) -> None:
        calls = self._log.open.values()
        if oldest := next((c for c in calls if c.status is OPEN and c.forwarded and not c.request.is_transfer), None):
            self._drop(oldest)

    def _drop(self, call: Call) -> None:
        self.dropped += 1
        self.close(call, CLOSE)

    def _done(self, call: Call, fold: Up | None) -> None:
        if fold:
            unequal = len(fold.bodies) > 1 and not agree(frozenset(fold.bodies), self._ignore)
            if unequal or (fold.checksum and "splits" not in self._ignore):
                self._log.move(call, DIFFER)
                return
            self.gather.discard(call.channel.id, call.sequence)
            if call.site.compared_key and call.request.op != CREATE:
                for site, rank in fold.sites.items():
                    if site != call.site.key:
                        self._divergences.note(call, site, rank)
        call.channel.last_agreed = call.sequence
        self._log.move(call, AGREE)

    def _differ(self, call: Call, bodies: Collection[bytes]) -> None:
        if not agree(frozenset(bodies), self._ignore):
            self._log.move(call, DIFFER)
