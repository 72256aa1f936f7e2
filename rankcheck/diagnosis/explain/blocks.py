"""The loops and conditions around a line of the user's program, if its source is at hand and unchanged."""

from __future__ import annotations

import ast
import linecache
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from rankcheck.model import Frame

_LARGEST_SOURCE = 1 << 19
_PICKS_A_RANK = re.compile(r"(^|_)(rank\d*|process_index|main_process|master|(global|process)_zero|is_main)($|_)", re.I)


class Block(NamedTuple):
    place: str  # of its first line
    is_loop: bool
    tests_the_rank: bool  # and has no `else`, in which the other ranks could do their part


class Parting(NamedTuple):
    """The blocks around one call that are not around another."""

    blocks: tuple[Block, ...]
    in_a_shared_loop: bool
    is_ahead: bool  # the other call's ranks have yet to come to these blocks, so they cannot have skipped them

    @property
    def rank_condition(self) -> Block | None:
        return next((block for block in self.blocks if block.tests_the_rank and not self.is_ahead), None)

    @property
    def loop(self) -> Block | None:
        return next((block for block in self.blocks if block.is_loop), None)


def blocks_around(frames: Sequence[Frame]) -> list[Block] | None:
    """Return the blocks around a call and its callers, innermost first, or None if that cannot be known."""
    blocks = []
    for frame in frames:
        if frame.user:
            if not _is_unchanged(frame) or (nodes := _statements(frame.file)) is None:
                return None
            blocks += _around(frame, nodes)
    return blocks if any(frame.user for frame in frames) else None


def parting(frames: Sequence[Frame], others: Sequence[Frame]) -> Parting | None:
    own, theirs = blocks_around(frames), blocks_around(others)
    if own is None or theirs is None:
        return None
    in_a_shared_loop = any(block.is_loop and block in theirs for block in own)
    is_ahead = not in_a_shared_loop and _is_further_down(frames, others)
    return Parting(tuple(block for block in own if block not in theirs), in_a_shared_loop, is_ahead)


def _is_further_down(frames: Sequence[Frame], others: Sequence[Frame]) -> bool:
    caller: Frame | None = None
    for own, theirs in zip((f for f in reversed(frames) if f.user), (f for f in reversed(others) if f.user)):
        # A function that its caller does not name may be called from a framework's loop.
        is_named = f"{own.function}(" in caller.source if caller else own.function == "<module>"
        if not is_named or (own.file, own.function) != (theirs.file, theirs.function):
            return False
        if own.line != theirs.line:
            return own.line > theirs.line
        caller = own
    return False


def _is_unchanged(frame: Frame) -> bool:
    try:
        readable = frame.file.endswith(".py") and os.path.isfile(frame.file)
        if not (frame.source and readable and os.path.getsize(frame.file) < _LARGEST_SOURCE):
            return False
        return linecache.getline(frame.file, frame.line).strip().startswith(frame.source.removesuffix("..."))
    except (OSError, ValueError):
        return False


@lru_cache(maxsize=16)
def _statements(file: str) -> list[ast.stmt] | None:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError, MemoryError, SystemError):
        return None
    kinds = (ast.If, ast.For, ast.While, ast.FunctionDef, ast.AsyncFunctionDef)
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def _around(frame: Frame, nodes: list[ast.stmt]) -> list[Block]:
    blocks = []
    for node in reversed(nodes):  # ast.walk gives the outer ones first
        if not node.lineno < frame.line <= (node.end_lineno or 0):
            continue
        if not isinstance(node, (ast.If, ast.For, ast.While)):
            break  # what surrounds a function's definition does not surround its calls
        names = (getattr(part, "id", getattr(part, "attr", "")) for part in ast.walk(getattr(node, "test", node)))
        by_rank = isinstance(node, ast.If) and not node.orelse and any(map(_PICKS_A_RANK.search, names))
        blocks.append(Block(f"{frame.short_file or frame.file}:{node.lineno}", not isinstance(node, ast.If), by_rank))
    return blocks
