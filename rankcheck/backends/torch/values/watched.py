"""Take the snapshots of one set of parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rankcheck.backends.torch.values import internals
from rankcheck.backends.torch.values.checksums import Checksummer, is_of_zeros, readable, rough_checksum
from rankcheck.backends.torch.values.models import collectives_on
from rankcheck.backends.torch.values.plans import Plan
from rankcheck.checks.values import (
    UNREAD,
    Basis,
    Event,
    EventKind,
    Moment,
    ReplicaSet,
    Snapshot,
    exempt_modules,
    is_exempt,
    to_column,
)
from rankcheck.model import Frame

_SAMPLE = 1 << 12  # elements of a gradient or of the optimizer's state, which are only evidence for a cause
_MAX_STATES = 2  # tensors of the optimizer's for each parameter
_MAX_EVENTS = 8
_SALT = 0x2545F4914F6CDD1D  # so that a tensor of zeros does not pass for one that was not read


class Sums:
    """The checksums of one step. A parameter that is in several sets is read once."""

    def __init__(self, state: Mapping[Any, Any] | None) -> None:
        """Without the optimizer's `state`, only the parameters themselves are read."""
        self.scalars: list[Any] = []
        self.checksummer = Checksummer()
        self._state = state
        self._starts: dict[int, int] = {}
        self._exempt = {id(parameter) for module in exempt_modules() for parameter in module.parameters()}

    def add(self, parameter: Any) -> int:
        """Return where a parameter's numbers start: its value, its gradient, and its state."""
        if id(parameter) not in self._starts:
            self._starts[id(parameter)] = len(self.scalars)
            scalars = self._read(parameter)
            self.scalars += scalars + [None] * (2 + _MAX_STATES - len(scalars))
        return self._starts[id(parameter)]

    def _read(self, parameter: Any) -> list[Any]:
        tensor = None if parameter is None or id(parameter) in self._exempt else readable(parameter)
        if tensor is None or is_exempt(parameter):
            return []
        if self._state is None:
            return [self.checksummer.of(tensor)]
        # The gradient of a single number is too often equal by chance.
        gradient = _readable_beside(parameter, parameter.grad) if parameter.is_leaf and tensor.numel() > 1 else None
        state = self._state.get(parameter)
        values = state.values() if isinstance(state, dict) else ()
        states = [each for value in values if (each := _readable_beside(parameter, value)) is not None]
        states.sort(key=lambda each: not each.dim())  # a step count comes last
        evidence = [
            None if each is None else rough_checksum(each, _SAMPLE) for each in (gradient, *states[:_MAX_STATES])
        ]
        return [self.checksummer.of(tensor), *evidence]


def _readable_beside(parameter: Any, tensor: Any) -> Any:
    """A DTensor with other placements than its parameter, such as Partial, differs between ranks by nature."""
    placements = getattr(parameter, "placements", None)
    return None if internals.is_dtensor(tensor) and tensor.placements != placements else readable(tensor)


class Watched:
    """A set of parameters, with what has happened to it on this rank."""

    def __init__(self, plan: Plan, replicas: ReplicaSet) -> None:
        self.plan = plan
        self.replicas = replicas
        self.moment = Moment(-1, 0)
        self.loads = 0
        self.calls_at_snapshot = 0  # all that this rank had made
        self.written_at_first: tuple[int, ...] = ()
        self._events: list[Event] = []
        self._writes_at_first: list[int] = []

    def is_due(self, now: float) -> bool:
        """Move on to the step that begins, and say whether it is checked."""
        calls = collectives_on(self.plan.group)
        self.moment = Moment(calls, self.moment.steps + 1 if calls == self.moment.calls else 0)
        return not self.replicas.finished and self.replicas.schedule.is_due(self.moment, now)

    def parameters(self, of_optimizer: Sequence[Any]) -> list[Any]:
        plan = self.plan
        if plan.basis is Basis.FROZEN and plan.model:
            return list(map(plan.model.parameters()[0].get, plan.names))
        return [of_optimizer[position] for position in plan.positions]

    def note(self, kind: str, steps: int, frames: tuple[Frame, ...] = (), parameters: tuple[int, ...] = ()) -> None:
        """Record an event. One that goes on from step to step stays one record."""
        event = Event(kind, steps, steps, frames, parameters)
        for earlier in [each for each in self._events if (each.kind, each.parameters) == (kind, parameters)]:
            self._events.remove(earlier)
            event = replace(event, first=earlier.first) if earlier.last >= steps - 1 else event
        self._events = [*self._events[1 - _MAX_EVENTS :], event]

    def events(self) -> tuple[Event, ...]:
        if (model := self.plan.model) is None:
            return tuple(self._events)
        frames, is_guess = model.bypassed_at or model.perhaps_bypassed_at, not model.bypassed_at  # learned later
        return tuple(
            replace(each, frames=frames, is_guess=is_guess) if each.kind == EventKind.BYPASSED else each
            for each in self._events
        )

    def read(self, parameters: Sequence[Any], sums: Sums) -> Callable[[Snapshot, Sequence[int | None]], Snapshot]:
        """Start the checksums. Return a function that fills them into a snapshot once they have arrived."""
        starts = [sums.add(parameter) for parameter in parameters]
        writes = [0 if parameter is None else internals.writes_to([parameter]) for parameter in parameters]
        self._writes_at_first = self._writes_at_first or writes
        counted = to_column(now - first for now, first in zip(writes, self._writes_at_first))

        def fill(snapshot: Snapshot, numbers: Sequence[int | None]) -> Snapshot:
            values, gradients = ([numbers[start + offset] for start in starts] for offset in (0, 1))
            states = (tuple(filter(None, numbers[start + 2 : start + 2 + _MAX_STATES])) for start in starts)
            return replace(
                snapshot,
                values=to_column(UNREAD if value is None else value ^ _SALT for value in values),
                gradients=to_column(UNREAD if each is None or is_of_zeros(each) else each for each in gradients),
                states=to_column(map(hash, states)),
                writes=counted,
            )

        return fill
