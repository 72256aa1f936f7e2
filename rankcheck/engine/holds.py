"""How long a call may wait for the other ranks before it is forwarded."""

from __future__ import annotations

import math

from rankcheck.engine.context import Context
from rankcheck.model import BLOCKING, Call

_COLLECTIVE_HOLD = 1.0
_TRANSFER_HOLD = 0.25  # shorter, since two ranks that both start with irecv must each sit this out
_MAX_EXPIRED_HOLDS = 3  # a line whose ranks are always far apart would otherwise pay at every step


class Holds:
    """Decides the length of each hold. Watch mode has none."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def allow(self, call: Call) -> float:
        """Return the seconds for which a new call may be held."""
        request = call.request
        if not (self._context.is_strict and request.may_hold):
            return 0.0
        # Until a communicator has connected, the other ranks may need this call to get out of an earlier one.
        on = request.communicator
        connects = on and on.connects_lazily and on.name not in call.group.communicators
        if request.manner is BLOCKING and not connects:
            return math.inf  # it would wait for the others anyway
        if call.site.expired_holds >= _MAX_EXPIRED_HOLDS:
            return 0.0
        return _TRANSFER_HOLD if request.is_transfer else _COLLECTIVE_HOLD

    def expired(self, call: Call) -> None:
        call.site.expired_holds += 1
