"""A verdict: which calls a fault stops, and how each rank carries that out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from rankcheck._records import unpack
from rankcheck.diagnosis import Evidence, explain_finding
from rankcheck.engine.calls import Call, Group
from rankcheck.engine.collectives import Collectives
from rankcheck.engine.host import Host
from rankcheck.engine.ledger import HISTORY, Ledger
from rankcheck.engine.snapshot import Snapshots
from rankcheck.model import CLOSED, CREATE, FaultKind, Finding, RankState
from rankcheck.report import Report

_AFTERMATH_SECONDS = 10.0  # a fault this soon after a fatal one is taken to follow from it
_STUCK_SECONDS = 3.0
_WATCH_SECONDS = 1.0
_MAX_REMEMBERED = 64
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Verdict:
    report: Report
    recoverable: bool = False  # nothing was sent, so the group can be used again
    round: tuple[int, int] | None = None  # this collective is stopped, on ranks that come to it later too
    calls: tuple[tuple[int, int], ...] = ()  # these (rank, serial) are stopped
    groups: tuple[int, ...] = ()  # these refuse all further calls
    ends_job: bool = False


class Verdicts:
    def __init__(self, ledger: Ledger, collectives: Collectives, snapshots: Snapshots, host: Host) -> None:
        self.pending_error: Report | None = None  # concerns this rank, and has not been raised on it
        self.ends_job: Report | None = None
        self.latest: Report | None = None
        self.stopped_rounds: dict[tuple[int, int], Report] = {}
        self.to_interrupt: list[Group] = []
        self._ledger = ledger
        self._collectives = collectives
        self._snapshots = snapshots
        self._host = host
        self._published: dict[str, Report] = {}
        self._fatal: list[tuple[float, Report]] = []
        self._stopped_at = 0.0
        self._may_be_stuck_unseen = False

    def reach(self, finding: Finding, evidence: Evidence) -> Verdict:
        first = finding.calls[0].call
        watch = self._ledger.settings.mode == "watch"
        endings = [evidence.ending(rank, first.group) for rank in finding.suspects if finding.kind is FaultKind.MISSING]
        follows = self.latest and endings and all(ending and ending.ours for ending in endings)
        report = self.latest if follows and self.latest else explain_finding(evidence, finding)
        if finding.kind is FaultKind.TIMEOUT and first.on_device:
            # The device's watchdog ends the job. Only it knows of extensions, such as Inductor's while compiling.
            return Verdict(report, recoverable=True)
        calls = tuple((rank, call.serial) for rank, call in finding.calls if call.is_transfer)
        unsent = not watch and not any(call.forwarded for _, call in finding.calls)
        one_channel = len({call.channel for _, call in finding.calls}) == 1
        if finding.kind is FaultKind.MISMATCH and unsent and first.op != CREATE and one_channel:
            return Verdict(report, True, None if calls else (first.channel, first.sequence), calls)
        # When the peer of a send has left, the other pairs of that group are none the worse.
        groups = () if calls and finding.kind is FaultKind.MISSING else tuple({call.group for _, call in finding.calls})
        return Verdict(report, calls=calls, groups=groups, ends_job=watch and finding.kind is not FaultKind.TIMEOUT)

    def carry_out(self, verdict: Verdict) -> None:
        ledger = self._ledger
        report = self.latest = self._publish(verdict)
        if verdict.round:
            remember(self.stopped_rounds, verdict.round, report)
        if verdict.ends_job and not self.ends_job:
            self.ends_job = self.pending_error = report
            self._stopped_at = ledger.clock()
        for group in ledger.groups.values():
            if verdict.ends_job or group.id in verdict.groups:
                group.broken_by = report
        serials = {serial for rank, serial in verdict.calls if rank == ledger.rank}
        for call in {*ledger.open.values(), *ledger.awaited()}:
            named = call.serial in serials or (call.channel.id, call.sequence) == verdict.round
            if (named or verdict.ends_job or call.group.id in verdict.groups) and not call.stopped_by:
                self._stop(call, report, verdict)

    def wake_the_stuck(self, now: float) -> None:
        """Give up on a group after all, if the backend has not failed a send to a rank that left."""
        for call in self._ledger.awaited():
            if call.stopped_by and not call.group.broken_by and now - self._stopped_at > _STUCK_SECONDS / 2:
                call.group.broken_by = call.stopped_by
                self._interrupt(call.group)

    def must_terminate(self, now: float) -> bool:
        """Say whether this rank can be ended only by force: it is stuck, or is not coming back to raise."""
        waited = now - self._stopped_at
        if self.pending_error and self.ends_job and waited > _WATCH_SECONDS and not self._ledger.ending:
            return True
        stuck = any(call.stopped_by for call in self._ledger.awaited())
        return waited > _STUCK_SECONDS and (stuck or bool(self.pending_error and self._may_be_stuck_unseen))

    def waive(self) -> None:
        """The program has aborted a group, so it is dealing with the fault itself."""
        self.pending_error, self._may_be_stuck_unseen = None, False
        self.to_interrupt.clear()

    def could_not_interrupt(self) -> None:
        self._may_be_stuck_unseen = True

    def _stop(self, call: Call, report: Report, verdict: Verdict) -> None:
        call.stopped_by = report
        self._stopped_at = self._ledger.clock()
        if call.serial in self._ledger.open:
            self._collectives.close(call, CLOSED)
        if not call.forwarded:
            return
        self.pending_error = report
        if verdict.recoverable:  # it was let go after the ranks were asked
            call.group.broken_by = report
        if call.group.broken_by and not call.completed:
            self._interrupt(call.group)

    def _interrupt(self, group: Group) -> None:
        if group not in self.to_interrupt:
            self.to_interrupt.append(group)

    def _publish(self, verdict: Verdict) -> Report:
        if known := self._published.get(verdict.report.id):
            return known
        now = self._ledger.clock()
        if self._fatal and not verdict.recoverable and now - self._fatal[-1][0] < _AFTERMATH_SECONDS:
            return self._fatal[-1][1]
        # Two leaders may word one fatal fault in two ways; only the first of those is printed.
        occasion = verdict.report.id if verdict.recoverable else f"fatal{len(self._fatal)}"
        own = self._snapshots.take(HISTORY, with_locals=True)
        departed = [unpack(RankState, state) for state in self._ledger.farewells.values()]
        report = self._host.publish(verdict.report, occasion, [own, *departed])
        remember(self._published, report.id, report)
        if not verdict.recoverable:
            self._fatal.append((now, report))
        return report


def remember(table: dict[_Key, _Value], key: _Key, value: _Value, most: int = _MAX_REMEMBERED) -> None:
    """Add to a table, and forget its oldest entry if it has more than `most`."""
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
