"""Pick the local variables that differ between the ranks and may say why."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rankcheck._ranks import fold
from rankcheck.diagnosis.evidence import Evidence
from rankcheck.fingerprint import Difference, Value
from rankcheck.model import Posted

_MAX_SHOWN = 5
_NAMES_A_RANK = re.compile(r"(^|_)(rank|pid|process_index)($|_)", re.IGNORECASE)


def differing_variables(evidence: Evidence, calls: Sequence[Posted]) -> tuple[Difference, ...]:
    by_name: dict[tuple[str, str], dict[int, str]] = {}
    depths: dict[tuple[str, str], int] = {}
    for rank in {posted.rank for posted in calls} & evidence.states.keys():
        for depth, scope in enumerate(evidence.states[rank].scopes):
            for name, value in scope.values.items():
                by_name.setdefault((scope.function, name), {}).setdefault(rank, value)
                depths[scope.function, name] = min(depth, depths.get((scope.function, name), depth))
    sources = (frame.source for site in {c.site for _, c in calls} for frame in evidence.frames(site))
    mentioned = set(re.findall(r"\w+", " ".join(sources)))

    def dullness(key: tuple[str, str]) -> tuple[bool, bool, int, str]:
        # Losses and timings differ in every healthy job.
        measured = all(re.fullmatch(r"-?\d+\.\d{4,}(e-?\d+)?", value) for value in by_name[key].values())
        return measured, key[1] not in mentioned, depths[key], key[1]

    peers = {rank: str(call.peer) for rank, call in calls if call.is_transfer}  # the report has these already
    shown: dict[str, Difference] = {}
    for key in sorted(by_name, key=dullness):
        name, values = key[1], by_name[key]
        if len(set(values.values())) > 1 and not _NAMES_A_RANK.search(name) and name != "_" and values != peers:
            sides = tuple(Value(tuple(ranks), value) for value, ranks in fold(values, values.__getitem__).items())
            shown.setdefault(name, Difference(name, sides))
    return tuple(shown.values())[:_MAX_SHOWN]
