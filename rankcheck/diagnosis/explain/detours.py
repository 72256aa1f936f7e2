"""Find in the source the ways by which a rank can have got around a call, and weigh them by the evidence."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto

from rankcheck.diagnosis.explain.parting import Parting, calls_backward, compare, possible_partings
from rankcheck.diagnosis.explain.sides import Side
from rankcheck.diagnosis.explain.source import expressions as code
from rankcheck.diagnosis.explain.source.blocks import (
    Block,
    Kind,
    common,
    conditions_around,
    loops_in,
    place_of,
    walk_scope,
)
from rankcheck.diagnosis.explain.source.guards import calls_either_way, guards_in
from rankcheck.diagnosis.explain.source.searches import losses_without_a_graph
from rankcheck.diagnosis.explain.variables import keys_of
from rankcheck.model import TRANSFERS

_MAX_DETOURS = 3
_EXITS = ("exit", "quit", "sys.exit", "os._exit")
_TAKES = ("pop", "popleft", "popitem", "get", "get_nowait")
_CACHES = re.compile(r"(^|\.)(lru_cache|cache|cached_property)\b")
_SYNC_SWITCHES = ("no_sync", "no_backward_sync", "require_backward_grad_sync", "set_requires_gradient_sync")


class Way(Enum):
    CONDITION = auto()  # around the call
    CONTINUE = auto()
    RETURN = auto()
    BREAK = auto()  # or whatever else ends a loop from inside
    EXCEPT = auto()
    RETRY = auto()  # no way around the call: the maker has come to it again, after an exception
    LOOP_END = auto()
    LOOP_START = auto()
    CACHE = auto()  # a decorator that remembers results
    NO_SYNC = auto()
    CUT_OFF = auto()  # backward() ran, on a loss that no parameter went into


class Weight(IntEnum):
    ALIKE = 0  # it depends only on what the ranks have in common
    POSSIBLE = 1
    LIKELY = 2  # it depends on something that differs
    SHOWN = 3  # the ranks' variables or counts show that it was taken


@dataclass(frozen=True)
class Detour:
    way: Way
    place: str
    weight: Weight
    block: Block  # in whose function it is
    test: ast.expr | None = None  # what decides on it
    words: str = ""  # its keyword, and for a jump also its place and what it is under
    on_the_rank: bool = False  # its test names the rank, and the passer does not make this call


def find_detours(one: Side, two: Side) -> tuple[Parting, list[Detour]] | None:
    """Return who went past whose call, and the likeliest ways, of which there may be none."""
    partings, ordered = possible_partings(one, two)
    found = [(parting, detours_of(parting)) for parting in partings]
    weights = [max((detour.weight for detour in detours), default=-1) for _, detours in found]
    if len(found) < 2:
        return found[0] if found else None
    if ordered:
        return found[weights[1] > weights[0] and (weights[1] == Weight.SHOWN or weights[0] < 0 < weights[1] - 1)]
    return found[weights[1] > weights[0]] if weights[0] != weights[1] and max(weights) > Weight.ALIKE else None


def detours_of(parting: Parting) -> list[Detour]:
    if parting.maker.op in TRANSFERS:  # these are rightly under conditions that pick their ranks
        return []
    found = sorted(_Search(parting).everything(), key=lambda detour: (detour.way is Way.LOOP_END, -detour.weight))
    if parting.passer.op in TRANSFERS and not parting.is_seen_past:  # it may be stuck on its way to the call
        found = [] if parting.fork else [detour for detour in found if detour.weight == Weight.SHOWN]
    best = max((detour.weight for detour in found), default=Weight.ALIKE)
    if best == Weight.ALIKE:  # as a last resort, since the variables may have parted unseen
        return [] if parting.maker.in_backward else [d for d in found if d.way is not Way.LOOP_END][:1]
    if best > Weight.POSSIBLE:  # any loop over data may be shorter, so that says little
        found = [d for d in found if d.way is not Way.LOOP_END or d.weight > Weight.POSSIBLE]
    return [d for d in found if d.weight >= (best if best == Weight.SHOWN else Weight.POSSIBLE)][:_MAX_DETOURS]


class _Search:
    def __init__(self, parting: Parting) -> None:
        self._parting, self._path = parting, parting.path
        self._maker, self._passer = parting.maker, parting.passer
        # The passer can only have avoided blocks that it is not in, or has entered anew.
        self._floor = parting.shared if parting.lap is None else parting.lap + 1
        # If the call directly follows one that both made, both had got that far in this pass.
        previous = parting.previous
        follows = previous and previous.path and compare(self._maker, previous) == 1
        self._behind = previous.path if previous and previous.path and follows else ()
        self._entered = common(self._path, self._behind)

    def everything(self) -> Iterator[Detour]:
        for index, block in reversed(list(enumerate(self._path))):
            if index >= self._floor:
                if block.kind is Kind.TRY:
                    yield from self._handlers(index)
                elif index >= self._entered:
                    ways = self._inside(index) if block.kind is Kind.STATEMENT else self._around(block)
                    yield from (way for way in ways if way.way is not Way.CONDITION or self._can_have_skipped(index))
            if block.body and index + 1 < len(self._path):
                yield from self._jumps(index)
        if self._parting.lead and self._maker.site != self._passer.site:
            yield from self._start(self._path[self._parting.lead[0]])
        if self._maker.in_backward and not self._is_in_the_same_backward():
            yield from self._in_backward(self._path[-1])

    def _can_have_skipped(self, index: int) -> bool:
        """Rule out a condition in a pass that the passer never began, and one with the call in both branches."""
        loops = (self._path[each] for each in loops_in(self._path, index) if each >= self._floor)
        if any((self._passes_ahead(loop) or 0) < 0 and code.owns_its_counter(loop) for loop in loops):
            return False
        is_direct = all(block.kind not in (Kind.FUNCTION, Kind.LOOP) for block in self._path[index:])
        return not (is_direct and calls_either_way(self._path[index], self._library_calls()))

    def _library_calls(self) -> set[str]:
        """Return the names by which the user's innermost line can have made the call."""
        return {self._maker.op, *(frame.function for frame in self._maker.record.frames if not frame.user)}

    def _is_in_the_same_backward(self) -> bool:
        return self._passer.in_backward and self._parting.lap is None and calls_backward(self._passer)

    def _is_on_a_subgroup(self) -> bool:
        call, groups = self._maker.call, self._maker.state.groups
        largest = max((len(group.members) for group in groups.values()), default=0)
        return bool(call and call.group in groups and len(groups[call.group].members) < largest)

    def _around(self, block: Block) -> Iterator[Detour]:
        node = block.node
        if block.kind is Kind.LOOP:
            yield from self._loop(block)
        elif isinstance(node, ast.If) and block.kind is Kind.BRANCH:
            yield self._weighed(Way.CONDITION, node, block, node.test)
        elif isinstance(node, ast.Match) and block.kind is Kind.BRANCH:
            yield self._weighed(Way.CONDITION, node, block, node.subject)
        elif block.kind is Kind.FUNCTION:
            picks = (d for d in getattr(node, "decorator_list", ()) if code.tests_the_rank(d, block.function))
            yield from (self._weighed(Way.CONDITION, decorator, block, decorator) for decorator in picks)
            for cache in (d for d in getattr(node, "decorator_list", ()) if _CACHES.search(ast.unparse(d))):
                yield Detour(Way.CACHE, place_of(block.frame, cache), Weight.POSSIBLE, block)

    def _inside(self, index: int) -> Iterator[Detour]:
        block, inner = self._path[index], self._path[index + 1 : index + 2]
        callees = {inner[0].frame.function} if inner else self._library_calls()
        for guard in () if self._maker.in_backward else guards_in(block.node, callees):
            yield self._weighed(Way.LOOP_END if guard.is_loop else Way.CONDITION, guard.test, block, guard.test)

    def _is_a_retry(self, index: int) -> bool:
        """Recognise a loop that ends when its `try` succeeds, and that the passer has left and the maker has not."""
        loop, node = self._path[index - 1], self._path[index].node
        if loop.kind is not Kind.LOOP or index - 1 < self._floor or not isinstance(node, ast.Try):
            return False
        leaves = (ast.Break, ast.Return)
        if not isinstance((node.orelse or node.body)[-1], leaves):
            return False
        if (ahead := self._passes_ahead(loop)) is not None:
            return ahead < 0
        if (attempt := self._maker.variables(loop).get(code.counter(loop), "")).isdigit():
            return int(attempt) > getattr(code.first_value(loop), "value", 0)
        gives_up = any(isinstance(each, leaves) for handler in node.handlers for each in walk_scope(handler))
        return getattr(code.header(loop), "value", None) is True and not gives_up

    def _handlers(self, index: int) -> Iterator[Detour]:
        block = self._path[index]
        way, weight = (Way.RETRY, Weight.SHOWN) if self._is_a_retry(index) else (Way.EXCEPT, Weight.POSSIBLE)
        if isinstance(block.node, ast.With):
            yield Detour(Way.EXCEPT, block.place, Weight.POSSIBLE, block, words="suppress()")
        for handler in getattr(block.node, "handlers", ()):
            last = handler.body[-1]
            ends_the_rank = isinstance(last, ast.Raise) or _is_exit(last)
            some_jump = any(isinstance(node, (ast.Continue, ast.Break, ast.Return)) for node in walk_scope(handler))
            if (some_jump or not ends_the_rank) and "KeyboardInterrupt" not in ast.dump(handler.type or ast.Pass()):
                yield Detour(way, place_of(block.frame, handler), weight, block, words="`except`")

    def _loop(self, loop: Block) -> Iterator[Detour]:
        yield from self._start(loop)
        ahead = self._passes_ahead(loop)
        if ahead is None or ahead < 0:
            detour = self._weighed(Way.LOOP_END, loop.node, loop, code.header(loop))
            if isinstance(loop.node, ast.For) and code.keeps_lengths(loop.node.iter):
                sides = (side.variables(loop) for side in (self._maker, self._passer))
                own, theirs = (
                    [_length(each.get(name, "")) for name in code.names_in(loop.node.iter)] for each in sides
                )
                if own and all(own) and all(theirs):
                    detour = replace(detour, weight=Weight.ALIKE if own == theirs else Weight.SHOWN)
            elif isinstance(loop.node, ast.While) and self._is_used_up(loop):
                detour = replace(detour, weight=max(detour.weight, Weight.POSSIBLE))
            yield detour

    def _is_used_up(self, loop: Block) -> bool:
        """Recognise `while queue:`. What is left of it may look the same on all ranks."""
        calls = (call.rpartition(".") for call in code.calls_in(loop.node))
        return any(owner in code.names_in(code.header(loop)) and method in _TAKES for owner, _, method in calls)

    def _start(self, loop: Block) -> Iterator[Detour]:
        detour = Detour(Way.LOOP_START, loop.place, Weight.SHOWN, loop, code.first_value(loop))
        if self._differing(detour):
            yield detour
        elif code.may_start_anywhere(loop) and (self._parting.passes_ahead(loop, tallies=True) or 0) > 1:
            yield replace(detour, weight=Weight.LIKELY, test=code.header(loop))  # one lost call explains only one pass

    def _passes_ahead(self, loop: Block) -> int | None:
        """Compare the counters of a loop that the passer has left. In a later pass of an outer loop they are new."""
        return self._parting.passes_ahead(loop) if self._parting.lap is None else None

    def _jumps(self, index: int) -> Iterator[Detour]:
        """Yield the jumps among a block's own statements that lead past the call."""
        block, inner = self._path[index], self._path[index + 1].node
        function = max(i for i in range(index + 1) if self._path[i].kind is Kind.FUNCTION)
        loop = next((i for i in reversed(loops_in(self._path, index + 1)) if i > function), None)
        for statement in block.body:
            is_before = statement.lineno < getattr(inner, "lineno", 0)
            if statement is inner or self._is_behind_both(index, statement, is_before):
                continue
            for jump in _jumps_in(statement):
                way = self._way_of(jump, function, loop, is_before)
                conditions = conditions_around(statement, jump)
                if way and conditions and not (_is_exit(jump) and self._has_left_elsewhere(block, statement)):
                    yield self._jump(way, jump, block, conditions)

    def _has_left_elsewhere(self, block: Block, statement: ast.stmt) -> bool:
        """A rank that left from another line of the same function did not take the exit in this statement."""
        ending, own = self._passer.state.ending, block.frame
        frames = ending.frames if ending else ()
        lines = [frame.line for frame in frames if (frame.file, frame.function) == (own.file, own.function)]
        return bool(lines) and not any(statement.lineno <= line <= (statement.end_lineno or 0) for line in lines)

    def _is_behind_both(self, index: int, statement: ast.stmt, is_before: bool) -> bool:
        if not self._behind:
            return False
        if not is_before or index + 1 < self._entered:
            return True
        return index < self._entered and (statement.end_lineno or 0) < self._behind[index].frame.line

    def _way_of(self, jump: ast.stmt, function: int, loop: int | None, is_before: bool) -> Way | None:
        ahead = None if loop is None else self._passes_ahead(self._path[loop])
        if isinstance(jump, ast.Continue):
            is_open = loop is not None and (loop >= self._floor or loop == self._parting.lap)
            return Way.CONTINUE if is_open and is_before and (ahead is None or ahead >= 0) else None
        if isinstance(jump, ast.Break):
            is_open = loop is not None and loop >= self._floor
            return Way.BREAK if is_open and (ahead is None or ahead < is_before) else None
        if not (function >= self._floor if isinstance(jump, ast.Return) else self._passer.state.ending):
            return None
        return Way.BREAK if loop is not None else Way.RETURN if is_before else None

    def _jump(
        self, way: Way, jump: ast.stmt, block: Block, conditions: list[ast.If | ast.IfExp | ast.ExceptHandler]
    ) -> Detour:
        keyword = "exit" if _is_exit(jump) else f"`{type(jump).__name__.lower()}`"
        words = f"the {keyword} at {place_of(block.frame, jump)}"
        if handler := next((each for each in conditions if isinstance(each, ast.ExceptHandler)), None):
            where = place_of(block.frame, handler)
            return Detour(
                way, place_of(block.frame, jump), Weight.POSSIBLE, block, None, f"{words}, in the `except` at {where}"
            )
        tests = (each for each in conditions if not isinstance(each, ast.ExceptHandler))
        best = max((self._weighed(way, each, block, each.test) for each in tests), key=lambda detour: detour.weight)
        condition = "a condition on the rank" if best.on_the_rank else "the condition"
        under = "" if best.place == place_of(block.frame, jump) else f", under {condition} at {best.place}"
        return replace(best, words=words + under)

    def _in_backward(self, block: Block) -> Iterator[Detour]:
        is_leaf = any(value.startswith("leaf tensor") for value in self._differing_in(block.node, block).values())
        for place in losses_without_a_graph(block, self._maker.files):
            yield Detour(Way.CUT_OFF, place, Weight.SHOWN if is_leaf else Weight.LIKELY, block)
        for node in walk_scope(block.function) if calls_backward(self._maker) else ():
            if isinstance(node, ast.Attribute) and node.attr in _SYNC_SWITCHES:
                statements = (each for each in walk_scope(block.function) if isinstance(each, (ast.Assign, ast.Expr)))
                own = next((each.value for each in statements if node in ast.walk(each)), None)
                tests = [
                    c.test for c in conditions_around(block.function, node) if not isinstance(c, ast.ExceptHandler)
                ]
                if test := own if isinstance(node.ctx, ast.Store) else next(iter(tests), own):
                    yield self._weighed(Way.NO_SYNC, node, block, test)

    def _weighed(self, way: Way, node: ast.AST, block: Block, test: ast.expr) -> Detour:
        detour = Detour(way, place_of(block.frame, node), Weight.POSSIBLE, block, test)
        differing = self._differing(detour)
        if way is not Way.LOOP_END and code.tests_the_rank(test, block.function):
            if way is Way.CONDITION and self._is_on_a_subgroup():  # it may only pick the members
                return detour
            guards = way in (Way.CONDITION, Way.RETURN) or (way is Way.CONTINUE and not code.trains_from(test, block))
            only_some = guards and self._parting.is_new_to_passer
            if only_some and not calls_backward(self._maker):
                return replace(detour, weight=Weight.SHOWN, on_the_rank=True)
            return replace(detour, weight=Weight.LIKELY)
        if {"True", "False", "None"} & {*differing.values()}:
            return replace(detour, weight=Weight.SHOWN)
        if (
            differing
            or code.local_input(test, block.function)
            or any(map(code.PICKS_A_RANK.search, code.names_in(test)))
        ):
            return replace(detour, weight=Weight.LIKELY)
        return replace(detour, weight=Weight.ALIKE) if self._is_alike(block, test) else detour

    def _differing(self, detour: Detour) -> dict[str, str]:
        return self._differing_in(detour.test, detour.block) if detour.test else {}

    def _differing_in(self, node: ast.AST, block: Block) -> dict[str, str]:
        """Return the passer's values of the variables that differ. Counters are expected to."""
        own, theirs = self._maker.variables(block), self._passer.variables(block)
        names = (code.names_in(node) & own.keys() & theirs.keys()) - self._counters(block)
        return {name: theirs[name] for name in names if own[name] != theirs[name]}

    def _counters(self, block: Block) -> set[str]:
        loops = (each for each in self._path if each.kind is Kind.LOOP and each.function is block.function)
        return {name for loop in loops for name in (code.counter(loop), code.tally(loop))}

    def _is_alike(self, block: Block, test: ast.expr) -> bool:
        own, theirs = self._maker.variables(block), self._passer.variables(block)
        loops = (node for node in walk_scope(block.function) if isinstance(node, (ast.For, ast.While)))
        varying = {name for loop in loops for name, _ in code.changes(loop)}

        def is_alike(name: str) -> bool:
            if name in self._counters(block) or code.SETTINGS.match(name) or name in ("dist", "torch.distributed"):
                return True
            is_whole = not own.get(name, "").startswith(("tensor", "array", "list", "tuple", "dict", "set"))
            return (
                name in own and own[name] == theirs.get(name) and is_whole and name not in varying and "." not in name
            )

        return code.calls_only_builtins(test) and all(map(is_alike, code.names_in(test)))


def _length(value: str) -> str:
    """Return how many items a variable holds, from the words for it, or "" if they do not say."""
    if value.startswith(("[", "(")):
        return str(len(re.findall(r"\d+", value)))
    if keys := keys_of(value):
        return str(len(keys))
    size = re.match(r"(?:(?:list|tuple|set|dict|DataLoader) of |(?:tensor|array) \[)(\d+)", value)
    return size[1] if size else ""


def _is_exit(statement: ast.AST) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and code.dotted(call.func) in _EXITS


def _jumps_in(statement: ast.stmt) -> list[ast.stmt]:
    """Return the jumps that lead out of a statement."""
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return []
    nodes = list(walk_scope(statement))
    in_own_loops = {inner for node in nodes if isinstance(node, (ast.For, ast.While)) for inner in walk_scope(node)}
    loop_jumps = [node for node in nodes if isinstance(node, (ast.Continue, ast.Break)) and node not in in_own_loops]
    leaving = [
        node for node in nodes if isinstance(node, ast.stmt) and (isinstance(node, ast.Return) or _is_exit(node))
    ]
    return [*loop_jumps, *leaving]
