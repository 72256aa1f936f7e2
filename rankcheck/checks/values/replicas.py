"""Compare one set of parameters with the same set on other ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankcheck.checks.values.pairs import Mask, Pair
from rankcheck.checks.values.schedule import Schedule
from rankcheck.checks.values.snapshots import Basis, Snapshot

_KEPT_BYTES = 2 << 20  # of snapshots. If ranks run further apart than these reach, some steps are not compared.
_MIN_KEPT, _MAX_KEPT = 4, 128
_GATHER_SECONDS = 2.0  # once two ranks differ, the others' snapshots are awaited this long: they show who is odd

_Moment = tuple[int, int, bool]


@dataclass(frozen=True)
class Drift:
    """Replicas that differ, with each rank's snapshots."""

    basis: Basis
    group: str
    group_size: int
    names: Sequence[str]
    parameters: tuple[int, ...]  # the positions of those that differ
    now: dict[int, Snapshot]
    before: dict[int, Snapshot]  # from when they last were equal; empty if they never were
    first_compared: int = 0  # the steps taken at the first comparison


class ReplicaSet:
    """Parameters of one optimizer that may have replicas on one group. Every rank compares for itself."""

    def __init__(
        self, key: int, rank: int, peers: Sequence[int], basis: Basis, names: Sequence[str], group: str, group_size: int
    ) -> None:
        self.key = key
        self.peers = peers
        self.basis = basis
        self.names = names
        self.schedule = Schedule()
        self.optimizer = 0  # tells its parameters from others of the same names
        self.finished = False  # it has given its finding
        self._rank = rank
        self._group = group, group_size
        self._pairs = {peer: Pair(len(names), basis) for peer in peers}
        self._snapshots: dict[int, dict[_Moment, Snapshot]] = {member: {} for member in (rank, *peers)}
        self._latest: dict[int, _Moment] = {}
        self._first_compared: int | None = None
        self._parted: dict[int, tuple[_Moment, Mask]] = {}
        self._deadline = 0.0

    def add(self, rank: int, snapshot: Snapshot, now: float) -> None:
        """Take this rank's snapshot or a peer's. Each rank's come in order."""
        if self.finished or rank not in self._snapshots:
            return
        moment, kept = snapshot.moment, self._snapshots[rank]
        self._latest[rank] = moment
        if not snapshot.values:
            return
        kept[moment] = snapshot
        size = (4 * len(snapshot.values) + len(snapshot.story)) * len(self._snapshots)
        if len(kept) > min(_MAX_KEPT, max(_MIN_KEPT, _KEPT_BYTES // size)) and not self._is_evidence(next(iter(kept))):
            del kept[next(iter(kept))]
        if rank != self._rank:
            self.schedule.heard(rank, snapshot.strides)
        for peer in self.peers if rank == self._rank else (rank,):
            self._compare(peer, moment, now)

    def awaits_final_snapshots(self) -> bool:
        return not self.finished and not all(final for _, _, final in list(self._latest.values()))

    def compared(self) -> list[str]:
        """Return the names of the parameters that have been compared as replicas."""
        mask = np.any([pair.compared for pair in self._pairs.values()], axis=0)
        return [self.names[position] for position in np.flatnonzero(mask).tolist()]

    def drift(self, now: float) -> Drift | None:
        """Return the finding, once, when every peer has been heard or has had its time."""
        if self.finished or not self._parted:
            return None
        odd = min(self._parted, key=lambda peer: self._parted[peer][0])
        moment, parted = self._parted[odd]
        if now < self._deadline and not all(self._has_passed(peer, moment) for peer in self.peers):
            return None
        self.finished = True
        witness = int(np.flatnonzero(parted)[0])
        peers = [p for p in self.peers if moment in self._snapshots[p] and self._pairs[p].replicas[witness]]
        differ = np.any([self._parted[p][1] for p in peers if p in self._parted and self._parted[p][0] == moment], 0)
        differ &= np.all([self._pairs[peer].replicas for peer in peers], axis=0)
        ranks, equal_at = sorted([self._rank, *peers]), self._pairs[odd].equal_at
        before = {r: kept for r in ranks if equal_at and (kept := self._snapshots[r].get(equal_at.moment))}
        snapshots = {rank: self._snapshots[rank][moment] for rank in ranks}
        parameters = tuple(np.flatnonzero(differ).tolist())
        return Drift(self.basis, *self._group, self.names, parameters, snapshots, before, self._first_compared or 0)

    def _compare(self, peer: int, moment: _Moment, now: float) -> None:
        ours, theirs = self._snapshots[self._rank].get(moment), self._snapshots[peer].get(moment)
        if ours and theirs and peer not in self._parted:
            if self._first_compared is None:
                self._first_compared = ours.steps
            if (parted := self._pairs[peer].compare(ours, theirs)).any():
                self._deadline = self._deadline or now + _GATHER_SECONDS
                self._parted[peer] = moment, parted

    def _is_evidence(self, moment: _Moment) -> bool:
        equal = [self._pairs[peer].equal_at for peer in self._parted]
        return any(snapshot is None or snapshot.moment <= moment for snapshot in equal)

    def _has_passed(self, peer: int, moment: _Moment) -> bool:
        latest = self._latest.get(peer)
        return latest is not None and (latest >= moment or latest[2])
