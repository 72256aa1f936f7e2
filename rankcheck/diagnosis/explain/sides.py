"""The ranks that stand at one call, and all that is known about how they got there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rankcheck._ranks import name_ranks
from rankcheck.diagnosis.evidence import Evidence
from rankcheck.diagnosis.explain.frameworks import recognize
from rankcheck.diagnosis.explain.source.blocks import Block, Path, path_to
from rankcheck.diagnosis.explain.source.searches import as_frame
from rankcheck.fingerprint import CollectiveFingerPrint, FoundNames, read_names
from rankcheck.model import BACKWARD, CallRecord, Finding, Frame, RankState, SiteRecord


@dataclass
class Side:
    ranks: tuple[int, ...]
    state: RankState  # of one of them
    site: int
    record: SiteRecord
    fingerprint: CollectiveFingerPrint
    call: CallRecord | None = None  # None if they have left, or if this is about a call long past

    @property
    def who(self) -> str:
        return name_ranks(self.ranks)

    @property
    def op(self) -> str:
        return self.fingerprint.op

    @property
    def names(self) -> FoundNames:
        return read_names(self.fingerprint.module)

    @cached_property
    def framework(self) -> str:
        return recognize(self.record.frames, self.fingerprint)

    @cached_property
    def in_backward(self) -> bool:
        return bool(self.record.forward) or any(frame.function == BACKWARD for frame in self.record.frames)

    @cached_property
    def frames(self) -> tuple[Frame, ...]:
        """The user's lines that decided on the call: not those inside backward(), but those that started its thread."""
        frames = self.record.frames
        start = next((index for index, frame in enumerate(frames) if frame.function == BACKWARD), 0)
        return tuple(frame for frame in (*frames[start:], *self.record.started) if frame.user)

    @cached_property
    def path(self) -> Path | None:
        return path_to(self.frames)

    @property
    def place(self) -> str:
        return self.frames[0].place if self.frames else "an unknown line"

    @cached_property
    def history(self) -> list[CallRecord]:
        """The calls on this call's channel before it."""
        if (call := self.call) is None:
            return []
        return [each for each in self.state.history if each.channel == call.channel and each.serial < call.serial]

    @cached_property
    def files(self) -> list[Frame]:
        """A frame in each file of the user's that is known to have a part in this."""
        stacks = (self.frames, *(site.frames for site in self.state.sites.values()))
        plugins = (as_frame(file) for scope in self.state.scopes for file in scope.plugins)
        return [*(frame for frames in stacks for frame in frames if frame.user), *plugins]

    def passes_through(self, module: str) -> bool:
        return any(not frame.user and frame.module.startswith(module) for frame in self.record.frames)

    def calls_from(self, site: int) -> int:
        """Count this rank's calls from a site. It is 0 too if none of them is recent."""
        return self.state.sites[site].calls if site in self.state.sites else 0

    def variables(self, block: Block) -> dict[str, str]:
        """Return this rank's present variables in a block's function, if that is still running."""
        own = next((each.frame for each in self.path or () if each.function is block.function), None)
        scopes = self.state.scopes if own and self.call else ()
        return next((s.values for s in scopes if own and (s.function, s.line) == (own.function, own.line)), {})

    def at(self, call: CallRecord) -> Side:
        """Return the same ranks as they were at an earlier call."""
        return Side(self.ranks, self.state, call.site, self.state.sites.get(call.site, SiteRecord()), call.fingerprint)


def side_at(evidence: Evidence, ranks: Sequence[int], site: int, fingerprint: CollectiveFingerPrint) -> Side | None:
    """Return None if none of the ranks has given its history."""
    state = next((evidence.states[r] for r in ranks if r in evidence.states and evidence.states[r].detailed), None)
    if state is None:
        return None
    record = state.sites.get(site) or evidence.sites.get(site, SiteRecord())
    return Side(tuple(ranks), state, site, record, fingerprint)


def sides_of(evidence: Evidence, finding: Finding) -> list[Side]:
    """Group a finding's ranks by their call. The largest side is first, and then one with a suspect."""
    groups: dict[tuple[int, int, bytes], dict[int, CallRecord]] = {}
    for rank, call in finding.calls:
        groups.setdefault((call.channel, call.site, call.body), {})[rank] = call
    sides = []
    for calls in groups.values():
        first = next(iter(calls.values()))
        if side := side_at(evidence, sorted(calls), first.site, first.fingerprint):
            side.call = calls[side.state.rank]
            sides.append(side)
    sides.sort(key=lambda side: -len(side.ranks))
    suspects = set(finding.suspects)
    sides[1:] = sorted(sides[1:], key=lambda side: suspects.isdisjoint(side.ranks))
    return sides
