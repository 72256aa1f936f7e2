"""One world's value checks in a torch program."""

from __future__ import annotations

import math
import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from rankcheck.backends.torch import hook
from rankcheck.backends.torch.values import internals
from rankcheck.backends.torch.values.checksums import Checksummer, Reading, is_capturing
from rankcheck.backends.torch.values.finiteness import FinitenessTest
from rankcheck.backends.torch.values.models import DdpModel, collectives_on, tensors_in
from rankcheck.backends.torch.values.names import Names
from rankcheck.backends.torch.values.optimizers import Follower
from rankcheck.backends.torch.values.plans import Plan, make_plans
from rankcheck.backends.torch.values.reductions import Screen
from rankcheck.capture import for_reading
from rankcheck.checks.values import SAME_DATA_STEPS, Allowance, ReplicaSet, ValueChecks
from rankcheck.model import CREATE, MONITORED_BARRIER, Call, Frame, Group, stable_hash
from rankcheck.wrapper import Session

_NO_DATA = (CREATE, "barrier", MONITORED_BARRIER)
_MAX_FOLLOWED = 16  # optimizers at a time. Each costs its steps some microseconds.
_MAX_ADMITTED = 64  # after so many, an optimizer is followed only from this step on, since first steps cost most
_TEST_SHARE, _TEST_SECONDS = 0.001, 1.0  # for tests of the parameters after an overflow
_DEVICE_SECONDS = 2.0  # how long a leaving rank waits for its device's last checksums


@dataclass
class _Inputs:
    """The checksums of one model's inputs, from the first forward of each of its first steps."""

    owner: int
    step: int = -1
    taken: int = 0
    checksums: list[int] = field(default_factory=list)


class Monitor(ValueChecks):
    """It is made when the first optimizer or DDP model is seen, so that other jobs' calls pay nothing."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.compares_parameters = "parameter" not in session.settings.ignore
        self.screen = None if "nonfinite" in session.settings.ignore else Screen()
        self.calls_in_backward = Counter[Group | None]()
        self.changes = 0  # to the models and groups, after which the sets are planned again
        self.loads: deque[tuple[int, set[int], tuple[Frame, ...]]] = deque(maxlen=8)  # number, parameters' ids, where
        self.loads_so_far = 0
        self._models: weakref.WeakKeyDictionary[Any, DdpModel] = weakref.WeakKeyDictionary()
        self._inputs: weakref.WeakKeyDictionary[Any, _Inputs] = weakref.WeakKeyDictionary()
        self._followers: weakref.WeakValueDictionary[int, Follower] = weakref.WeakValueDictionary()
        self._admitted: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._admissions = 0
        self._names = Names()
        self._readings: deque[tuple[Reading, Callable[[list[Any]], None]]] = deque()
        self._steps = 0
        self._steps_at_forward = 0
        self._tests = Allowance(_TEST_SHARE, _TEST_SECONDS, time.perf_counter())
        self._has_left = False

    @property
    def is_active(self) -> bool:
        return not self._has_left and self.session.is_running

    # Calls.

    def began(self, call: Call, arguments: tuple[Any, ...]) -> None:
        group = call.group
        if call.request.op in _NO_DATA or len(group.members) == 1:
            return
        known = self.groups.get(group.spans)
        if known is None or known.ending:
            self.groups[group.spans] = group
            self.changes += 1
        if (backward := internals.backward_pass()) is not None:
            self.calls_in_backward[group] += 1
        if self.screen:
            self.screen.look_at(call, arguments, backward)

    # Models.

    def model_of(self, ddp: Any, is_new: bool = False) -> DdpModel:
        if is_new or ddp not in self._models:
            self._models[ddp] = DdpModel(ddp, self._checked_group(ddp.process_group), self.loads_so_far)
            self._note_change()
            weakref.finalize(ddp, self._note_change).atexit = False
        return self._models[ddp]

    def models_so_far(self) -> dict[DdpModel, tuple[int, int]]:
        return {model: model.at_last_step for model in list(self._models.values())}

    def training_forward(self, module: Any, process_group: Callable[[], Any], inputs: Any, frame: FrameType) -> None:
        """Note that a data-parallel model starts a forward pass that expects a backward one."""
        self._look_for_compiled_steps()
        seen = self._inputs.get(module)
        if seen and (seen.taken == SAME_DATA_STEPS or seen.step == self._steps):
            return
        group, tensors = self._checked_group(process_group()), tensors_in(inputs)
        seen = self._inputs[module] = seen or _Inputs(collectives_on(group) if group else 0)
        if group is None or tensors is None or len(group.members) == 1:
            seen.taken = SAME_DATA_STEPS
            return
        seen.step, seen.taken, frames = self._steps, seen.taken + 1, self.frames_at(frame)

        def arrived(numbers: list[Any]) -> None:
            seen.checksums.append(stable_hash(numbers))
            if len(seen.checksums) == SAME_DATA_STEPS:
                self.share_inputs(group, seen.owner, seen.checksums, frames)

        self.when_read(Reading(list(map(Checksummer().of, tensors))), arrived)

    def note_load(self, module: Any, keys: Mapping[str, Any], frame: FrameType) -> None:
        named = list(module.named_parameters(remove_duplicate=False))
        # A hook may have renamed the keys. Then all parameters are taken to have been written.
        written = {id(p) for name, p in named if name in keys} or {id(parameter) for _, parameter in named}
        self.loads_so_far += 1
        self.loads.append((self.loads_so_far, written, self.frames_at(frame)))

    # Optimizers.

    def follower_of(self, optimizer: Any) -> Follower | None:
        if not internals.takes_hooks(optimizer):
            return None
        follower = self._followers.get(id(optimizer))
        if follower is None or follower.optimizer() is not optimizer:
            follower = self._followers[id(optimizer)] = Follower(self, optimizer)
        return follower

    def admits(self, follower: Follower) -> bool:
        """Say whether an optimizer's parameters may be read."""
        is_early = self._admissions >= _MAX_ADMITTED > follower.steps
        if follower not in self._admitted and len(self._admitted) < _MAX_FOLLOWED and not is_early:
            self._admissions += 1
            self._admitted.add(follower)
        return follower in self._admitted

    def has_another_optimizer(self, follower: Follower) -> bool:
        """Say whether one that is not a wrapper of this one has all of its parameters too."""
        own = set(map(id, follower.parameters()))
        others = (each for each in list(self._followers.values()) if not each.wraps_or_is(follower))
        return any(each.optimizer() is not None and own.issubset(map(id, each.parameters())) for each in others)

    def plans_for(self, parameters: Sequence[Any]) -> list[Plan]:
        models, groups = list(self._models.values())[::-1], [g for g in list(self.groups.values()) if not g.ending]
        return make_plans(parameters, models, groups, self._names, self._checked_group)

    def open_plan(self, plan: Plan, optimizer: int) -> ReplicaSet:
        with self.lock:
            return self.open_set(plan.group, plan.basis, plan.names, plan.model and plan.model.owner, optimizer)

    def after_step(self, follower: Follower, seen: bool = True) -> None:
        self._steps += 1
        follower.after_step(seen)
        if self.screen and not self.inquiry.names:
            self._read_reductions(self.screen, follower)
        self.collect()
        if self.contributions.is_suspicious and not self.inquiry.names:
            self._test_parameters()
        if follower.is_starting:  # so that a finding does not have to wait for the background thread's next look
            with self.session.locked():
                self.session.listen(0)

    # Results.

    def when_read(self, reading: Reading, then: Callable[[list[Any]], None]) -> None:
        """Have `then` called, in turn and under the lock. This takes no lock, so a finalizer may call it."""
        self._readings.append((reading, then))

    def collect(self, ask_device: bool = True) -> None:
        if not self._readings:
            return
        with self.lock:
            while self._readings:
                reading, then = self._readings[0]
                if ask_device:
                    reading.poll()
                if reading.numbers is None:
                    return
                self._readings.popleft()
                then(reading.numbers)

    def tick(self, now: float) -> None:
        self.collect(ask_device=False)
        super().tick(now)

    def leaving(self) -> None:
        with internals.Unobserved():
            for follower in list(self._followers.values()):
                follower.finish()
            self._has_left = True
            self._wait_for_device()
            if self.contributions.is_suspicious and not self.inquiry.names and not is_capturing():
                self._tests.seconds = math.inf
                self._test_parameters()
                self._wait_for_device()
        super().leaving()

    def left(self) -> None:
        for model in list(self._models.values()):
            model.stop_searching()
        for follower in list(self._followers.values()):
            follower.hook.remove()
        super().left()

    def frames_at(self, frame: FrameType | None) -> tuple[Frame, ...]:
        return tuple(each for each in for_reading(self.session.sites.at(frame).frames) if each.user)[:3]

    def frames_here(self) -> tuple[Frame, ...]:
        return self.frames_at(sys._getframe())

    def _read_reductions(self, screen: Screen, follower: Follower) -> None:
        sums, complete = screen.take()
        reductions, steps, step = [reduction for reduction, _ in sums], self._steps, follower.steps

        def arrived(numbers: list[Any]) -> None:
            self.contributions.read(steps, step, list(zip(reductions, map(math.isfinite, numbers))), complete)

        self.when_read(Reading([scalar for _, scalar in sums]), arrived)

    def _test_parameters(self) -> None:
        began = time.perf_counter()
        self._tests.accrue(began)
        if self._tests.seconds <= 0:
            return
        followers = [follower for follower in list(self._admitted) if follower.steps]
        test = FinitenessTest([parameter for follower in followers for parameter in follower.parameters()])
        by_design = [follower.infinite_by_design or () for follower in followers]
        # The value may be meant for an optimizer whose turn has not come.
        steps, cleared = self._steps, self._steps - max(0, len(followers) - 1)

        def arrived(numbers: list[Any]) -> None:
            if spoilt := test.failed(numbers).difference(*by_design):
                self.parameters_are_not_finite(steps, self._name_all(spoilt))
            else:
                self.contributions.did_no_harm(cleared)

        self.when_read(test.reading, arrived)
        self._tests.seconds -= time.perf_counter() - began + test.device_seconds
        self.collect()

    def _name_all(self, ids: set[int]) -> list[str]:
        parameters = [p for follower in list(self._admitted) for p in follower.parameters() if id(p) in ids]
        names = {id(p): name for model in list(self._models.values()) for name, p in model.parameters()[0].items()}
        names = self._names.of([parameter for parameter in parameters if id(parameter) not in names]) | names
        return [names.get(id(p), f"one of shape {list(p.shape)}") for p in parameters] or ["some that are gone by now"]

    def _wait_for_device(self) -> None:
        deadline = time.monotonic() + _DEVICE_SECONDS
        self.collect(ask_device=not is_capturing())
        while self._readings and time.monotonic() < deadline:
            time.sleep(0.002)
            self.collect(ask_device=not is_capturing())

    def _look_for_compiled_steps(self) -> None:
        """A compiled step runs no hooks. It shows as a write to the parameters between two forward passes."""
        none_was_seen = self._steps == self._steps_at_forward
        for follower in [each for each in list(self._followers.values()) if not each.shows_its_steps]:
            writes, follower.writes = follower.writes, internals.writes_to(follower.parameters())
            has_stepped = none_was_seen and writes not in (None, follower.writes) and internals.has_compiled_anything()
            if has_stepped and (optimizer := follower.optimizer()):
                self.after_step(follower, seen=False)
                follower.before_step(optimizer, False, None)
        self._steps_at_forward = self._steps

    def _checked_group(self, process_group: Any) -> Group | None:
        checked = hook.checked.get(id(process_group))
        return checked.group if checked and checked.session is self.session else None

    def _note_change(self) -> None:
        self.changes += 1
