"""See optimizers, DDP and checkpoints. Under `torch.compile` each hook traces to nothing, so no graph changes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankcheck.backends.torch.internals import never_compiled
from rankcheck.backends.torch.values import internals
from rankcheck.backends.torch.values.checksums import is_capturing
from rankcheck.backends.torch.values.monitor import Monitor
from rankcheck.wrapper import Session

_session: Session | None = None
_monitor: Monitor | None = None
_hooked = False
_hooked_fsdp = False


def check_values(session: Session) -> None:
    """Check the values of this world, unless an earlier one is still running: that is the one that trains."""
    global _session, _monitor, _hooked
    if session.settings.values == "off" or (_session and _session.is_running):
        return
    if missing := internals.what_is_missing():
        session.say_once("values-off", f"values are not checked: this torch lacks torch.{', torch.'.join(missing)}")
        return
    _session, _monitor = session, None
    if not _hooked:
        _hooked = True
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_after_step)
        internals.after_method(Optimizer, "add_param_group", lambda frame, self, *_, **__: _run(_optimizer_built, self))
        internals.after_method(nn.Module, "load_state_dict", _loaded)
        internals.on_ddp(lambda frame, self, *_, **__: _run(_ddp_built, self), _ddp_forward)


def _run(action: Callable[..., None], *arguments: Any) -> None:
    """Call `action(monitor, ...)` so that neither its tensor operations nor its failure reach the program."""
    global _monitor
    session = _session
    if session is None or not session.is_running or session.world_size == 1:
        return
    try:
        if _monitor is None:
            _monitor = Monitor(session)
            session.observe(_monitor)
        if not is_capturing():
            with internals.Unobserved():
                action(_monitor, *arguments)
    except Exception as error:
        session.survive(error)


@never_compiled
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling():
        has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
        _run(_step_begins, optimizer, has_closure, sys._getframe(1))
        _raise_finding()


@never_compiled
def _after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling():
        _run(_step_ends, optimizer, sys._getframe(1))
        _raise_finding()


def _raise_finding() -> None:
    """A loop that goes round DDP may make no call in which to raise."""
    if _session and _session.settings.values == "error" and _session.is_running and not is_capturing():
        _session.raise_pending()


def _step_begins(monitor: Monitor, optimizer: Any, has_closure: bool, frame: FrameType) -> None:
    if follower := monitor.follower_of(optimizer):
        follower.shows_its_steps = True
        if _counts(frame):
            _hook_fsdp()
            follower.before_step(optimizer, has_closure, frame)
            monitor.collect()


def _step_ends(monitor: Monitor, optimizer: Any, frame: FrameType) -> None:
    if _counts(frame) and (follower := monitor.follower_of(optimizer)):
        monitor.after_step(follower)


def _counts(step: FrameType) -> bool:
    """Steps inside backward are left out: each parameter has an optimizer then, which would cost too much."""
    return internals.backward_pass() is None and not internals.is_part_of_something_else(step)


def _optimizer_built(monitor: Monitor, optimizer: Any) -> None:
    monitor.follower_of(optimizer)
    _hook_fsdp()


def _loaded(frame: FrameType, module: Any, /, *args: Any, **kwargs: Any) -> None:
    if _monitor:
        _run(Monitor.note_load, module, args[0] if args else kwargs["state_dict"], frame)


def _ddp_built(monitor: Monitor, ddp: Any) -> None:
    monitor.model_of(ddp, is_new=True)


def _ddp_forward(frame: FrameType, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    def note(monitor: Monitor) -> None:
        model = monitor.model_of(ddp)
        monitor.training_forward(ddp, lambda: ddp.process_group, (args, kwargs), frame)
        model.note_forward(ddp)

    if torch.is_grad_enabled():
        _run(note)


def _hook_fsdp() -> None:
    global _hooked_fsdp
    _hooked_fsdp = _hooked_fsdp or internals.on_fsdp_forward(_fsdp_forward)


def _fsdp_forward(frame: FrameType, state: Any, *arguments: Any) -> None:
    if internals.is_fsdp_root(state) and torch.is_grad_enabled() and len(arguments) == 3:
        module, *inputs = arguments
        _run(Monitor.training_forward, module, lambda: _data_parallel_group(module), inputs, frame)


def _data_parallel_group(module: Any) -> Any:
    """FSDP puts its own dimensions first in a parameter's mesh."""
    sharded = next(filter(internals.is_dtensor, module.parameters()), None)
    return None if sharded is None else sharded.device_mesh.get_group(0)
