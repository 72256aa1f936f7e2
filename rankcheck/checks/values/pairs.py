"""Which parameters of two ranks are replicas, and whether those still are equal."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from rankcheck.checks.values.snapshots import UNREAD, Basis, Snapshot, from_column

# Parameters count as replicas after this many updates with equal gradients that left them equal. Equal values alone
# prove nothing: shards of ones stay equal under weight decay, and under an optimizer that uses only signs.
UPDATES_TO_LEARN = 3
_NO_REPLICA = -1

Mask = NDArray[np.bool_]


class Pair:
    """What this rank has learned from comparing one set of parameters with one peer's."""

    def __init__(self, size: int, basis: Basis) -> None:
        self.equal_at: Snapshot | None = None  # this rank's, at the last comparison that found the replicas equal
        self.compared: Mask = np.zeros(size, bool)  # those that have been compared as replicas
        self._basis = basis
        self._updates = np.full(size, 0 if basis is Basis.OBSERVED else UPDATES_TO_LEARN)
        self._previous: tuple[Snapshot, Snapshot] | None = None
        self._excused = (0, 0)
        self._always_apart: Mask = np.ones(size, bool)
        self._updates_apart = 0

    @property
    def replicas(self) -> Mask:
        return self._updates >= UPDATES_TO_LEARN

    def compare(self, ours: Snapshot, theirs: Snapshot) -> Mask:
        """Compare two snapshots of one moment, and return the replicas that differ."""
        if ours.steps != theirs.steps and self._basis is not Basis.DDP and not _share_a_gradient(ours, theirs):
            # A call from another thread can give different steps one name. Only DDP's reductions rule that out.
            return np.zeros_like(self.compared)
        previous, self._previous = self._previous, (ours, theirs)
        here, there = from_column(ours.values), from_column(theirs.values)
        read = (here != UNREAD) & (there != UNREAD)
        differ = read & (here != there)
        self._always_apart &= differ
        if (ours.excused, theirs.excused) != self._excused:
            # Even if they are equal now, the optimizers' state may not be. So they must prove themselves again.
            self._excused = ours.excused, theirs.excused
            self._updates[self._updates > 0] = 0
            self._always_apart[:] = False
        if self._basis is Basis.FROZEN and ours.loads == theirs.loads:
            self._updates[differ] = _NO_REPLICA
        replicas = self.replicas
        self.compared |= replicas & read
        parted: Mask = replicas & differ
        if parted.any():
            # A program may take a step before it has set its parameters, to create the optimizer's state.
            return parted if previous or ours.moment[2] else np.zeros_like(parted)
        self._updates[differ] = _NO_REPLICA
        # Without a call, equal gradients come from equal data, as in a warm-up with one seed. Nothing ties the ranks.
        if previous and not replicas.all() and not previous[0].was_alone:
            alike, unlike = _gradients(previous, ours)
            changed = here != from_column(previous[0].values)
            self._updates[alike & changed & read & (self._updates != _NO_REPLICA)] += 1
            if (never_equal := self._never_equal(alike, unlike)).any():
                return never_equal
        self.equal_at = ours
        return parted

    def _never_equal(self, alike: Mask, unlike: Mask) -> Mask:
        """Recognise data parallelism that began from different weights: every gradient is shared."""
        apart: Mask = self._always_apart & alike
        self._updates_apart = self._updates_apart + 1 if apart.any() and not unlike.any() else 0
        if self._updates_apart < UPDATES_TO_LEARN:
            return np.zeros_like(apart)
        self._updates[apart], self.equal_at = UPDATES_TO_LEARN, None
        self.compared |= apart
        return apart


def _share_a_gradient(ours: Snapshot, theirs: Snapshot) -> bool:
    here, there = from_column(ours.gradients), from_column(theirs.gradients)
    return bool(((here == there) & (here != UNREAD)).any())


def _gradients(previous: tuple[Snapshot, Snapshot], ours: Snapshot) -> tuple[Mask, Mask]:
    """Return where the last gradients were equal in a way that chance does not explain, and where they differed."""
    here, there = (from_column(snapshot.gradients) for snapshot in previous)
    return (here == there) & (here != UNREAD) & (here != from_column(ours.gradients)), here != there
