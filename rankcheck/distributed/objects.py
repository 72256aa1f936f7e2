"""The object calls. Each is two array calls: the sizes, then the bytes.

A rank that cannot pack its object still takes part in the first, with a size of -1, so nobody is left waiting.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rankcheck.backends.cpu import Array, ArrayMethods
from rankcheck.distributed.groups import as_global, choose_rank, member_of
from rankcheck.distributed.packing import pack_object, unpack_object
from rankcheck.distributed.transfers import choose_source
from rankcheck.distributed.world import Group
from rankcheck.errors import DistBackendError


def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    """Fill the list with each rank's object."""
    if not (found := member_of(group, "all_gather_object")):
        return
    _check_list(object_list, "object_list", found.size())
    own, sizes = _share_size(found, obj)
    parts = [np.empty(size, np.uint8) for size in sizes]
    found.allgather(parts, own, async_op=False)
    object_list[: len(parts)] = [unpack_object(part.tobytes()) for part in parts]


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    """Fill the destination's list with each rank's object. The destination is rank 0 by default."""
    if not (found := member_of(group, "gather_object")):
        return
    root = choose_rank(found, "dst", dst, group_dst, default=0)
    if root == found.rank():
        _check_list(object_gather_list, "object_gather_list on the destination", found.size())
    elif object_gather_list:
        raise ValueError("object_gather_list must be given on the destination only")
    own, sizes = _share_size(found, obj)
    parts = [np.empty(max(sizes), np.uint8) for _ in sizes if object_gather_list]
    found.gather(parts, np.resize(own, max(sizes)), root, async_op=False)
    if object_gather_list:
        object_gather_list[: len(parts)] = [unpack_object(part[:size].tobytes()) for part, size in zip(parts, sizes)]


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
) -> None:
    """Fill the list, which is as long on every rank, from the source's. The source is rank 0 by default."""
    if not (found := member_of(group, "broadcast_object_list")):
        return
    root = choose_rank(found, "src", src, group_src, default=0)
    _check_list(object_list, "object_list", 0)
    parcel = _Parcel(len(object_list), object_list if root == found.rank() else None)
    found.broadcast(parcel.sizes, root, async_op=False)
    data = parcel.data(as_global(found, root))
    found.broadcast(data, root, async_op=False)
    if root != found.rank():
        object_list[:] = parcel.open(data)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """Put one object of the source's list first in each rank's output list. The source is rank 0 by default."""
    if not (found := member_of(group, "scatter_object_list")):
        return
    root = choose_rank(found, "src", src, group_src, default=0)
    _check_list(scatter_object_output_list, "scatter_object_output_list", 1)
    objects = scatter_object_input_list if root == found.rank() else None
    if root == found.rank() and (objects is None or len(objects) != found.size()):
        raise ValueError(f"scatter_object_input_list on the source must have {found.size()} objects, one for each rank")
    parcel = _Parcel(found.size(), objects)
    found.broadcast(parcel.sizes, root, async_op=False)
    parcel.check(as_global(found, root))
    own = np.empty(parcel.sizes.max(), np.uint8)
    found.scatter(own, [np.resize(part, own.size) for part in parcel.parts], root, async_op=False)
    scatter_object_output_list[0] = unpack_object(own[: parcel.sizes[found.rank()]].tobytes())


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: object = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """Send a list of objects. `device` and `use_batch` make no difference here."""
    if not (found := member_of(group, "send_object_list")):
        return
    peer = choose_rank(found, "dst", dst, group_dst)
    _check_list(object_list, "object_list", 0)
    parcel = _Parcel(len(object_list), object_list)
    found.send(parcel.sizes, peer, async_op=False)
    found.send(parcel.data(as_global(found, found.rank())), peer, async_op=False)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Fill a list as long as the sender's, from any rank if none is given. Return the sender's global rank."""
    if not (found := member_of(group, "recv_object_list")):
        return -1
    peer = choose_source(found, src, group_src)
    _check_list(object_list, "object_list", 0)
    parcel = _Parcel(len(object_list), None)
    work = found.recv(parcel.sizes, peer, async_op=False)
    peer = work.source_rank() if peer is None else peer
    data = parcel.data(as_global(found, peer))
    found.recv(data, peer, async_op=False)
    object_list[:] = parcel.open(data)
    return as_global(found, peer)


class _Parcel:
    """`count` objects on their way. A rank that receives them has no `objects`."""

    def __init__(self, count: int, objects: Sequence[Any] | None) -> None:
        self.sizes: Array = np.zeros(count, np.int64)
        self.parts: list[Array] = []
        self._error: TypeError | None = None
        if objects is not None:
            try:
                self.parts = [np.frombuffer(pack_object(each), np.uint8) for each in objects]
                self.sizes[:] = [part.size for part in self.parts]
            except TypeError as error:
                self._error, self.sizes[:] = error, -1

    def check(self, sender: int) -> None:
        """Raise, once the sizes have travelled, if the sender could not pack its objects."""
        if self._error:
            raise self._error
        if (self.sizes < 0).any():
            raise DistBackendError(f"rank {sender} has an object that msgpack cannot carry")

    def data(self, sender: int) -> Array:
        self.check(sender)
        return np.concatenate(self.parts) if self.parts else np.empty(self.sizes.sum(), np.uint8)

    def open(self, data: Array) -> list[Any]:
        bounds = accumulate(self.sizes.tolist(), initial=0)
        return [unpack_object(data[start:stop].tobytes()) for start, stop in pairwise(bounds)]


def _share_size(group: ArrayMethods, obj: Any) -> tuple[Array, list[int]]:
    """Return this rank's packed object, and the size of every rank's."""
    parcel, sizes = _Parcel(1, [obj]), np.zeros((group.size(), 1), np.int64)
    group.allgather(list(sizes), parcel.sizes, async_op=False)
    parcel.sizes = sizes
    return parcel.data(as_global(group, int(sizes.argmin()))), sizes.ravel().tolist()


def _check_list(objects: object, name: str, least: int) -> None:
    if not isinstance(objects, list) or len(objects) < least:
        raise ValueError(f"{name} must be a list" + (f" with room for {least}" if least else ""))
