"""The data of a store, and the requests that read and change it. No waiting and no I/O."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

SET: Final = 1
GET: Final = 2
ADD: Final = 3
COMPARE_SET: Final = 4
APPEND: Final = 5
DELETE: Final = 6
CHECK: Final = 7
COUNT: Final = 8
WAIT: Final = 9

BLOCKING = (GET, WAIT)  # these are carried out only once all their keys are set
MAX_BYTES = 32 << 20  # of a request, and of a reply

Keys = Sequence[str]


class Table:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._handlers: dict[int, Callable[..., Any]] = {
            SET: self._set,
            GET: self._get,
            ADD: self._add,
            COMPARE_SET: self._compare_set,
            APPEND: self._append,
            DELETE: lambda keys: self._values.pop(keys[0], None) is not None,
            CHECK: lambda keys: not self.unset(keys),
            COUNT: lambda keys: len(self._values),
            WAIT: lambda keys: None,
        }

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def unset(self, keys: Keys) -> list[str]:
        return [key for key in keys if key not in self._values]

    def apply(self, kind: int, keys: Keys, values: Sequence[bytes]) -> Any:
        """Carry out a request. Raise ValueError for one that the data does not allow."""
        return self._handlers[kind](keys, *values)

    def _set(self, keys: Keys, *values: bytes) -> None:
        self._values.update(zip(keys, values))

    def _get(self, keys: Keys) -> list[bytes]:
        found = [self._values[key] for key in keys]
        if sum(map(len, found)) > MAX_BYTES:
            raise ValueError(f"the values asked for hold more than {MAX_BYTES} bytes")
        return found

    def _add(self, keys: Keys, amount: bytes) -> bytes:
        try:
            total = int(self._values.get(keys[0], b"0")) + int(amount)
        except ValueError:
            raise ValueError(f"cannot add to {keys[0]!r}, which does not hold an integer") from None
        self._values[keys[0]] = written = b"%d" % total
        return written

    def _compare_set(self, keys: Keys, expected: bytes, desired: bytes) -> bytes:
        if self._values.get(keys[0], b"") == expected:
            self._values[keys[0]] = desired
        return self._values.get(keys[0], expected)  # as torch answers for a key that stays unset

    def _append(self, keys: Keys, more: bytes) -> None:
        held = self._values.get(keys[0], b"")
        if len(held) + len(more) > MAX_BYTES:
            raise ValueError(f"{keys[0]!r} would hold more than {MAX_BYTES} bytes")
        self._values[keys[0]] = held + more
