"""The usual fix for each known cause. Where the evidence fits none, there is no advice."""

from __future__ import annotations

from collections.abc import Iterator

from rankcheck._ranks import name_ranks
from rankcheck.diagnosis.activities import group_of, word_group
from rankcheck.diagnosis.alignment import Shift, follows_routine, sites_up_to
from rankcheck.diagnosis.evidence import KILLED, Evidence, Finding, Posted
from rankcheck.diagnosis.frameworks import DDP_BUCKET, DDP_BUFFERS, DDP_PARAMETERS, recognize
from rankcheck.diagnosis.mismatches import skipped_creation
from rankcheck.diagnosis.records import CREATE

EXTRA_CALL = (
    "Every rank of a group must make the same calls in the same order. Move this call out of the condition, "
    "and keep only the printing or saving under it."
)
SKIPPED_STEP = (
    "A rank cannot skip a step alone. Decide together (all_reduce the flag, then all skip), or run the step "
    "with the loss multiplied by zero."
)
UNEVEN_LOOP = (
    "Give every rank the same number of steps (drop_last=True, DistributedSampler or DDP's join()), and decide "
    "on early stopping together."
)
_BY_FRAMEWORK = {
    DDP_BUFFERS: "A DDP model communicates in forward(). To run it on some ranks only, call model.module instead.",
    DDP_PARAMETERS: "Build the same model, with the same frozen parameters, on every rank before wrapping it.",
}
_BY_FIELD = {
    "dtype": "Give the tensor an explicit dtype: torch.tensor(0) is int64, and torch.tensor(0.5) is float32.",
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
        return (SKIPPED_STEP if shift.skipped else EXTRA_CALL,)
    adviser = {"mismatch": _for_mismatch, "missing": _for_missing, "deadlock": _for_deadlock}.get(finding.kind)
    advice = next(adviser(evidence, finding), None) if adviser else None
    return (advice,) if advice else ()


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
    if fields == ["members"]:
        yield _for_member_lists(evidence, finding)
    if first.is_transfer:
        yield "Receive into a tensor with the size and dtype that is sent. If those vary, send them first."
    if len({call.fingerprint.module for _, call in finding.calls} - {None}) > 1:
        yield _SKIPPED_MODULE
    frameworks = {_framework(evidence, posted) for posted in sides}
    if len(sides) == 2 and DDP_BUFFERS not in frameworks:
        yield from _for_two_sites(evidence, finding, *sides)
    yield from (advice for name, advice in _BY_FRAMEWORK.items() if name in frameworks)
    if len({call.site for _, call in finding.calls}) > 1 and fields != ["root"]:
        yield "The ranks took different paths to get here. Every rank of a group must make the same calls in order."
    if "label" in fields:
        yield "The ranks are working on different things. Go through them in one order, such as sorted(), on all."
    if "shape" in fields and first.op in ("all_gather", "gather"):
        yield f"Pad to a common length first, or use {first.op}_object."
    if "shape" in fields and not frameworks - {""} and "splits" not in fields:
        yield "The tensor must have one shape on all ranks. If this line is in a loop, check that all go in one order."
    yield from (_BY_FIELD[field] for field in fields if field in _BY_FIELD)


def _for_two_sites(evidence: Evidence, finding: Finding, one: Posted, two: Posted) -> Iterator[str]:
    def ranks(side: Posted) -> list[int]:
        return [rank for rank, call in finding.calls if call.site == side.call.site]

    def is_routine(side: Posted) -> bool:
        return follows_routine(sites_up_to(evidence.states[side.rank], side.call))

    for side, other in ((one, two), (two, one)):
        mine, theirs = (_calls_from(evidence, p.rank, side.call.site) for p in (side, other))
        other_is_known = _calls_from(evidence, side.rank, other.call.site) > 0
        if is_routine(side) and not is_routine(other) and theirs and other_is_known:
            what = "backward()" if _framework(evidence, side) == DDP_BUCKET else f"this {side.call.op}"
            yield f"It is likely that {name_ranks(ranks(other))} skipped {what}. {SKIPPED_STEP}"
        if is_routine(side) and 0 < theirs < mine and not other_is_known:
            yield (
                f"The {side.call.op} has run {mine} times on {name_ranks(ranks(side))} and {theirs} times on "
                f"{name_ranks(ranks(other))}. If the other call comes after the loop: {UNEVEN_LOOP[0].lower()}"
                f"{UNEVEN_LOOP[1:]} If it is inside, take it out of its condition."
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
        yield "Look in that process's log and its host's: the out-of-memory killer and native crashes leave no word."
    if ending is None or ending.exception or ending.how == "vanished":
        return
    if call.op == CREATE:
        yield "Every rank must call new_group for every group, in the same order."
    mine, theirs = _calls_from(evidence, rank, call.site), _calls_from(evidence, suspect, call.site)
    if 0 < theirs < mine:
        yield f"This line has run {mine} times on rank {rank} and {theirs} on rank {suspect}. {UNEVEN_LOOP}"
    yield from (advice for name, advice in _BY_FRAMEWORK.items() if name == _framework(evidence, finding.calls[0]))
    if not theirs and not call.is_transfer and absent_from_call(evidence, finding):
        yield "If this call is under a condition such as `if rank == 0`, move it out: every member must make it."


def absent_from_call(evidence: Evidence, finding: Finding) -> bool:
    return finding.suspects[0] in evidence.absent(finding.calls[0])


def _for_deadlock(evidence: Evidence, finding: Finding) -> Iterator[str]:
    cycle = finding.calls[: len(finding.cycle)]
    for one, two in zip(cycle, (*cycle[1:], cycle[0])):
        yield from _near_miss(evidence, one, two)
    ops = {call.op for _, call in cycle}
    if ops in ({"send"}, {"recv"}):
        yield (
            f"Every rank waits in {ops.pop()}, so none reaches the other half. Use batch_isend_irecv, or let even "
            "ranks send first and odd ranks receive first."
        )
    if CREATE in ops:
        yield "Every rank must call new_group for every group, in the same order, and not under a condition."
    if not any(call.is_transfer for _, call in cycle):
        yield "Make every rank use its groups in one order, and check that no call lacks its group= argument."


def _near_miss(evidence: Evidence, one: Posted, two: Posted) -> Iterator[str]:
    a, b = one.call, two.call
    groups = group_of(evidence, one), group_of(evidence, two)
    names = f"rank {one.rank} uses the {word_group(groups[0])} and rank {two.rank} the {word_group(groups[1])}"
    if a.op == b.op == CREATE and groups[0].spans == groups[1].spans:
        yield (
            "These ranks make the same group under different names. With use_local_synchronization=True, torch "
            "derives the name from the number of groups that a rank is in, so that must be equal on all members. "
            "Make this group earlier, or let every rank call new_group without that option."
        )
    elif {a.op, b.op} == {"send", "recv"} and a.peer in (two.rank, None) and b.peer in (one.rank, None):
        if a.group != b.group:
            yield f"Near miss: the send and the recv would match, but {names}."
        elif a.tag != b.tag:
            yield f"Near miss: the same pair, but rank {one.rank} uses tag {a.tag} and rank {two.rank} tag {b.tag}."
    elif a.op == b.op and not a.is_transfer and a.group != b.group and one.rank in groups[1].members:
        yield f"Near miss: both call {a.op}, but {names}. Check the group= argument, and the order of the calls."
