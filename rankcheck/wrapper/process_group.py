"""The wrapper around one backend's group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rankcheck.diagnosis.activities import DEFAULT_GROUP
from rankcheck.wrapper.checked_group import CheckedGroup, group_id
from rankcheck.wrapper.session import Session


class ProcessGroupWrapper(CheckedGroup):
    """Checks each call against the other ranks' over `helper`, then forwards it untouched to `inner`."""

    def __init__(
        self,
        inner: Any,
        helper: Session,
        *,
        name: str = DEFAULT_GROUP,
        members: Sequence[int] | None = None,
        key: str = "",
        timeout: float | None = None,
    ) -> None:
        """`members` are global ranks, by default all. `key` tells apart groups with the same members."""
        self.inner = inner
        members = range(helper.world_size) if members is None else members
        super().__init__(helper, group_id(helper, key or name, members), name, members, timeout)
