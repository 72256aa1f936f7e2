"""Look at this process's threads, exceptions and variables, without running the user's code."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable
from itertools import islice
from types import FrameType

from rankcheck._threads import OWN_THREAD
from rankcheck.diagnosis.frameworks import BACKWARD
from rankcheck.diagnosis.records import ASYNC, Ending, Scope, Wait
from rankcheck.errors import DesyncError
from rankcheck.report.parts import Frame
from rankcheck.wrapper.calls import Call
from rankcheck.wrapper.frames import describe, for_reading, is_users, module_of, threads_in_backward, walk
from rankcheck.wrapper.ledger import Ledger
from rankcheck.wrapper.secrets import MASK, is_secret_name, scrub

_EXECUTOR = "concurrent.futures.thread"
_MOST_SCOPES = 3
_MOST_VARIABLES = 100
_LONGEST_VALUE = 60
_LONGEST_EXCEPTION = 200
_SAME_FRAME_DOUBT = 1.0
_FUNCTIONAL_DOUBT = 10.0  # `wait_tensor` may be waiting for an earlier call that is merely slow

Describer = Callable[[object], str | None]  # words a library's own kind of value, such as a tensor


def survey_threads(ledger: Ledger) -> tuple[list[Wait], list[str]]:
    # In a variable here, this thread's frame would hold itself, and with it every thread's tensors.
    return _survey_threads(ledger, sys._current_frames())


def _survey_threads(ledger: Ledger, tops: dict[int, FrameType]) -> tuple[list[Wait], list[str]]:
    threads = {thread.ident: thread for thread in threading.enumerate()}
    for ident in [
        ident for ident, caller in list(ledger.callers.items()) if ident not in tops and not caller.waits_for
    ]:
        del ledger.callers[ident]
    stuck = {ident: tops.get(ident) for ident, caller in list(ledger.callers.items()) if caller.waits_for}
    waits, free = [], []
    for ident, top in tops.items():
        caller, thread = ledger.callers.get(ident), threads.get(ident)
        name = thread.name if thread else "a library's"
        if name == OWN_THREAD or (caller and caller.waits_for) or _waits_for_a_stuck_thread(top, stuck):
            continue
        if caller and (wait := _wait_in_cpp(ledger, ident, top)):
            waits.append(wait)
        elif (
            caller
            or (thread and not thread.daemon)
            or isinstance(thread, threading.Timer)
            or _runs_the_program(ledger, top)
        ):
            free.append(name)
    return waits, free


def _runs_the_program(ledger: Ledger, top: FrameType) -> bool:
    """The program may be an installed package, which only its call sites show."""
    recent = ledger.history[-1].site.frames if ledger.history else ()
    packages = {frame.module.partition(".")[0] for frame in recent if frame.user}
    return any(is_users(frame) or module_of(frame).partition(".")[0] in packages for frame in walk(top))


def _waits_for_a_stuck_thread(top: FrameType, stuck: dict[int, FrameType | None]) -> bool:
    """Recognise a thread that cannot act before another, which is judged by itself, has."""
    module, function = module_of(top), top.f_code.co_name
    if (module, function) in ((_EXECUTOR, "_worker"), ("threading", "_shutdown")):
        return True
    if module != "threading" or top.f_locals.get("timeout") not in (None, -1):
        return False
    if function in ("join", "_wait_for_tstate_lock"):
        return top.f_locals["self"].ident in stuck
    if top.f_back and (module_of(top.f_back), top.f_back.f_code.co_name) == ("concurrent.futures._base", "result"):
        tasks = (
            f for start in stuck.values() for f in walk(start) if (module_of(f), f.f_code.co_name) == (_EXECUTOR, "run")
        )
        return any(
            getattr(task.f_locals.get("self"), "future", None) is top.f_back.f_locals.get("self") for task in tasks
        )
    return False


def _wait_in_cpp(ledger: Ledger, thread: int, top: FrameType) -> Wait | None:
    """Infer a wait inside C++, such as DDP's for its buckets, from where the thread stands still."""
    calls = [call for call in ledger.open.values() if call.thread == thread and _is_awaited_on_host(call)]
    if any(frame.f_code.co_name == "wait_tensor" for frame in islice(walk(top), 4)):
        doubt = _FUNCTIONAL_DOUBT
    else:
        doubt = _SAME_FRAME_DOUBT
        calls = [call for call in calls if _is_where_it_was_made(call, top)]
    if not calls:
        return None
    try:
        activity = time.clock_gettime_ns(time.pthread_getcpuclockid(thread))
    except (AttributeError, OSError):
        return None
    serials = tuple(call.serial for call in calls[:16])
    return Wait(serials, ledger.clock() - calls[-1].time, doubt=doubt, activity=activity)


def _is_awaited_on_host(call: Call) -> bool:
    return call.request.manner == ASYNC and not (call.request.on_device or call.request.is_transfer or call.completed)


def _is_where_it_was_made(call: Call, top: FrameType) -> bool:
    if not call.site.frames or not module_of(top).startswith("torch."):
        return False
    frames = call.site.frames if top.f_code.co_name == BACKWARD else call.site.frames[:1]
    return any((frame.file, frame.line) == (top.f_code.co_filename, top.f_lineno) for frame in frames)


def stack_of(frame: FrameType | None) -> tuple[Frame, ...]:
    return for_reading(describe((each, each.f_lineno) for each in walk(frame)))


def main_stack() -> tuple[Frame, ...]:
    return stack_of(sys._current_frames().get(threading.main_thread().ident or 0))


def describe_ending(how: str, error: BaseException | None) -> Ending:
    """Say how a rank is leaving, given the exception in flight."""
    if isinstance(error, SystemExit) and error.__context__:  # as multiprocessing ends a child
        error = error.__context__
    if error is None or isinstance(error, (GeneratorExit, StopIteration)):
        return Ending(how, frames=stack_of(sys._getframe()) if how == "destroyed" else ())
    frames = for_reading(describe(reversed(list(traceback.walk_tb(error.__traceback__)))))
    if isinstance(error, SystemExit) and not error.code:
        return Ending(how, frames=frames)
    try:
        message = str(error).strip()
    except Exception:
        message = ""
    first_line = scrub(message.partition("\n")[0][: 4 * _LONGEST_EXCEPTION])[:_LONGEST_EXCEPTION]
    text = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    return Ending(how, text, frames, "rankcheck: " in message or _follows_from_a_report(error), is_from_backend(error))


def is_from_backend(error: BaseException) -> bool:
    """Recognise a failed connection. Gloo raises a plain RuntimeError, which only its text gives away."""
    text = error.args[0] if isinstance(error, RuntimeError) and error.args and type(error.args[0]) is str else ""
    return type(error).__name__ == "DistNetworkError" or "gloo/transport" in text or "caused pair closure" in text


def _follows_from_a_report(error: BaseException | None) -> bool:
    for _ in range(16):
        if error is None or isinstance(error, DesyncError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, DesyncError)


def scopes_of(thread: int, describer: Describer) -> tuple[Scope, ...]:
    frames = list(filter(is_users, walk(sys._current_frames().get(thread))))
    if not frames:  # an autograd thread
        frames = [frame for _, top in threads_in_backward() for frame in walk(top) if is_users(frame)]
    return tuple(Scope(frame.f_code.co_name, _plain_values(frame, describer)) for frame in frames[:_MOST_SCOPES])


def _plain_values(frame: FrameType, describer: Describer) -> dict[str, str]:
    values = {}
    for name, value in list(frame.f_locals.items()):
        if type(name) is str and not name.startswith("__") and (text := _word(value, describer)) is not None:
            values[name] = MASK if is_secret_name(name, type(value) not in (bool, int, float)) else text
    return dict(islice(values.items(), _MOST_VARIABLES))


def _word(value: object, describer: Describer) -> str | None:
    kind = type(value)  # exact types only: a subclass could run the user's code
    if value is None or kind is bool or kind is float:
        return repr(value)
    if type(value) is int:
        return repr(value) if value.bit_length() < 128 else None
    if type(value) is str:
        text = scrub(value[: 8 * _LONGEST_VALUE])
        return repr(text[:_LONGEST_VALUE] + "..." * (len(text) > _LONGEST_VALUE))
    if type(value) is list or type(value) is tuple or type(value) is dict or type(value) is set:
        if (
            kind in (list, tuple)
            and len(value) <= 8
            and all(type(item) is int and abs(item) < 1 << 64 for item in value)
        ):
            return repr(value)
        return f"{kind.__name__} of {len(value)}"
    if kind is sys.modules["numpy"].ndarray:
        return f"array {list(value.shape)}"  # type: ignore[attr-defined]
    return describer(value)
