"""Send and receive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rankcheck.backends.cpu import Array, ArrayMethods, Work, check_arrays
from rankcheck.distributed.groups import as_global, choose_rank, member_of
from rankcheck.distributed.world import Group


def isend(
    tensor: Array, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> Work | None:
    """Start a send, and return its handle."""
    found = member_of(group, "isend")
    return found.send(tensor, choose_rank(found, "dst", dst, group_dst), tag) if found else None


def irecv(
    tensor: Array, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> Work | None:
    """Start a receive, from any rank if none is given, and return its handle."""
    found = member_of(group, "irecv")
    return found.recv(tensor, choose_source(found, src, group_src), tag) if found else None


def send(
    tensor: Array, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> None:
    """Send an array, and return when its receive has taken it."""
    if found := member_of(group, "send"):
        found.send(tensor, choose_rank(found, "dst", dst, group_dst), tag, async_op=False)


def recv(tensor: Array, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None) -> int:
    """Receive into an array, from any rank if none is given. Return the sender's global rank."""
    if not (found := member_of(group, "recv")):
        return -1
    source = choose_source(found, src, group_src)
    work = found.recv(tensor, source, tag, async_op=False)
    return as_global(found, work.source_rank() if source is None else source)


def choose_source(group: ArrayMethods, src: int | None, group_src: int | None) -> int | None:
    return None if src is None and group_src is None else choose_rank(group, "src", src, group_src)


class P2POp:
    """One `isend` or `irecv` for `batch_isend_irecv`. Give `peer`, a global rank, or `group_peer`."""

    def __init__(
        self,
        op: Callable[..., Work | None],
        tensor: Array,
        peer: int | None = None,
        group: Group = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if op not in (isend, irecv):
            raise ValueError(f"op must be isend or irecv, not {op!r}")
        check_arrays(tensor)
        if not (found := member_of(group, "P2POp")):
            raise ValueError("this rank is not in the group")
        self.op = op
        self.tensor = tensor
        self.group = found
        self.tag = tag
        self.group_peer = choose_rank(found, "peer", peer, group_peer)
        self.peer = as_global(found, self.group_peer)


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Start several sends and receives on one group, and return a handle for each."""
    if not p2p_op_list or not all(isinstance(each, P2POp) for each in p2p_op_list):
        raise ValueError("expected a list of one or more P2POp")
    group = p2p_op_list[0].group
    if any(each.group is not group for each in p2p_op_list):
        raise ValueError("the ops of a batch must all be on one group")
    return [
        (group.send if each.op is isend else group.recv)(each.tensor, each.group_peer, each.tag, batched=True)
        for each in p2p_op_list
    ]
