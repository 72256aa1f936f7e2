"""A store for the threads of one process."""

from __future__ import annotations

import threading
from typing import Any

from rankcheck.errors import DistStoreError
from rankcheck.store.client import DEFAULT_TIMEOUT, Client, timed_out
from rankcheck.store.table import BLOCKING, Table


class HashStore(Client):
    """A store in this process's memory, for ranks that are threads."""

    def __init__(self) -> None:
        super().__init__(DEFAULT_TIMEOUT)
        self._table = Table()
        self._changed = threading.Condition()

    def _carry_out(self, kind: int, keys: list[str], values: list[bytes], seconds: float) -> Any:
        with self._changed:
            if kind not in BLOCKING:
                self._changed.notify_all()
            elif not self._changed.wait_for(lambda: not self._table.unset(keys), seconds):
                raise timed_out(self._table.unset(keys), seconds)
            try:
                return self._table.apply(kind, keys, values)
            except ValueError as error:
                raise DistStoreError(str(error)) from None
