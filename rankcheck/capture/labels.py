"""Names that users give to their calls."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from functools import lru_cache
from threading import get_ident

from rankcheck._secrets import scrub

# Not thread-local: a call on an autograd thread takes the label of the thread that is in backward().
labels_by_thread: dict[int, str] = {}


@contextlib.contextmanager
def label(name: str) -> Iterator[None]:
    """Make `name` part of the fingerprint of this thread's calls. Nested labels are joined with "/"."""
    if not isinstance(name, str):
        raise TypeError(f"a label must be a str, not {type(name).__name__}")
    name, thread = _masked(name), get_ident()
    outer = labels_by_thread.get(thread)
    labels_by_thread[thread] = name if outer is None else f"{outer}/{name}"
    try:
        yield
    finally:
        if outer is None:
            labels_by_thread.pop(thread, None)
        else:
            labels_by_thread[thread] = outer


@lru_cache(maxsize=1024)
def _masked(name: str) -> str:
    """A label goes into traces. Four digits keep two masked labels apart, and are too few to give a secret away."""
    masked = scrub(name)
    return name if masked == name else f"{masked} #{zlib.crc32(name.encode(errors='replace')) & 0xFFFF:04x}"
