"""The rendezvous: ranks leave their cards in the job's store, and decide once whether it is checked."""

from __future__ import annotations

import contextlib
import hashlib
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from rankcheck._ranks import fold, name_ranks
from rankcheck._records import pack, unpack
from rankcheck.helper.addresses import LOOPBACK
from rankcheck.helper.tcp import Endpoint
from rankcheck.store import Store

WORLD = "world"  # the topic of the meeting at which a default group starts
_JUDGE_SECONDS = 5.0


@dataclass(frozen=True)
class Card:
    """What a rank tells the others about itself."""

    rank: int
    host: str = ""
    pid: int = 0
    device: str = ""
    endpoint: Endpoint | None = None
    network: str = ""  # equal for ranks that share a loopback interface and may use it
    terms: dict[str, str] = field(default_factory=dict)  # what all ranks must have alike
    problem: str = ""  # why this rank cannot be checked


@dataclass(frozen=True)
class Decision:
    by: int  # the rank that decided, and so the one that says why
    cards: tuple[Card, ...] = ()
    one_host: bool = False
    refusal: str = ""
    id: int = 0  # a number that no other meeting has


def stable_hash(*parts: object) -> int:
    """Return 63 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


class Meeting:
    """One meeting of `members`. It costs each rank about seven store requests, whatever their number."""

    def __init__(self, store: Store, topic: str, rank: int, members: Sequence[int], visiting: bool = True) -> None:
        """A rank that is not `visiting` yet only looks at the meeting that it will come to next."""
        self.rank = rank
        self.members = members
        self._store = store
        # A store can outlive an attempt and a world, so keys hold the restart count and the visit.
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"rankcheck/{restart}/{topic}/{len(members)}"
        visit = store.add(f"{prefix}/visits/{rank}", int(visiting)) + (not visiting)
        self.name = f"{prefix}/{visit}"

    def arrive(self, card: Card) -> None:
        """Leave a card, without waiting. The last rank to do so decides."""
        self._store.set(self._card_key(self.rank), pack(card))
        if self._store.add(f"{self.name}/arrived", 1) == len(self.members):
            packed = self._store.multi_get([self._card_key(rank) for rank in self.members])
            self._propose("decision", _decide(self.rank, [unpack(Card, data) for data in packed]))

    def absent(self, store: Store | None = None) -> list[int]:
        """Return the members that have left no card. Another thread must pass its own `store` client."""
        return [rank for rank in self.members if not (store or self._store).check([self._card_key(rank)])]

    def decision(self, seconds: float, why_absent: str) -> Decision:
        """Wait for the decision. If it is not made in time, it is that the job goes unchecked."""
        if not self._is_decided_within(seconds) and (
            self._store.add(f"{self.name}/judges", 1) == 1 or not self._is_decided_within(_JUDGE_SECONDS)
        ):
            absent = self.absent()
            if absent or not self._is_decided_within(_JUDGE_SECONDS):
                reason = f"{name_ranks(absent)} {why_absent}" if absent else "the ranks did not meet in time"
                return self._propose("decision", Decision(self.rank, refusal=reason))
        return _read(self._store.get(f"{self.name}/decision"))

    def call_off(self, reason: str) -> Decision:
        """Withdraw after the decision, because the helpers cannot reach each other. The first reason wins."""
        return self._propose("off", Decision(self.rank, refusal=reason))

    def called_off(self) -> Decision | None:
        key = f"{self.name}/off"
        return _read(self._store.get(key)) if self._store.check([key]) else None

    def _is_decided_within(self, seconds: float) -> bool:
        keys = [f"{self.name}/decision"]
        if seconds > 0:
            with contextlib.suppress(RuntimeError):
                self._store.wait(keys, timedelta(seconds=seconds))
                return True
        return self._store.check(keys)

    def _propose(self, key: str, decision: Decision) -> Decision:
        return _read(self._store.compare_set(f"{self.name}/{key}", "", zlib.compress(pack(decision), 1)))

    def _card_key(self, rank: int) -> str:
        return f"{self.name}/card/{rank}"


def _read(data: bytes) -> Decision:
    return unpack(Decision, zlib.decompress(data))


def _decide(rank: int, cards: list[Card]) -> Decision:
    by_rank = {card.rank: card for card in cards}
    for problem, ranks in fold(by_rank, lambda r: by_rank[r].problem).items():
        if problem:
            return Decision(rank, refusal=f"on {name_ranks(ranks)}, {problem}")
    for term in cards[0].terms:
        values = fold(by_rank, lambda r, term=term: by_rank[r].terms.get(term))  # type: ignore[misc]
        if len(values) > 1:
            sides = " but ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in list(values.items())[:4])
            return Decision(rank, refusal=f"{term} is {sides}")
    one_host = all(card.network and card.network == cards[0].network for card in cards)
    book = [replace(card, network="", terms={}) for card in cards]
    if one_host:
        book = [replace(c, endpoint=replace(c.endpoint, address=LOOPBACK)) if c.endpoint else c for c in book]
    return Decision(rank, tuple(book), one_host, id=stable_hash(os.urandom(16)))
