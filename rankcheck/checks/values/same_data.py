"""Notice data-parallel ranks that all read the same batches."""

from __future__ import annotations

from collections.abc import Sequence

from rankcheck._ranks import name_ranks
from rankcheck.checks.values.causes import activities
from rankcheck.model import Frame
from rankcheck.report import WARNING, Report

SAME_DATA_STEPS = 4  # fewer could be a warm-up on made-up batches
_GATHER_SECONDS = 2.0  # for the other ranks' inputs, once two are known to be equal


class SameData:
    """The checksums of one model's inputs in its first steps, from each rank whose inputs changed every time."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._inputs: dict[int, tuple[int, ...]] = {}
        self._own: tuple[Sequence[int], str, tuple[Frame, ...]] | None = None
        self._deadline = 0.0

    def heard(self, peer: int, checksums: Sequence[int]) -> None:
        self._inputs[peer] = tuple(checksums)

    def saw(self, checksums: Sequence[int], peers: Sequence[int], group: str, frames: tuple[Frame, ...]) -> None:
        self._inputs[self._rank] = tuple(checksums)
        self._own = peers, group, frames

    def report(self, now: float) -> Report | None:
        """Return the warning, once, when every peer has been heard or has had its time."""
        if not self._own:
            return None
        peers, group, frames = self._own
        ranks = sorted(rank for rank, checksums in self._inputs.items() if checksums == self._inputs[self._rank])
        if len(ranks) > 1:
            self._deadline = self._deadline or now + _GATHER_SECONDS
        if len(self._inputs) <= len(peers) and (len(ranks) < 2 or now < self._deadline):
            return None
        self._own = None
        if len(ranks) < 2:
            return None
        return Report(
            WARNING,
            f"{name_ranks(ranks)} train on the same data: their inputs were equal in {SAME_DATA_STEPS} steps in a row",
            group=group,
            activities=activities("forward", dict.fromkeys(ranks, frames)),
            advice=(
                "Each computes the same gradient, so all but one are wasted. Give the DataLoader a DistributedSampler, "
                "or split the data or seed its generator by rank.",
            ),
        )
