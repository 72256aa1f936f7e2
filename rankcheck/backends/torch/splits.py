"""Check the splitting of a communicator, which is a blocking call among all ranks of the parent group.

`split_group` splits. So does `new_group` once the default group is bound to a device, on its non-members too.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch.distributed as dist

from rankcheck.backends.torch import hook, internals
from rankcheck.backends.torch.group import TorchGroup
from rankcheck.backends.torch.internals import GroupSpec
from rankcheck.fingerprint import NEW_GROUPS_SPLIT, CollectiveFingerPrint, describe_split
from rankcheck.model import Request, traits_of

_CHANNEL = "splits"  # they pair in order, apart from the parent's collectives
_BY_NEW_GROUP = CollectiveFingerPrint(op=NEW_GROUPS_SPLIT)  # the members compare their lists as for any group


def install(adopt: Callable[[Any], TorchGroup | None]) -> None:
    def split(inner: Any, part: Any, parts: Any, devices: Iterable[str] | None, make: Callable[[], Any]) -> Any:
        parent = hook.checked.get(id(inner)) or adopt(inner)
        fingerprint = None
        if parent:
            with parent.session.guard():
                backends = internals.backend_names(inner)
                if any(traits_of(backends.get(device, "")).splits_with_parent for device in devices or backends):
                    fingerprint = describe_split(parent.group.position, part, parts)
        return _run(parent, fingerprint, sys._getframe(), make) if parent and fingerprint else make()

    internals.around_split(split)


def with_split(spec: GroupSpec, make: Callable[[], Any]) -> Callable[[], Any]:
    """Return a `make` for a new group that checks its split, if it makes one."""
    parent = hook.checked.get(id(dist.group.WORLD))
    if parent:
        with parent.session.guard():
            device = internals.device_that_splits(spec)
            if device and traits_of(spec.backends[device]).splits_with_parent:
                return lambda: _run(parent, _BY_NEW_GROUP, sys._getframe(), make)
    return make


def _run(parent: TorchGroup, fingerprint: CollectiveFingerPrint, frame: FrameType, make: Callable[[], Any]) -> Any:
    made, call = parent.run(Request(fingerprint, parent.group.position, _CHANNEL), frame, make)
    if call:
        parent.completed(call)
    return made
