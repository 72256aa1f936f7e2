"""The ranks that this one knows of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rankcheck.model import PeerInfo


class Roster:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.ranks: Sequence[int] = (rank,)
        self.peers: Mapping[int, PeerInfo] = {}
        self.job = ""
        self.whole = False  # every rank knows every other; after `wrap` on a subgroup they do not
        self.unresponsive: set[int] = set()

    def add(self, peers: Sequence[PeerInfo], rendezvous: int, whole: bool) -> None:
        self.peers = {**self.peers, **{peer.rank: peer for peer in peers}}
        self.ranks = sorted(self.peers)
        self.job = self.job or f"{rendezvous:016x}"[-8:]
        self.whole |= whole

    def others(self) -> list[int]:
        return [rank for rank in self.ranks if rank != self.rank]

    def leaves(self) -> set[int]:
        """Return the ranks that cannot be asked to pass a message on."""
        return self.unresponsive if self.whole else set(self.ranks)
