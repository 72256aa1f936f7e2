"""How backends differ. Everything that depends on a backend's name is a row of this table."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from rankcheck.fingerprint import BufferRules


@dataclass(frozen=True)
class Traits:
    """What is known of one backend. The defaults assume the least, and serve for a backend that has no row."""

    buffers: BufferRules = field(default_factory=BufferRules)
    uses_tags: bool = True  # to pair sends with receives; otherwise they pair in order
    queues_on_device: bool = True  # a call on a device's tensors returns before it has run
    connects_at_creation: bool = False  # and so `new_group` blocks; otherwise the first call does
    lazy_variable: str = ""  # an environment variable that makes it connect at the first call after all
    plain_transfers_only: bool = False  # it refuses to send anything but one dense CPU tensor to another rank
    woken_by_timeout: bool = False  # a receive that times out fails every call that is stuck on the group
    shutdown_waits: bool = False  # for every call to end, so after a fault the group must be aborted
    splits_with_parent: bool = False  # every rank of the parent group takes part in a split, and blocks in it
    is_fake: bool = False  # it has no other ranks

    def connects_when_made(self) -> bool:
        lazy = os.environ.get(self.lazy_variable, "0").lower() in ("1", "true", "y", "yes")
        return self.connects_at_creation and not lazy


_GLOO = Traits(
    BufferRules(copies_inputs=True, reduce_scatter_forms_differ=True, one_dtype_in_all_to_all=True),
    queues_on_device=False,
    connects_at_creation=True,
    lazy_variable="TORCH_GLOO_LAZY_INIT",
    plain_transfers_only=True,
    woken_by_timeout=True,
)
_TRAITS = {
    "gloo": _GLOO,
    "nccl": Traits(
        BufferRules(copies_even_all_gather=True), uses_tags=False, shutdown_waits=True, splits_with_parent=True
    ),
    "xccl": Traits(uses_tags=False),
    "ucc": Traits(BufferRules(uneven_gather=True)),
    "mpi": Traits(),
    "fake": Traits(is_fake=True),
}
_UNKNOWN = Traits()
KNOWN_BACKENDS = tuple(_TRAITS)


def traits_of(backend: str) -> Traits:
    return _TRAITS.get(backend, _UNKNOWN)
