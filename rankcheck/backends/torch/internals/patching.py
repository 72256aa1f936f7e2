"""Wrap torch's methods so that neither Dynamo nor pybind11 minds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """Keep Dynamo out of a function and its callees. `torch.compiler.disable` would take seconds to import."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def patch_method(owner: Any, name: str, before: Callable[..., None]) -> None:
    original = getattr(owner, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        before(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    # By this name pybind11 knows that a Python subclass's call has come back up, and does not recurse.
    method.__code__ = method.__code__.replace(co_name=name)
    setattr(owner, name, functools.wraps(original)(never_compiled(method)))
