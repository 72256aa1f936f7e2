"""Find lines that are on no stack: they have run and returned."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable, Iterator

from rankcheck.diagnosis.explain.source.blocks import FUNCTIONS, Block, conditions_around, parse, place_of, walk_scope
from rankcheck.diagnosis.explain.source.expressions import calls_in, changes, dotted, names_in, values_of
from rankcheck.model import Frame

_MAX_FILES = 16
_MAX_PLACES = 3


def _nodes(files: Iterable[Frame]) -> Iterator[tuple[Frame, ast.AST]]:
    by_file = {frame.file: frame for frame in reversed(list(files)) if frame.user}
    for frame in list(by_file.values())[::-1][:_MAX_FILES]:
        if tree := parse(frame.file):
            yield from ((frame, node) for node in ast.walk(tree))


def as_frame(file: str) -> Frame:
    return Frame(file, 0, short_file=os.path.basename(file))


def assignments_to(attribute: str, files: Iterable[Frame]) -> list[str]:
    """Return the lines that set an attribute of this name to anything but False."""
    places = [
        place_of(frame, node)
        for frame, node in _nodes(files)
        if isinstance(node, (ast.Assign, ast.AugAssign)) and getattr(node.value, "value", None) is not False
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if dotted(target).endswith(f".{attribute}")
    ]
    return places[:_MAX_PLACES]


def lines_that_log(key: str, files: Iterable[Frame]) -> list[str]:
    places = [
        place_of(frame, node)
        for frame, node in _nodes(files)
        if isinstance(node, ast.Call) and dotted(node.func).endswith((".log", ".log_dict")) and node.args
        if any(_can_spell(part, key) for part in ast.walk(node.args[0]))
    ]
    return places[:_MAX_PLACES]


def _can_spell(node: ast.AST, text: str) -> bool:
    if isinstance(node, ast.JoinedStr) and any(isinstance(part, ast.Constant) for part in node.values):
        parts = (re.escape(str(part.value)) if isinstance(part, ast.Constant) else ".*" for part in node.values)
        return bool(re.fullmatch("".join(parts), text))
    return isinstance(node, ast.Constant) and node.value == text


def filters_of(items: ast.expr, function: ast.AST, files: Iterable[Frame]) -> list[str]:
    """Return the conditions by which a generator that a loop goes through can leave items out."""
    sources = [items, *(value for name in names_in(items) for value in values_of(name, function))]
    called = {call.rpartition(".")[2] for source in sources for call in calls_in(source)}
    places: list[str] = []
    for frame, node in _nodes(files):
        if isinstance(node, FUNCTIONS) and node.name in called:
            turns = [each for each in walk_scope(node) if isinstance(each, (ast.Yield, ast.Continue))]
            if any(isinstance(each, ast.Yield) for each in turns):
                places += (place_of(frame, c) for each in turns for c in conditions_around(node, each)[:1])
    return list(dict.fromkeys(places))[:_MAX_PLACES]


def lines_that_apply(backward: Frame, files: Iterable[Frame]) -> list[str]:
    """Return the lines that apply the autograd function whose `backward` this is."""
    owners = [
        node.name
        for _, node in _nodes([backward])
        if isinstance(node, ast.ClassDef) and any(dotted(base).endswith("Function") for base in node.bases)
        if node.lineno < backward.line <= (node.end_lineno or 0)
    ]
    uses = ((frame, node) for frame, node in _nodes(files) if isinstance(node, ast.Attribute) and node.attr == "apply")
    return [place_of(frame, node) for frame, node in uses if dotted(node).split(".")[-2] in owners][:_MAX_PLACES]


def losses_without_a_graph(backward: Block, files: Iterable[Frame]) -> list[str]:
    """Return the lines that make a loss which backward() accepts, though no parameter went into it."""
    losses = names_in(backward.node) if "backward" in "".join(calls_in(backward.node)) else set()
    called = _called_for(losses, backward.function)
    places = [place_of(backward.frame, node) for node in _fresh_assignments(backward.function, losses)]
    for frame, function in _nodes(files):
        if isinstance(function, FUNCTIONS) and function is not backward.function and _yields_a_loss(function, called):
            returns = [node for node in walk_scope(function) if isinstance(node, ast.Return)]
            returned = set().union(*map(names_in, returns))
            fresh = [*filter(_is_fresh, returns), *_fresh_assignments(function, returned)]
            places += (place_of(frame, node) for node in fresh)
    return places[:_MAX_PLACES]


def _called_for(losses: set[str], function: ast.AST) -> set[str]:
    makers = (node for name, node in changes(function) if name in losses)
    return {call.rpartition(".")[2] for node in makers for call in calls_in(node)}


def _yields_a_loss(function: ast.FunctionDef | ast.AsyncFunctionDef, called: set[str]) -> bool:
    return function.name in {*called, "forward", "training_step"} or "loss" in function.name


def _fresh_assignments(function: ast.AST, names: set[str]) -> list[ast.stmt]:
    return [node for name, node in changes(function) if name in names and _is_fresh(node)]


def _is_fresh(statement: ast.AST) -> bool:
    """Recognise a statement whose whole value is a new tensor with requires_grad."""
    value = getattr(statement, "value", None)
    values = [value.body, value.orelse] if isinstance(value, ast.IfExp) else getattr(value, "values", [value])
    for call in values:
        while isinstance(call, ast.Call):
            name = dotted(call.func).rpartition(".")[2]
            asks = any(k.arg == "requires_grad" and getattr(k.value, "value", 0) is True for k in call.keywords)
            if name == "requires_grad_" or (asks and name not in ("Parameter", "randn", "rand")):
                return True
            call = call.func.value if isinstance(call.func, ast.Attribute) and name in ("to", "cuda") else None
    return False
