"""One non-blocking TCP connection that carries msgpack messages of a bounded size."""

from __future__ import annotations

import socket

import msgpack

from rankcheck.helper.transport import Message

MOST_FRAME_BYTES = 128 << 20
_MOST_ITEMS = 1 << 17
_READ_BYTES = 1 << 16


class FrameDecoder:
    """Splits a byte stream into messages. It builds plain data only."""

    def __init__(self, most_bytes: int = MOST_FRAME_BYTES) -> None:
        self._most_bytes = most_bytes
        self._unfinished = 0
        self._unpacker = msgpack.Unpacker(
            use_list=False,
            strict_map_key=False,
            read_size=min(4096, most_bytes),
            max_buffer_size=most_bytes + _READ_BYTES,
            max_array_len=_MOST_ITEMS,
            max_map_len=_MOST_ITEMS,
            max_ext_len=0,
        )

    def feed(self, data: bytes) -> list[Message]:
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


class Link:
    __slots__ = ("decoder", "fd", "greeting", "opened", "peer", "socket", "unsent", "writable")

    def __init__(self, connection: socket.socket, peer: int | None, now: float) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):  # or a NAT forgets a connection that has been quiet
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 120)
        self.socket = connection
        self.fd = connection.fileno()
        self.peer = peer  # None until an accepted connection has shown the token
        self.opened = now
        self.greeting = b""
        self.decoder: FrameDecoder | None = None
        self.unsent = bytearray()
        self.writable = False  # the connection is made

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # reading finds the end, after what the peer had still sent

    def read(self, most: int = _READ_BYTES) -> bytes | None:
        """Return what has arrived, or None at the end of the connection."""
        try:
            return self.socket.recv(most) or None
        except BlockingIOError:
            return b""
        except OSError:
            return None

    def read_messages(self) -> tuple[list[Message], bool]:
        """Return the messages that have arrived, and whether the connection is still good."""
        if self.decoder is None:
            self.decoder = FrameDecoder()
        messages: list[Message] = []
        while (data := self.read()) is not None:
            try:
                messages += self.decoder.feed(data)
            except ValueError:
                break
            if len(data) < _READ_BYTES or len(messages) > 4096:
                return messages, True
        return messages, False
