"""Advice for ranks that make the same call with different arguments."""

from __future__ import annotations

import ast

from rankcheck.diagnosis.explain.advice.paths import SKIPPED_MODULE, own_input
from rankcheck.diagnosis.explain.advice.situation import Advice, Situation, either
from rankcheck.diagnosis.explain.frameworks import DDP_PARAMETERS, DDP_START, DTENSOR
from rankcheck.diagnosis.explain.sides import Side
from rankcheck.diagnosis.explain.source import expressions as code
from rankcheck.diagnosis.explain.source.blocks import Block, Kind, Path, conditions_around, loops_in, place_of
from rankcheck.diagnosis.explain.variables import keys_of

ONE_ORDER = "Go through them in one order on every rank, such as sorted()."
_SIZED_BY_DATA = ("bincount", "unique", "unique_consecutive", "nonzero", "argwhere", "masked_select")
_BY_FIELD = {
    "split_ranks": "Pass the same split_ranks, with all the parts, on every rank of the parent group.",
    "dtype": "Give the tensor one dtype on every rank, with .to(dtype) if need be.",
    "device": "Move the tensor to the same kind of device on every rank.",
    "layout": "Call .contiguous() first: the backend moves memory as it lies, so the elements would be mixed up.",
    "root": "src or dst names the one rank that sends or collects. Every rank must pass the same number.",
    "reduce_op": "Pass the same op= on every rank.",
    "splits": "Exchange the sizes first, with an all_to_all_single of the send counts, and receive by those.",
}


def for_a_transfer(situation: Situation) -> Advice | None:
    if not situation.finding.calls[0].call.is_transfer or not {"shape", "dtype"} & set(situation.fields):
        return None
    return Advice("Receive into a tensor with the size and dtype that is sent. If the size varies, send it first.")


def for_other_modules(situation: Situation) -> Advice | None:
    """Needs FSDP to be gathering different modules for forward."""
    sides = situation.sides
    if len({side.names.module for side in sides} - {""}) < 2 or any(side.in_backward for side in sides):
        return None
    fix = f"{SKIPPED_MODULE}, or shard it as part of its parent."
    path = sides[0].path or () if situation.is_one_line else ()
    loops = loops_in(path, len(path))
    if not loops or path[loops[-1]].function is not path[-1].function or not (filters := _filters(path, loops[-1])):
        return Advice(fix)
    places = either([place_of(path[-1].frame, each) for each in filters])
    seen = f"It is likely that the condition at {places} left a module out on some ranks."
    return Advice(" ".join(filter(None, (seen, own_input(filters[0].test, path[-1]), fix))))


def for_other_models(situation: Situation) -> Advice | None:
    """Needs every side to be inside DDP's constructor."""
    if not situation.sides or any(side.framework not in (DDP_PARAMETERS, DDP_START) for side in situation.sides):
        return None
    return Advice("Build the same model, with the same frozen parameters, on every rank before wrapping it.")


def for_other_items(situation: Situation) -> Advice | None:
    """Needs one line in a loop, whose variable names another item on each side."""
    if not situation.is_one_line or not situation.pair or not (path := situation.pair[0].path):
        return None
    one, two = situation.pair
    for index, loop in reversed(list(enumerate(path))):
        if loop.kind is not Kind.LOOP or not isinstance(loop.node, ast.For):
            continue
        targets = code.names_in(loop.node.target)
        differing = {name: value for name, value in _differing(one, two, loop).items() if name in targets}
        picky = next((each for each in _filters(path, index) if _reads(each.test, targets)), None)
        # Batches differ between ranks in any case. Parameters, names and numbers do so only if the items do.
        is_over_parameters = any(call.endswith("parameters") for call in code.calls_in(loop.node.iter))
        is_named = any(value[:1] in "'\"" or value.isdigit() for value in differing.values())
        if picky and differing and (is_over_parameters or is_named or path[-1].node in ast.walk(picky)):
            return Advice(
                f"The ranks are at different items of the loop at {loop.place}. It is likely that the condition at "
                f"{place_of(loop.frame, picky)} left one out on some. Make the call for every item, with zeros "
                "where a rank has nothing.",
                variables=frozenset(targets),
            )
        if any(value.startswith(("'", '"')) for value in differing.values()):
            collections = _differing(one, two, loop).keys() & code.names_in(loop.node.iter)
            sets = [{frozenset(keys_of(side.variables(loop)[name])) for side in (one, two)} for name in collections]
            fix = "Give every rank the same keys." if any(len(each) > 1 for each in sets) else ONE_ORDER
            return Advice(
                f"The ranks are at different items of the loop at {loop.place}. {fix}", (), frozenset(targets)
            )
    return None


def for_a_field(situation: Situation) -> Advice | None:
    """Needs the user's own line, or a library's that passes their tensor on, to have made the call on every side."""
    fields, op = situation.fields, situation.finding.calls[0].call.op
    frameworks = {side.framework for side in situation.sides} - {""}
    if any(call.fingerprint.label for _, call in situation.finding.calls) and "label" in fields:
        return Advice(f"The ranks are working on different things. {ONE_ORDER}")
    if "shape" in fields and frameworks == {DTENSOR}:
        return Advice("A DTensor must have one global shape. Under tensor parallelism, give a group's ranks one batch.")
    if (
        "shape" in fields
        and op == "all_gather"
        and frameworks
        and all(name.startswith("Accelerate's gather") for name in frameworks)
    ):
        return Advice("Pad to a common length first, with accelerator.pad_across_processes().")
    is_dtensor = all(side.passes_through("torch.distributed.tensor") for side in situation.sides)
    if not is_dtensor and any(not name.startswith("Accelerate's") for name in frameworks):
        return None
    origin = _origin(situation)
    if "shape" in fields and op in ("all_gather", "gather"):
        return Advice(f"Pad to a common length first, or use {op}_object.")
    if "shape" in fields and "splits" not in fields:
        return origin._replace(text=f"The tensor must have one shape on all ranks. {origin.text}".strip())
    dtypes = {dtype for _, call in situation.finding.calls for dtype in call.fingerprint.dtypes}
    if fields == ["dtype"] and "int64" in dtypes and dtypes & {"float32", "float64"}:
        return Advice("Give the tensor an explicit dtype: torch.tensor(0) is int64, and torch.tensor(0.5) is float32.")
    return next((Advice(_BY_FIELD[field]) for field in fields if field in _BY_FIELD), None)


def _filters(path: Path, loop: int) -> list[ast.If]:
    """Return the conditions that can keep a pass of a loop from the call: around it, or around a `continue` before."""
    blocks = [block for block in path[loop:] if block.function is path[loop].function]
    around = [block.node for block in blocks if isinstance(block.node, ast.If)]
    before = (each for each in path[loop].body if (each.end_lineno or 0) < path[loop].frame.line)
    return around + [each for each in before if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Continue)]


def _origin(situation: Situation) -> Advice:
    """Follow a call's arguments back to a variable that differs, and is sized by the data or set under a condition."""
    if not situation.pair:
        return Advice("")
    one, two = situation.pair
    for block in reversed([each for each in one.path or () if each.kind is Kind.STATEMENT]):
        differing, changes = _differing(one, two, block), list(code.changes(block.function))
        names = sorted(code.names_in(block.node) & differing.keys())
        for name in names:
            for statement in (node for changed, node in changes if changed == name):
                names += sorted((code.names_in(statement) & differing.keys()).difference(names))
                sizers = (call.rpartition(".")[2] for call in code.calls_in(statement))
                if sizer := next((each for each in sizers if each in _SIZED_BY_DATA), None):
                    text = f"It comes from `{name}`, which {sizer}() sizes by the data, at"
                    return Advice(f"{text} {place_of(block.frame, statement)}.", variables=frozenset([name]))
                conditions = conditions_around(block.function, statement)
                if own := next(
                    (c for c in conditions if isinstance(c, ast.If) and block.node not in ast.walk(c)), None
                ):
                    source = code.local_input(own.test, block.function)
                    reads = f", which depends on {source}" if source else ""
                    places = place_of(block.frame, statement), place_of(block.frame, own)
                    text = (
                        f"It comes from `{name}`, which {places[0]} changes under the condition at {places[1]}{reads}."
                    )
                    return Advice(text, variables=frozenset([name, *code.names_in(own.test)]))
    return Advice("")


def _differing(one: Side, two: Side, block: Block) -> dict[str, str]:
    theirs = two.variables(block)
    return {name: value for name, value in one.variables(block).items() if theirs.get(name, value) != value}


def _reads(test: ast.expr, targets: set[str]) -> bool:
    return any(name.partition(".")[0] in targets for name in code.names_in(test))
