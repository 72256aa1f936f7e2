"""The embedded backend. Its arguments have been checked by `ArrayMethods`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

from rankcheck.backends.cpu.algorithms import Algorithms, Array, Steps, split
from rankcheck.backends.cpu.reduce_op import Reduction
from rankcheck.backends.cpu.wire import Wire, WireWork
from rankcheck.errors import DistBackendError
from rankcheck.store import Store

_HUB_HEAD_START = timedelta(seconds=5)


class EmbeddedBackend:
    def __init__(self, store: Store, rank: int, ranks: Sequence[int], timeout: timedelta) -> None:
        """`ranks` are the numbers by which errors name the members."""
        self._rank = rank
        self._size = len(ranks)
        self._timeout = timeout
        self._steps = Algorithms(rank, len(ranks))
        self._wire = Wire(store, rank, ranks)
        try:  # the rank that serves the store may leave once every rank has read the addresses
            self._start("the making of a group", self._steps.barrier()).wait()
        except BaseException:
            self.shutdown()
            raise

    def broadcast(self, array: Array, root: int) -> WireWork:
        return self._start("broadcast", self._steps.broadcast(array, root))

    def allreduce(self, array: Array, op: Reduction) -> WireWork:
        return self.allreduce_coalesced([array], op)

    def allreduce_coalesced(self, arrays: list[Array], op: Reduction) -> WireWork:
        return self._start("all_reduce", self._steps.all_reduce(arrays, op))

    def reduce(self, array: Array, root: int, op: Reduction) -> WireWork:
        return self._start("reduce", self._steps.reduce([array], root, op))

    def allgather(self, outputs: list[Array], array: Array) -> WireWork:
        return self._start("all_gather", self._steps.all_gather(outputs, array))

    def gather(self, outputs: list[Array], array: Array, root: int) -> WireWork:
        return self._start("gather", self._steps.gather(outputs, array, root))

    def scatter(self, output: Array, inputs: list[Array], root: int) -> WireWork:
        return self._start("scatter", self._steps.scatter(output, inputs, root))

    def reduce_scatter(self, output: Array, inputs: list[Array], op: Reduction) -> WireWork:
        return self._start("reduce_scatter", self._steps.reduce_scatter(output, inputs, op))

    def alltoall(self, outputs: list[Array], inputs: list[Array]) -> WireWork:
        return self._start("all_to_all", self._steps.all_to_all(outputs, inputs))

    def alltoall_base(self, output: Array, array: Array, output_rows: list[int], input_rows: list[int]) -> WireWork:
        return self.alltoall(split(output, output_rows, self._size), split(array, input_rows, self._size))

    def barrier(self) -> WireWork:
        return self._start("barrier", self._steps.barrier())

    def monitored_barrier(self, timeout: timedelta) -> None:
        # Rank 0 knows who is missing, so the others wait for its word.
        patience = timeout if self._rank == 0 else min(timeout, timedelta(days=365)) + _HUB_HEAD_START
        self._wire.start("monitored_barrier", self._steps.barrier(), patience).wait()

    def send(self, array: Array, dst: int, tag: int) -> WireWork:
        return self._start("send", self._steps.send(array, dst), tag)

    def recv(self, array: Array, src: int | None, tag: int) -> WireWork:
        return self._start("recv", self._steps.recv(array, src), tag)

    def abort(self) -> None:
        self._wire.fail(DistBackendError("the group has been aborted"))

    def shutdown(self) -> None:
        self._wire.close()

    def _start(self, name: str, steps: Steps, tag: int | None = None) -> WireWork:
        return self._wire.start(name, steps, self._timeout, tag)
