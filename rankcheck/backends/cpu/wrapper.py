"""The public wrapper, around any group that has the array methods."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from rankcheck.backends.cpu.array_calls import Array, ArrayCall, ArrayMethods, Work, device_of
from rankcheck.errors import DistBackendError
from rankcheck.fingerprint import Arguments, TensorMeta, describe_call
from rankcheck.model import ASYNC, BLOCKING, DEFAULT_GROUP, MONITORED_BARRIER, Call, Request
from rankcheck.store import seconds_of
from rankcheck.wrapper import CheckedGroup, Session

_made: weakref.WeakKeyDictionary[Session, Counter[tuple[str, tuple[int, ...]]]] = weakref.WeakKeyDictionary()


class ProcessGroupWrapper(CheckedGroup, ArrayMethods):
    """Checks each call against the other ranks' over `helper`, then forwards it untouched to `inner`.

    `inner` needs only those of the array methods that get called. Each is given its positional arguments,
    and returns a handle with `wait()`, or None if it has already done its work. If `inner` has `abort()`,
    that is called, from another thread, to wake calls that a fault has left stuck.
    """

    def __init__(
        self,
        inner: Any,
        helper: Session,
        *,
        name: str = DEFAULT_GROUP,
        members: Sequence[int] | None = None,
        key: str = "",
        timeout: float | None = None,
    ) -> None:
        """`members` are the helper's ranks, by default all. Groups with the same members pair up by `key`, or
        else by `name` and the order in which they were wrapped. `timeout` is in seconds, by default `inner`'s.
        """
        if not isinstance(helper, Session):
            raise TypeError(f"helper must come from rankcheck.distributed.connect_helper, not be {helper!r}")
        self.inner = inner
        members = range(helper.world_size) if members is None else members
        _check_place(inner, helper, members)
        if not key:
            made = _made.setdefault(helper, Counter())
            made[name, tuple(members)] += 1
            key = f"{name}/{made[name, tuple(members)]}"
        if timeout is None and isinstance(getattr(inner, "timeout", None), timedelta):
            timeout = seconds_of(inner.timeout)
        super().__init__(helper, key, name, members, timeout)
        self.group.interrupt = self._abort_inner

    def rank(self) -> int:
        return self.group.position

    def size(self) -> int:
        return len(self.group.members)

    def shutdown(self) -> None:
        """Tell the other ranks that this one has destroyed the group, and shut `inner` down."""
        self.end("destroyed", sys.exc_info()[1])
        self.group.checked = False
        if hasattr(self.inner, "shutdown"):
            self.inner.shutdown()

    def _submit(self, call: ArrayCall, async_op: bool) -> Work:
        return self._check_and_start(call, async_op, self.inner, "")

    def _check_and_start(self, call: ArrayCall, async_op: bool, backend: Any, backend_name: str) -> Work:
        """`backend_name` names the backend, in a group that has several, since each orders its own calls."""
        method = backend_method(backend, call)
        work, checked = self.run(self._request(call, async_op, backend_name), sys._getframe(), method, *call.arguments)
        work = work or Finished()
        return finish(work if checked is None else _CheckedWork(self, checked, work), call, async_op)

    def _request(self, call: ArrayCall, async_op: bool, backend_name: str) -> Request:
        own, whole = tuple(map(_meta, call.own)), tuple(map(_meta, call.whole))
        op = call.op.name.lower() if call.op else None
        arguments = Arguments(
            self.rank(), self.size(), own, whole, call.root, op, call.send_splits, call.receive_splits
        )
        key = (call.form, arguments, backend_name, async_op, call.peer, call.tag, call.timeout, call.batched)
        if request := self.requests.get(key):
            return request
        request = Request(
            describe_call(call.form, arguments),
            self.rank(),
            backend_name,
            ASYNC if async_op else BLOCKING,
            peer=None if call.peer is None else self.group.members[call.peer],
            tag=call.tag,
            timeout=None if call.timeout is None else seconds_of(call.timeout),
            may_hold=not call.batched and call.form != MONITORED_BARRIER,  # a hold would eat into its own timeout
        )
        self.keep_request(key, request)
        return request

    def _abort_inner(self) -> bool:
        if abort := getattr(self.inner, "abort", None):
            abort()
        return abort is not None


class Finished:
    """The handle of a call that its backend carried out before it returned."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def source_rank(self) -> int:
        raise DistBackendError("a backend's receive from any source must return a handle with source_rank()")


def backend_method(backend: Any, call: ArrayCall) -> Any:
    if method := getattr(backend, call.method, None):
        return method
    raise DistBackendError(f"{type(backend).__name__} cannot do {call.form}: it has no method {call.method}")


def finish(work: Work, call: ArrayCall, async_op: bool) -> Work:
    """Wait for a call that blocks."""
    if not async_op:
        work.wait(*(() if call.timeout is None else (call.timeout,)))
    return work


class _CheckedWork:
    """Lets the engine see a wait, and learn how a call ended."""

    def __init__(self, group: CheckedGroup, call: Call, work: Work) -> None:
        self._group = group
        self._call = call
        self._work = work
        self._ended = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended:
            call, given = self._call, () if timeout is None else (timeout,)
            seconds = seconds_of(timeout) if timeout and call.request.manner != BLOCKING else None
            self._group.wait(call, seconds, self._work.wait, *given)
            self._ended = True
            if call.request.is_transfer and call.peer is None:
                self._group.received_from(call, self._group.group.members[self.source_rank()])
        return True

    def is_completed(self) -> bool:
        """A program may poll and never wait, so this raises the error of a call that has failed."""
        return bool(self._call.stopped_by or self._work.is_completed()) and self.wait()

    def source_rank(self) -> int:
        return self._work.source_rank()


def _meta(array: Array) -> TensorMeta:
    return TensorMeta(tuple(array.shape), str(array.dtype), device_of(array))


def _check_place(inner: Any, helper: Session, members: Sequence[int]) -> None:
    if helper.rank not in members:
        raise ValueError(f"the helper's rank, {helper.rank}, is not among the members")
    if callable(getattr(inner, "rank", None)) and callable(getattr(inner, "size", None)):
        place = (members.index(helper.rank), len(members))
        if (inner.rank(), inner.size()) != place:
            raise ValueError(
                f"the group has this process as rank {inner.rank()} of {inner.size()}, "
                f"but the helper has it as rank {place[0]} of {place[1]}"
            )
