"""Switching checking on from code."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import TypeVar

from rankcheck.errors import NotCheckedError
from rankcheck.settings import Settings

_Group = TypeVar("_Group")


def install(mode: str | None = None) -> None:
    """Check every torch group, present and future, as `RANKCHECK=1` does. Every rank must call it.

    `mode` is "strict" or "watch". By default it is that of `RANKCHECK`, or else "strict".
    """
    _adapter().switch_on(Settings.switched_on(mode))


def wrap(group: _Group, mode: str | None = None) -> _Group:
    """Check one torch group that exists already, and return it. Every member, and nobody else, calls this.

    `None` means the default group. A second call does nothing. Raise `NotCheckedError` if the group's
    calls cannot be seen.
    """
    wrapped: _Group = _adapter().wrap(group, Settings.switched_on(mode))
    return wrapped


def unwrap(group: _Group) -> _Group:
    """Stop checking a torch group, and return it."""
    unwrapped: _Group = _adapter().unwrap(group)
    return unwrapped


def _adapter() -> ModuleType:
    try:
        import_module("torch")  # first, because importing it may load the adapter
    except ImportError as error:
        raise NotCheckedError(
            "rankcheck: this needs torch, which is not installed. See rankcheck.distributed for NumPy."
        ) from error
    return import_module("rankcheck.backends.torch")
