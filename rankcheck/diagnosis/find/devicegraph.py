"""The wait-for graph of launches on devices, and of the hosts that wait for them or could make more.

Each node is something that may yet happen, and lists what must happen first. Whatever is not known counts in the
job's favour, so a node that can never happen is part of a deadlock, or behind one.
"""

from __future__ import annotations

from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple, cast

from rankcheck.diagnosis.evidence import Evidence
from rankcheck.model import BLOCKING, CallRecord, LaunchRecord, Posted, Wait, may_return_early

_LONGEST_DOUBT = 1.0  # a wait that takes longer to be believed is left to the hosts' own graph


class Step(Enum):
    """What a node stands for."""

    HOST_ACTS = auto()  # some thread of the rank makes another call
    THREAD_GOES_ON = auto()
    STARTS = auto()  # a launch
    ENDS = auto()
    CALL_IS_MET = auto()  # every member's part of one collective has started
    PEER_COMES = auto()  # one of the ranks that a send or a rooted call may be waiting for
    PART_STARTS = auto()  # one rank's part of a call, which it has not made yet


class Node(NamedTuple):
    """A `number` tells apart the nodes of one kind and rank."""

    step: Step
    rank: int
    number: Hashable = 0


_Needs = list[Node]


class DeviceGraph:
    """`stuck` holds the nodes that can never happen."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._needs: dict[Node, _Needs] = {}
        self._any_of: set[Node] = set()  # one of their needs is enough
        self._batches: dict[tuple[int, int], list[CallRecord]] = {}
        self._by_channel: dict[tuple[int, int], list[CallRecord]] = {}
        self._last: dict[tuple[int, int], int] = {}  # by rank and communicator
        self._lacking: dict[tuple[int, int], list[int]] = {}
        self._blocked_in: dict[Node, Posted] = {}
        for rank, call in evidence.queued():
            launch = _launch(call)
            self._batches.setdefault((rank, launch.serial), []).append(call)
            self._by_channel.setdefault((rank, call.channel), []).append(call)
            self._last[rank, launch.communicator] = launch.serial
        for rank, serial in self._batches:
            self._add_launch(rank, serial)
        self._add_hosts()
        self.stuck = self._never_happen()

    def cycle(self) -> list[Node]:
        """Return one cycle among the stuck nodes, or nothing if there is none."""
        path: dict[Node, None] = {}
        ends = (node for node in self._needs if node in self.stuck and node.step is Step.ENDS)
        node = next(ends, None)
        while node and node not in path:
            path[node] = None
            node = next(need for need in self._needs[node] if need in self.stuck)
        return list(path)[list(path).index(node) :] if node else []

    def call_of(self, node: Node, following: int) -> Posted | None:
        """Return the call that a node is about. Of a batch, that is one whose peer is `following`, if any is."""
        if node.step in (Step.STARTS, Step.ENDS):
            calls = self._batches[node.rank, cast(int, node.number)]
            return Posted(node.rank, min(calls, key=lambda call: (call.peer != following, call.op == "send")))
        return self._blocked_in.get(node)

    def counterpart(self, rank: int, call: CallRecord) -> CallRecord | None:
        """Return a rank's unfinished part of a call, or else the last that it is known to be queued behind."""
        earlier = (
            own for own in reversed(self._by_channel.get((rank, call.channel), ())) if own.sequence <= call.sequence
        )
        return next(earlier, None)

    def _add_launch(self, rank: int, serial: int) -> None:
        calls = self._batches[rank, serial]
        launch, first = _launch(calls[0]), Posted(rank, calls[0])
        starts, ends = Node(Step.STARTS, rank, serial), Node(Step.ENDS, rank, serial)
        self._needs[starts] = [Node(Step.ENDS, rank, ahead) for ahead in launch.after]
        self._needs[starts] += [Node(Step.HOST_ACTS, peer) for peer in self._evidence.unconnected(first)]
        self._needs[ends] = [starts]
        certain = [Posted(rank, call) for call in calls if not may_return_early(call)]
        for posted in certain:
            # The order of launches is our own reasoning, so it counts only where a device or a count confirms it.
            if launch.ended is False or self._evidence.absent(posted) or self._is_unreached_somewhere(posted):
                self._needs[ends].append(self._all_parts(posted))
        if launch.ended is False and launch.enqueued and _is_running(launch) and all(map(self._is_met, certain)):
            # It has all that it is sure to need, and has not ended, so a buffer has not been enough.
            optional = (Posted(rank, call) for call in calls if may_return_early(call))
            lacking = [self._part(peer, posted.call) for posted in optional for peer in self._not_running(posted)]
            if lacking:
                self._needs[ends].append(comes := Node(Step.PEER_COMES, rank, serial))
                self._needs[comes] = lacking
                self._any_of.add(comes)

    def _all_parts(self, posted: Posted) -> Node:
        call = posted.call
        if call.peer is not None:
            return self._part(call.peer, call)
        node = Node(Step.CALL_IS_MET, -1, posted.turn)
        if node not in self._needs:
            self._needs[node] = [self._part(rank, call) for rank in self._evidence.members(posted)]
        return node

    def _part(self, rank: int, call: CallRecord) -> Node:
        """Return the node that must happen for a rank's part of a call to start."""
        if self._evidence.has_made(rank, call.channel, call.sequence):
            own = self.counterpart(rank, call)
            if own is None:
                return Node(Step.STARTS, rank, None)  # it has ended, or the host is about to launch it
            return Node(Step.STARTS if own.sequence == call.sequence else Step.ENDS, rank, _launch(own).serial)
        communicator = _launch(call).communicator
        node = Node(Step.PART_STARTS, rank, communicator)
        # Whichever stream the host chose, the call would be queued behind the communicator's last launch.
        self._needs[node] = [Node(Step.ENDS, rank, self._last.get((rank, communicator))), Node(Step.HOST_ACTS, rank)]
        return node

    def _not_running(self, posted: Posted) -> list[int]:
        """Return the other side's ranks whose part of a call has neither begun nor ended."""

        def is_running(rank: int) -> bool:
            if not self._evidence.has_made(rank, posted.call.channel, posted.call.sequence):
                return False
            own = self.counterpart(rank, posted.call)
            return own is None or (own.sequence == posted.call.sequence and _is_running(_launch(own)))

        if posted.turn not in self._lacking:
            self._lacking[posted.turn] = [rank for rank in self._evidence.other_side(posted) if not is_running(rank)]
        return self._lacking[posted.turn]

    def _is_met(self, posted: Posted) -> bool:
        return not self._not_running(posted)

    def _is_unreached_somewhere(self, posted: Posted) -> bool:
        parts = (self.counterpart(rank, posted.call) for rank in self._not_running(posted))
        return any(part and _launch(part).reached is False for part in parts)

    def _add_hosts(self) -> None:
        threads: dict[int, list[_Needs | None]] = {}
        for rank, wait, calls in self._evidence.waits:
            for call in calls:
                self._blocked_in[Node(Step.THREAD_GOES_ON, rank, len(threads.setdefault(rank, [])))] = Posted(
                    rank, call
                )
                threads[rank].append(self._needs_of_wait(Posted(rank, call), wait))
        for rank, state in self._evidence.states.items():
            own = threads.get(rank, []) + [
                [Node(Step.ENDS, rank, s) for s in wait.launches] for wait in state.device_waits
            ]
            has_callback = any(call.has_future and not call.on_device for call in state.calls)
            if own and all(own) and not (state.ending or state.free_threads or has_callback):
                host = Node(Step.HOST_ACTS, rank)
                self._needs[host] = [Node(Step.THREAD_GOES_ON, rank, number) for number in range(len(own))]
                self._needs.update((node, needs or []) for node, needs in zip(self._needs[host], own))
                self._any_of.add(host)

    def _needs_of_wait(self, posted: Posted, wait: Wait) -> _Needs | None:
        """Return what a thread that is inside a call needs, or None if it may come out by itself."""
        rank, call = posted
        if wait.brief or wait.failed or (not call.forwarded and call.manner != BLOCKING):
            return None
        if call.launch and (call.launch.enqueued or call.manner == BLOCKING):  # a barrier, or a blocking wait()
            return [Node(Step.ENDS, rank, call.launch.serial)]
        if wait.doubt > _LONGEST_DOUBT or (call.peer is None and call.is_transfer):
            return None
        if may_return_early(call) and not call.launch:
            return None
        return [Node(Step.HOST_ACTS, peer) for peer in self._evidence.absent(posted)]

    def _never_happen(self) -> set[Node]:
        lacking: dict[Node, int] = {}
        needed_by: dict[Node, list[Node]] = {}
        for node, needs in self._needs.items():
            known = [need for need in needs if need in self._needs]  # any other has happened, or is free to
            lacking[node] = int(len(known) == len(needs)) if node in self._any_of else len(known)
            for need in known:
                needed_by.setdefault(need, []).append(node)
        possible = [node for node, count in lacking.items() if not count]
        for node in possible:
            for waiter in needed_by.get(node, ()):
                lacking[waiter] -= 1
                if not lacking[waiter]:
                    possible.append(waiter)
        return self._needs.keys() - set(possible)


def _launch(call: CallRecord) -> LaunchRecord:
    return call.launch or LaunchRecord(0, 0)


def _is_running(launch: LaunchRecord) -> bool:
    return bool(launch.reached) and not launch.after
