"""What the layers above need of a network: ordered messages between ranks, and word of a rank's end."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final, Protocol

Message = tuple[Any, ...]
"""Anything that msgpack carries. The first item is one of the kinds below."""

WELCOME: Final = 0  # the transport's own: a connection was admitted
SHARE: Final = 1  # all-gather: one rank's fingerprint, to every member of a small group
UP: Final = 2  # all-gather: a subtree's folded fingerprints
DOWN: Final = 3  # all-gather: the whole group's
WITNESS: Final = 4  # all-gather: a copy that outlives its sender
ASK: Final = 5  # survey
ANSWER: Final = 6
TELL: Final = 7
TRANSFER: Final = 8  # a send or a receive was posted
GO: Final = 9  # an any-source receive could take this send
NUDGE: Final = 10  # please start a survey
FAREWELL: Final = 11
OFF: Final = 12  # checking has stopped
STATUS: Final = 13  # between `rankcheck status` and a rank

GUEST: Final = -1  # the rank given by a client that is no part of the job


class Receiver(Protocol):
    def on_message(self, peer: int, message: Message) -> None:
        """Handle a message. Those from one peer arrive in the order in which it sent them."""

    def on_gone(self, peer: int) -> None:
        """Note that a peer's process has ended. Everything that it sent has been delivered."""

    def on_broken(self, peer: int) -> None:
        """Note that a peer is alive, but that messages to or from it may have been lost."""


class Transport(Protocol):
    rank: int
    gone: set[int]
    cut_off: set[int]  # a working connection to these has ended

    def send(self, peers: Iterable[int], message: Message) -> None:
        """Send without blocking. A message to a rank that is gone is dropped."""

    def connected(self) -> list[int]:
        """Return the peers to which a connection is open."""
