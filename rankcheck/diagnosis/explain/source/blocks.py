"""The functions, loops and conditions that a call lies in, through all of its callers."""

from __future__ import annotations

import ast
import linecache
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache

from rankcheck.model import Frame

_LARGEST_SOURCE = 1 << 19
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*FUNCTIONS, ast.ClassDef, ast.Lambda)


class Kind(Enum):
    FUNCTION = auto()  # or a module
    LOOP = auto()
    BRANCH = auto()  # of an `if` or a `match`
    TRY = auto()  # or `with suppress(...)`
    OTHER = auto()  # a `with`, a handler, a loop's `else`
    STATEMENT = auto()  # the one that makes the call, or calls the next function


@dataclass(frozen=True)
class Block:
    """One step on the way from the top of the program to a call."""

    kind: Kind
    identity: tuple[str, int, int, str]  # file, line, column, and which part of the statement
    node: ast.AST = field(compare=False)
    body: Sequence[ast.stmt] = field(compare=False)  # the part that leads on to the call
    function: ast.AST = field(compare=False)
    frame: Frame = field(compare=False)

    @property
    def place(self) -> str:
        return place_of(self.frame, self.node)


Path = tuple[Block, ...]  # outermost first


def place_of(frame: Frame, node: ast.AST) -> str:
    return f"{frame.short_file or frame.file}:{getattr(node, 'lineno', 1)}"


def path_to(frames: Sequence[Frame]) -> Path | None:
    """Return the blocks around a call and its callers, or None if that cannot be known."""
    blocks: list[Block] = []
    for frame in reversed([frame for frame in frames if frame.user]):
        if not _is_unchanged(frame) or (tree := parse(frame.file)) is None:
            return None
        blocks += _around(frame, tree)
    return tuple(blocks) or None


def common(one: Path, two: Path) -> int:
    """Count the blocks that two paths share."""
    return next((index for index, (a, b) in enumerate(zip(one, two)) if a != b), min(len(one), len(two)))


def loops_in(path: Path, below: int) -> list[int]:
    return [index for index, block in enumerate(path[:below]) if block.kind is Kind.LOOP]


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, in the order of the source, and without the functions and classes defined inside."""
    stack = [node]
    while stack:
        yield (current := stack.pop())
        stack += reversed([child for child in ast.iter_child_nodes(current) if not isinstance(child, _SCOPES)])


def conditions_around(root: ast.AST, node: ast.AST) -> list[ast.If | ast.IfExp | ast.ExceptHandler]:
    """Return the conditions and handlers inside `root` that hold `node`, innermost first."""
    kinds = (ast.If, ast.IfExp, ast.ExceptHandler)
    return [outer for outer in walk_scope(root) if isinstance(outer, kinds) and node in ast.walk(outer)][::-1]


@lru_cache(maxsize=32)
def parse(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(file))) if _is_readable(file) else None
    except (SyntaxError, ValueError, RecursionError, MemoryError, SystemError):
        return None


def _is_readable(file: str) -> bool:
    try:
        return file.endswith(".py") and os.path.isfile(file) and os.path.getsize(file) < _LARGEST_SOURCE
    except (OSError, ValueError):
        return False


def _is_unchanged(frame: Frame) -> bool:
    if not (frame.source and _is_readable(frame.file)):
        return False
    # What follows a mask cannot be compared.
    start = frame.source.removesuffix("...").partition("<masked>")[0].rstrip("= ")
    return linecache.getline(frame.file, frame.line).strip().startswith(start)


def _around(frame: Frame, tree: ast.Module) -> list[Block]:
    function: ast.AST = tree

    def block(kind: Kind, node: ast.AST, part: str, body: Sequence[ast.stmt]) -> Block:
        identity = frame.file, getattr(node, "lineno", 0), getattr(node, "col_offset", 0), part
        return Block(kind, identity, node, body, function, frame)

    blocks = [block(Kind.FUNCTION, tree, "", tree.body)]
    while statement := _holding(blocks[-1].body, frame.line):
        part, body = next(((n, body) for n, body in _parts(statement) if _holding(body, frame.line)), ("", ()))
        if not part:
            if frame.function in ("<lambda>", "<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"):
                blocks = [block(Kind.FUNCTION, statement, frame.function, ())]
            return [*blocks, block(Kind.STATEMENT, statement, "", ())]
        if isinstance(statement, _SCOPES):  # what surrounds a definition does not surround its calls
            function, blocks = statement, []
        blocks.append(block(_kind(statement, part), statement, part, body))
    return blocks


def _holding(body: Sequence[ast.stmt], line: int) -> ast.stmt | None:
    return next((each for each in body if each.lineno <= line <= (each.end_lineno or 0)), None)


def _parts(statement: ast.stmt) -> Iterator[tuple[str, Sequence[ast.stmt]]]:
    yield from ((name, getattr(statement, name, ())) for name in ("body", "orelse", "finalbody"))
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield f"clause at {clause.body[0].lineno}", clause.body


def _kind(statement: ast.stmt, part: str) -> Kind:
    if isinstance(statement, _SCOPES):
        return Kind.FUNCTION
    if isinstance(statement, (ast.If, ast.Match)):
        return Kind.BRANCH
    if isinstance(statement, (ast.For, ast.While)) and part == "body":
        return Kind.LOOP
    if isinstance(statement, ast.With) and any("suppress" in ast.unparse(item) for item in statement.items):
        return Kind.TRY
    return Kind.TRY if isinstance(statement, ast.Try) and part in ("body", "orelse") else Kind.OTHER
