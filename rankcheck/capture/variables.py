"""Read a thread's plain local variables, without running the user's code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import islice
from types import FrameType

from rankcheck._secrets import MASK, is_secret_name, scrub
from rankcheck.capture.frames import is_users, threads_in_backward, walk
from rankcheck.model import Scope

_MAX_SCOPES = 3
_MAX_VARIABLES = 100
_LONGEST_VALUE = 60
Describer = Callable[[object], str | None]  # words a library's own kind of value, such as a tensor


def scopes_of(thread: int, describer: Describer) -> tuple[Scope, ...]:
    frames = list(filter(is_users, walk(sys._current_frames().get(thread))))
    if not frames:  # an autograd thread
        frames = [frame for _, top in threads_in_backward() for frame in walk(top) if is_users(frame)]
    return tuple(Scope(frame.f_code.co_name, _plain_values(frame, describer)) for frame in frames[:_MAX_SCOPES])


def _plain_values(frame: FrameType, describer: Describer) -> dict[str, str]:
    values = {}
    for name, value in list(frame.f_locals.items()):
        if type(name) is str and not name.startswith("__") and (text := _word(value, describer)) is not None:
            values[name] = MASK if is_secret_name(name, type(value) not in (bool, int, float)) else text
    return dict(islice(values.items(), _MAX_VARIABLES))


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
