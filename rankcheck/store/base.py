"""What rankcheck needs of a key-value store. Torch's stores fit as they are."""

from __future__ import annotations

from datetime import timedelta
from typing import Protocol


class Store(Protocol):
    def set(self, key: str, value: bytes | str, /) -> None:
        """Store a value."""

    def get(self, key: str, /) -> bytes:
        """Return a value, waiting up to the store's timeout for the key to be set."""

    def multi_get(self, keys: list[str], /) -> list[bytes]:
        """Return several values in one request."""

    def add(self, key: str, amount: int, /) -> int:
        """Add to a counter that starts at 0, and return the sum."""

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str, /) -> bytes:
        """Set a key if it holds `expected`, where empty means unset. Return what it then holds."""

    def check(self, keys: list[str], /) -> bool:
        """Say whether all the keys are set, without waiting."""

    def wait(self, keys: list[str], timeout: timedelta, /) -> None:
        """Return when all the keys are set. Raise a RuntimeError when the timeout is up."""
