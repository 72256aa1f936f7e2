"""How long a call may wait for the other ranks before it is forwarded."""

from __future__ import annotations

import math

from rankcheck.engine.context import Context
from rankcheck.model import BLOCKING, Call

_COLLECTIVE_HOLD = 1.0
_TRANSFER_HOLD = 0.25  # shorter, since two ranks that both start with irecv must each sit this out
_FULL_BUDGET = 2.0  # seconds; a job starts with this, and never saves up more
_BUDGET_PER_SECOND = 0.01
_RESERVE = 0.5  # for calls that break a pattern, so that those which never had one cannot use the budget up
_SHORTEST_HOLD = 0.002  # no answer would come sooner


class Holds:
    """Decides the length of each hold. Watch mode has none.

    A call that would block unchecked waits as long as it takes. Any other waits only if it was not predicted, and
    its waiting is paid for from a budget.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._budget = _FULL_BUDGET
        self._refilled_at = math.inf

    def blocks(self, call: Call) -> bool:
        """Say whether a call waits for its comparison however long that takes."""
        request = call.request
        if request.manner is not BLOCKING or not self._context.is_strict:
            return False
        # Until a communicator has connected, the other ranks may need this call to get out of an earlier one.
        on = request.communicator
        connects = on and on.connects_lazily and on.name not in call.group.communicators
        return request.may_hold and not (connects or call.site.returns_early)

    def allow(self, call: Call, breaks_a_pattern: bool) -> float:
        """Return the seconds for which a call that was not predicted, and does not block, may be held."""
        if not (self._context.is_strict and call.request.may_hold):
            return 0.0
        earned = max(call.time - self._refilled_at, 0.0) * _BUDGET_PER_SECOND
        self._budget, self._refilled_at = min(self._budget + earned, _FULL_BUDGET), call.time
        available = self._budget - (0.0 if breaks_a_pattern else _RESERVE)
        longest = _TRANSFER_HOLD if call.request.is_transfer else _COLLECTIVE_HOLD
        return min(available, longest) if available >= _SHORTEST_HOLD else 0.0

    def spend(self, call: Call, now: float) -> None:
        """Pay for a hold that is over."""
        if call.hold_until < math.inf:
            self._budget -= min(now, call.hold_until, call.time + _COLLECTIVE_HOLD) - call.time
