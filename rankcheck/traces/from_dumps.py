"""Rebuild from Flight Recorder dumps the states that the ranks would have given in a survey."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from rankcheck._ranks import from_spans, name_ranks, to_spans
from rankcheck.diagnosis import Evidence, derive_divergences
from rankcheck.fingerprint import agree
from rankcheck.model import (
    AGREED,
    DEFAULT_GROUP,
    OPEN,
    CallRecord,
    Frame,
    GroupRecord,
    PeerInfo,
    RankState,
    SiteRecord,
    Wait,
    stable_hash,
)
from rankcheck.traces.dumps import BATCH, Dump, Entry

_CLOCK_SKEW_SECONDS = 60.0
_Turn = tuple[int, int]  # channel and sequence


def evidence_from_dumps(dumps: Mapping[int, Dump]) -> tuple[Evidence, list[str]]:
    """Return the evidence at the first call that differs, or else at the end; and what a reader should know."""
    notes = []
    if earlier := _from_an_earlier_job(dumps):
        notes.append(f"Left out: {name_ranks(earlier)}, whose calls ended before the others began: another job's.")
        dumps = {rank: dump for rank, dump in dumps.items() if rank not in earlier}
    listed = {spans for dump in dumps.values() for spans in dump.members.values()}
    size = 1 + max([*dumps, *(max(from_spans(spans)) for spans in listed)])
    users: dict[str, list[int]] = {}
    for rank, dump in sorted(dumps.items()):
        for name in {entry.group for entry in dump.entries}:
            users.setdefault(name, []).append(rank)
    states, sites, unsure = {}, {}, set()
    for rank, dump in sorted(dumps.items()):
        groups = {}
        for name, description in {entry.group: entry.description for entry in dump.entries}.items():
            guess = range(size) if description == DEFAULT_GROUP else users[name]
            groups[name] = GroupRecord(description, dump.members.get(name) or to_spans(guess))
        states[rank], sites[rank], doubtful = _read_calls(rank, dump, groups)
        unsure |= {(rank, serial) for serial in doubtful}
    if not _rewind_to_a_difference(states):
        _find_waits(states, unsure, {rank for rank, dump in dumps.items() if dump.from_the_start})
    for rank, state in states.items():
        made = Counter(call.site for call in state.history if call.site)
        state.sites = {site: SiteRecord(sites[rank][site], count) for site, count in made.items()}
    derive_divergences(states, lambda call: True)
    peers = {rank: PeerInfo(rank) for rank in range(size)}
    return Evidence(states, peers=peers, offline=True), notes + _limits(dumps)


def _from_an_earlier_job(dumps: Mapping[int, Dump]) -> set[int]:
    """A rank cannot have finished a call of the whole job well before another rank made its very first."""
    began = max((d.entries[0].created for d in dumps.values() if d.entries and d.from_the_start), default=0.0)
    earlier = set()
    for rank, dump in dumps.items():
        over = [e for e in dump.entries if e.description == DEFAULT_GROUP and e.peer is None and e.retired]
        # The first of them was made before it ended, so only a second shows when that was.
        if len(over) > 1 and max(entry.created for entry in dump.entries) < began - _CLOCK_SKEW_SECONDS:
            earlier.add(rank)
    return earlier


def _read_calls(
    rank: int, dump: Dump, groups: dict[str, GroupRecord]
) -> tuple[RankState, dict[int, tuple[Frame, ...]], list[int]]:
    """Return a rank's state, its sites, and the serials of its Gloo collectives, whose marks are unsure."""
    numbers = {name: stable_hash(name, group.spans) for name, group in groups.items()}
    state = RankState(rank, groups={numbers[name]: group for name, group in groups.items()}, detailed=True)
    last_over = {(e.group, e.backend): index for index, e in enumerate(dump.entries) if e.retired or e.completed}
    batched = _batched_transfers(dump)
    history, keys, doubtful = [], {id(()): 0}, []
    sites: dict[int, tuple[Frame, ...]] = {}
    for index, entry in enumerate(dump.entries):
        members, transfer = groups[entry.group].members, entry.op in ("send", "recv")
        channel = stable_hash(numbers[entry.group], entry.backend, transfer)
        repeated = not transfer and state.counts.get(channel) == entry.sequence  # a batch's calls share one number
        if entry.op == BATCH or repeated or (transfer and (entry.peer is None or entry.peer >= len(members))):
            continue
        if id(entry.frames) not in keys:
            keys[id(entry.frames)] = key = stable_hash([(os.path.basename(f.file), f.line) for f in entry.frames])
            sites[key] = entry.frames
        over = index <= last_over.get((entry.group, entry.backend), -1) or index in batched
        state.serial, state.counts[channel] = index + 1, entry.sequence
        history.append(
            CallRecord(
                state.serial,
                numbers[entry.group],
                channel,
                entry.sequence,
                entry.body,
                keys[id(entry.frames)] if any(frame.user for frame in entry.frames) else 0,
                status=AGREED if over else OPEN,
                completed=over,
                peer=members[entry.peer or 0] if transfer else None,
            )
        )
        if not transfer and entry.backend == "gloo":
            doubtful.append(state.serial)
    state.history = tuple(history)
    return state, sites, doubtful


def _batched_transfers(dump: Dump) -> set[int]:
    """Return the places of sends and receives in a batch: the dump does not say which of those has ended."""
    batched: set[int] = set()
    closed_by: Entry | None = None
    sequence = None
    for index, entry in reversed(list(enumerate(dump.entries))):
        if entry.op == BATCH:
            closed_by, sequence = entry, None
        elif closed_by and entry.peer is not None and sequence in (None, entry.sequence):
            batched.add(index)
            sequence = entry.sequence
        else:
            closed_by = None
    return batched


def _rewind_to_a_difference(states: dict[int, RankState]) -> bool:
    """Nothing checked these calls as they ran, so a job may have gone on long after the first that differs."""
    rounds: dict[_Turn, dict[int, CallRecord]] = {}
    for rank, state in states.items():
        for call in state.history:
            if not call.is_transfer:
                rounds.setdefault((call.channel, call.sequence), {})[rank] = call
    differing = [
        calls for calls in rounds.values() if not agree(frozenset(c.body for c in calls.values()), frozenset())
    ]
    if not differing:
        return False
    first = differing[0]
    for calls in differing[1:]:
        if (shared := next((rank for rank in calls if rank in first), None)) is not None:
            first = calls if calls[shared].serial < first[shared].serial else first
    for rank, call in first.items():
        state = states[rank]
        state.calls = (replace(call, status=OPEN, completed=False),)
        state.history = (*(earlier for earlier in state.history if earlier.serial < call.serial), *state.calls)
    return True


def _find_waits(states: dict[int, RankState], unsure: set[tuple[int, int]], whole: set[int]) -> None:
    """Let each rank wait for its oldest unfinished call. Gloo marks a call as over late, and also when it times out."""
    slowest: dict[int, int] = {}

    def made_by_all(state: RankState, call: CallRecord) -> bool:
        if call.channel not in slowest:
            known = [states[rank] for rank in state.groups[call.group].members if rank in states]
            counts = [s.counts.get(call.channel, 0) for s in known if s.rank in whole or call.channel in s.counts]
            slowest[call.channel] = min(counts, default=call.sequence)
        return call.sequence <= slowest[call.channel]

    def is_unfinished(state: RankState, call: CallRecord) -> bool:
        if (state.rank, call.serial) not in unsure:
            return not call.completed
        if not made_by_all(state, call):
            return True
        if call.completed or call is not state.history[-1]:
            return False
        return all(other.counts.get(call.channel, 0) <= call.sequence for other in states.values())

    for state in states.values():
        unfinished = [
            replace(call, status=OPEN, completed=False) for call in state.history if is_unfinished(state, call)
        ]
        state.calls = tuple(unfinished)
        state.waits = tuple(Wait((call.serial,)) for call in unfinished[:1])


def _limits(dumps: Mapping[int, Dump]) -> list[str]:
    entries = [(dump, entry) for dump in dumps.values() for entry in dump.entries]
    limits = {
        "The dumps hold no calls. Set TORCH_FR_BUFFER_SIZE, to 2000 say, before the job starts.": not entries,
        "These dumps hold no stacks, so no lines are shown. Torch puts stacks only in the pickle form.": (
            entries and not any(entry.frames for _, entry in entries)
        ),
        "The dumps do not list the members of subgroups, so those are taken to be the ranks that used them.": any(
            entry.description != DEFAULT_GROUP and entry.group not in dump.members for dump, entry in entries
        ),
        "Sends and receives in a batch are not examined.": any(map(_batched_transfers, dumps.values())),
    }
    damaged = [rank for rank, dump in dumps.items() if dump.unreadable]
    notes = [f"Some entries of {name_ranks(damaged)} could not be read."] if damaged else []
    return notes + [note for note, applies in limits.items() if applies]
