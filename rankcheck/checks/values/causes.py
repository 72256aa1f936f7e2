"""Why replicas parted. The first rule that the evidence bears out gives the cause."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rankcheck._ranks import fold, name_ranks
from rankcheck._records import unpack
from rankcheck.checks.values.replicas import Drift
from rankcheck.checks.values.snapshots import Basis, Event, EventKind, Snapshot, Story, from_column
from rankcheck.fingerprint import Difference, Value
from rankcheck.model import Frame
from rankcheck.report import PROGRAM, UNKNOWN, Activity


@dataclass(frozen=True)
class Explanation:
    text: str
    advice: str
    activities: tuple[Activity, ...] = ()
    differences: tuple[Difference, ...] = ()
    suspects: tuple[int, ...] = ()  # where the cause itself points at ranks
    blame: str = PROGRAM  # unless a faulty device could leave the same evidence


class Evidence:
    def __init__(self, drift: Drift) -> None:
        self.drift = drift
        self.stories = {rank: unpack(Story, snapshot.story) for rank, snapshot in drift.now.items()}
        self.earlier_stories = {rank: unpack(Story, snapshot.story) for rank, snapshot in drift.before.items()}
        self.has_closure = any(story.has_closure for story in self.stories.values())

    def events(self, kind: str) -> dict[int, Event]:
        """Return each rank's latest event of a kind since the replicas last were equal."""
        found = {}
        for rank, story in self.stories.items():
            for event in story.events:
                concerns = kind != EventKind.LOADED or not set(event.parameters).isdisjoint(self.drift.parameters)
                if event.kind == kind and concerns and event.last > self.steps_when_equal(rank):
                    found[rank] = event
        return found

    def steps_when_equal(self, rank: int) -> int:
        before = self.drift.before
        return before[rank].steps if rank in before else min((s.steps for s in before.values()), default=-1)

    def column(self, snapshot: Snapshot, name: str) -> tuple[int, ...]:
        """Return a snapshot's numbers for the parameters that differ."""
        return tuple(from_column(getattr(snapshot, name))[list(self.drift.parameters)].tolist())

    def differ(self, snapshots: Mapping[int, Snapshot], name: str) -> bool:
        return len({self.column(snapshot, name) for snapshot in snapshots.values()}) > 1

    def gradients_differed(self) -> bool:
        """Say whether they did in the first step after the replicas were equal."""
        return self.differ(self.drift.now if self.has_closure else self.drift.before, "gradients")


def explain(evidence: Evidence) -> Explanation | None:
    return next(filter(None, (rule(evidence) for rule in _RULES)), None)


def activities(action: str, frames: Mapping[int, tuple[Frame, ...]]) -> tuple[Activity, ...]:
    """Say where ranks did something. Those that did it on the same line share an entry."""
    users = {rank: tuple(frame for frame in stack if frame.user) for rank, stack in frames.items()}
    return tuple(Activity(tuple(ranks), action, frames=key) for key, ranks in fold(users, users.__getitem__).items())


def difference(field: str, values: Mapping[int, str]) -> Difference:
    return Difference(field, tuple(Value(tuple(r), value) for value, r in fold(values, values.__getitem__).items()))


def _where(action: str, events: Mapping[int, Event]) -> tuple[Activity, ...]:
    return activities(action, {rank: event.frames for rank, event in events.items() if event.frames})


def _loaded_on_some_ranks(evidence: Evidence) -> Explanation | None:
    loads = evidence.events(EventKind.LOADED)
    if not 0 < len(loads) < len(evidence.stories):
        return None
    return Explanation(
        f"load_state_dict wrote the parameters outside the optimizer, on {name_ranks(loads)} only",
        "Load the checkpoint on every rank, or broadcast the parameters afterwards."
        + " DDP copies rank 0's parameters only when it is built." * (evidence.drift.basis in _UNDER_DDP),
        _where("load_state_dict", loads),
        suspects=tuple(loads),
    )


def _loaded_differently(evidence: Evidence) -> Explanation | None:
    if not (loads := evidence.events(EventKind.LOADED)):
        return None
    return Explanation(
        "load_state_dict wrote the parameters outside the optimizer, and the ranks may have loaded different values",
        "Load the same checkpoint on every rank, and only after it has been written in full.",
        _where("load_state_dict", loads),
    )


def _never_equal(evidence: Evidence) -> Explanation | None:
    if evidence.drift.before or evidence.drift.first_compared:
        return None
    advice = "Give every rank the same initial values: broadcast them from one rank, or use one seed."
    if evidence.drift.basis is Basis.DDP:
        advice = "DDP copies rank 0's parameters only when it is built. Set them before that, and leave init_sync on."
        if written := _written(evidence, "written_at_first", "after DDP was built", _ON_EARLY_WRITES):
            return _loaded_differently(evidence) or written
    return _loaded_differently(evidence) or Explanation("the replicas never were equal", advice)


def _without_reduction(evidence: Evidence, kind: str) -> dict[int, Event]:
    """A program that always does without DDP's reduction, and has equal gradients, reduces them itself."""
    events = evidence.events(kind)
    is_new = any(event.first > evidence.steps_when_equal(rank) + 1 for rank, event in events.items())
    return events if is_new or evidence.gradients_differed() or evidence.differ(evidence.drift.now, "gradients") else {}


def _bypassed(evidence: Evidence) -> Explanation | None:
    if not (events := _without_reduction(evidence, EventKind.BYPASSED)):
        return None
    perhaps = ", perhaps here" * any(event.is_guess for event in events.values())
    return Explanation(
        f"DDP reduced no gradient in step {min(e.first for e in events.values())}, because forward went round it",
        "Call the DDP wrapper in training, as in model(x), and not model.module or the module that it wraps.",
        _where(f"forward, not through DDP{perhaps}", events),
    )


def _hooks_are_gone(evidence: Evidence) -> Explanation | None:
    if not (events := _without_reduction(evidence, EventKind.UNREDUCED)):
        return None
    return Explanation(
        f"DDP reduced no gradient in step {min(e.first for e in events.values())}, although forward went through it: "
        "its gradient hooks did not run",
        "Casting or moving a model, or replacing its parameters, drops DDP's hooks: do that before wrapping it. "
        "torch.autograd.grad does not run them either.",
    )


def _unknown_to_ddp(evidence: Evidence) -> Explanation | None:
    if not all(set(evidence.drift.parameters) <= set(story.unknown_to_ddp) for story in evidence.stories.values()):
        return None
    return Explanation(
        "DDP does not reduce these gradients, because the parameters were frozen or absent when it was built",
        "Wrap the model in DDP again after unfreezing, adding or replacing parameters.",
    )


def _steps_differ(evidence: Evidence) -> Explanation | None:
    now, before = evidence.drift.now, evidence.drift.before
    if len({now[rank].steps - before[rank].steps for rank in before}) < 2:
        return None
    return Explanation(
        "the ranks took different numbers of optimizer steps",
        "Skip a step on every rank or on none: all_reduce the condition first.",
        differences=(difference("steps", {rank: str(snapshot.steps) for rank, snapshot in now.items()}),),
    )


def _settings_differ(evidence: Evidence) -> Explanation | None:
    advice = "Give the optimizer the same settings on every rank. Step a scheduler on every rank, with the same metric."
    for stories in (evidence.earlier_stories, evidence.stories):
        settings = {rank: story.settings for rank, story in stories.items()}
        shared = [name for name in next(iter(settings.values()), {}) if all(name in s for s in settings.values())]
        found = [difference(name, {rank: own[name] for rank, own in settings.items()}) for name in shared]
        if found := [each for each in found if len(each.values) > 1][:3]:
            names = ", ".join(each.field for each in found)
            return Explanation(f"the ranks' optimizer settings differ: {names}", advice, differences=tuple(found))
    totals = [evidence.stories[rank].lr_total - story.lr_total for rank, story in evidence.earlier_stories.items()]
    if totals and not math.isclose(min(totals), max(totals)):
        return Explanation("the ranks' lr differed in some of these steps", advice)
    return None


def _state_differs(evidence: Evidence) -> Explanation | None:
    loads = evidence.events(EventKind.STATE_LOADED)
    drift = evidence.drift
    if not (evidence.differ(drift.before, "states") or (loads and evidence.differ(drift.now, "states"))):
        return None
    loads = loads or {r: e for r, s in evidence.stories.items() for e in s.events if e.kind == EventKind.STATE_LOADED}
    if not loads and evidence.gradients_differed():  # the state follows from them
        return None
    return Explanation(
        "the ranks' optimizer state differs",
        "Load or reset the optimizer's state on every rank alike.",
        _where("the optimizer's load_state_dict", loads),
        suspects=tuple(loads) if len(loads) < len(evidence.stories) else (),
        blame=PROGRAM if loads else UNKNOWN,
    )


def _gradients_differed(evidence: Evidence) -> Explanation | None:
    if not evidence.gradients_differed():
        return None
    return Explanation(
        "the gradients already differed when the optimizer got them", _ON_GRADIENTS[evidence.drift.basis], blame=UNKNOWN
    )


def _written_in_place(evidence: Evidence) -> Explanation | None:
    drift = evidence.drift
    if not drift.before or evidence.differ(drift.before, "writes") or not evidence.differ(drift.now, "writes"):
        return None
    counts = {rank: sum(evidence.column(snapshot, "writes")) for rank, snapshot in drift.now.items()}
    if not (writers := tuple(rank for rank, count in counts.items() if count > min(counts.values()))):
        return None
    text = f"{name_ranks(writers)} wrote the parameters in place, outside the optimizer"
    return Explanation(text, _ON_WRITES, suspects=writers)


def _written(evidence: Evidence, column: str, when: str, advice: str) -> Explanation | None:
    differing, stories = set(evidence.drift.parameters), evidence.stories
    if not (writers := tuple(rank for rank, story in stories.items() if differing <= set(getattr(story, column)))):
        return None
    if len(writers) < len(stories):
        return Explanation(f"{name_ranks(writers)} wrote the parameters in place, {when}", advice, suspects=writers)
    return Explanation(f"every rank wrote the parameters in place {when}, with values of its own", advice)


def _written_between_steps(evidence: Evidence) -> Explanation | None:
    return _written(evidence, "written", "between two steps", _ON_WRITES) if _is_one_step(evidence.drift) else None


def _renormed(evidence: Evidence) -> Explanation | None:
    if not all(set(evidence.drift.parameters) <= set(story.renormed) for story in evidence.stories.values()):
        return None
    return Explanation(
        "an embedding with max_norm rescales, in forward, only the rows that its own rank looks up",
        "Leave max_norm out, and rescale the whole table after each step, as with weight.renorm_() under no_grad().",
    )


def _gradients_differ_now(evidence: Evidence) -> Explanation | None:
    if _is_one_step(evidence.drift) or not evidence.differ(evidence.drift.now, "gradients"):
        return None
    return Explanation(
        "the gradients that the optimizer gets differ too", _ON_GRADIENTS[evidence.drift.basis], blame=UNKNOWN
    )


def _nothing_else_differed(evidence: Evidence) -> Explanation | None:
    if not _is_one_step(evidence.drift):
        return None
    return Explanation(
        "the parameters were written outside the optimizer, as through .data, or its update is not deterministic, "
        "since no difference was seen in its gradients, state or settings",
        _ON_WRITES,
        blame=UNKNOWN,
    )


def _is_one_step(drift: Drift) -> bool:
    return len(drift.before) > 1 and all(drift.now[rank].steps == s.steps + 1 for rank, s in drift.before.items())


_UNDER_DDP = (Basis.DDP, Basis.FROZEN)
_ON_WRITES = "Change parameters in the same way on every rank, or broadcast them afterwards."
_ON_EARLY_WRITES = "DDP copies rank 0's parameters only when it is built. Initialise them before that."
_AFTER_REDUCTION = "clip, scale or add to them in the same way on every rank."
_SECOND_BACKWARD = "A further backward() is reduced only if it has a forward of its own through the wrapper."
_AFTER_DDP = f"After DDP has reduced the gradients, {_AFTER_REDUCTION} {_SECOND_BACKWARD}"
_ON_GRADIENTS = dict.fromkeys(_UNDER_DDP, _AFTER_DDP) | {
    Basis.OBSERVED: f"Reduce the gradients in every step, wait for that to end, and {_AFTER_REDUCTION}",
    Basis.REPLICATE: "A Replicate parameter needs the same gradient on every rank. If ranks use it on different data "
    "through to_local(), pass grad_placements=[Partial()]. Inputs that are marked Replicate must really be equal.",
}
_RULES: tuple[Callable[[Evidence], Explanation | None], ...] = (
    _loaded_on_some_ranks,
    _renormed,
    _never_equal,
    _unknown_to_ddp,
    _bypassed,
    _hooks_are_gone,
    _steps_differ,
    _settings_differ,
    _state_differs,
    _gradients_differed,
    _loaded_differently,
    _written_in_place,
    _written_between_steps,
    _gradients_differ_now,
    _nothing_else_differed,
)
