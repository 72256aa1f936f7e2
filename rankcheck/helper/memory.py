"""A network inside one process, on which many ranks can be simulated and their traffic counted."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

import msgpack

from rankcheck.helper.transport import Message, Receiver


class MemoryTransport:
    def __init__(self, network: MemoryNetwork, rank: int) -> None:
        self.rank = rank
        self.gone: set[int] = set()
        self.peers: set[int] = set()
        self.cut_off = self.peers
        self.messages = self.bytes = 0  # sent and received
        self._network = network

    def send(self, peers: Iterable[int], message: Message) -> None:
        data = msgpack.packb(message)
        for peer in peers:
            if peer not in self.gone:
                self._network.post(self.rank, peer, data)

    def connected(self) -> list[int]:
        return sorted(self.peers - self.gone)


class MemoryNetwork:
    def __init__(self, size: int) -> None:
        self.transports = [MemoryTransport(self, rank) for rank in range(size)]
        self.receivers: dict[int, Receiver] = {}  # the ranks that are alive
        self._in_flight: dict[tuple[int, int], deque[bytes | None]] = {}  # None ends a connection

    def post(self, sender: int, receiver: int, data: bytes) -> None:
        if receiver not in self.receivers:
            self._in_flight.setdefault((receiver, sender), deque()).append(None)
            return
        for end, other in ((sender, receiver), (receiver, sender)):
            transport = self.transports[end]
            transport.peers.add(other)
            transport.messages += 1
            transport.bytes += len(data)
        self._in_flight.setdefault((sender, receiver), deque()).append(data)

    def end(self, rank: int) -> None:
        """End a rank's process."""
        del self.receivers[rank]
        for peer in self.transports[rank].peers:
            self._in_flight.setdefault((rank, peer), deque()).append(None)

    def deliver(self, delayed: Callable[[], bool] = lambda: False) -> bool:
        """Deliver what is in flight, except on the connections that are `delayed`. Say if any is left."""
        for sender, rank in list(self._in_flight):
            if delayed():
                continue
            for data in self._in_flight.pop((sender, rank)):
                if (receiver := self.receivers.get(rank)) is None:
                    break
                if data is not None:
                    receiver.on_message(sender, msgpack.unpackb(data, use_list=False, strict_map_key=False))
                elif sender not in self.transports[rank].gone:
                    self.transports[rank].gone.add(sender)
                    receiver.on_gone(sender)
        return bool(self._in_flight)
