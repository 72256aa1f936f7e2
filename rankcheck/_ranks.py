"""Sets of ranks: compact on the wire, short in a sentence."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

Spans = tuple[tuple[int, int, int], ...]
"""Ranks in order, as the (start, stop, step) of ranges."""

MAX_RANKS = 1 << 20
_MAX_RUNS_SHOWN = 6
_Key = TypeVar("_Key", bound=Hashable)


def to_spans(ranks: Sequence[int]) -> Spans:
    spans, first = [], 0
    while first < len(ranks):
        last = first
        step = (ranks[first + 1] - ranks[first] if first + 1 < len(ranks) else 1) or 1
        while last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == step:
            last += 1
        spans.append((ranks[first], ranks[last] + step, step))
        first = last + 1
    return tuple(spans)


@lru_cache(maxsize=256)
def from_spans(spans: Spans) -> tuple[int, ...]:
    if sum(abs((stop - start) // (step or 1)) for start, stop, step in spans) > MAX_RANKS:
        raise ValueError(f"a group of more than {MAX_RANKS} ranks")
    return tuple(rank for span in spans for rank in range(*span))


def list_ranks(ranks: Iterable[int]) -> str:
    """Write ranks as "0-1, 3-7", cut short if they are scattered."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    shown = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:_MAX_RUNS_SHOWN])
    rest = sum(b - a + 1 for a, b in runs[_MAX_RUNS_SHOWN:])
    return f"{shown} and {rest} more" if rest else shown


def name_ranks(ranks: Iterable[int], singular: str = "", plural: str = "") -> str:
    """Write "rank 2" or "ranks 0-1", with the form of a verb that fits."""
    distinct = set(ranks)
    noun, verb = ("rank", singular) if len(distinct) == 1 else ("ranks", plural or singular)
    return f"{noun} {list_ranks(distinct)} {verb}".rstrip()


def fold(ranks: Iterable[int], key: Callable[[int], _Key]) -> dict[_Key, list[int]]:
    """Group ranks by a value, the commonest value first."""
    groups: dict[_Key, list[int]] = {}
    for rank in sorted(ranks):
        groups.setdefault(key(rank), []).append(rank)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def minority(groups: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """Return the ranks outside the largest group, or none if two groups tie for that."""
    largest, *others = sorted(groups, key=len, reverse=True)
    if not others or len(others[0]) == len(largest):
        return ()
    return tuple(sorted(rank for group in others for rank in group))
