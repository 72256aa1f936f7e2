"""Find the ranks that the others wait for.

Whoever a rank waits for, directly or down a chain, the rank at the head waits least. So a straggler is a rank that is
busy for a larger share of the time than any other, and that margin is what the job would gain without it. In a
pipeline's bubble all stages wait alike, which leaves no margin.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rankcheck._ranks import from_spans
from rankcheck.checks.timing.timesheets import Place, Timesheet

LEAST_COST = 0.10
_MIN_PARTS, _MAX_PARTS = 5, 10
_MIN_CALLS = 8  # fewer show no pattern
_STEADY = 5.0  # standard errors by which the margin must be above zero; pauses that fall by chance stay far below
_WARM_UP = 0.05  # of the calls in a job's first stretch, which are spread over the time that it takes to load
_MIN_SAMPLES = 300  # with fewer, chance alone makes two ranks' shares of a line differ by the least cost
_SHARE_OF_ONE_LINE = 0.35  # of the margin; below that, the rank is slower all over


@dataclass(frozen=True)
class Straggler:
    ranks: tuple[int, ...]
    cost: float  # as a share of the time
    seconds: float
    place: Place | None


@dataclass(frozen=True)
class Stretch:
    """What the last `seconds` of a job show."""

    seconds: float
    waited: dict[int, float]  # each rank's share of the time
    straggler: Straggler | None = None
    pauses_move: bool = False  # ranks often wait for one, but not for the same
    on_device: bool = False
    odd_host: Straggler | None = None  # on a device: where one host spends more time, at a cost that is not known


class _Account:
    """One rank's timesheets over one stretch of slices."""

    def __init__(self, sheets: Iterable[Timesheet], start: int, end: int) -> None:
        self.sheets = [sheet for sheet in sheets if sheet.first < end and sheet.end > start]
        self.waited, self.calls = [0.0] * (end - start), [0] * (end - start)
        for sheet in self.sheets:
            low, high = max(start, sheet.first), min(end, sheet.end)
            self.waited[low - start : high - start] = sheet.waited[low - sheet.first : high - sheet.first]
            self.calls[low - start : high - start] = sheet.calls[low - sheet.first : high - sheet.first]
        self.at_work = sum(sheet.at_work for sheet in self.sheets)
        self.samples = max(1, self.at_work + sum(sheet.in_calls for sheet in self.sheets))


def examine(sheets: Mapping[int, Sequence[Timesheet]], start: int, end: int, slice_seconds: float) -> Stretch:
    """Compare the ranks over the slices from `start` up to `end`."""
    accounts = {rank: _Account(own, start, end) for rank, own in sheets.items()}
    if start == 0 and accounts:
        calls = list(itertools.accumulate(map(sum, zip(*(account.calls for account in accounts.values())))))
        start = bisect.bisect(calls, _WARM_UP * calls[-1]) if calls and calls[-1] else 0
        accounts = {rank: _Account(own, start, end) for rank, own in sheets.items()}
    seconds = max(end - start, 1) * slice_seconds
    if any(sheet.on_device for account in accounts.values() for sheet in account.sheets):
        return Stretch(seconds, {}, on_device=True, odd_host=_find_odd_host(accounts, seconds))
    # A rank that makes next to no calls never waits, and holds nobody up by that.
    accounts = {rank: account for rank, account in accounts.items() if sum(account.calls) >= _MIN_CALLS}
    waited = {rank: min(1.0, sum(account.waited) / seconds) for rank, account in accounts.items()}
    if straggler := _find_straggler(accounts, waited, seconds, slice_seconds):
        return Stretch(seconds, waited, straggler)
    return Stretch(seconds, waited, pauses_move=_pauses_move(list(accounts.values()), slice_seconds))


def _find_straggler(
    accounts: Mapping[int, _Account], waited: Mapping[int, float], seconds: float, slice_seconds: float
) -> Straggler | None:
    order = sorted(waited, key=waited.__getitem__)
    # Several may be slow together, as on one host. If most are, it is the rest that have less to do.
    count = next((n for n in range(1, len(order) // 2 + 1) if waited[order[n]] - waited[order[n - 1]] >= LEAST_COST), 0)
    if not count:
        return None
    slow, others = order[:count], order[count:]
    cost = waited[others[0]] - statistics.fmean(waited[rank] for rank in slow)

    def share_at_work(rank: int) -> float:
        return (1 - waited[rank]) * accounts[rank].at_work / accounts[rank].samples

    def waited_for_them(rank: int) -> float:
        partners = (partner for sheet in accounts[rank].sheets for partner in sheet.partners)
        return sum(time for spans, time in partners if slow[0] in from_spans(spans)) / seconds

    if not (
        _is_steady(accounts[slow[-1]], accounts[others[0]], slice_seconds)
        # In a loop of nothing but calls, a root is busier only because its part of each call takes longer.
        and share_at_work(slow[0]) - share_at_work(others[0]) >= cost / 2
        and any(waited_for_them(rank) >= cost / 2 for rank in others)
    ):
        return None
    own, usual = (_profile(side, accounts, waited) for side in (slow, others))
    excess = {place: share - usual.get(place, 0.0) for place, share in own.items()}
    place = max(excess, key=excess.__getitem__, default=None)
    stands_out = place is not None and place[0] and excess[place] >= _SHARE_OF_ONE_LINE * cost
    return Straggler(tuple(sorted(slow)), cost, seconds, place if stands_out else None)


def _find_odd_host(accounts: Mapping[int, _Account], seconds: float) -> Straggler | None:
    """Find a line at which one host spends more time than any other. Of two hosts, either may be the one that waits."""
    samples = max(account.samples for account in accounts.values())
    if len(accounts) < 3 or samples < _MIN_SAMPLES:
        return None
    found: dict[Place, Counter[int]] = {}
    for rank, account in accounts.items():
        for place, count in itertools.chain.from_iterable(sheet.places for sheet in account.sheets):
            found.setdefault(place, Counter())[rank] += count
    odd = []
    for place, counts in found.items():
        (rank, most), (_, second) = [*counts.most_common(2), (-1, 0)][:2]
        if place[0] and most - second >= LEAST_COST * samples:
            odd.append(Straggler((rank,), (most - second) / samples, seconds, place))
    return max(odd, key=lambda host: host.cost, default=None)


def _is_steady(slow: _Account, other: _Account, slice_seconds: float) -> bool:
    """Say whether the margin is there all along. The parts hold equally many calls, so a checkpoint fills only one."""
    made = list(itertools.accumulate(slow.calls))
    # A step's wait may be booked a slice away from its call. So with long steps, parts end between two steps, and are
    # few enough to hold several.
    parts = _MAX_PARTS if made[-1] >= len(made) else _MIN_PARTS
    lasts = (bisect.bisect_left(made, made[-1] * part / parts) for part in range(1, parts + 1))
    edges = sorted({0, *((last + bisect.bisect_right(made, made[last])) // 2 + 1 for last in lasts)})
    margins = sorted(
        (sum(other.waited[low:high]) - sum(slow.waited[low:high])) / ((high - low) * slice_seconds)
        for low, high in itertools.pairwise(edges)
    )
    if len(margins) < _MIN_PARTS:
        return False
    if margins[0] >= LEAST_COST:
        return True
    if len(margins) >= _MIN_PARTS + 2:
        margins = margins[1:-1]  # another rank's checkpoint must not hide it
    mean, error = statistics.fmean(margins), statistics.stdev(margins) / math.sqrt(len(margins))
    return mean >= max(_STEADY * error, 0.8 * LEAST_COST)


def _profile(ranks: Sequence[int], accounts: Mapping[int, _Account], waited: Mapping[int, float]) -> dict[Place, float]:
    """Return the share of the time that these ranks spend at each line."""
    shares: dict[Place, float] = {}
    for rank in ranks:
        weight = (1 - waited[rank]) / accounts[rank].samples / len(ranks)
        for place, count in itertools.chain.from_iterable(sheet.places for sheet in accounts[rank].sheets):
            shares[place] = shares.get(place, 0.0) + count * weight
    return shares


def _pauses_move(accounts: Sequence[_Account], slice_seconds: float) -> bool:
    awaited = Counter[int]()
    slices = list(zip(*(account.waited for account in accounts)))
    for waits in slices:
        if statistics.median_high(waits) - min(waits) >= LEAST_COST * slice_seconds:
            awaited[waits.index(min(waits))] += 1
    return awaited.total() >= max(_MIN_PARTS, len(slices) / 4) and max(awaited.values()) < 0.8 * awaited.total()
