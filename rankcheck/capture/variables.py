"""Read a thread's plain local variables, without running the user's code."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType

from rankcheck._secrets import MASK, is_secret_name, scrub
from rankcheck.capture.frames import is_users, threads_in_backward, walk
from rankcheck.capture.trainers import trainer_scopes
from rankcheck.model import Scope

_MAX_SCOPES = 8
_MAX_VARIABLES = 400  # a script with no functions has a few hundred
_MAX_KEYS = 48
_NAME = re.compile(r"[\w./@-]{1,40}")  # a longer or freer key is more likely data
_LONGEST_VALUE = 60
Describer = Callable[[object], str | None]  # words a library's own kind of value, such as a tensor


def scopes_of(thread: int, describer: Describer) -> tuple[Scope, ...]:
    """Return the variables of the user's frames, innermost first, and then the state of any trainer."""
    stack = list(walk(sys._current_frames().get(thread)))
    if not any(map(is_users, stack)):  # an autograd thread
        stack += [frame for _, top in threads_in_backward() for frame in walk(top)]
    frames = list(filter(is_users, stack))
    del frames[_MAX_SCOPES // 2 : -_MAX_SCOPES // 2]  # the call is in the first, and the training loop in the last

    def word(name: str, value: object) -> str | None:
        text = _word(value, describer)
        return MASK if text is not None and is_secret_name(name, type(value) not in (bool, int, float)) else text

    scopes = []
    for frame in frames:
        values = ((name, text) for name, value in _variables(frame) if (text := word(name, value)) is not None)
        scopes.append(Scope(frame.f_code.co_name, dict(islice(values, _MAX_VARIABLES)), frame.f_lineno))
    return (*scopes, *trainer_scopes(stack, word))


def _variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    """Yield a frame's locals, the globals that its code names, and then the attributes of both that it names."""
    named = frame.f_code.co_names
    used = {name: frame.f_globals[name] for name in named if name in frame.f_globals}
    variables = [pair for pair in (used | dict(frame.f_locals)).items() if type(pair[0]) is str and pair[0][:2] != "__"]
    yield from variables
    for name, value in variables:
        if attributes := _attributes(value):
            yield from (
                (f"{name}.{attribute}", attributes[attribute]) for attribute in named if attribute in attributes
            )


def _attributes(value: object) -> dict[str, object]:
    kind = type(value)
    if issubclass(kind, (type, ModuleType, FunctionType)):
        return {}
    slot = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    # Anything else in this place is a property, as in a proxy, and would run the user's code.
    found = slot.__get__(value) if isinstance(slot, (GetSetDescriptorType, MemberDescriptorType)) else None
    return found if type(found) is dict else {}


def _word(value: object, describer: Describer) -> str | None:
    kind = type(value)  # exact types only: a subclass could run the user's code
    if value is None or kind is bool or kind is float:
        return repr(value)
    if type(value) is int:
        return repr(value) if value.bit_length() < 128 else None
    if type(value) is str:
        text = scrub(value[: 8 * _LONGEST_VALUE])
        return repr(text[:_LONGEST_VALUE] + "..." * (len(text) > _LONGEST_VALUE))
    if type(value) is dict and len(value) <= _MAX_KEYS and all(map(_is_name, keys := list(value))):
        return scrub(f"dict with keys {', '.join(keys)}") if keys else "dict of 0"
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


def _is_name(key: object) -> bool:
    return type(key) is str and bool(_NAME.fullmatch(key))
