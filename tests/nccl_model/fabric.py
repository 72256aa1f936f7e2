"""Every rank's device, and the network between them. It is a process of its own, so ranks have no extra thread.

A stream is a queue of steps. A step is a generator that yields for as long as it cannot end.
"""

import collections
import functools
import os
import pickle
import signal
import time
import traceback
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle

import torch

from tests.nccl_model.memory import FINISHED, Memory, View, convert, run_on_cpu, tensors_in

# NCCL's buffer for one peer has 8 slots. Their size depends on the link, and 128 KiB is the least.
SLOTS, SLOT_BYTES = 8, 1 << 17
_TICK = 0.01
_PATIENCE = 20  # seconds without any rank, after which those that never came are not waited for
_REDUCTIONS = {0: torch.add, 1: torch.add, 2: torch.mul, 3: torch.minimum, 4: torch.maximum}  # by ReduceOp's code
_AVERAGE = 1


class Route:
    """Messages from one rank of a communicator to another. The nth send meets the nth receive."""

    def __init__(self):
        self.sent, self.expected = [], []  # each as (op, size)
        self.data, self.delivered = {}, 0

    def is_delivered(self, index):
        return index < min(len(self.sent), len(self.expected)) and self.sent[index] == self.expected[index]

    def is_buffered(self, index):
        while self.is_delivered(self.delivered):
            self.delivered += 1
        return sum(max(1, -(-size // SLOT_BYTES)) for _, size in self.sent[self.delivered : index + 1]) <= SLOTS


class Network:
    def __init__(self):
        self.routes, self.signals = collections.defaultdict(Route), set()


class Device:
    def __init__(self, connection, network):
        self.network, self.pid, self.memory = network, connection.recv(), Memory(recv_handle(connection))
        self.streams, self.aborted, self.watched = collections.defaultdict(collections.deque), set(), []

    def take(self, stream, method, *arguments):
        """A message without a stream takes effect at once."""
        step = getattr(self, method)(*arguments)
        if stream is not None:
            self.streams[stream].append(step)

    def advance(self):
        """Run every stream as far as it goes. Return whether a step ended."""
        moved = False
        for stream, steps in list(self.streams.items()):
            while steps and next(steps[0], "ended") == "ended":
                steps.popleft()
                self.memory.counters[stream, FINISHED] += 1
                moved = True
            if not steps:
                del self.streams[stream]
        self.watched = [(mark, deadline) for mark, deadline in self.watched if not self.memory.has_passed(mark)]
        if any(time.monotonic() > deadline for _, deadline in self.watched):
            self.crash("Watchdog caught collective operation timeout")
        return moved

    def crash(self, why):
        os.write(2, f"{why}\n".encode())
        os.kill(self.pid, signal.SIGABRT)
        self.watched.clear()
        self.streams.clear()

    def watch(self, mark, seconds):
        self.watched.append((mark, time.monotonic() + seconds))

    def abort(self, communicator):
        self.aborted.add(communicator)

    # Steps.

    def follow(self, mark):
        while not self.memory.has_passed(mark):
            yield

    def compute(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            yield

    def meet(self, given, needed):
        self.network.signals.update(given)
        while not self.network.signals.issuperset(needed):
            yield

    def run(self, name, arguments, keywords, outputs):
        op = functools.reduce(getattr, name.split("."), torch.ops)
        arguments, keywords = convert((arguments, keywords), View, self.memory.tensor)
        for view, result in zip(outputs, tensors_in(run_on_cpu(op, arguments, keywords))):
            if view:
                self.memory.tensor(view).copy_(result)
        yield from ()

    def communicate(self, communicator, sends, receives, reductions):
        """One launch: all its sends and receives are under way together."""
        memory, routes, sending, receiving = self.memory.bytes, self.network.routes, [], []
        for key, op, view in sends:
            route = routes[communicator, key]
            sending.append((route, len(route.sent)))
            route.data[len(route.sent)] = memory[view.offset : view.offset + view.nbytes]
            route.sent.append((op, view.nbytes))
        for key, op, view in receives:
            route = routes[communicator, key]
            receiving.append((route, len(route.expected), view))
            route.expected.append((op, view.nbytes))
        while not (
            all(route.is_delivered(index) or route.is_buffered(index) for route, index in sending)
            and all(route.is_delivered(index) for route, index, _ in receiving)
        ):
            if communicator in self.aborted:
                return
            yield
        for route, index, view in receiving:
            memory[view.offset : view.offset + view.nbytes] = route.data.pop(index)
        for output, parts, code in reductions:
            total = functools.reduce(_REDUCTIONS[code], map(self.memory.tensor, parts))
            self.memory.tensor(output).copy_(total / len(parts) if code == _AVERAGE else total)


def serve(listener, ranks):
    """Run until every rank has come and gone. A rank's queued steps die with it."""
    network, devices, last_seen = Network(), {}, time.monotonic()
    while devices or (ranks and time.monotonic() < last_seen + _PATIENCE):
        for ready in wait([listener, *devices], _TICK):
            last_seen = time.monotonic()
            if ready is listener:
                connection = Connection(listener.accept()[0].detach())
                devices[connection], ranks = Device(connection, network), ranks - 1
                continue
            try:
                devices[ready].take(*pickle.loads(ready.recv_bytes()))
            except (EOFError, ConnectionError):
                del devices[ready]
        # A step that has only begun may let another device's end, so one round without an end is not enough.
        quiet_rounds = 0
        while quiet_rounds < 2:
            quiet_rounds = 0 if sum(map(_advance, devices.values())) else quiet_rounds + 1


def _advance(device):
    try:
        return device.advance()
    except Exception:
        device.crash(f"device-side error in the model:\n{traceback.format_exc()}")
        return False
