"""A store that one process serves and others reach over TCP."""

from __future__ import annotations

import contextlib
import os
import socket
import time
import weakref
from datetime import timedelta
from typing import Any

import msgpack

from rankcheck.errors import DistNetworkError, DistStoreError
from rankcheck.store.client import DEFAULT_TIMEOUT, Client, seconds_of, timed_out
from rankcheck.store.frames import READ_BYTES, FrameDecoder
from rankcheck.store.server import DONE, GREETING, TIMED_OUT, Server
from rankcheck.store.table import MAX_BYTES

_ANSWER_SECONDS = 20.0  # what a server on a busy machine is allowed, beyond the wait that was asked for
_LONGEST_PAUSE = 0.25
_MAX_KEYS = 1 << 16


class TCPStore(Client):
    """A client of the store at `host_name` and `port`. With `is_master`, this process serves it too.

    Port 0 takes a free one, which `port` then holds. A client keeps trying to connect until `timeout`.
    Given `world_size`, the master waits for that many clients, itself included, unless told not to.
    Threads may share a client: one that waits does not hold up the others.
    """

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
    ) -> None:
        super().__init__(timeout)
        if not isinstance(port, int) or not (0 if is_master else 1) <= port < 65536:
            raise ValueError(f"a port is a number from 1 to 65535, not {port!r}")
        self.host = host_name.strip("[]")
        server = Server(self.host, port) if is_master else None
        self.port = server.port if server else port
        self._pid = os.getpid()
        self._closed = False
        self._idle: list[socket.socket] = []
        self._release = weakref.finalize(self, _release, self._idle, server)
        self._release.atexit = False  # exit handlers may still need the store
        try:
            self._idle.append(self._connect(patient=True))
            if world_size is not None and world_size > 0:
                self._join(world_size, is_master and wait_for_workers)
        except BaseException:
            self.close()
            raise

    def clone(self) -> TCPStore:
        """Return another client of the same store."""
        return TCPStore(self.host, self.port, timeout=self.timeout)

    def close(self) -> None:
        """Disconnect, and stop serving. Dropping the last reference does the same."""
        self._closed = True
        self._release()

    def __enter__(self) -> TCPStore:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _place(self) -> str:
        return f"{self.host} port {self.port}"

    def _join(self, world_size: int, wait: bool) -> None:
        if self.add("init/joined", 1) == world_size:
            self.set("init/complete", "")
        elif wait:
            try:
                self.wait(["init/complete"])
            except DistStoreError:
                joined = f"{self.add('init/joined', 0)} of {world_size} clients"
                raise DistStoreError(f"store timeout: only {joined} joined the store at {self._place}") from None

    def _connect(self, patient: bool) -> socket.socket:
        """Connect and greet. A `patient` client allows for a server that has not started yet."""
        seconds = seconds_of(self.timeout)
        deadline, pause = time.monotonic() + seconds, 0.002
        while True:
            try:
                connection = socket.create_connection((self.host, self.port), _ANSWER_SECONDS)
                if connection.getsockname() != connection.getpeername():
                    break
                connection.close()  # the kernel gave this end the very port that nobody listens on yet
            except OSError as error:
                unknown = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
                if unknown or not patient:
                    raise DistNetworkError(f"cannot reach the store at {self._place}: {error}") from None
                if time.monotonic() >= deadline:
                    raise DistNetworkError(
                        f"cannot reach the store at {self._place} within the timeout of {seconds:g} s: {error}"
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        with contextlib.suppress(OSError), connection.makefile("rb") as answer:
            connection.settimeout(min(_ANSWER_SECONDS, max(seconds, 1.0)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(GREETING)
            if answer.read(len(GREETING)) == GREETING:
                return connection
        connection.close()
        raise DistNetworkError(
            f"{self._place} does not answer as a rankcheck store. Is the port in use by another job?"
        )

    def _carry_out(self, kind: int, keys: list[str], values: list[bytes], seconds: float) -> Any:
        request = msgpack.packb((kind, keys, values, seconds))
        if len(request) > MAX_BYTES or len(keys) > _MAX_KEYS:
            raise DistStoreError(f"a store request may hold at most {MAX_BYTES} bytes and {_MAX_KEYS} keys")
        connection = self._take_connection()
        try:
            connection.settimeout(seconds + _ANSWER_SECONDS)
            connection.sendall(request)
            outcome, result = _read_reply(connection)
        except BaseException as error:
            connection.close()  # its reply may still come, and would be taken for the next request's
            if isinstance(error, (OSError, ValueError)):
                raise DistNetworkError(f"lost the store at {self._place}: {error}") from None
            raise
        self._idle.append(connection)
        if outcome != DONE:
            raise timed_out(result, seconds) if outcome == TIMED_OUT else DistStoreError(result)
        return result

    def _take_connection(self) -> socket.socket:
        if self._closed:
            raise DistStoreError(f"this client of the store at {self._place} is closed")
        if self._pid != os.getpid():  # after a fork, the idle connections are the parent's
            self._pid = os.getpid()
            _release(self._idle, None)
        try:
            return self._idle.pop()
        except IndexError:
            return self._connect(patient=False)


def _read_reply(connection: socket.socket) -> tuple[Any, ...]:
    decoder = FrameDecoder(2 * MAX_BYTES)
    while data := connection.recv(READ_BYTES):
        if replies := decoder.feed(data):
            return replies[0]
    raise ConnectionResetError("the process that served it has closed it or ended")


def _release(idle: list[socket.socket], server: Server | None) -> None:
    while idle:
        idle.pop().close()
    if server:
        server.close()
