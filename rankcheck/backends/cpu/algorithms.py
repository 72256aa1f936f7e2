"""Each collective as a generator of exchanges. No I/O.

Arrays travel as their elements in C order, whatever their strides. Most collectives go through rank 0,
which keeps connections few, and gives every rank the same bits because one rank does the arithmetic.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from rankcheck.backends.cpu.reduce_op import PremulSum, ReduceOp, Reduction
from rankcheck.errors import DistBackendError

Array = npt.NDArray[Any]


class Exchange(NamedTuple):
    """One step. It is answered with each source's data, once that is in and every send has been taken."""

    sends: Mapping[int, bytes]
    sources: Sequence[int | None] = ()  # None is any rank


Steps = Generator[Exchange, dict[int, bytes], None]

_HUB = 0
_UFUNCS: dict[str, np.ufunc] = {
    "SUM": np.add,
    "AVG": np.add,
    "PREMUL_SUM": np.add,
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def split(array: Array, rows: Sequence[int], parts: int) -> list[Array]:
    """Return views of `array`, cut along dimension 0 into the given numbers of rows, or evenly."""
    bounds = accumulate(rows or [len(array) // parts] * parts, initial=0)
    return [array[start:stop] for start, stop in pairwise(bounds)]


class Algorithms:
    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._others = [peer for peer in range(size) if peer != rank]

    def broadcast(self, array: Array, root: int) -> Steps:
        if self._rank == root:
            yield Exchange(dict.fromkeys(self._others, array.tobytes()))
        else:
            _fill([array], (yield Exchange({}, [root]))[root])

    def reduce(self, arrays: Sequence[Array], root: int, op: Reduction) -> Steps:
        if parts := (yield from self._collect(_contribution(arrays, op), root)):
            _fill(arrays, _combine(parts, arrays[0].dtype, op))

    def all_reduce(self, arrays: Sequence[Array], op: Reduction) -> Steps:
        parts = yield from self._collect(_contribution(arrays, op), _HUB)
        _fill(arrays, (yield from self._deal(parts and [_combine(parts, arrays[0].dtype, op)] * self._size, _HUB)))

    def gather(self, outputs: Sequence[Array], array: Array, root: int) -> Steps:
        for output, part in zip(outputs, (yield from self._collect(array.tobytes(), root))):
            _fill([output], part)

    def all_gather(self, outputs: Sequence[Array], array: Array) -> Steps:
        parts = yield from self._collect(array.tobytes(), _HUB)
        for output, part in zip(outputs, parts):
            _check_size(len(part), output.nbytes)
        _fill(outputs, (yield from self._deal([b"".join(parts)] * self._size, _HUB)))

    def scatter(self, output: Array, inputs: Sequence[Array], root: int) -> Steps:
        _fill([output], (yield from self._deal([part.tobytes() for part in inputs], root)))

    def reduce_scatter(self, output: Array, inputs: Sequence[Array], op: Reduction) -> Steps:
        parts = yield from self._collect(_contribution(inputs, op), _HUB)
        shares = parts and _cut(_combine(parts, output.dtype, op), inputs)
        _fill([output], (yield from self._deal(shares, _HUB)))

    def all_to_all(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Steps:
        own = {self._rank: inputs[self._rank].tobytes()}
        received = yield Exchange({peer: inputs[peer].tobytes() for peer in self._others}, self._others)
        for peer, data in (received | own).items():
            _fill([outputs[peer]], data)

    def barrier(self) -> Steps:
        yield from self._collect(b"", _HUB)
        yield from self._deal([b""] * self._size, _HUB)

    def send(self, array: Array, peer: int) -> Steps:
        yield Exchange({peer: array.tobytes()})

    def recv(self, array: Array, peer: int | None) -> Steps:
        (data,) = (yield Exchange({}, [peer])).values()
        _fill([array], data + array.tobytes()[len(data) :])  # as on Gloo, the buffer may be too large

    def _collect(self, data: bytes, root: int) -> Generator[Exchange, dict[int, bytes], list[bytes]]:
        """Return every rank's data on the root, and nothing elsewhere."""
        if self._rank != root:
            yield Exchange({root: data})
            return []
        received = yield Exchange({}, self._others)
        return [received.get(peer, data) for peer in range(self._size)]

    def _deal(self, shares: Sequence[bytes], root: int) -> Generator[Exchange, dict[int, bytes], bytes]:
        """Return this rank's share of those that the root holds."""
        if self._rank != root:
            return (yield Exchange({}, [root]))[root]
        yield Exchange({peer: shares[peer] for peer in self._others})
        return shares[root]


def _contribution(arrays: Iterable[Array], op: Reduction) -> bytes:
    if isinstance(op, PremulSum):
        arrays = [np.asarray(array * op.factor, array.dtype) for array in arrays]
    return b"".join(array.tobytes() for array in arrays)


def _combine(parts: Sequence[bytes], dtype: np.dtype[Any], op: Reduction) -> bytes:
    for part in parts:
        _check_size(len(part), len(parts[0]))
    with np.errstate(all="ignore"):  # an overflow is a value here, as on Gloo
        total = functools.reduce(_UFUNCS[op.name], (np.frombuffer(part, dtype) for part in parts))
        return np.asarray(total / len(parts) if op is ReduceOp.AVG else total, dtype).tobytes()


def _cut(data: bytes, arrays: Sequence[Array]) -> list[bytes]:
    bounds = list(accumulate((array.nbytes for array in arrays), initial=0))
    _check_size(len(data), bounds[-1])
    return [data[start:stop] for start, stop in pairwise(bounds)]


def _fill(arrays: Sequence[Array], data: bytes) -> None:
    for array, part in zip(arrays, _cut(data, arrays)):
        array[...] = np.frombuffer(part, array.dtype).reshape(array.shape)


def _check_size(found: int, expected: int) -> None:
    if found != expected:
        raise DistBackendError(f"the ranks' arrays differ in size: {found} bytes against {expected}")
