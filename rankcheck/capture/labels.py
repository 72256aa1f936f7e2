"""Names that users give to their calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from threading import get_ident

# Not thread-local: a call on an autograd thread takes the label of the thread that is in backward().
labels_by_thread: dict[int, str] = {}


@contextlib.contextmanager
def label(name: str) -> Iterator[None]:
    """Make `name` part of the fingerprint of this thread's calls. Nested labels are joined with "/"."""
    if not isinstance(name, str):
        raise TypeError(f"a label must be a str, not {type(name).__name__}")
    thread = get_ident()
    outer = labels_by_thread.get(thread)
    labels_by_thread[thread] = name if outer is None else f"{outer}/{name}"
    try:
        yield
    finally:
        if outer is None:
            labels_by_thread.pop(thread, None)
        else:
            labels_by_thread[thread] = outer
