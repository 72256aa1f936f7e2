"""A part of another store's keys."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from rankcheck.store.base import Store


class PrefixStore:
    """Puts `prefix` and a slash before every key of another store, ours or torch's."""

    def __init__(self, prefix: str, store: Store) -> None:
        self.underlying_store: Any = store  # it needs more than `Store` only for the methods that are called
        self._prefix = f"{prefix}/"

    @property
    def timeout(self) -> timedelta:
        timeout: timedelta = self.underlying_store.timeout
        return timeout

    def set_timeout(self, timeout: timedelta) -> None:
        self.underlying_store.set_timeout(timeout)

    def set(self, key: str, value: bytes | str) -> None:
        self.underlying_store.set(self._prefix + key, value)

    def multi_set(self, keys: list[str], values: Sequence[bytes | str]) -> None:
        self.underlying_store.multi_set(self._all(keys), values)

    def get(self, key: str) -> bytes:
        return bytes(self.underlying_store.get(self._prefix + key))

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return list(self.underlying_store.multi_get(self._all(keys)))

    def add(self, key: str, amount: int) -> int:
        return int(self.underlying_store.add(self._prefix + key, amount))

    def append(self, key: str, value: bytes | str) -> None:
        self.underlying_store.append(self._prefix + key, value)

    def compare_set(self, key: str, expected_value: bytes | str, desired_value: bytes | str) -> bytes:
        return bytes(self.underlying_store.compare_set(self._prefix + key, expected_value, desired_value))

    def check(self, keys: list[str]) -> bool:
        return bool(self.underlying_store.check(self._all(keys)))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self.underlying_store.wait(self._all(keys), self.timeout if timeout is None else timeout)

    def delete_key(self, key: str) -> bool:
        return bool(self.underlying_store.delete_key(self._prefix + key))

    def num_keys(self) -> int:
        """Return how many keys the whole underlying store has, as torch does."""
        return int(self.underlying_store.num_keys())

    def _all(self, keys: list[str]) -> list[str]:
        if isinstance(keys, str):
            raise TypeError(f"several keys are given as a list, not as {keys!r}")
        return [self._prefix + key for key in keys]


def host_of(store: Store) -> str:
    """Return the host that serves a store, or "" if it has none."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", ""))
