"""Confirm predicted collectives in the background, many in one message.

Each rank logs, for each call, the number of the earlier call that it repeats. If all ranks name the same one, the
call agrees because that one did. If they do not, it is sent in full after all. So is a call that is logged as 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from rankcheck.engine.context import Context
from rankcheck.engine.prediction import Pattern
from rankcheck.helper import Logs, Route
from rankcheck.model import Call, Channel, Group

REPORT_SECONDS = (
    0.2  # between a rank's messages about repeated calls; shorter would cost more, and longer delay reports
)
_MAX_UNCONFIRMED = 16384  # of one channel; a rank that is further ahead drops the oldest, so memory stays bounded


class _Run:
    """The entries of a log from the call numbered `start`."""

    __slots__ = ("entries", "start")

    def __init__(self) -> None:
        self.start = 1
        self.entries: list[int] = []

    @property
    def end(self) -> int:
        return self.start + len(self.entries)

    def extend(self, start: int, entries: Sequence[int]) -> None:
        if start != self.end:
            self.start, self.entries = start, []
        self.entries += entries
        self.cut(self.end - _MAX_UNCONFIRMED)

    def between(self, start: int, end: int) -> list[int]:
        return self.entries[start - self.start : end - self.start]

    def cut(self, start: int) -> None:
        if (count := min(start, self.end) - self.start) > 0:
            del self.entries[:count]
            self.start += count


class ChannelLog(_Run):
    """This rank's unconfirmed calls on one channel."""

    __slots__ = ("calls", "channel", "divergent", "group", "pattern", "route", "sent")

    def __init__(self, group: Group, channel: Channel, route: Route) -> None:
        super().__init__()
        self.group, self.channel, self.route = group, channel, route
        self.pattern = Pattern()
        self.calls: list[Call] = []  # one for each entry
        self.sent = 1  # the first call that the others have yet to hear of
        self.divergent: dict[int, dict[int, int]] = {}  # for a call that others made elsewhere: their sites and ranks

    def call(self, sequence: int) -> Call | None:
        return self.calls[sequence - self.start] if self.start <= sequence < self.end else None

    def take(self, end: int) -> list[Call]:
        calls, self.calls = self.calls[: max(end - self.start, 0)], self.calls[max(end - self.start, 0) :]
        self.cut(end)
        return calls


class Repeats:
    """Exchanges the logs: directly in a small group, and folded up and down the tree in a large one.

    `confirm(log, calls)` is given the calls that are alike on all ranks, `announce` each that may not be, and `drop`
    each for which it is too late.
    """

    def __init__(
        self,
        context: Context,
        confirm: Callable[[ChannelLog, list[Call]], None],
        announce: Callable[[Call], None],
        drop: Callable[[Call], None],
    ) -> None:
        self.logs: dict[int, ChannelLog] = {}  # by channel
        self._context = context
        self._confirm, self._announce, self._drop = confirm, announce, drop
        self._heard: dict[int, dict[int, _Run]] = {}  # by channel and peer
        self._reported_at = 0.0

    def tick(self) -> None:
        if self._context.now - self._reported_at >= REPORT_SECONDS:
            self._reported_at = self._context.now
            self.report()

    def report(self, logs: Iterable[ChannelLog] | None = None) -> None:
        """Send what is new in these logs, or in all."""
        news: dict[Sequence[int], list[tuple[int, int, list[int]]]] = {}
        for log in list(self.logs.values()) if logs is None else logs:
            if log.entries:
                for call in log.take(log.end - _MAX_UNCONFIRMED):
                    self._drop(call)
                self._advance(log, news)
            elif log.group.ending:
                del self.logs[log.channel.id]
                self._heard.pop(log.channel.id, None)
        for peers, runs in news.items():
            self._context.outbox.send(peers, Logs(runs))

    def others_are_ahead(self) -> bool:
        """Say whether a peer has logged calls that this rank has not made."""
        ends = ((self.logs.get(channel), run.end) for channel, runs in self._heard.items() for run in runs.values())
        return any(log and end > log.channel.count + 1 for log, end in ends)

    def on_logs(self, peer: int, message: Logs) -> None:
        for channel, start, entries in message.runs:
            log = self.logs.get(channel)
            if log and peer in log.route.parent:
                self._context.outbox.send(log.route.children, Logs([(channel, start, entries)]))
                self._settle(log, start, list(entries))
                continue
            self._heard.setdefault(channel, {}).setdefault(peer, _Run()).extend(start, entries)
            if log and log.route.direct:
                self._settle(log, *self._fold(log, log.start, min(log.sent, log.end)))

    def _advance(self, log: ChannelLog, news: dict[Sequence[int], list[tuple[int, int, list[int]]]]) -> None:
        route, first = log.route, max(log.sent, log.start)
        start, entries = (first, log.between(first, log.end)) if route.direct else self._fold(log, first, log.end)
        if entries:
            log.sent = start + len(entries)
            news.setdefault(route.parent or route.children, []).append((log.channel.id, start, entries))
        if route.direct:
            self._settle(log, *self._fold(log, log.start, log.end))
        elif not route.parent:
            self._settle(log, start, entries)

    def _fold(self, log: ChannelLog, start: int, end: int) -> tuple[int, list[int]]:
        """Return the entries that this rank and all its children have, with 0 where they differ."""
        runs = self._heard.get(log.channel.id, {}).values()
        if len(runs) < len(log.route.children):
            return start, []
        start, end = max([start, *(run.start for run in runs)]), min([end, *(run.end for run in runs)])
        if end <= start:
            return start, []
        folded = log.between(start, end)
        for run in runs:
            if (theirs := run.between(start, end)) != folded:
                folded = [own if own == other else 0 for own, other in zip(folded, theirs)]
            run.cut(end)
        return start, folded

    def _settle(self, log: ChannelLog, start: int, folded: list[int]) -> None:
        for call in log.take(start):
            self._drop(call)
        folded = folded[log.start - start :]
        own, calls = log.entries[: len(folded)], log.take(log.start + len(folded))
        if own != folded:
            for call in [call for call, mine, common in zip(calls, own, folded) if mine != common]:
                self._announce(call)
        self._confirm(log, [call for call, common in zip(calls, folded) if common])
