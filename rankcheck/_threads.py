"""Threads of our own."""

import threading
from collections.abc import Callable

OWN_THREAD = "rankcheck"  # a thread of this name makes no call, so it cannot break a deadlock


def own_thread(target: Callable[[], None]) -> threading.Thread:
    """Return a thread, not yet started, that never keeps the program from ending."""
    return threading.Thread(target=target, name=OWN_THREAD, daemon=True)
