"""Keep our own frames from being the ones that exceed the recursion limit."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

_HEADROOM = 100  # frames; describing a new call takes about a third of that
_lock = threading.RLock()


@contextlib.contextmanager
def headroom() -> Iterator[None]:
    with _lock:
        sys.setrecursionlimit(sys.getrecursionlimit() + _HEADROOM)
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(sys.getrecursionlimit() - _HEADROOM)
