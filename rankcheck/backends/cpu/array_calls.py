"""The array methods that a group and its wrapper share: each checks its arguments, and submits an `ArrayCall`."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import numpy as np

from rankcheck.backends.cpu.reduce_op import ReduceOp, Reduction, check_reduction
from rankcheck.store import seconds_of

Array = Any  # a NumPy array or, on another device, anything with `shape`, `dtype` and `device`


class Work(Protocol):
    """The handle of a call."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Return True when the call has ended, or raise its error."""

    def is_completed(self) -> bool:
        """Say whether the call has ended, without waiting."""

    def source_rank(self) -> int:
        """Return the group rank that a receive took its data from."""


@dataclass(frozen=True)
class ArrayCall:
    method: str  # of the backend, which is given `arguments`
    arguments: tuple[Any, ...]
    form: str  # as `describe_call` knows it
    own: Sequence[Array] = ()
    whole: Sequence[Array] = ()
    root: int | None = None
    op: Reduction | None = None
    peer: int | None = None
    tag: int = 0
    send_splits: tuple[int, ...] = ()
    receive_splits: tuple[int, ...] = ()
    timeout: timedelta | None = None
    batched: bool = False


def device_of(array: Array) -> str:
    device = getattr(array, "device", "cpu")
    return str(getattr(device, "type", device)).partition(":")[0]


def check_arrays(*arrays: Array, written: Sequence[Array] = ()) -> None:
    """Check one call's arrays. Those that are `written` are among them without being named twice."""
    every = (*arrays, *written)
    for array in every:
        if isinstance(array, np.ndarray):
            if array.dtype.hasobject:
                raise TypeError("an array of Python objects cannot be sent. Use the object collectives")
        elif device_of(array) == "cpu" or not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise TypeError(f"expected a NumPy array, not {type(array).__name__}")
    if any(isinstance(array, np.ndarray) and not array.flags.writeable for array in written):
        raise ValueError("this call writes to an array that is read-only")
    for what, found in (("dtype", {str(a.dtype) for a in every}), ("device type", set(map(device_of, every)))):
        if len(found) > 1:
            raise ValueError(f"the arrays of one call must have one {what}, not {' and '.join(sorted(found))}")


class ArrayMethods(ABC):
    """Roots and peers are group ranks. With `async_op=False`, a call has ended when it returns its handle."""

    @abstractmethod
    def rank(self) -> int:
        """Return this process's rank in the group."""

    @abstractmethod
    def size(self) -> int:
        """Return the number of ranks in the group."""

    @abstractmethod
    def _submit(self, call: ArrayCall, async_op: bool) -> Work: ...

    def broadcast(self, array: Array, root: int, *, async_op: bool = True) -> Work:
        """Copy the root's array into every other rank's."""
        root = self._member(root, "root")
        check_arrays(array, written=[array] * (root != self.rank()))
        return self._submit(ArrayCall("broadcast", (array, root), "broadcast", [array], root=root), async_op)

    def allreduce(self, array: Array, op: Reduction = ReduceOp.SUM, *, async_op: bool = True) -> Work:
        """Combine the ranks' arrays in place."""
        check_arrays(written=[array])
        check_reduction(op, array.dtype)
        return self._submit(ArrayCall("allreduce", (array, op), "all_reduce", [array], op=op), async_op)

    def allreduce_coalesced(
        self, arrays: Sequence[Array], op: Reduction = ReduceOp.SUM, *, async_op: bool = True
    ) -> Work:
        """All-reduce several arrays in one call."""
        if not isinstance(arrays, (list, tuple)) or not arrays:
            raise ValueError("expected a list of one or more arrays")
        check_arrays(written=arrays)
        check_reduction(op, arrays[0].dtype)
        call = ArrayCall("allreduce_coalesced", (list(arrays), op), "all_reduce_coalesced", arrays, op=op)
        return self._submit(call, async_op)

    def reduce(self, array: Array, root: int, op: Reduction = ReduceOp.SUM, *, async_op: bool = True) -> Work:
        """Combine the ranks' arrays into the root's."""
        root = self._member(root, "root")
        check_arrays(array, written=[array] * (root == self.rank()))
        check_reduction(op, array.dtype)
        return self._submit(ArrayCall("reduce", (array, root, op), "reduce", [array], root=root, op=op), async_op)

    def allgather(self, outputs: Sequence[Array], array: Array, *, async_op: bool = True) -> Work:
        """Fill `outputs` with each rank's array. Their sizes may differ."""
        outputs = self._one_each(outputs, "the output list")
        check_arrays(array, written=outputs)
        _check_fit(array, [outputs[self.rank()]], "this rank's place in the output list")
        return self._submit(ArrayCall("allgather", (outputs, array), "all_gather", [array], outputs), async_op)

    def gather(self, outputs: Sequence[Array] | None, array: Array, root: int, *, async_op: bool = True) -> Work:
        """Fill the root's `outputs` with each rank's array."""
        root = self._member(root, "root")
        outputs = self._on_root_only(outputs, root, "gather_list")
        check_arrays(array, written=outputs)
        _check_fit(array, outputs, "each array of gather_list")
        return self._submit(ArrayCall("gather", (outputs, array, root), "gather", [array], root=root), async_op)

    def scatter(self, output: Array, inputs: Sequence[Array] | None, root: int, *, async_op: bool = True) -> Work:
        """Give each rank one of the root's `inputs`."""
        root = self._member(root, "root")
        inputs = self._on_root_only(inputs, root, "scatter_list")
        check_arrays(*inputs, written=[output])
        _check_fit(output, inputs, "each array of scatter_list")
        return self._submit(ArrayCall("scatter", (output, inputs, root), "scatter", [output], root=root), async_op)

    def reduce_scatter(
        self, output: Array, inputs: Sequence[Array], op: Reduction = ReduceOp.SUM, *, async_op: bool = True
    ) -> Work:
        """Give rank i the combination of every rank's `inputs[i]`."""
        inputs = self._one_each(inputs, "the input list")
        check_arrays(*inputs, written=[output])
        check_reduction(op, output.dtype)
        _check_fit(output, [inputs[self.rank()]], "this rank's part of the input")
        call = ArrayCall("reduce_scatter", (output, inputs, op), "reduce_scatter", [output], inputs, op=op)
        return self._submit(call, async_op)

    def alltoall(self, outputs: Sequence[Array], inputs: Sequence[Array], *, async_op: bool = True) -> Work:
        """Send `inputs[i]` to rank i, and fill `outputs[i]` from it."""
        outputs, inputs = self._one_each(outputs, "the output list"), self._one_each(inputs, "the input list")
        check_arrays(*inputs, written=outputs)
        return self._submit(ArrayCall("alltoall", (outputs, inputs), "all_to_all", inputs, outputs), async_op)

    def alltoall_base(
        self,
        output: Array,
        array: Array,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        *,
        async_op: bool = True,
    ) -> Work:
        """Like `alltoall`, on arrays that are split along dimension 0, evenly unless sizes are given."""
        check_arrays(array, written=[output])
        receives = check_splits(output, output_split_sizes, self.size(), "output")
        sends = check_splits(array, input_split_sizes, self.size(), "input")
        arguments = (output, array, list(receives), list(sends))
        call = ArrayCall(
            "alltoall_base", arguments, "all_to_all_single", [array], [output],
            send_splits=sends, receive_splits=receives,
        )  # fmt: skip
        return self._submit(call, async_op)

    def barrier(self, *, timeout: timedelta | None = None) -> Work:
        """Return when every rank has come. A barrier always blocks."""
        if timeout is not None:
            seconds_of(timeout)
        return self._submit(ArrayCall("barrier", (), "barrier", timeout=timeout), False)

    def monitored_barrier(self, timeout: timedelta) -> Work:
        """Like `barrier`, but fail after `timeout` with the ranks that have not come."""
        seconds_of(timeout)
        return self._submit(ArrayCall("monitored_barrier", (timeout,), "monitored_barrier", timeout=timeout), False)

    def send(self, array: Array, dst: int, tag: int = 0, *, async_op: bool = True, batched: bool = False) -> Work:
        """Send an array. The call ends when its receive has taken it. The check never holds a `batched` call."""
        dst, tag = self._peer(dst, "destination"), _check_tag(tag)
        check_arrays(array)
        call = ArrayCall("send", (array, dst, tag), "send", [array], peer=dst, tag=tag, batched=batched)
        return self._submit(call, async_op)

    def recv(
        self, array: Array, src: int | None = None, tag: int = 0, *, async_op: bool = True, batched: bool = False
    ) -> Work:
        """Receive into an array, from any rank if `src` is None."""
        src, tag = None if src is None else self._peer(src, "source"), _check_tag(tag)
        check_arrays(written=[array])
        call = ArrayCall("recv", (array, src, tag), "recv", [array], peer=src, tag=tag, batched=batched)
        return self._submit(call, async_op)

    def _member(self, rank: int, role: str) -> int:
        if not 0 <= operator.index(rank) < self.size():
            raise ValueError(f"{role} rank {rank} is out of range: the group has ranks 0 to {self.size() - 1}")
        return int(rank)

    def _peer(self, rank: int, role: str) -> int:
        if self._member(rank, role) == self.rank():
            raise ValueError(f"the {role} is this rank itself, group rank {rank}")
        return int(rank)

    def _one_each(self, arrays: Sequence[Array] | None, name: str) -> list[Array]:
        if not isinstance(arrays, (list, tuple)):
            raise TypeError(f"{name} must be a list of arrays, not {type(arrays).__name__}")
        if len(arrays) != self.size():
            raise ValueError(f"{name} must have {self.size()} arrays, one for each rank, not {len(arrays)}")
        return list(arrays)

    def _on_root_only(self, arrays: Sequence[Array] | None, root: int, name: str) -> list[Array]:
        if (arrays is not None and len(arrays) > 0) != (root == self.rank()):
            raise ValueError(f"{name} must be given on the root, group rank {root}, and on no other rank")
        return self._one_each(arrays, name) if root == self.rank() else []


def check_splits(array: Array, sizes: Sequence[int] | None, parts: int, name: str) -> tuple[int, ...]:
    """Check that dimension 0 splits into `parts`. Return the sizes, or none for an even split."""
    rows = () if sizes is None else tuple(map(operator.index, sizes))
    if not array.shape:
        raise ValueError(f"the {name} has no dimension 0 to split")
    if not rows and array.shape[0] % parts:
        raise ValueError(f"the {name} has {array.shape[0]} rows, which do not split evenly among {parts} ranks")
    if rows and (len(rows) != parts or sum(rows) != array.shape[0] or min(rows) < 0):
        raise ValueError(f"{name}_split_sizes must be {parts} counts that sum to {array.shape[0]}, not {list(rows)}")
    return rows


def _check_fit(array: Array, others: Sequence[Array], name: str) -> None:
    for other in others:
        if np.prod(other.shape) != np.prod(array.shape):
            raise ValueError(f"{name} must be the size of {list(array.shape)}, not {list(other.shape)}")


def _check_tag(tag: int) -> int:
    if not 0 <= operator.index(tag) < 1 << 63:
        raise ValueError(f"a tag is a number from 0 to 2**63 - 1, not {tag}")
    return int(tag)
