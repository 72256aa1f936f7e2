"""What the pytest plugin and `rankcheck doctor` need of torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rankcheck.backends.torch.lifecycle import switch_on
from rankcheck.model import KNOWN_BACKENDS
from rankcheck.settings import Settings


def join_after_fork(store: Path, rank: int, size: int) -> Any:
    """Make a forked process a checked rank on Gloo, and return `torch.distributed`."""
    torch.set_num_threads(1)  # the parent's thread pool has not come along
    torch.seed()  # as a fresh process would have it: ranks that share a seed could hide a desync
    switch_on(Settings.read())
    # A file, because a client that comes before torch's TCP store is up sleeps long before it tries again.
    dist.init_process_group("gloo", store=dist.FileStore(str(store), size), rank=rank, world_size=size)
    return dist


def built_backends() -> list[str]:
    if not dist.is_available():
        return []
    return [name for name in KNOWN_BACKENDS if getattr(dist, f"is_{name}_available", bool)()]
