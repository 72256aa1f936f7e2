"""What in one statement decides on a call: `a and f()`, `f() if a else b`, comprehensions, an `if`'s branches."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rankcheck.diagnosis.explain.source.blocks import Block
from rankcheck.diagnosis.explain.source.expressions import calls_in, dotted

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Guard(NamedTuple):
    test: ast.expr  # or what a comprehension goes through
    is_loop: bool = False


def guards_in(statement: ast.AST, callees: Collection[str]) -> list[Guard]:
    """Return what decides whether a statement calls any function of these names."""
    parts = [part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt)]
    nodes = [node for part in parts for node in ast.walk(part)]
    calls = {node for node in nodes if isinstance(node, ast.Call) and dotted(node.func).rpartition(".")[2] in callees}
    if calls:
        return [guard for node in nodes for guard, under in _guarded(node) if calls <= _all_of(under)]
    # A module or an alias is called by another name. Then only a choice with calls on one side is clear.
    choice = getattr(statement, "value", None)
    is_clear = isinstance(choice, ast.IfExp) and bool(calls_in(choice.body)) != bool(calls_in(choice.orelse))
    return [Guard(choice.test)] if isinstance(choice, ast.IfExp) and is_clear else []


def calls_either_way(branch: Block, callees: Collection[str]) -> bool:
    """Say whether the other branch of an `if` is sure to call these functions as often as this one can."""
    if not isinstance(node := branch.node, ast.If):
        return False
    other = node.orelse if branch.body is node.body else node.body
    sure = [each for each in other if isinstance(each, (ast.Expr, ast.Assign)) and not guards_in(each, callees)]
    own, theirs = (
        Counter(name for each in body for call in calls_in(each) if (name := call.rpartition(".")[2]) in callees)
        for body in (branch.body, sure)
    )
    return bool(own) and own <= theirs


def _guarded(node: ast.AST) -> Iterator[tuple[Guard, list[ast.expr]]]:
    if isinstance(node, ast.IfExp):
        yield from ((Guard(node.test), [branch]) for branch in (node.body, node.orelse))
    elif isinstance(node, ast.BoolOp):
        yield from ((Guard(value), node.values[index + 1 :]) for index, value in enumerate(node.values))
    elif isinstance(node, _COMPREHENSIONS):
        items = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        for clause in node.generators:
            yield from ((Guard(test), items) for test in clause.ifs)
            yield Guard(clause.iter, is_loop=True), items


def _all_of(expressions: list[ast.expr]) -> set[ast.AST]:
    return {node for each in expressions for node in ast.walk(each)}
