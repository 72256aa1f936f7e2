"""Follow one optimizer from its first step to its end."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping, Sequence
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from rankcheck._records import pack
from rankcheck.backends.torch.internals import never_compiled
from rankcheck.backends.torch.values import internals
from rankcheck.backends.torch.values.checksums import Reading, is_capturing
from rankcheck.backends.torch.values.finiteness import FinitenessTest
from rankcheck.backends.torch.values.models import DdpModel
from rankcheck.backends.torch.values.seal import Seal
from rankcheck.backends.torch.values.watched import Sums, Watched
from rankcheck.checks.values import Basis, EventKind, Snapshot, Story
from rankcheck.model import Frame

if TYPE_CHECKING:
    from rankcheck.backends.torch.values.monitor import Monitor

_MAX_REPLANS = 128  # an optimizer whose parameters keep changing is given up
_SECONDS_PER_MESSAGE = 2e-4  # to send a snapshot to a peer, and to compare the peer's
_SEALED_PER_SECOND = 20  # parameters sampled after a step, for each second that it took: about 0.1% of that
_MIN_SEALED = 2


class Follower:
    """The optimizer owns this, as one of its hooks, so it ends when the optimizer does and keeps nothing alive.

    That end is the last chance to compare: a model is often freed before the job leaves its process group.
    """

    def __init__(self, monitor: Monitor, optimizer: Any) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.steps = 0
        self.shows_its_steps = False  # a compiled step runs no hooks
        self.writes: int | None = None
        self.watched: list[Watched] = []
        self.infinite_by_design: set[int] | None = None  # the ids of those that began so, such as a learned mask
        self._monitor = monitor
        self._kind = type(optimizer).__name__
        self._groups = optimizer.param_groups
        self._planned_for: tuple[list[int], int] | None = None
        self._replans = 0
        self._models: dict[DdpModel, tuple[int, int]] = {}  # with the forwards and reductions at the last step
        self._models_at_first = monitor.models_so_far()  # what earlier optimizers' steps account for
        self._loads_seen = 0
        self._state_load: tuple[int, tuple[Frame, ...]] | None = None
        self._excused = 0
        self._lr_total = 0.0
        self._has_closure = False
        self._has_an_outer: bool | None = None
        self._frames: tuple[Frame, ...] = ()
        self._seal: Seal | None = None
        self._stepped_at = 0.0
        self.hook = optimizer.register_load_state_dict_post_hook(self)

    def parameters(self) -> list[Any]:
        return [parameter for group in self._groups for parameter in group["params"]]

    def before_step(self, optimizer: Any, has_closure: bool, frame: FrameType | None) -> None:
        seal, self._seal = self._seal, None
        self._groups, self._has_closure = optimizer.param_groups, has_closure
        parameters = self.parameters()
        if self.infinite_by_design is None and self._monitor.screen and self._monitor.admits(self):
            test, found = FinitenessTest(parameters), set[int]()
            self.infinite_by_design = found
            self._monitor.when_read(test.reading, lambda numbers: found.update(test.failed(numbers)))
        self._plan(parameters)
        self._note_loads(parameters)
        now = perf_counter()
        if due := [watched for watched in self.watched if watched.is_due(now)]:
            self._frames = self._monitor.frames_at(frame) if frame else ()
            self._take_snapshots(due, parameters, optimizer.state, seal.writes() if seal else {})

    def after_step(self, seen: bool = True) -> None:
        """`seen` is false if the step is only known to have happened at some time."""
        self.steps += 1
        if not self.watched:
            return
        self._lr_total += sum(lr for group in self._groups if type(lr := group.get("lr")) is float)
        for model in self._models:
            self._note_reduction(model)
        now, then = perf_counter(), self._stepped_at
        self._stepped_at = now
        if seen and (parameters := self.parameters()):
            most = len(parameters) if self.is_starting else max(_MIN_SEALED, int((now - then) * _SEALED_PER_SECOND))
            self._seal = Seal(parameters, most)

    @property
    def is_starting(self) -> bool:
        return any(each.replicas.schedule.is_starting and not each.replicas.finished for each in self.watched)

    def finish(self) -> None:
        """Compare what the last step left, unless something has written to it since."""
        seal, self._seal, parameters = self._seal, None, self.parameters()
        watched, self.watched = [each for each in self.watched if not each.replicas.finished], []
        if watched and seal and not is_capturing() and seal.may_be_intact(parameters):
            with seal.after_the_step():
                self._take_snapshots(watched, parameters, None, {}, seal)
        else:
            self._close(watched)

    @never_compiled
    def __call__(self, optimizer: Any) -> None:
        """Torch calls this after the optimizer's `load_state_dict`."""
        with self._monitor.session.guard():
            self._groups = optimizer.param_groups
            self._state_load = self.steps, self._monitor.frames_here()

    @never_compiled
    def __del__(self) -> None:
        if self.watched and self._monitor.is_active:
            with self._monitor.session.guard(), internals.Unobserved():
                self.finish()

    def __reduce__(self) -> tuple[Any, ...]:
        """An optimizer that pickles its hooks gets one that does nothing, and needs no rankcheck."""
        return operator.attrgetter, ("__class__",)

    def _plan(self, parameters: Sequence[Any]) -> None:
        monitor = self._monitor
        facts = list(map(id, parameters)), monitor.changes
        if facts == self._planned_for or self._replans > _MAX_REPLANS:
            return
        if not (monitor.compares_parameters and monitor.admits(self)):
            return
        self._replans += 1
        self._planned_for, earlier = facts, {each.plan: each for each in self.watched}
        plans = monitor.plans_for(parameters) if self._replans <= _MAX_REPLANS else []
        self.watched = [earlier.get(plan) or Watched(plan, monitor.open_plan(plan, id(self))) for plan in plans]
        self._close([each for each in earlier.values() if each not in self.watched])
        known = self._models_at_first | self._models
        self._models = {plan.model: known.get(plan.model, (0, 0)) for plan in plans if plan.model}

    def _note_loads(self, parameters: Sequence[Any]) -> None:
        monitor = self._monitor
        if self._state_load:
            for watched in self.watched:
                watched.note(EventKind.STATE_LOADED, *self._state_load)
            self._state_load = None
        if self._loads_seen == monitor.loads_so_far:
            return
        for watched in self.watched:
            since = max(self._loads_seen, watched.plan.model.loads_before if watched.plan.model else 0)
            ids = list(map(id, watched.parameters(parameters)))
            for number, loaded, frames in list(monitor.loads):
                if number > since and (written := tuple(place for place, key in enumerate(ids) if key in loaded)):
                    watched.loads += 1
                    watched.note(EventKind.LOADED, self.steps, frames, written)
        self._loads_seen = monitor.loads_so_far

    def _note_reduction(self, model: DdpModel) -> None:
        forwards, reductions = self._models[model]
        self._models[model] = model.at_last_step = now = model.forwards, self._monitor.calls_in_backward[model.group]
        went_through, reduced = now[0] > forwards, now[1] > reductions
        model.stop_searching()
        if model.drift_is_meant(reduced) or (not went_through and self._is_an_inner_loop()):
            self._excused += 1
        elif not (went_through and reduced):
            for watched in self.watched:
                if watched.plan.model is model and not watched.replicas.finished:
                    watched.note(EventKind.UNREDUCED if went_through else EventKind.BYPASSED, self.steps)
            if not went_through:
                model.search_for_bypass()

    def _is_an_inner_loop(self) -> bool:
        """Recognise local steps, as in meta-learning or DiLoCo, by a second optimizer for the same parameters."""
        if self._has_an_outer is None:
            self._has_an_outer = self._monitor.has_another_optimizer(self)
        return self._has_an_outer

    def wraps_or_is(self, other: Follower) -> bool:
        """A wrapper, such as Lookahead, shares the parameter groups of the optimizer inside it."""
        return any(map(operator.is_, self._groups, other._groups))

    def _take_snapshots(
        self,
        due: list[Watched],
        parameters: Sequence[Any],
        state: Mapping[Any, Any] | None,
        writes: Mapping[int, int],
        seal: Seal | None = None,
    ) -> None:
        """With a `seal` these are the final ones, and they are left empty if it turns out to be broken."""
        monitor, began, sums = self._monitor, perf_counter(), Sums(state)
        members = [watched.parameters(parameters) for watched in due]
        fills = [watched.read(own, sums) for watched, own in zip(due, members)]
        stories = [pack(self._story(watched, own, writes)) for watched, own in zip(due, members)]
        samples = [*seal.samples, *seal.sample(parameters)] if seal else []
        reading, count = Reading([*sums.scalars, *samples]), len(sums.scalars)
        now, messages = perf_counter(), sum(len(watched.replicas.peers) for watched in due)
        seconds = now - began + sums.checksummer.device_seconds + messages * _SECONDS_PER_MESSAGE
        blanks, calls = [], last.serial if (last := monitor.session.engine.last_call()) else 0
        for watched, story in zip(due, stories):
            schedule = watched.replicas.schedule
            schedule.checked(now, seconds / len(due), len(self.watched) or 1)
            facts = {"strides": schedule.strides, "excused": self._excused, "loads": watched.loads, "story": story}
            facts["was_alone"], watched.calls_at_snapshot = watched.calls_at_snapshot == calls, calls
            blanks.append(Snapshot((*watched.moment[:2], seal is not None), self.steps, **facts))  # type: ignore[arg-type]

        def arrived(numbers: list[Any]) -> None:
            middle = (count + len(numbers)) // 2
            intact = numbers[count:middle] == numbers[middle:]
            for watched, blank, fill in zip(due, blanks, fills):
                monitor.share(watched.replicas, fill(blank, numbers) if intact else blank)

        monitor.when_read(reading, arrived)

    def _close(self, watched: list[Watched]) -> None:
        """Tell the peers that no more snapshots will come."""
        monitor, steps = self._monitor, self.steps

        def close(_: object) -> None:
            for each in watched:
                monitor.share(each.replicas, Snapshot((*each.moment[:2], True), steps))

        if watched:
            monitor.when_read(Reading([]), close)

    def _story(self, watched: Watched, parameters: Sequence[Any], writes: Mapping[int, int]) -> Story:
        """`writes` has torch's counts from the end of the last step."""
        model = watched.plan.model if watched.plan.basis is Basis.DDP else None
        unknown = tuple(place for place, each in enumerate(parameters) if model and id(each) not in model.hooked)
        writes = model.writes_when_built if model and not self.steps else writes
        counts = enumerate(internals.writes_to_each(parameters) if model else ())
        written = tuple(place for place, now in counts if writes.get(id(parameters[place]), now) != now)
        renormed = tuple(place for place in written if model and id(parameters[place]) in model.renormed)
        if not self.steps:
            watched.written_at_first = written
        places = unknown, written, watched.written_at_first, renormed
        return Story(self._settings(), self._lr_total, watched.events(), self._frames, self._has_closure, *places)

    def _settings(self) -> dict[str, str]:
        settings = {"optimizer": self._kind}
        for number, group in enumerate(self._groups[:16]):
            for name, value in group.items():
                if (text := _setting_as_text(value)) is not None:
                    settings[f"{name} of group {number}" if len(self._groups) > 1 else str(name)] = text
        return settings


def _setting_as_text(value: Any) -> str | None:
    if type(value) is torch.Tensor and value.is_cpu and value.numel() == 1:
        value = value.item()
    if type(value) is tuple and all(isinstance(item, (int, float)) for item in value):
        return str(value)
    return str(value) if isinstance(value, (int, float)) else None
