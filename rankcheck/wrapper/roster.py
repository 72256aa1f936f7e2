"""The ranks that this one knows of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rankcheck.helper.meeting import Card


class Roster:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.ranks: Sequence[int] = (rank,)
        self.cards: Mapping[int, Card] = {}
        self.job = ""
        self.whole = False  # every rank knows every other; after `wrap` on a subgroup they do not
        self.unresponsive: set[int] = set()

    def add(self, cards: Sequence[Card], meeting: int, whole: bool) -> None:
        self.cards = {**self.cards, **{card.rank: card for card in cards}}
        self.ranks = sorted(self.cards)
        self.job = self.job or f"{meeting:016x}"[-8:]
        self.whole |= whole

    def others(self) -> list[int]:
        return [rank for rank in self.ranks if rank != self.rank]

    def leaves(self) -> set[int]:
        """Return the ranks that cannot be asked to pass a message on."""
        return self.unresponsive if self.whole else set(self.ranks)
