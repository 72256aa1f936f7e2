"""Carry the value checks' messages between ranks, and publish what they find."""

from __future__ import annotations

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rankcheck._ranks import Spans
from rankcheck._records import pack, unpack
from rankcheck.checks.values.blocks import BLOCK, neighbours
from rankcheck.checks.values.drift_report import DIVERGENCE, drift_report
from rankcheck.checks.values.inquiry import Inquiry
from rankcheck.checks.values.nonfinite import Contributions, Testimony, nonfinite_report
from rankcheck.checks.values.replicas import ReplicaSet
from rankcheck.checks.values.same_data import SameData
from rankcheck.checks.values.snapshots import Basis, Snapshot
from rankcheck.model import Frame, Group, Observer, stable_hash
from rankcheck.report import Report, first_on_host
from rankcheck.wrapper import Session, note_outcome

_SNAPSHOT, _INPUTS, _QUESTION, _TESTIMONY, _REPORTED = range(5)
_MAX_SETS = 256  # a program may make new optimizers for ever
_MAX_UNCLAIMED = 256  # snapshots from peers that stepped first, or whose optimizer this rank does not have
_STAND_IN_SECONDS = 1.0  # the lowest rank with a finding publishes it. The others do after this long, if it has not.
_TIE_SECONDS = 3.0  # in a large job, a rank that is no neighbour may know who made the first NaN
# How long a leaving rank waits for its peers' last snapshots. Little is lost: the last to leave has them all.
_PARTING_SECONDS = 0.5


class ValueChecks(Observer):
    """One world's value checks. An adapter reads the tensors, and calls these methods with `lock` held."""

    topic = "values"

    def __init__(self, session: Session) -> None:
        self.session = session
        self.lock = threading.RLock()
        self.contributions = Contributions()
        self.inquiry = Inquiry()
        self.groups: dict[Spans, Group] = {}  # for each set of members, the first that has carried data
        self._sets: dict[int, ReplicaSet] = {}
        self._namesakes = Counter[int]()
        self._unclaimed: deque[tuple[int, int, bytes]] = deque(maxlen=_MAX_UNCLAIMED)
        self._same_data: dict[int, SameData] = {}
        self._findings: list[tuple[float, Report, Sequence[int]]] = []
        self._reported: set[str] = set()

    def open_set(self, group: Group, basis: Basis, names: Sequence[str], owner: object, optimizer: int) -> ReplicaSet:
        """Start comparing parameters. Peers' sets pair up by the first four arguments, and then by their order."""
        name = stable_hash(group.id, basis.name, names, owner)
        self._namesakes[name] += 1
        key, rank = stable_hash(name, self._namesakes[name]), self.session.rank
        replicas = ReplicaSet(key, rank, neighbours(group.members, rank), basis, names, group.name, len(group.members))
        self._sets[key], replicas.optimizer = replicas, optimizer
        if len(self._sets) > _MAX_SETS:
            del self._sets[next(iter(self._sets))]
        for peer, _, packed in [early for early in self._unclaimed if early[1] == key]:
            replicas.add(peer, unpack(Snapshot, packed), self.session.clock())
        return replicas

    def share(self, replicas: ReplicaSet, snapshot: Snapshot) -> None:
        self._send(replicas.peers, _SNAPSHOT, replicas.key, pack(snapshot))
        replicas.add(self.session.rank, snapshot, self.session.clock())
        self.conclude(self.session.clock())

    def share_inputs(self, group: Group, owner: object, checksums: Sequence[int], frames: tuple[Frame, ...]) -> None:
        """Compare the checksums of a model's inputs in its first steps, if they changed each time."""
        if len(set(checksums)) == len(checksums):
            key, peers = stable_hash(group.id, owner), neighbours(group.members, self.session.rank)
            self._send(peers, _INPUTS, key, list(checksums))
            self._inputs_of(key).saw(checksums, peers, group.name, frames)

    def parameters_are_not_finite(self, steps: int, names: Sequence[str]) -> None:
        if not self.inquiry.names:
            self.inquiry.open(self._all_neighbours(), names, self.session.clock())
            self._send(self._all_neighbours(), _QUESTION, 0, steps)
            self._answer(self._all_neighbours())

    def conclude(self, now: float) -> None:
        """Publish the findings whose time has come."""
        rank = self.session.rank
        if askers := self.inquiry.take_askers(self.contributions.steps_read):
            self._answer(askers)
        for replicas in self._sets.values():
            if drift := replicas.drift(now):
                self._found(drift_report(drift), replicas.peers, rank == min(drift.now))
        for inputs in self._same_data.values():
            if report := inputs.report(now):
                self._found(report, report.activities[0].ranks, rank == report.activities[0].ranks[0])
        if testimonies := self.inquiry.conclude(rank, self.contributions.testimony, now):
            self._found_nonfinite(testimonies)
        if self._findings:
            findings, self._findings = self._findings, [finding for finding in self._findings if finding[0] > now]
            for when, report, peers in findings:
                if when <= max(now, self.session.clock()):
                    self._publish(report, peers)

    def on_message(self, peer: int, payload: Any) -> None:
        kind, key, data = payload
        with self.lock:
            now = self.session.clock()
            if kind == _SNAPSHOT and key in self._sets:
                self._sets[key].add(peer, unpack(Snapshot, data), now)
            elif kind == _SNAPSHOT:
                self._unclaimed.append((peer, key, data))
            elif kind == _INPUTS:
                self._inputs_of(key).heard(peer, data)
            elif kind == _QUESTION:
                self.inquiry.asked(peer, data)
            elif kind == _TESTIMONY:
                self.inquiry.answered(peer, unpack(Testimony, data))
            elif kind == _REPORTED:
                self._reported.update(data)
            self.conclude(now)

    def tick(self, now: float) -> None:
        with self.lock:
            self.conclude(now)

    def leaving(self) -> None:
        with self.lock:
            sets = list(self._sets.values())
            if self.contributions.steps_read:  # a peer may yet ask
                self._answer(self._all_neighbours())

        def is_incomplete() -> bool:
            return self.inquiry.awaits_answers or any(replicas.awaits_final_snapshots() for replicas in sets)

        self._wait_while(is_incomplete)
        with self.lock:
            self.conclude(math.inf)
        self.session.carry_out()

    def left(self) -> None:
        with self.lock:
            compared = {(name, each.optimizer) for each in self._sets.values() for name in each.compared()}
        note_outcome("values", parameters=len(compared))

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        deadline = self.session.clock() + _PARTING_SECONDS
        while True:
            self.session.wait_while(condition, 0.005)
            self.session.carry_out()
            if not condition() or self.session.clock() > deadline:
                return

    def _found_nonfinite(self, testimonies: dict[int, Testimony]) -> None:
        rank, size = self.session.rank, self.session.world_size
        report = nonfinite_report(testimonies, self.inquiry.names, size)
        if report.suspects or size <= BLOCK:
            self._found(report, sorted({0, *testimonies}), rank == min(report.suspects or testimonies))
        elif rank == 0:
            self._findings.append((self.session.clock() + _TIE_SECONDS, report, ()))

    def _found(self, report: Report, peers: Sequence[int], is_lowest: bool) -> None:
        self._findings.append((0.0 if is_lowest else self.session.clock() + _STAND_IN_SECONDS, report, peers))

    def _publish(self, report: Report, peers: Sequence[int]) -> None:
        session = self.session
        # A parameter can be in several sets, and each would report it.
        subjects = report.parameters if report.fields == ("parameter",) else (f"<{report.kind}>",)
        if not self._reported.isdisjoint(subjects):
            return
        self._reported.update(subjects)
        job = session.engine.job
        report = report.changed(job=job, id=f"{stable_hash(job, subjects[0]):016x}")
        if report.kind == DIVERGENCE and session.settings.values == "error":
            session.fail(report)
            return
        self._send([peer for peer in peers if peer != session.rank], _REPORTED, 0, subjects)
        with first_on_host(f"{job}-{report.id}-values") as first:
            if first:
                session.warn(report.changed(headline=f"warning: {report.headline}"))

    def _inputs_of(self, key: int) -> SameData:
        return self._same_data.setdefault(key, SameData(self.session.rank))

    def _all_neighbours(self) -> list[int]:
        rank = self.session.rank
        return sorted({peer for group in list(self.groups.values()) for peer in neighbours(group.members, rank)})

    def _answer(self, peers: Iterable[int]) -> None:
        self._send(list(peers), _TESTIMONY, 0, pack(self.contributions.testimony))

    def _send(self, peers: Sequence[int], kind: int, key: int, data: Any) -> None:
        self.session.send(self.topic, peers, (kind, key, data))
