"""Advice for ranks that went different ways through the user's source."""

from __future__ import annotations

import ast
import re

from rankcheck.diagnosis.explain.advice.situation import SAME_CALLS, Advice, Situation, either
from rankcheck.diagnosis.explain.detours import Detour, Way, Weight
from rankcheck.diagnosis.explain.frameworks import ALL_MUST_JOIN, DDP_BUCKET, DDP_BUFFERS, DDP_REBUILD, JOIN
from rankcheck.diagnosis.explain.parting import Parting, calls_backward
from rankcheck.diagnosis.explain.source.blocks import Block
from rankcheck.diagnosis.explain.source.expressions import calls_in, local_input, names_in, tests_the_rank, trains_from
from rankcheck.diagnosis.explain.source.searches import filters_of
from rankcheck.model import MONITORED_BARRIER

EXTRA_CALL = f"{SAME_CALLS} Move the call out of the condition, and keep only the printing or saving under it."
JOINT_SAVE = "It looks like one rank's work, but all take part in it. Call it on every rank, outside the condition."
INNER_MODEL = "A DDP model communicates in forward(). To run it on some ranks only, call model.module instead."
SKIPPED_STEP = "A rank cannot skip a step alone. Decide together: all_reduce the flag, so that all skip or none does."
SKIPPED_MODULE = (
    "Every rank must run the modules that communicate, in the same order. Run the skipped module on a dummy input "
    "and multiply its output by zero"
)
SAME_KEYS = (
    "Call self.log(sync_dist=True) with the same keys in the same order on every rank. To log on one rank, pass "
    "rank_zero_only=True and leave sync_dist out."
)
SAME_STEPS = "Give every rank the same number of steps"
STOP_TOGETHER = "Decide together when to stop: all_reduce the flag, and leave the loop on all ranks in the same pass."
CUT_OFF = "Compute that loss from the model's output, as output.sum() * 0, so that every gradient is still reduced."
_DECIDE_TOGETHER = "Make it on every rank, or decide together: all_reduce the flag, or broadcast one rank's decision."
_CALL_ANYWAY = (
    "A rank cannot skip a call alone. Make it on every rank, with zeros where a rank has nothing to add, or "
    "all_reduce the flag, so that all skip or none does."
)
_MEET_ANYWAY = f"A rank cannot skip a call alone. {_DECIDE_TOGETHER}"
_SAME_ITEMS = "Let every rank go through the same {items}, in the same order, even those for which it has nothing."
_NOTHING_TO_ADD = ("barrier", MONITORED_BARRIER, "broadcast", "scatter")
_DATA = re.compile(r"loader|batches|data|_dl$|^dl$", re.IGNORECASE)

# For each way: how a rank skips a call by it, and the fix.
_WAYS = {
    Way.CONDITION: ("because of the condition at {place}", SKIPPED_STEP),
    Way.CONTINUE: ("by {words}", SKIPPED_STEP),
    Way.RETURN: ("by {words}", SKIPPED_STEP),
    Way.BREAK: ("by {words}", STOP_TOGETHER),
    Way.EXCEPT: (
        "after an exception that the {words} at {place} swallowed",
        "A rank cannot skip a step alone. Let the exception end the job, or catch it before the call and all_reduce a "
        "flag, so that all skip or none does.",
    ),
    Way.RETRY: (
        "after an exception that the {words} at {place} caught",
        "A rank cannot try again alone, since the others have gone on. Let the exception end the job, or all_reduce a "
        "flag, so that all try again or none does.",
    ),
    Way.LOOP_END: ("because the loop at {place} is shorter there", f"{SAME_STEPS}."),
    Way.LOOP_START: (
        "because the loop at {place} starts later there",
        "Start every rank at the same step: after a resume, load or broadcast it on all of them.",
    ),
    Way.CACHE: (
        "because the cache at {place} already had the result",
        "Keep calls out of a cached function, or fill the cache on every rank at the same point.",
    ),
    Way.NO_SYNC: (
        "because it turned synchronisation off at {place}",
        "Every rank must synchronise gradients on the same steps. Decide by a count that is equal on all.",
    ),
    Way.CUT_OFF: ("because the loss made at {place} is cut off from the model", CUT_OFF),
}


def for_a_call_on_some_ranks(situation: Situation) -> Advice | None:
    """Needs a condition that names the rank, and other ranks that have not made the call lately."""
    if not situation.parting or _are_branches_of_one_call(situation):
        return None
    parting, detours = situation.parting
    maker, picks = parting.maker, [each for each in detours if each.on_the_rank]
    if not picks:
        return None
    detour = picks[-1] if all(each.way is Way.CONDITION for each in picks) else picks[0]  # the outermost
    trains = detour.test and trains_from(detour.test, detour.block)
    only_runs_forward = maker.framework in (DDP_BUFFERS, DDP_REBUILD) and not trains
    if _fork(situation) and not only_runs_forward:  # the other branch has a call too
        return None
    if detour.way in (Way.RETURN, Way.CONTINUE):
        seen = f"The {maker.op} is made on {maker.who} only: {detour.words}, takes the others past it."
        fix = f"{SAME_CALLS} Let every rank get as far as the call, and guard only the work that one rank does."
    else:
        seen = f"The {maker.op} on {maker.who} is under a condition on the rank, at {detour.place}."
        if inner := [each.place for each in picks if each.way is Way.CONDITION and each.place != detour.place]:
            seen += f" Further in, {either(inner)} tests the rank too."
        fix = SAME_KEYS if maker.names.key else JOINT_SAVE if maker.framework.endswith(ALL_MUST_JOIN) else EXTRA_CALL
    return Advice(f"{seen} {INNER_MODEL if only_runs_forward else fix}", maker.ranks, _read_by(detours))


def for_branches(situation: Situation) -> Advice | None:
    """Needs the two calls to be in the two branches of one `if`."""
    if not (branch := _fork(situation)) or _are_branches_of_one_call(situation) or not situation.pair:
        return None
    in_a_module = any(side.names.module for side in situation.pair)
    fix = _skipped_module(True) if in_a_module else f"{SAME_CALLS} Make them in both branches, or take the same branch."
    return Advice(f"The ranks took different branches at {branch[0]}. {fix}", (), frozenset(names_in(branch[1].test)))


def for_a_loop_or_a_condition(situation: Situation) -> Advice | None:
    """Needs a loop that may be shorter, and conditions of which nothing shows that they came out differently."""
    if not situation.parting or _are_branches_of_one_call(situation):
        return None
    parting, detours = situation.parting
    loops = [each for each in detours if each.way is Way.LOOP_END]
    tests = [each for each in detours if each.way is Way.CONDITION and each.weight <= Weight.POSSIBLE]
    if not loops or not tests or len(loops) + len(tests) < len(detours):
        return None
    maker, passer = parting.maker, parting.passer
    seen = (
        f"Either the loop at {either([each.place for each in loops])} is shorter on {passer.who}, or the condition at "
        f"{either([each.place for each in tests])} came out differently there. Nothing shows which."
    )
    counts = "" if situation.shift else _counts(parting)
    otherwise = "If the loops are equal, decide together: all_reduce the condition."
    sentences = seen, counts, _filtered(parting, loops[0]), _fix(parting, loops[0]), otherwise
    suspects = maker.ranks if _is_extra(situation, parting) else passer.ranks
    return Advice(" ".join(filter(None, sentences)), suspects, _read_by(detours))


def for_a_detour(situation: Situation) -> Advice | None:
    """Needs a way around the call in the source, which the evidence does not rule out."""
    if not situation.parting or not situation.parting[1] or _are_branches_of_one_call(situation):
        return None
    parting, detours = situation.parting
    maker, passer = parting.maker, parting.passer
    loops = [detour.place for detour in detours if detour.way is Way.LOOP_END]
    unless = ""
    if loops and detours[0].way is not Way.LOOP_END:  # a loop whose length is unknown is always a possibility
        unless = f", unless the loop at {either(loops)} is shorter there"
        detours = [detour for detour in detours if detour.way is not Way.LOOP_END]
    ways = {detour.way for detour in detours}
    hows = [_WAYS[detour.way][0].format(place=detour.place, words=detour.words) for detour in detours]
    how, first, suspects = ", or ".join(dict.fromkeys(hows)) + unless, detours[0], passer.ranks
    fixes = dict.fromkeys(_fix(parting, detour) for detour in detours)
    fix = next(iter(fixes)) if len(fixes) == 1 else SAME_CALLS
    if ways == {Way.CUT_OFF}:
        seen = f"It is likely that {passer.who} ran backward() without reducing any gradient, {how}."
    elif ways == {Way.RETRY}:
        seen, suspects = f"It is likely that {maker.who} came to the {maker.op} again, {how}.", maker.ranks
    elif ways == {Way.LOOP_END} and _is_extra(situation, parting):
        seen, suspects = f"It is likely that the loop at {first.place} is longer on {maker.who}.", maker.ranks
    elif ways == {Way.LOOP_END}:
        seen = f"It is likely that the loop at {either(loops)} is shorter on {passer.who}."
    elif ways == {Way.BREAK}:
        seen = f"It is likely that {passer.who} left the loop early, {how}."
    elif ways == {Way.CONDITION} and _is_unusual(situation, parting):
        seen, suspects = f"It is likely that the {maker.op} on {maker.who} is an extra one, {how}.", maker.ranks
        fix = _DECIDE_TOGETHER if fix in (SKIPPED_STEP, _CALL_ANYWAY, _MEET_ANYWAY) else fix
    else:
        ran_backward = not ways.isdisjoint((Way.CUT_OFF, Way.NO_SYNC))
        call = f"the {maker.op} in backward()" if maker.in_backward else f"the {maker.op} at {maker.place}"
        what = "backward()" if calls_backward(maker) and not ran_backward else call
        seen = f"It is likely that {passer.who} skipped {what} {how}."
    counts = _counts(parting) if ways & {Way.LOOP_END, Way.BREAK} and not situation.shift else ""
    sentences = seen, own_input(first.test, first.block), counts, _filtered(parting, first), fix
    return Advice(" ".join(filter(None, sentences)), suspects, _read_by(detours))


def for_unequal_counts(situation: Situation) -> Advice | None:
    """Says only what was counted, for when the source tells no more."""
    if situation.shift:
        return Advice(SAME_CALLS)
    if not situation.pair or situation.pair[0].site == situation.pair[1].site or _are_branches_of_one_call(situation):
        return None
    partings = [situation.parting[0]] if situation.parting else [Parting(*situation.pair[::turn]) for turn in (1, -1)]
    counts = [text for parting in partings if parting.maker.call and (text := _counts(parting))]
    return Advice(" ".join([*counts[:1], SAME_CALLS]))


def _is_extra(situation: Situation, parting: Parting) -> bool:
    """Where neither side has done anything odd by itself, the blame goes to the one with fewer ranks."""
    return len(parting.maker.ranks) < len(parting.passer.ranks) or bool(situation.shift and not situation.shift.skipped)


def _is_unusual(situation: Situation, parting: Parting) -> bool:
    if situation.shift:
        return not situation.shift.skipped and not parting.maker.in_backward
    maker = parting.maker
    return parting.is_new_to_passer and not maker.in_backward and not maker.names.module


def _fix(parting: Parting, detour: Detour) -> str:
    maker = parting.maker
    if maker.names.key and detour.way is Way.CONDITION:
        return SAME_KEYS
    if detour.block.frame.function == "forward" and detour.way in (Way.CONDITION, Way.CONTINUE, Way.RETURN):
        is_in_a_module = maker.names.module or maker.framework or maker.frames[0] != detour.block.frame
        return _skipped_module(bool(maker.names.module)) if is_in_a_module else _CALL_ANYWAY
    if detour.way is Way.LOOP_END and isinstance(detour.block.node, ast.While):
        return STOP_TOGETHER
    if detour.way is Way.LOOP_END and detour.test and any(map(_DATA.search, names_in(detour.test))):
        joins = any(frame.module == JOIN for site in maker.state.sites.values() for frame in site.frames)
        join = ", or wrap the loop in DDP's join()" if maker.framework == DDP_BUCKET and not joins else ""
        if maker.in_backward:
            return f"{SAME_STEPS}: pad or trim the shards, as DistributedSampler does{join}."
        return f"{SAME_STEPS}, or make the call once, after the loop." if not maker.framework else f"{SAME_STEPS}."
    if detour.way is Way.LOOP_END and detour.test and not (maker.in_backward or maker.framework):
        calls = {call.rpartition(".")[2] for call in calls_in(detour.test)}
        if calls.isdisjoint(("range", "trange")):
            return _SAME_ITEMS.format(items="items" if calls.isdisjoint(("items", "keys", "values")) else "keys")
    if detour.way in (Way.CONDITION, Way.CONTINUE, Way.RETURN) and not maker.in_backward and not maker.framework:
        return _MEET_ANYWAY if maker.op in _NOTHING_TO_ADD else _CALL_ANYWAY
    return _WAYS[detour.way][1]


def _skipped_module(under_fsdp: bool) -> str:
    return SKIPPED_MODULE + (", or shard it as part of its parent." if under_fsdp else ".")


def _filtered(parting: Parting, detour: Detour) -> str:
    if detour.way is not Way.LOOP_END or not detour.test:
        return ""
    places = filters_of(detour.test, detour.block.function, parting.maker.files)
    return f"The loop's generator can leave items out, at {either(places)}." if places else ""


def own_input(test: ast.expr | None, block: Block) -> str:
    source = local_input(test, block.function) if test else ""
    return f"That depends on {source}, which need not give all ranks the same answer." if source else ""


def _counts(parting: Parting) -> str:
    maker, passer = parting.maker, parting.passer
    mine, theirs = maker.calls_from(maker.site), passer.calls_from(maker.site)
    if not 0 < theirs < mine:
        return ""
    return f"The {maker.op} has run {mine} times on rank {maker.state.rank} and {theirs} on rank {passer.state.rank}."


def _read_by(detours: list[Detour]) -> frozenset[str]:
    return frozenset(name for detour in detours if detour.test for name in names_in(detour.test))


def _fork(situation: Situation) -> tuple[str, ast.If] | None:
    if not situation.pair or situation.shift or (situation.parting and situation.parting[0].lead):
        return None
    branch = Parting(*situation.pair).fork
    return (branch.place, branch.node) if branch and isinstance(branch.node, ast.If) else None


def _are_branches_of_one_call(situation: Situation) -> bool:
    """Recognise a call that is written twice, as for the root and for the others. Its arguments are at fault."""
    fork = _fork(situation)
    if not fork or not situation.pair or not situation.fields or {"op", "label"} & set(situation.fields):
        return False
    path = situation.pair[0].path or ()
    return situation.fields == ["root"] or any(tests_the_rank(fork[1].test, block.function) for block in path)
