"""The all-gather of fingerprints, in which equal ones fold into one with a set of ranks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rankcheck.fingerprint import MODULUS
from rankcheck.helper.transport import DOWN, SHARE, UP, WITNESS, Message, Transport
from rankcheck.helper.tree import family

MAX_DIRECT = 8  # in a larger group, a message to every member costs more than the tree's extra hops
MAX_ROUNDS = 8192
_MAX_SITES = 4

Runs = tuple[tuple[int, int], ...]  # group ranks, as (start, stop)


class Fold(NamedTuple):
    bodies: dict[bytes, Runs]
    sites: dict[int, int]  # a few of the call sites, each with a global rank that called from it
    checksum: int


class Route:
    """Whom one rank talks to in the all-gathers of one group."""

    __slots__ = ("children", "direct", "members", "parent", "position")

    def __init__(self, rank: int, members: Sequence[int]) -> None:
        self.members = members
        self.position = members.index(rank)
        self.direct = len(members) <= MAX_DIRECT
        if self.direct:
            self.parent: tuple[int, ...] = ()
            self.children = tuple(member for member in members if member != rank)
        else:
            ancestors, self.children = family(self.position, members)
            self.parent = ancestors[:1]


class Round:
    """One all-gather. It exists from the first word of it, which may come before this rank's own call."""

    __slots__ = ("own", "owner", "parts", "route")

    def __init__(self) -> None:
        self.parts: dict[int, Message] = {}
        self.own: Message = ()
        self.owner: Any = None
        self.route: Route | None = None


class AllGather:
    """`done(owner, None)` means that all shares were equal. `differ` is early word that some are not."""

    def __init__(
        self,
        transport: Transport,
        done: Callable[[Any, Fold | None], None],
        differ: Callable[[Any, Collection[bytes]], None],
        witnessed: bool,
    ) -> None:
        self.rounds: dict[tuple[int, int], Round] = {}
        self._transport = transport
        self._done = done
        self._differ = differ
        self._witnessed = witnessed  # a rank may die of its call, so a copy must have left by then
        self._witness: deque[tuple[int, Message]] = deque(maxlen=256)

    def contribute(self, route: Route, share: Message, owner: Any) -> None:
        """Add this rank's share: (SHARE, channel, sequence, body, site, checksum, detail)."""
        if route.direct:
            self._transport.send(route.children, share)
        elif self._witnessed and route.children:
            self._transport.send(route.parent or route.children[:1], (WITNESS, *share[1:6], None))
        key = share[1:3]
        entry = self.rounds.get(key)
        if entry is None:
            entry = self.rounds[key] = Round()
        entry.own, entry.owner, entry.route = share, owner, route
        if entry.parts or not route.children:
            self._advance(key, entry, route)

    def on_part(self, peer: int, message: Message) -> None:
        """Handle SHARE and UP."""
        key = message[1:3]
        entry = self.rounds.get(key)
        if entry is None:
            if len(self.rounds) >= MAX_ROUNDS:
                return  # the peer is far ahead; our own call will be counted as not compared
            entry = self.rounds[key] = Round()
        entry.parts[peer] = message
        if entry.route:
            self._advance(key, entry, entry.route)

    def on_down(self, peer: int, message: Message) -> None:
        entry = self.rounds.get(message[1:3])
        if entry and entry.route:
            self._finish(message[1:3], entry, entry.route, Fold(*message[3]))

    def on_witness(self, peer: int, message: Message) -> None:
        self._witness.append((peer, message))

    def discard(self, channel: int, sequence: int) -> None:
        self.rounds.pop((channel, sequence), None)

    def heard(self, channel: int, sequence: int) -> Iterator[tuple[int, bytes, int]]:
        """Yield (rank, fingerprint, site) for what the neighbours said of their own part in a round."""
        entry = self.rounds.get((channel, sequence))
        for peer, part in (*(entry.parts.items() if entry else ()), *self._witness):
            if part[1:3] != (channel, sequence):
                continue
            if part[0] == UP:  # a subtree's head folds itself in first
                yield peer, next(iter(part[3][0])), next(iter(part[3][1]), 0)
            else:
                yield peer, part[6] or part[3], part[4]

    def _advance(self, key: tuple[int, int], entry: Round, route: Route) -> None:
        own, parts = entry.own, entry.parts
        complete = len(parts) >= len(route.children)
        if route.direct:
            body, site = own[3], own[4]
            for part in parts.values():
                if part[3] != body or part[4] != site:
                    break
            else:
                if not complete:
                    return
                if not own[5]:
                    del self.rounds[key]
                    self._done(entry.owner, None)
                    return
        fold = _merge(_as_fold(rank, part, route) for rank, part in ((self._transport.rank, own), *parts.items()))
        if complete and not route.parent:
            self._finish(key, entry, route, fold)
            return
        if complete:
            self._transport.send(route.parent, (UP, *key, fold))
        if len(fold.bodies) > 1:
            self._differ(entry.owner, fold.bodies)

    def _finish(self, key: tuple[int, int], entry: Round, route: Route, fold: Fold) -> None:
        if not route.direct:
            self._transport.send(route.children, (DOWN, *key, fold))
        # The round stays until its owner discards it: after a mismatch its parts are evidence.
        entry.route = None
        self._done(entry.owner, fold)


def _as_fold(rank: int, part: Message, route: Route) -> Fold:
    if part[0] != SHARE:
        return Fold(*part[3])
    position = route.members.index(rank) if route.direct else route.position
    return Fold({part[3]: ((position, position + 1),)}, {part[4]: rank} if part[4] else {}, part[5])


def _merge(folds: Iterable[Fold]) -> Fold:
    runs: dict[bytes, list[tuple[int, int]]] = {}
    sites: dict[int, int] = {}
    checksum = 0
    for fold in folds:
        for body, more in fold.bodies.items():
            runs.setdefault(body, []).extend(more)
        for site, rank in fold.sites.items():
            if site in sites or len(sites) < _MAX_SITES:
                sites[site] = min(rank, sites.get(site, rank))
        checksum += fold.checksum
    return Fold({body: _joined(some) for body, some in runs.items()}, sites, checksum % MODULUS)


def _joined(runs: list[tuple[int, int]]) -> Runs:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(runs):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return tuple(joined)
