"""What an expression reads: which variables, and whether the rank, a clock or a random number."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from rankcheck.diagnosis.explain.source.blocks import Block, walk_scope

PICKS_A_RANK = re.compile(
    r"(^|[_.])(rank\d*|process_index|main_process|master|(global|process)_zero|is_main)($|[_.])", re.IGNORECASE
)
_CLOCKS = re.compile(r"(^|\.)(time|time_ns|perf_counter|perf_counter_ns|monotonic|now|utcnow)$")
_DICE = re.compile(r"(^|\.)(random|rand|randn|randint|randrange|uniform|choice|bernoulli)$")
_FILES = re.compile(r"(^|\.)(exists|isfile|isdir|is_file|is_dir|listdir|glob)$")
_SAME_EVERYWHERE = re.compile(
    r"(^|\.)(len|range|enumerate|zip|min|max|int|t?range|tqdm|get_world_size|is_initialized)$"
)
_VIEWS = re.compile(r"\.(items|keys|values)$|^(sorted|list)$")
SETTINGS = re.compile(r"(self\.)?(args|cfg|config|conf|opts?|hparams|FLAGS)\.|[A-Z_0-9]+$|world_size$")


def dotted(node: ast.AST) -> str:
    """Spell `a.b.c`. If it starts at a call or an index, the text starts with a dot."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def calls_in(node: ast.AST) -> list[str]:
    return [dotted(part.func) for part in ast.walk(node) if isinstance(part, ast.Call)]


def names_in(node: ast.AST) -> set[str]:
    """Return the variables and attributes that are read, but not the functions that are called."""
    if isinstance(node, ast.Call):
        owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        return set().union(*map(names_in, [*owner, *node.args, *node.keywords]))
    if (name := dotted(node)) and not name.startswith("."):
        return {name}
    return set().union(*map(names_in, ast.iter_child_nodes(node)))


@lru_cache(maxsize=64)
def changes(function: ast.AST) -> tuple[tuple[str, ast.stmt], ...]:
    """Return each variable that a statement assigns, or changes in place, with that statement."""
    return tuple(_changes(function))


def _changes(function: ast.AST) -> Iterator[tuple[str, ast.stmt]]:
    for node in walk_scope(function):
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.For, ast.Delete)):
            for target in getattr(node, "targets", None) or [getattr(node, "target", node)]:
                for part in getattr(target, "elts", [target]):
                    yield dotted(part.value if isinstance(part, ast.Subscript) else part), node
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            owner, _, method = dotted(node.value.func).rpartition(".")
            if method in ("append", "extend", "pop", "remove", "add", "update", "insert"):
                yield owner, node


def values_of(name: str, function: ast.AST) -> list[ast.expr]:
    values = []
    for node in (node for changed, node in changes(function) if changed == name and isinstance(node, ast.Assign)):
        pairs = zip(getattr(node.targets[0], "elts", ()), getattr(node.value, "elts", ()))
        values.append(next((value for target, value in pairs if dotted(target) == name), node.value))
    return values


def tests_the_rank(test: ast.AST, function: ast.AST) -> bool:
    """Recognise `rank == 0`, `is_main_process()` and the like, also by way of one variable."""
    flags = (value for name in names_in(test) for value in values_of(name, function))
    tests = [test, *(value for value in flags if isinstance(value, (ast.Compare, ast.BoolOp)))]
    return any(_names_the_rank(each) for each in tests)


def _names_the_rank(test: ast.AST) -> bool:
    if isinstance(test, ast.BoolOp):
        return any(map(_names_the_rank, test.values))
    if isinstance(test, ast.UnaryOp):
        return _names_the_rank(test.operand)
    if isinstance(test, ast.Compare):
        return any(map(_names_the_rank, (test.left, *test.comparators)))
    if isinstance(test, ast.BinOp):
        return _names_the_rank(test.left)
    return bool(PICKS_A_RANK.search(dotted(test.func if isinstance(test, ast.Call) else test)))


def local_input(node: ast.AST, function: ast.AST) -> str:
    """Name what an expression reads, directly or through two assignments, that each rank has for itself."""
    nodes = [node]
    for _ in range(2):
        names = set().union(*map(names_in, nodes))
        # What goes through any other function, such as a model, is no longer the clock or a draw.
        values = (value for name in names for value in values_of(name, function))
        nodes += [value for value in values if len(calls_in(value)) < 2 and value not in nodes]
    calls = [call for each in nodes for call in calls_in(each)]
    if any(map(_CLOCKS.search, calls)):
        return "the clock"
    # A loop over random values has a fixed length.
    is_looped_over = any(isinstance(each, ast.For) and each.iter is node for each in walk_scope(function))
    draws = [call for call in calls_in(node) if not (is_looped_over and call.endswith(("randn", "rand")))]
    if any(map(_DICE.search, draws)):
        return "a random number"
    return "the file system" if any(map(_FILES.search, calls)) else ""


def calls_only_builtins(node: ast.AST) -> bool:
    return all(map(_SAME_EVERYWHERE.search, calls_in(node)))


def keeps_lengths(node: ast.AST) -> bool:
    """Say whether the number of items in an expression follows from the lengths of its variables."""
    return all(_SAME_EVERYWHERE.search(call) or _VIEWS.search(call) for call in calls_in(node))


def trains_from(test: ast.expr, block: Block) -> bool:
    """Say whether a block calls backward() under a condition or after it."""
    later = (each for each in block.body if (each.end_lineno or 0) >= getattr(test, "lineno", 0))
    return any(call.endswith("backward") for each in later for call in calls_in(each))


def header(loop: Block) -> ast.expr:
    """Return what a loop goes through, or its condition."""
    assert isinstance(loop.node, (ast.For, ast.While))
    return loop.node.iter if isinstance(loop.node, ast.For) else loop.node.test


def _counting_call(loop: Block) -> ast.Call | None:
    node = header(loop)
    while isinstance(node, ast.Call) and dotted(node.func).endswith("tqdm") and node.args:
        node = node.args[0]
    if not isinstance(loop.node, ast.For) or not isinstance(node, ast.Call):
        return None
    name = dotted(node.func).rpartition(".")[2]
    return node if name in ("range", "trange", "enumerate", "count") and len(node.args) < 3 else None


def counter(loop: Block) -> str:
    """Name the variable that a `for` counts up by one, if there is one."""
    if not isinstance(loop.node, ast.For) or not _counting_call(loop):
        return ""
    return dotted(getattr(loop.node.target, "elts", [loop.node.target])[0])


def owns_its_counter(loop: Block) -> bool:
    """Say whether nothing else in the function sets a loop's counter."""
    return all(node is loop.node for name, node in changes(loop.function) if name == counter(loop))


def first_value(loop: Block) -> ast.expr | None:
    call = _counting_call(loop)
    return call.args[0] if call and dotted(call.func).endswith("range") and len(call.args) == 2 else None


def may_start_anywhere(loop: Block) -> bool:
    """Recognise a `while` over a count that does not simply begin at one fixed number."""
    if not isinstance(loop.node, ast.While) or (name := tally(loop)) not in names_in(loop.node.test):
        return False
    values = values_of(name, loop.function)
    return len(values) != 1 or not isinstance(values[0], ast.Constant)


def tally(loop: Block) -> str:
    """Name a variable to which every pass of a loop adds one."""
    adds = (each for each in loop.body if isinstance(each, ast.AugAssign) and isinstance(each.op, ast.Add))
    return next((dotted(each.target) for each in adds if getattr(each.value, "value", None) == 1), "")
