"""See the waits for calls: a patch on `Work.wait`, which bypasses the dispatcher, and a kernel on `wait_tensor`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from threading import get_ident
from types import FrameType
from typing import Any

import torch.distributed as dist

from rankcheck.backends.torch import internals
from rankcheck.backends.torch.group import TorchGroup
from rankcheck.backends.torch.ops import flat
from rankcheck.model import BLOCKING, Call
from rankcheck.wrapper import Session

_MAX_FUNCTIONAL = 1024  # a program may never wait for some of them
_Origin = tuple[TorchGroup, Call]

_about_to_wait: dict[int, _Origin] = {}  # by thread: a blocking call's handle is waited on next
_handles: dict[int, tuple[weakref.ref[Any], TorchGroup, Call]] = {}  # of other calls, by id
_newest_handle: dict[int, Any] = {}  # by thread: kept until the caller has it, so that it is the same object
_functional: dict[int, _Origin] = {}  # by the memory of their outputs
_in_backward: dict[Session, int] = {}  # the pass whose end will make streams wait for its calls


def install() -> None:
    _patch_wait()
    internals.patch_method(dist.Work, "get_future", _note_future)
    internals.around_wait_tensor(_wait_tensor_kernel)


def forget() -> None:
    for table in (_about_to_wait, _newest_handle, _functional, _in_backward):
        table.clear()


def follow(group: TorchGroup, call: Call, result: Any, arguments: Sequence[Any], frame: FrameType | None) -> None:
    """Prepare to see the wait for a call that the backend has just taken."""
    request = call.request
    if request.manner is BLOCKING and not call.launch:
        if result is None or request.on_device:  # a monitored or device barrier has blocked already
            group.completed(call)
        else:
            _about_to_wait[call.thread] = (group, call)
        return
    if request.on_device and (group.open_batch or not call.launch):
        return
    try:
        if internals.is_functional(frame):
            _functional.update((internals.storage_id(output), (group, call)) for output in flat(arguments[0]))
            while len(_functional) > _MAX_FUNCTIONAL:
                _functional.pop(next(iter(_functional)), None)
        elif internals.is_from_autograd(frame):
            if call.launch and (backward := internals.current_backward()) >= 0:
                _in_backward[group.session] = backward
                with group.session.lock:
                    group.session.engine.join_launch_later(call.launch)
        elif result is not None and (work := dist.Work.unbox(result[-1] if type(result) is tuple else result)):
            track(work, group, call)
    except Exception as error:
        group.session.survive(error)


def before_launch(session: Session) -> None:
    """Notice that a backward pass has ended, and with that made its stream wait for the calls that C++ made in it."""
    if session in _in_backward and _in_backward[session] != internals.current_backward():
        del _in_backward[session]
        with session.lock:
            session.engine.backward_ended()


def track(work: Any, group: TorchGroup, call: Call) -> None:
    key, handles = id(work), _handles
    reference = weakref.ref(work, lambda _: handles.pop(key, None))  # a handle keeps its tensors alive
    _handles[key] = reference, group, call
    _newest_handle[call.thread] = work
    if call.launch:
        group.session.engine.note_handle(call.launch, lambda: (alive := reference()) and alive.is_completed())


def _patch_wait() -> None:
    plain = dist.Work.wait

    @functools.wraps(plain)
    @internals.never_compiled
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if tracked := _handles.get(id(self)):
            _, group, call = tracked
            if _newest_handle.get(call.thread) is self:
                _newest_handle.pop(call.thread, None)
        elif origin := _about_to_wait.pop(get_ident(), None):
            group, call = origin
        else:
            return plain(self, *args, **kwargs)
        if not (args or kwargs):
            result = group.wait(call, None, plain, self)
        else:
            timeout = (*args, *kwargs.values())[0]
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            limit = seconds if isinstance(seconds, (int, float)) and seconds > 0 else None
            result = group.wait(call, limit, functools.partial(plain, self, *args, **kwargs))
        if call.peer is None and call.request.is_transfer:
            group.received_from(call, _source(self, group))
        return result

    dist.Work.wait = wait


def _wait_tensor_kernel(redispatch: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keyset: Any, tensor: Any) -> Any:
        onward, real, strided = internals.read_keyset(keyset)
        origin = _functional.pop(internals.storage_id(tensor), None) if real and strided and _functional else None
        if origin is None:
            return redispatch(onward, tensor)
        return origin[0].wait(origin[1], None, redispatch, onward, tensor)

    return kernel


def _note_future(work: Any) -> None:
    if tracked := _handles.get(id(work)):
        _, group, call = tracked
        group.session.engine.note_future(call)


def _source(work: Any, group: TorchGroup) -> int | None:
    try:
        return group.group.members[internals.source_rank(work)]
    except (RuntimeError, IndexError):
        return None
