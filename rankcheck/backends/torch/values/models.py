"""What is known of the program's DDP models, and of the inputs to its data-parallel ones."""

from __future__ import annotations

import linecache
import re
import sys
import weakref
from collections.abc import Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_pre_hook

from rankcheck.backends.torch.internals import never_compiled
from rankcheck.backends.torch.values import internals
from rankcheck.backends.torch.values.checksums import readable
from rankcheck.backends.torch.values.names import plain_name
from rankcheck.capture import for_reading, stack_of, walk
from rankcheck.model import CREATE, Frame, Group

_MAX_SEARCHES = 2  # for the line that goes round DDP. A program that reduces by hand may do so in every step.
_MAX_INPUTS = 64
_CALLS_THE_MODULE = re.compile(r"[^#]*\.module(\.forward)?\(")


def collectives_on(group: Group) -> int:
    """Count the calls that every member makes. Sends and receives have channels of their own."""
    return sum(each.count for name, each in list(group.channels.items()) if name != CREATE and "/" not in name)


class DdpModel:
    """One DistributedDataParallel. It keeps neither the model nor a parameter alive."""

    def __init__(self, ddp: Any, group: Group | None, loads_before: int) -> None:
        self.ddp = weakref.ref(ddp)
        self.group = group  # None if it is not checked
        self.owner = collectives_on(group) if group else 0  # tells it from a model with the same parameter names
        self.loads_before = loads_before
        trained = [parameter for parameter in ddp.module.parameters() if parameter.requires_grad]
        self.hooked = set(map(id, trained))
        self.writes_when_built = dict(zip(map(id, trained), internals.writes_to_each(trained)))
        tables = (each for each in ddp.module.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag)))
        self.renormed = {id(p) for table in tables if table.max_norm is not None for p in table.parameters()}
        self.forwards = 0  # that expect a backward pass
        self.at_last_step = (0, 0)  # the forwards and reductions so far, when an optimizer last took a step
        self.bypassed_at: tuple[Frame, ...] = ()
        self.perhaps_bypassed_at: tuple[Frame, ...] = ()
        self._process_group = id(ddp.process_group)
        self._forward_was_unsynced = False
        self._searches = 0
        self._search: Any = None

    def parameters(self) -> tuple[dict[str, Any], set[int]]:
        """Return the parameters that DDP should keep equal, and the ids of those that it was told to ignore."""
        if (ddp := self.ddp()) is None:
            return {}, set()
        names = internals.ignored_by(ddp)
        ignored = {id(p) for name, p in ddp.module.named_parameters(remove_duplicate=False) if name in names}
        return {plain_name(name): p for name, p in ddp.module.named_parameters() if id(p) not in ignored}, ignored

    def note_forward(self, ddp: Any) -> None:
        self.forwards += 1
        self._forward_was_unsynced = not ddp.require_backward_grad_sync
        self.stop_searching()

    def drift_is_meant(self, reduced: bool) -> bool:
        """Say so of the step that has just been taken."""
        ddp = self.ddp()
        if ddp is None or id(ddp.process_group) != self._process_group or internals.may_differ_on_purpose(ddp):
            return True
        # Lightning's manual optimization turns the reduction off for forward, and on again for backward.
        unsynced = self._forward_was_unsynced and not ddp.require_forward_param_sync
        return unsynced or (not reduced and (not ddp.require_backward_grad_sync or internals.has_hook_of_its_own(ddp)))

    def search_for_bypass(self) -> None:
        """Look for the line that goes round DDP: in the source, and in the next forward, if that does so too.

        The hook is a global one, since a module's own would be pickled and scripted with it. Dynamo would
        compile again because of it, so a program that has compiled anything gets none.
        """
        ddp = self.ddp()
        if self._search or self._searches >= _MAX_SEARCHES or ddp is None:
            return
        self._searches += 1
        self.perhaps_bypassed_at = _only_call_of_a_wrapped_module(sys._getframe())
        if internals.has_compiled_anything():
            return
        modules = set(map(id, ddp.module.modules()))

        @never_compiled
        def on_forward(module: Any, inputs: Any) -> None:
            if not is_dynamo_compiling() and id(module) in modules and torch.is_grad_enabled():
                self.bypassed_at = users_frames(sys._getframe())
                self.stop_searching()

        self._search = register_module_forward_pre_hook(on_forward)

    def stop_searching(self) -> None:
        if self._search:
            self._search.remove()
            self._search = None


def users_frames(frame: FrameType | None) -> tuple[Frame, ...]:
    return tuple(each for each in stack_of(frame) if each.user)[:3]


def _only_call_of_a_wrapped_module(frame: FrameType) -> tuple[Frame, ...]:
    """Return the line with `.module(...)` in the user's functions that are running, if there is just one."""
    running = {(each.file, each.function): each for each in stack_of(frame) if each.user}
    found = {
        replace(known, line=line)
        for code in (each.f_code for each in walk(frame))
        if (known := running.get((code.co_filename, code.co_name)))
        for _, _, line in code.co_lines()
        if line and _CALLS_THE_MODULE.match(linecache.getline(code.co_filename, line))
    }
    return for_reading(tuple(found)) if len(found) == 1 else ()


def tensors_in(inputs: Any) -> list[Any] | None:
    """Return a forward's tensors, or None if data may hide in something else that it was given."""
    tensors, rest = [], [inputs]
    for value in rest:
        if len(rest) > _MAX_INPUTS:
            return None
        if isinstance(value, torch.Tensor):
            if (tensor := readable(value)) is not None:
                tensors.append(tensor)
            elif value.numel():
                return None
        elif isinstance(value, (Mapping, list, tuple)) and len(value) <= _MAX_INPUTS:
            rest += value.values() if isinstance(value, Mapping) else value
        elif not isinstance(value, (int, float, type(None))):
            return None
    return tensors or None
