"""The usual fix for each known cause. Where the evidence fits none, there is no advice."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum

from rankcheck._ranks import name_ranks
from rankcheck.diagnosis.evidence import KILLED, Evidence
from rankcheck.diagnosis.explain.activities import group_of, word_group
from rankcheck.diagnosis.explain.alignment import Shift, follows_routine, sites_up_to
from rankcheck.diagnosis.explain.blocks import Parting, blocks_around, parting
from rankcheck.diagnosis.explain.frameworks import (
    DDP_BUCKET,
    DDP_BUFFERS,
    DDP_PARAMETERS,
    DTENSOR,
    LIGHTNING_LOG,
    recognize,
)
from rankcheck.diagnosis.find.mismatches import skipped_creation
from rankcheck.model import CREATE, DEFAULT_GROUP, FaultKind, Finding, Posted

SAME_CALLS = "Every rank of a group must make the same calls in the same order."
EXTRA_CALL = f"{SAME_CALLS} Move the call out of the condition, and keep only the printing or saving under it."
SKIPPED_STEP = "A rank cannot skip a step alone. Decide together: all_reduce the flag, so that all skip or none does."
UNEVEN_LOOP = (
    "Give every rank the same number of steps (drop_last=True, DistributedSampler or DDP's join()), and decide "
    "on early stopping together."
)
_BY_FRAMEWORK = {
    DDP_BUFFERS: "A DDP model communicates in forward(). To run it on some ranks only, call model.module instead.",
    DDP_PARAMETERS: "Build the same model, with the same frozen parameters, on every rank before wrapping it.",
    LIGHTNING_LOG: (
        "Call self.log(sync_dist=True) with the same names in the same order on every rank. To log on one rank, "
        "pass rank_zero_only=True and leave sync_dist out."
    ),
}
_BY_FIELD = {
    "dtype": "Give the tensor one dtype on every rank, with .to(dtype) if need be.",
    "device": "Move the tensor to the same kind of device on every rank.",
    "layout": "Call .contiguous() first: the backend moves memory as it lies, so the elements would be mixed up.",
    "root": "src or dst names the one rank that sends or collects. Every rank must pass the same number.",
    "reduce_op": "Pass the same op= on every rank.",
    "splits": "Exchange the sizes first, with an all_to_all_single of the send counts, and receive by those.",
}
_SKIPPED_MODULE = (
    "Under FSDP every rank must run the same modules in the same order. Run the skipped module on a dummy input "
    "and multiply its output by zero, or shard it as part of its parent."
)


def advise(evidence: Evidence, finding: Finding, shift: Shift | None) -> tuple[str, ...]:
    if shift:
        return (_for_shift(evidence, shift),)
    advisers: dict[Enum, Callable[[Evidence, Finding], Iterator[str]]] = {
        FaultKind.MISMATCH: _for_mismatch,
        FaultKind.MISSING: _for_missing,
        FaultKind.DEADLOCK: _for_deadlock,
    }
    adviser = advisers.get(finding.kind)
    advice = next(adviser(evidence, finding), None) if adviser else None
    return (advice,) if advice else ()


def _for_shift(evidence: Evidence, shift: Shift) -> str:
    parted = parting(evidence.frames(shift.split.own), evidence.frames(shift.split.other))
    if parted and (condition := parted.rank_condition) and not shift.skipped:
        return f"The extra call is under a condition on the rank, at {condition.place}. {EXTRA_CALL}"
    if parted and parted.blocks and parted.blocks[0].is_loop:
        return f"It is likely that the loop at {parted.blocks[0].place} is longer on some ranks. {UNEVEN_LOOP}"
    if shift.skipped:
        return SKIPPED_STEP
    return EXTRA_CALL if parted and parted.blocks else SAME_CALLS


def _framework(evidence: Evidence, posted: Posted) -> str:
    return recognize(evidence.frames(posted.call.site), posted.call.fingerprint)


def _sides(evidence: Evidence, finding: Finding) -> list[Posted]:
    """Return a call for each site, from a rank whose history is known."""
    known = [p for p in finding.calls if p.rank in evidence.states and evidence.states[p.rank].detailed]
    return list({posted.call.site: posted for posted in reversed(known)}.values())[::-1]


def _calls_from(evidence: Evidence, rank: int, site: int) -> int:
    state = evidence.states.get(rank)
    return state.sites[site].calls if state and site in state.sites else 0


def _for_mismatch(evidence: Evidence, finding: Finding) -> Iterator[str]:
    fields = [difference.field for difference in finding.differences]
    first = finding.calls[0].call
    sides = _sides(evidence, finding)
    frameworks = {_framework(evidence, posted) for posted in sides}
    if fields == ["members"]:
        yield _for_member_lists(evidence, finding)
    if first.is_transfer:
        yield "Receive into a tensor with the size and dtype that is sent. If the size varies, send it first."
    if len({call.fingerprint.module for _, call in finding.calls} - {None}) > 1:
        in_forward = [rank for rank, call in sides if _framework(evidence, Posted(rank, call)).endswith("forward")]
        if in_forward and any(name.endswith("backward") for name in frameworks):
            sites = {call.site for rank, call in sides if rank in in_forward}
            ahead = name_ranks(rank for rank, call in finding.calls if call.site in sites)
            yield f"It is likely that {ahead} skipped backward(). {SKIPPED_STEP}"
        yield _SKIPPED_MODULE
    if len(sides) == 2 and DDP_BUFFERS not in frameworks:
        yield from _for_two_sites(evidence, finding, *sides)
    yield from (advice for name, advice in _BY_FRAMEWORK.items() if name in frameworks)
    if len({call.site for _, call in finding.calls}) > 1 and fields != ["root"]:
        yield f"The ranks took different paths to get here. {SAME_CALLS}"
    if "label" in fields:
        yield "The ranks are working on different things. Go through them in one order, such as sorted(), on all."
    if "shape" in fields and DTENSOR in frameworks:
        yield "A DTensor must have one global shape. Under tensor parallelism, give a group's ranks the same batch."
    if "shape" in fields and first.op in ("all_gather", "gather"):
        yield f"Pad to a common length first, or use {first.op}_object."
    if "shape" in fields and not frameworks - {""} and "splits" not in fields:
        in_a_loop = any(block.is_loop for block in blocks_around(evidence.frames(first.site)) or ())
        order = " Check that all ranks go through the loop around this call in one order." if in_a_loop else ""
        yield f"The tensor must have one shape on all ranks.{order}"
    dtypes = {dtype for _, call in finding.calls for dtype in call.fingerprint.dtypes}
    if fields == ["dtype"] and "int64" in dtypes and dtypes & {"float32", "float64"}:
        yield "Give the tensor an explicit dtype: torch.tensor(0) is int64, and torch.tensor(0.5) is float32."
    yield from (_BY_FIELD[field] for field in fields if field in _BY_FIELD)


def _for_two_sites(evidence: Evidence, finding: Finding, one: Posted, two: Posted) -> Iterator[str]:
    def ranks(side: Posted) -> list[int]:
        return [rank for rank, call in finding.calls if call.site == side.call.site]

    def is_routine(side: Posted) -> bool:
        return follows_routine(sites_up_to(evidence.states[side.rank], side.call))

    def parted(side: Posted, other: Posted) -> Parting | None:
        return parting(evidence.frames(side.call.site), evidence.frames(other.call.site))

    for side, other in ((one, two), (two, one)):
        theirs = _calls_from(evidence, other.rank, side.call.site)
        found, opposite = parted(side, other), parted(other, side)
        if not theirs and found and opposite and (condition := found.rank_condition) and not opposite.rank_condition:
            yield (
                f"The {side.call.op} on {name_ranks(ranks(side))} is under a condition on the rank, at "
                f"{condition.place}. {EXTRA_CALL}"
            )
    for side, other in ((one, two), (two, one)):
        mine, theirs = (_calls_from(evidence, p.rank, side.call.site) for p in (side, other))
        if not is_routine(side) or not theirs:
            continue
        other_is_known = _calls_from(evidence, side.rank, other.call.site) > 0
        what = "backward()" if _framework(evidence, side) == DDP_BUCKET else f"this {side.call.op}"
        who = name_ranks(ranks(other))
        counts = f"The {side.call.op} has run {mine} times on {name_ranks(ranks(side))} and {theirs} on {who}."
        found = parted(side, other)
        if found and found.loop and theirs < mine:
            yield f"It is likely that {who} left the loop at {found.loop.place} early. {counts} {UNEVEN_LOOP}"
        elif other_is_known and not is_routine(other):
            yield f"It is likely that {who} skipped {what}. {SKIPPED_STEP}"
        elif not other_is_known and found and found.in_a_shared_loop:
            yield f"It is likely that the {other.call.op} on {who} is an extra one. {EXTRA_CALL}"
        elif not other_is_known and theirs < mine:
            yield (
                f"{counts} If the other call comes after the loop: {UNEVEN_LOOP[0].lower()}{UNEVEN_LOOP[1:]} If it "
                "is inside, take it out of its condition."
            )


def _for_member_lists(evidence: Evidence, finding: Finding) -> str:
    rule = "Every rank, member or not, must call new_group for every group, in the same order."
    if skipped := skipped_creation(evidence, str(finding.key)):
        frames = [f for f in evidence.frames(next(iter(skipped.values())).site) if f.user]
        where = f" at {frames[0].place}" if frames else ""
        return f"It is likely that {name_ranks(skipped)} skipped the new_group{where}. {rule}"
    return f"{rule} Loop over all the groups, and keep the one that holds this rank."


def _for_missing(evidence: Evidence, finding: Finding) -> Iterator[str]:
    (rank, call), suspect = finding.calls[0], finding.suspects[0]
    ending = evidence.ending(suspect, call.group)
    if ending is KILLED:
        yield (
            "It ended without a Python exception. Look in its log, and in its host's (dmesg), for the out-of-memory "
            "killer or a crash in native code."
        )
    if ending is None or ending.exception or ending.how == "vanished":
        return
    if call.op == CREATE:
        yield "Every rank must call new_group for every group, in the same order."
    mine, theirs = _calls_from(evidence, rank, call.site), _calls_from(evidence, suspect, call.site)
    if 0 < theirs < mine:
        yield f"This line has run {mine} times on rank {rank} and {theirs} on rank {suspect}. {UNEVEN_LOOP}"
    yield from (advice for name, advice in _BY_FRAMEWORK.items() if name == _framework(evidence, finding.calls[0]))
    if not theirs and not call.is_transfer and absent_from_call(evidence, finding):
        # A call on a subgroup is rightly under a condition that picks its members.
        for_all = group_of(evidence, finding.calls[0]).name == DEFAULT_GROUP
        blocks = blocks_around(evidence.frames(call.site)) if for_all else None
        if condition := next((block for block in blocks or () if block.tests_the_rank), None):
            yield f"This {call.op} is under a condition on the rank, at {condition.place}. {EXTRA_CALL}"
        yield SAME_CALLS


def absent_from_call(evidence: Evidence, finding: Finding) -> bool:
    return finding.suspects[0] in evidence.absent(finding.calls[0])


def _for_deadlock(evidence: Evidence, finding: Finding) -> Iterator[str]:
    cycle = finding.calls[: len(finding.cycle)]
    for one, two in zip(cycle, (*cycle[1:], cycle[0])):
        yield from _near_miss(evidence, one, two)
    ops = {call.op for _, call in cycle}
    if ops in ({"send"}, {"recv"}):
        yield (
            f"Every rank waits in {(op := ops.pop())}, so none reaches its {'recv' if op == 'send' else 'send'}. Use "
            "batch_isend_irecv, or let even ranks send first and odd ranks receive first."
        )
    if CREATE in ops:
        yield "Every rank must call new_group for every group, in the same order, and not under a condition."
    if len({_framework(evidence, posted) for posted in cycle}) > 1:  # different work, so not a slip in group=
        yield f"The ranks took different paths to get here. {SAME_CALLS}"
    if not any(call.is_transfer for _, call in cycle):
        yield "Make every rank use its groups in one order, and check that no call lacks its group= argument."


def _near_miss(evidence: Evidence, one: Posted, two: Posted) -> Iterator[str]:
    a, b = one.call, two.call
    groups = group_of(evidence, one), group_of(evidence, two)
    names = f"rank {one.rank} uses the {word_group(groups[0])} and rank {two.rank} the {word_group(groups[1])}"
    alike = a.op == b.op and _framework(evidence, one) == _framework(evidence, two)
    if a.op == b.op == CREATE and groups[0].spans == groups[1].spans:
        yield (
            "These ranks make the same group under different names. With use_local_synchronization=True, torch "
            "derives the name from the number of groups that a rank has so far, which must be equal on all members. "
            "Make this group earlier, or let every rank call new_group without that option."
        )
    elif {a.op, b.op} == {"send", "recv"} and a.peer in (two.rank, None) and b.peer in (one.rank, None):
        if a.group != b.group:
            yield f"Near miss: the send and the recv would match, but {names}."
        elif a.tag != b.tag:
            yield f"Near miss: the same pair, but rank {one.rank} uses tag {a.tag} and rank {two.rank} tag {b.tag}."
    elif alike and not a.is_transfer and a.group != b.group and one.rank in groups[1].members:
        yield f"Near miss: both call {a.op}, but {names}. Check the group= argument, and the order of the calls."
