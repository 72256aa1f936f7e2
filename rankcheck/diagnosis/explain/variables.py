"""Pick the variables that differ between the ranks and may say why."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Sequence

from rankcheck._console import counted
from rankcheck._ranks import fold
from rankcheck.diagnosis.evidence import Evidence
from rankcheck.diagnosis.explain.sides import Side
from rankcheck.diagnosis.explain.source import expressions as code
from rankcheck.diagnosis.explain.source.blocks import Block, Kind
from rankcheck.fingerprint import Difference, Value
from rankcheck.model import Posted

_MAX_SHOWN = 5
_MAX_KEYS_SHOWN = 4
_TRAINER = "<trainer>"
_KEYS = "dict with keys "
_NAMES_A_RANK = re.compile(rf"{code.PICKS_A_RANK.pattern}|(^|[_.])pid($|_)", re.IGNORECASE)
_NAMES_A_CLOCK = re.compile(r"(^|[_.])(t\d?|dt|tic|toc|now|time|timestamp|elapsed|duration|ms|secs?|seconds|eta)($|_)")
_NAMES_A_PLACE = re.compile(r"(^|[_.])(seed|offset|device|gpu|port|shard)($|_)")
_MEASURED = re.compile(r"-?\d+\.\d{4,}(e[-+]?\d+)?|-?\d(\.\d+)?e-\d+")
_Values = dict[int, str]


def keys_of(value: str) -> list[str]:
    return value.removeprefix(_KEYS).split(", ") if value.startswith(_KEYS) else []


def trainer_state(evidence: Evidence, ranks: Iterable[int]) -> dict[str, _Values]:
    state: dict[str, _Values] = {}
    for rank in sorted(evidence.states.keys() & ranks):
        for scope in evidence.states[rank].scopes:
            for name, value in scope.values.items() if scope.framework else ():
                state.setdefault(name, {}).setdefault(rank, value)
    return state


def differing_variables(
    evidence: Evidence,
    calls: Sequence[Posted],
    sides: Sequence[Side],
    suspects: Collection[int],
    decisive: Collection[str],
) -> tuple[Difference, ...]:
    """`decisive` are the variables that the advice rests on."""
    found: dict[tuple[str, str], _Values] = {}
    for rank in sorted({posted.rank for posted in calls} & evidence.states.keys()):
        for scope in evidence.states[rank].scopes:
            owner = _TRAINER if scope.framework else scope.function
            for name, value in scope.values.items():
                found.setdefault((owner, name), {}).setdefault(rank, value)
    blocks = [block for side in sides[:2] for block in side.path or ()]
    steering = {name for block in blocks for name in _steers(block)}
    mentioned = set(re.findall(r"\w+", " ".join(frame.source for side in sides[:2] for frame in side.frames)))
    peers = {rank: str(call.peer) for rank, call in calls if call.is_transfer}  # the report has these already

    def interest(key: tuple[str, str]) -> tuple[bool, ...] | None:
        (function, name), values = key, found[key]
        theirs = {value for rank, value in values.items() if rank in suspects}
        others = {value for rank, value in values.items() if rank not in suspects}
        if len(theirs | others) < 2 or (suspects and not (theirs and others)):
            return None
        if name == "_" or values == peers or _NAMES_A_RANK.search(name):
            return None
        definition = next((block.function for block in blocks if block.frame.function == function), None)
        if name not in decisive and _differs_in_any_job(key, values, definition):
            return None
        steers = name in decisive or name in steering or function == _TRAINER
        # With a suspect, what also differs among the others, or follows from the rank, says nothing about it.
        is_noise = bool(suspects) and (len(others) > 1 or _follows_the_rank(name, values, definition))
        if is_noise and not steers and name not in mentioned:
            return None
        stands_alone = bool(theirs) and len(others) == 1 and others.isdisjoint(theirs)
        return name in decisive, steers, stands_alone, name in mentioned

    interests = {key: level for key in found if (level := interest(key))}
    shown: dict[str, Difference] = {}
    for key in sorted(interests, key=interests.__getitem__, reverse=True):
        values = _without_shared_keys(found[key])
        sorts = tuple(Value(tuple(ranks), value) for value, ranks in fold(values, values.__getitem__).items())
        shown.setdefault(key[1], Difference(key[1], sorts))
    return tuple(shown.values())[:_MAX_SHOWN]


def _steers(block: Block) -> set[str]:
    """Return the variables that a loop or a condition reads or sets."""
    if block.kind is Kind.LOOP:
        return code.names_in(code.header(block)) | {code.counter(block), code.tally(block)}
    return code.names_in(block.node.test) if block.kind is Kind.BRANCH and isinstance(block.node, ast.If) else set()


def _differs_in_any_job(key: tuple[str, str], values: _Values, definition: ast.AST | None) -> bool:
    function, name = key
    if function == _TRAINER:  # its lists of keys differ whenever the ranks are in different phases
        return any(map(keys_of, values.values()))
    if _NAMES_A_PLACE.search(name) and _follows_the_rank(name, values, definition):
        return True
    return _is_a_clock(name, values, definition) or all(map(_MEASURED.fullmatch, values.values()))


def _is_a_clock(name: str, values: _Values, function: ast.AST | None) -> bool:
    if not all("." in value and value[-1].isdigit() for value in values.values()):
        return False
    read = code.local_input(ast.Name(name), function) if function else ""
    return read == "the clock" or bool(_NAMES_A_CLOCK.search(name))


def _follows_the_rank(name: str, values: _Values, function: ast.AST | None) -> bool:
    """Recognise a value that holds the rank's number, or is computed from it."""
    if len({re.sub(rf"(?<![0-9]){rank}(?![0-9])", "#", value) for rank, value in values.items()}) == 1:
        return True
    sums = [
        value
        for value in (code.values_of(name, function) if function else ())
        if not any(isinstance(part, (ast.Compare, ast.IfExp, ast.Subscript)) for part in ast.walk(value))
    ]
    is_plain = all(value.lstrip("-").isdigit() or value.startswith("'") for value in values.values())
    return is_plain and any(map(_NAMES_A_RANK.search, (read for value in sums for read in code.names_in(value))))


def _without_shared_keys(values: _Values) -> _Values:
    """Shorten dictionaries to the keys that tell them apart."""
    keys = {rank: keys_of(value) for rank, value in values.items()}
    if not any(keys.values()):
        return values
    shared = set.intersection(*map(set, keys.values()))
    if all(len(own) == len(shared) for own in keys.values()):  # only their order differs
        same = next((i for i, column in enumerate(zip(*keys.values())) if len(set(column)) > 1), 0)
        return {
            rank: f"keys {'..., ' * bool(same)}{_few(own[same:])}" if own else values[rank]
            for rank, own in keys.items()
        }

    def word(rank: int) -> str:
        own = [key for key in keys[rank] if key not in shared]
        if not keys[rank]:
            return "no keys" if values[rank] == "dict of 0" else values[rank]
        return counted(len(keys[rank]), "key") + f" with {_few(own)}" * bool(own) if shared else _few(own)

    return {rank: word(rank) for rank in values}


def _few(keys: Sequence[str]) -> str:
    return "{" + ", ".join(keys[:_MAX_KEYS_SHOWN]) + ", ..." * (len(keys) > _MAX_KEYS_SHOWN) + "}"
