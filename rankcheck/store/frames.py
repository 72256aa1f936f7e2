"""Split a byte stream into msgpack messages of a bounded size."""

from __future__ import annotations

from typing import Any

import msgpack

MAX_FRAME_BYTES = 128 << 20
_MAX_ITEMS = 1 << 17
READ_BYTES = 1 << 16


class FrameDecoder:
    """Splits a byte stream into messages. It builds plain data only."""

    def __init__(self, most_bytes: int = MAX_FRAME_BYTES) -> None:
        self._most_bytes = most_bytes
        self._unfinished = 0
        self._unpacker = msgpack.Unpacker(
            use_list=False,
            strict_map_key=False,
            read_size=min(4096, most_bytes),
            max_buffer_size=most_bytes + READ_BYTES,
            max_array_len=_MAX_ITEMS,
            max_map_len=_MAX_ITEMS,
            max_ext_len=0,
        )

    def feed(self, data: bytes) -> list[tuple[Any, ...]]:
        """Return the messages that `data` completes. Raise ValueError on anything that is not one."""
        try:
            self._unpacker.feed(data)
            messages = list(self._unpacker)
        except (ValueError, TypeError, MemoryError, msgpack.UnpackException) as error:
            raise ValueError(f"a frame that cannot be read: {error!r}") from None
        self._unfinished = 0 if messages else self._unfinished + len(data)
        if self._unfinished > self._most_bytes:
            raise ValueError(f"a frame of more than {self._most_bytes} bytes")
        for message in messages:
            if type(message) is not tuple or not message or type(message[0]) is not int:
                raise ValueError("a frame that is not a message")
        return messages
