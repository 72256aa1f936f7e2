"""Advice for ranks that all ran backward(), but not through the same graph."""

from __future__ import annotations

from rankcheck._ranks import minority
from rankcheck.diagnosis.explain.advice.paths import CUT_OFF
from rankcheck.diagnosis.explain.advice.situation import Advice, Situation, either, where
from rankcheck.diagnosis.explain.detours import Way, Weight
from rankcheck.diagnosis.explain.frameworks import DDP_BUCKET
from rankcheck.diagnosis.explain.parting import calls_backward, compare
from rankcheck.diagnosis.explain.sides import Side
from rankcheck.diagnosis.explain.source.expressions import calls_in
from rankcheck.diagnosis.explain.source.searches import lines_that_apply
from rankcheck.model import SiteRecord

USE_THE_RESULT = "Use the result in every rank's loss, multiplied by zero where it is not wanted."


def for_other_parameters(situation: Situation) -> Advice | None:
    """Needs FSDP's word that the ranks have gradients for different parameters of one module."""
    names = [side.names for side in situation.sides]
    if len({each.module for each in names}) != 1 or len({each.without for each in names}) < 2:
        return None
    fewest = min(situation.sides, key=lambda side: len(side.names.without))
    lacking = [side for side in situation.sides if side is not fewest]
    is_one_sided = all(set(fewest.names.without) <= set(side.names.without) for side in lacking)
    suspects = tuple(sorted(rank for side in lacking for rank in side.ranks)) if is_one_sided else ()
    return Advice(
        "FSDP packs only the parameters that have a gradient, so every rank must use the same ones. Run the unused "
        "ones on an empty or dummy input, and add their output to the loss multiplied by zero.",
        minority(side.ranks for side in situation.sides) or suspects,
    )


def for_an_unused_result(situation: Situation) -> Advice | None:
    """Needs a call in backward whose forward line is known, and no way for the others to have skipped backward()."""
    if not situation.pair or (situation.parting and any(d.way is not Way.CUT_OFF for d in situation.parting[1])):
        return None
    if (found := _first_in_backward(situation, *situation.pair)) is None:
        return None
    maker, passer, places = found
    what = f'the output of "{maker.names.module}"' if maker.names.module else "the result of that line"
    return Advice(
        f"The {maker.op} on {maker.who} is part of the backward of {either(places)}. It is likely that {what} does "
        f"not reach the loss on {passer.who}. {USE_THE_RESULT}",
        passer.ranks,
    )


def for_a_backward_that_reduced_nothing(situation: Situation) -> Advice | None:
    """Needs source in which the other ranks had no way around backward()."""
    if not situation.parting or any(detour.weight > Weight.ALIKE for detour in situation.parting[1]):
        return None
    parting = situation.parting[0]
    maker, passer = parting.maker, parting.passer
    if not calls_backward(maker) or (parting.lead and parting.lead[1] > 1) or maker.site == passer.site:
        return None
    if not passer.path or (parting.is_new_to_passer and not passer.call):
        return None
    items = (item for block in parting.path for item in getattr(block.node, "items", ()))
    if any(call.endswith("accumulate") for item in items for call in calls_in(item)):  # it may have turned them off
        return None
    seen = f"Nothing in the source leads around backward(), so it is likely that {passer.who} ran it, and that"
    values = passer.variables(parting.path[-1])
    if any(value.startswith("leaf tensor") for value in values.values()):
        return Advice(f"{seen} the loss was cut off from the model. {CUT_OFF}", passer.ranks)
    unused = " If forward() leaves some out on purpose, pass find_unused_parameters=True to DDP."
    return Advice(
        f"{seen} the loss did not depend on all the parameters there. It must be computed from the model's output."
        + unused * (maker.framework == DDP_BUCKET),
        passer.ranks,
    )


def _first_in_backward(situation: Situation, one: Side, two: Side) -> tuple[Side, Side, list[str]] | None:
    """Find the call that the other side's backward has gone past."""
    if situation.shift or not (one.in_backward and two.in_backward and one.frames == two.frames):
        maker, passer = (
            (one, two) if not situation.parting else (situation.parting[0].maker, situation.parting[0].passer)
        )
        is_traced = (situation.shift or situation.parting) and not maker.names.module
        return (maker, passer, places) if is_traced and (places := _forward_places(maker)) else None
    forwards = [_forward(side) for side in (one, two)]
    if forwards[0] and forwards[1]:  # backward goes from the last line to the first
        order = _compare_forwards(one, forwards[0], forwards[1])
        maker, passer = (one, two) if order == 1 else (two, one)
        return (maker, passer, _forward_places(maker)) if order else None
    traced = [(a, b, places) for a, b in ((one, two), (two, one)) if (places := _forward_places(a))]
    return traced[0] if len(traced) == 1 else None


def _compare_forwards(side: Side, one: Side, two: Side) -> int | None:
    if not (one.names.module and two.names.module):
        return compare(one, two)
    modules = [call.fingerprint.module for call in reversed(side.history) if not side.at(call).in_backward]
    first, second = (modules.index(each.fingerprint.module) for each in (one, two))
    return (first < second) - (first > second)


def _forward(side: Side) -> Side | None:
    """Return the same ranks at the forward line that a call in backward comes from."""
    if side.record.forward:
        return Side(side.ranks, side.state, 0, SiteRecord(side.record.forward), side.fingerprint)
    earlier = (side.at(call) for call in reversed(side.history) if side.in_backward and side.names.module)
    return next((each for each in earlier if each.names.module == side.names.module and not each.in_backward), None)


def _forward_places(side: Side) -> list[str]:
    if (forward := _forward(side)) and forward.frames:
        return [where(forward.frames)]
    own = next((frame for frame in side.record.frames if frame.user and frame.function == "backward"), None)
    return lines_that_apply(own, side.files) if own else []
