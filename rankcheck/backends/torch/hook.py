"""See every call: a kernel on each c10d op, and a patch on `Work.wait`, which bypasses the dispatcher."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from rankcheck.backends.torch import internals
from rankcheck.backends.torch.group import TorchGroup
from rankcheck.backends.torch.ops import Op
from rankcheck.errors import DistError
from rankcheck.model import BLOCKING, Call

_UNKNOWN: Any = object()
_Origin = tuple[TorchGroup, Call]

checked: dict[int, TorchGroup] = {}  # by the id of the torch group, which the TorchGroup keeps alive
_keysets: dict[int, tuple[Any, bool, bool]] = {}
_about_to_wait: dict[int, _Origin] = {}  # by thread: a blocking call's handle is waited on next
_handles: dict[int, tuple[weakref.ref[Any], _Origin]] = {}  # of async calls, by id
_newest_handle: dict[int, Any] = {}  # by thread: kept until the caller has it, so that it is the same object
_estimating: set[int] = set()  # threads whose calls are only simulated
_installed = False


def install(adopt: Callable[[Any], TorchGroup | None], unwrap: Callable[[Any], object]) -> None:
    """Put the hooks in. `adopt` is asked about each call on a group that is not in `checked`."""
    global _installed
    if _installed:
        return
    _installed = True
    internals.learn_reducing_functions()
    for operator in internals.operators():
        if "process_group" in operator.arguments:
            internals.register_kernel(operator.name, _kernel(Op(operator), operator.redispatch, adopt, unwrap))
    _patch_wait()
    internals.patch_method(dist.Work, "get_future", _note_future)
    internals.on_time_estimate(lambda _: _estimating.add(get_ident()), lambda _: _estimating.discard(get_ident()))
    internals.on_batch(_set_batch, lambda group, device: _set_batch(group, None))


def read_keyset(keyset: Any) -> tuple[Any, bool, bool]:
    keys = keyset.raw_repr()
    return _keysets.get(keys) or _keysets.setdefault(keys, internals.read_keyset(keyset))


def forget_handles() -> None:
    _about_to_wait.clear()
    _newest_handle.clear()


def _kernel(
    op: Op, redispatch: Callable[..., Any], adopt: Callable[[Any], TorchGroup | None], unwrap: Callable[[Any], object]
) -> Callable[..., Any]:
    unbox, position, is_transfer = dist.ProcessGroup.unbox, op.group, op.is_transfer

    def kernel(keyset: Any, *arguments: Any, **keywords: Any) -> Any:
        keys = keyset.raw_repr()
        onward, real, strided = _keysets.get(keys) or _keysets.setdefault(keys, internals.read_keyset(keyset))
        forward = functools.partial(redispatch, **keywords) if keywords else redispatch
        inner = unbox(arguments[position]) if real else None
        group = checked.get(id(inner)) or (adopt(inner) if real else None)
        if group is None:
            return forward(onward, *arguments)
        frame = sys._getframe().f_back
        try:
            style = "batched" if group.open_batch else internals.transfer_style(frame) if is_transfer else ""
            key = op.signature(arguments, keys, strided, style, frame)
            request = group.requests.get(key, _UNKNOWN)
            if request is _UNKNOWN:
                request = group.learn(key, op, arguments, style)
            if request and request.on_device:
                if get_ident() in _estimating:
                    request = None
                elif torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                    # Replays bypass the hook, and ranks need not capture in step.
                    group.session.say_once("graph", "a group whose calls a CUDA graph captures is not checked")
                    unwrap(inner)
                    request = None
        except Exception as error:
            group.session.survive(error)
            request = None
        if request is None:
            return forward(onward, *arguments)
        try:
            result, call = group.run(request, frame, forward, onward, *arguments)
        except DistError:
            if group.open_batch:  # `_coalescing_manager` would leave it open, and NCCL would queue all later calls
                with contextlib.suppress(RuntimeError):
                    internals.close_batch(inner, group.open_batch)
            raise
        if call is None:
            return result
        if request.manner != BLOCKING:
            if not request.on_device and not internals.is_waited_for_in_cpp(frame):
                _track(result, (group, call))
        elif result is None or request.on_device:  # a monitored or device barrier has blocked already
            group.completed(call)
        else:
            _about_to_wait[call.thread] = (group, call)
        return result

    return kernel


def _track(result: Any, origin: _Origin) -> None:
    try:
        work = dist.Work.unbox(result[-1] if type(result) is tuple else result)
        if work is not None:
            key, handles = id(work), _handles
            _handles[key] = weakref.ref(work, lambda _: handles.pop(key, None)), origin
            _newest_handle[origin[1].thread] = work
    except Exception as error:
        origin[0].session.survive(error)


def _patch_wait() -> None:
    plain = dist.Work.wait

    @functools.wraps(plain)
    @internals.never_compiled
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if tracked := _handles.get(id(self)):
            if _newest_handle.get(tracked[1][1].thread) is self:
                _newest_handle.pop(tracked[1][1].thread, None)
            group, call = tracked[1]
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


def _note_future(work: Any) -> None:
    if tracked := _handles.get(id(work)):
        group, call = tracked[1]
        group.session.engine.note_future(call)


def _source(work: Any, group: TorchGroup) -> int | None:
    try:
        return group.group.members[internals.source_rank(work)]
    except (RuntimeError, IndexError):
        return None


def _set_batch(inner: Any, device: Any) -> None:
    if group := checked.get(id(inner)):
        group.open_batch = device
