"""Decide which of two sides has gone past the other's call without making it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from rankcheck.diagnosis.explain.sides import Side
from rankcheck.diagnosis.explain.source.blocks import Block, Kind, Path, common, loops_in
from rankcheck.diagnosis.explain.source.expressions import calls_in, counter, tally


@dataclass
class Parting:
    """The supposition that `passer` has gone past the call that `maker` is in. Both have a path."""

    maker: Side
    passer: Side

    @property
    def path(self) -> Path:
        return self.maker.path or ()

    @cached_property
    def shared(self) -> int:
        """How many of the call's blocks the passer is in too."""
        return common(self.path, self.passer.path or ())

    @cached_property
    def lead(self) -> tuple[int, int] | None:
        """The outermost shared loop whose counters differ, and by how many passes the passer is ahead there."""
        for index in loops_in(self.path, self.shared):
            if ahead := self.passes_ahead(self.path[index], tallies=True):
                return index, ahead
        return None

    @cached_property
    def lap(self) -> int | None:
        """The shared loop in which the passer has gone on to a later pass, as an index into the path."""
        if self.lead:
            return self.lead[0]
        loops = loops_in(self.path, self.shared)
        uncounted = [index for index in loops if self.passes_ahead(self.path[index]) is None]
        if uncounted:
            return uncounted[-1] if compare(self.passer, self.maker) in (-1, 0) else None
        # If only the maker has come round since their last call, the passer lost an earlier pass.
        previous = self.previous
        lost = previous and compare(self.maker, previous) in (-1, 0) and compare(self.passer, previous) == 1
        return loops[-1] if loops and lost and previous and common(self.path, previous.path or ()) > loops[-1] else None

    @cached_property
    def fork(self) -> Block | None:
        """The call's branch of an `if` or a `match`, if the passer is in another branch of it."""
        own, theirs = self.path[self.shared :], (self.passer.path or ())[self.shared :]
        return own[0] if own and theirs and own[0].kind is Kind.BRANCH and own[0].node is theirs[0].node else None

    @cached_property
    def is_seen_past(self) -> bool:
        """Whether the passer stands in a later pass of a loop, or further down than the call."""
        return self.lead[1] > 0 if self.lead else not self.fork and compare(self.passer, self.maker) == 1

    @cached_property
    def previous(self) -> Side | None:
        """The last call that both made."""
        maker, passer = self.maker, self.passer
        if not (maker.call and passer.call) or _share_a_channel(self):
            return maker.at(maker.history[-1]) if maker.history else None
        own, theirs = (
            [each for each in side.state.history if each.serial < call.serial][-1:]
            for side, call in ((maker, maker.call), (passer, passer.call))
        )
        return maker.at(own[0]) if own and theirs and own[0].site == theirs[0].site else None

    @cached_property
    def is_new_to_passer(self) -> bool:
        return not self.passer.calls_from(self.maker.site)

    def passes_ahead(self, loop: Block, tallies: bool = False) -> int | None:
        """Subtract the maker's counter of a loop from the passer's, which keeps its value after the loop."""
        name = counter(loop) or (tally(loop) if tallies else "")
        others = (b for b in (*self.path, *(self.passer.path or ())) if b.kind is Kind.LOOP and b != loop)
        if not name or any(other.function is loop.function and counter(other) == name for other in others):
            return None
        try:
            return int(self.passer.variables(loop)[name]) - int(self.maker.variables(loop)[name])
        except (KeyError, ValueError):
            return None


def calls_backward(side: Side) -> bool:
    """Say whether a side is in a backward() that the user's own line called, and not a trainer."""
    calls = calls_in(side.path[-1].node) if side.path and side.in_backward else ()
    return any(call.endswith(("backward", "autograd.grad")) for call in calls)


def compare(one: Side, two: Side) -> int | None:
    """Return -1 if `one` is further up in the program than `two`, 1 if further down, and None if that is unknown."""
    if not one.path or not two.path:
        return None
    index = common(one.path, two.path)
    if index and one.path[index - 1].kind is not Kind.STATEMENT and index < min(len(one.path), len(two.path)):
        return -1 if one.path[index].frame.line < two.path[index].frame.line else 1
    last = [calls_backward(side) and len(side.path or ()) == index for side in (one, two)]
    if last[0] != last[1]:  # as in model(x).sum().backward()
        return 1 if last[0] else -1
    return 0 if one.path == two.path else None


def possible_partings(one: Side, two: Side) -> tuple[list[Parting], bool]:
    """Return the suppositions that the evidence allows, and whether the first of them is the likelier."""
    if not one.path or not two.path:
        return [], False
    partings = [Parting(one, two), Parting(two, one)]
    if lead := partings[0].lead:
        return [partings[lead[1] < 0]], True
    if one.site == two.site:
        return [], False
    shared = [one.path[index] for index in loops_in(one.path, partings[0].shared)]
    in_one_pass = all(partings[0].passes_ahead(loop) == 0 for loop in shared)
    if shared and in_one_pass and (order := compare(one, two)):
        return [partings[order > 0]], True
    distances = [_distance(parting) for parting in partings]
    if distances[0] is None or distances[1] is None:
        return partings, False
    order = compare(one, two) if distances[0] == distances[1] else -1 if distances[0] < distances[1] else 1
    if not order:
        return partings, False
    likely, other = partings[::-order]
    # In a loop that both are in, the maker may be the one that has come round again.
    return [likely] if in_one_pass else [likely, other], True


def _distance(parting: Parting) -> tuple[int, bool] | None:
    """Say how soon after the last common call the program comes to the maker's. Less is sooner."""
    maker, previous = parting.maker, parting.previous
    if previous is None:
        return (0, False) if maker.call and maker.call.sequence == 1 and _share_a_channel(parting) else None
    if not previous.path:
        return None
    depth, order = common(parting.path, previous.path), compare(maker, previous)
    loops = loops_in(parting.path, depth)
    repeats = maker.in_backward or (maker.site, maker.fingerprint) == (previous.site, previous.fingerprint)
    if order == 1 or (order == 0 and not loops):
        return -depth, False
    if order == -1 or (order == 0 and repeats):
        return (-loops[-1] - 1, True) if loops else None
    return (-depth, False) if _has_followed_before(maker) else None  # one statement makes both calls


def _has_followed_before(side: Side) -> bool:
    calls = [(call.site, call.fingerprint) for call in side.history]
    return bool(calls) and (calls[-1], (side.site, side.fingerprint)) in pairwise(calls)


def _share_a_channel(parting: Parting) -> bool:
    calls = parting.maker.call, parting.passer.call
    return len({call.channel for call in calls if call}) == 1
