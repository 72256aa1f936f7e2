"""What every part of the engine is given."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, TypeVar

from rankcheck.helper import Outbox
from rankcheck.settings import Settings

if TYPE_CHECKING:
    from rankcheck.engine.effects import Effect

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Context:
    """The rank's settings, the time of the event being handled, and the two queues that lead out of the engine."""

    def __init__(self, rank: int, settings: Settings) -> None:
        self.rank = rank
        self.settings = settings
        self.is_strict = settings.mode != "watch"
        self.now = 0.0
        self.outbox = Outbox(rank)
        self.effects: deque[Effect] = deque()


def remember(table: dict[_Key, _Value], key: _Key, value: _Value, most: int) -> None:
    """Add to a table, and forget its oldest entry if it has more than `most`."""
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
