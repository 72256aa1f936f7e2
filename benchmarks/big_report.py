"""Building a report on 10,000 ranks, from their states as they arrive to the text."""

import time
from dataclasses import replace

from benchmarks.figures import Figure
from rankcheck._records import pack, unpack
from rankcheck.diagnosis.evidence import Evidence
from rankcheck.diagnosis.examine import examine
from rankcheck.diagnosis.explain import explain
from rankcheck.diagnosis.records import CallRecord, GroupRecord, RankState, SiteRecord, Wait
from rankcheck.fingerprint import Arguments, TensorMeta, describe_call
from rankcheck.fingerprint.model import to_bytes
from rankcheck.helper.meeting import Card
from rankcheck.report.parts import Frame

SIZE = 10_000


def _state(rank: int, fault: str) -> RankState:
    op, rows = ("recv", 8) if fault == "deadlock" else ("all_gather", 8 + rank % 97 * (rank % 3 == 0))
    body = to_bytes(describe_call(op, Arguments(rank, SIZE, [TensorMeta((rows, 5), "float32")])))
    call = CallRecord(9, group=1, channel=2, sequence=9, body=body, site=3, forwarded=False)
    if fault == "deadlock":
        call = replace(call, peer=(rank + 1) % SIZE)
    state = RankState(rank, 9, counts={2: 9}, groups={1: GroupRecord("default", ((0, SIZE, 1),))}, calls=(call,))
    state.waits, state.sites = (Wait((9,)),), {3: SiteRecord((Frame("train.py", 52),))} if rank < 64 else {}
    return state


def measure() -> list[Figure]:
    figures, cards = [], {rank: Card(rank, f"node{rank // 8}", rank) for rank in range(SIZE)}
    for fault in ("mismatch", "deadlock"):
        packed, seconds = [pack(_state(rank, fault)) for rank in range(SIZE)], []
        for _ in range(3):
            began = time.perf_counter()
            evidence = Evidence({rank: unpack(RankState, data) for rank, data in enumerate(packed)}, cards=cards)
            report = explain(evidence, examine(evidence)[0])
            seconds.append(time.perf_counter() - began)
        figures.append(Figure(f"report on 10,000 ranks, {report.kind}: time", seconds, "s", 2))
        figures.append(
            Figure(f"report on 10,000 ranks, {report.kind}: lines", [len(report.text.splitlines())], target=60)
        )
    return figures
