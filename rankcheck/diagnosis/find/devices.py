"""Find deadlocks among calls that are queued on devices, and devices that keep the others waiting."""

from __future__ import annotations

from collections.abc import Iterator

from rankcheck.diagnosis.evidence import Evidence
from rankcheck.diagnosis.find.devicegraph import DeviceGraph, Step
from rankcheck.model import FaultKind, Finding, Posted

_CYCLE_PATIENCE = 1.0  # the ranks' devices are asked at different moments, so the picture must stand still


def find_device_deadlock(evidence: Evidence) -> Iterator[Finding]:
    if not any(state.queue for state in evidence.states.values()):
        return
    graph = DeviceGraph(evidence)
    nodes = [node for node in graph.cycle() if node.rank >= 0]
    if not any(node.step is Step.ENDS for node in nodes):  # the hosts' own graph has any other cycle
        return
    ranks = list(dict.fromkeys(node.rank for node in nodes))
    ranks = ranks[ranks.index(min(ranks)) :] + ranks[: ranks.index(min(ranks))]
    following = dict(zip(ranks, (*ranks[1:], ranks[0])))
    by_rank: dict[int, dict[int, Posted]] = {rank: {} for rank in ranks}
    for node in nodes:
        if posted := graph.call_of(node, following[node.rank]):
            by_rank[node.rank][posted.call.serial] = posted
    # First the call that each rank is stuck in, and then those that are queued behind.
    queues = [[calls[serial] for serial in sorted(calls)] for calls in by_rank.values()]
    calls = (*(queue[0] for queue in queues), *(posted for queue in queues for posted in queue[1:]))
    moved = (evidence.states[node.rank] for node in nodes if node.step is Step.HOST_ACTS)
    key = (tuple((rank, call.serial) for rank, call in calls), tuple((s.serial, s.device_waits) for s in moved))
    yield Finding(FaultKind.DEADLOCK, key, calls, (), _CYCLE_PATIENCE, cycle=tuple(ranks), on_devices=True)


def slow_devices(evidence: Evidence, posted: Posted) -> tuple[int, ...]:
    """Return the ranks that have made a call, but whose devices are still at work of their own before it."""
    turn = (posted.call.channel, posted.call.sequence)
    return tuple(
        rank
        for rank, call in evidence.queued()
        if (call.channel, call.sequence) == turn
        and call.launch
        and call.launch.reached is False
        and not call.launch.after
    )


def is_reached_everywhere(evidence: Evidence, posted: Posted) -> bool:
    turn = (posted.call.channel, posted.call.sequence)
    launches = (call.launch for _, call in evidence.queued() if (call.channel, call.sequence) == turn)
    return all(launch.reached and not launch.after for launch in launches if launch)
