"""Questions about groups, and the translation between global ranks and group ranks."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from rankcheck.backends.cpu import ArrayMethods, ProcessGroup, ProcessGroupWrapper
from rankcheck.capture import module_of, walk
from rankcheck.distributed.world import NON_GROUP_MEMBER, Group, WorldGroup, default_group, new_group


def is_available() -> bool:
    """Return True: the embedded backend needs nothing else."""
    return True


def get_rank(group: Group = None) -> int:
    """Return this process's rank in a group, or -1 if it is not a member."""
    return -1 if group == NON_GROUP_MEMBER else _resolve(group).rank()


def get_world_size(group: Group = None) -> int:
    """Return the number of ranks in a group, or -1 if this process is not a member."""
    return -1 if group == NON_GROUP_MEMBER else _resolve(group).size()


def get_backend(group: Group = None) -> str:
    """Return the name of a group's backend, in lower case."""
    found: Any = _resolve(group)
    found = found.inner if isinstance(found, ProcessGroupWrapper) else found
    return found.name() if isinstance(found, ProcessGroup) else type(found).__name__.lower()


def get_process_group_ranks(group: Group = None) -> list[int]:
    """Return a group's global ranks, in the order of their group ranks."""
    return list(_global_ranks(group))


def get_group_rank(group: Group, global_rank: int) -> int:
    """Translate a global rank into a rank within the group."""
    ranks = _global_ranks(group)
    if operator.index(global_rank) in ranks:
        return ranks.index(global_rank)
    if isinstance(ranks, range):
        raise ValueError(f"rank {global_rank} is out of range: the world has ranks 0 to {len(ranks) - 1}")
    raise ValueError(f"global rank {global_rank} is not in the group, which has ranks {list(ranks)}")


def get_global_rank(group: Group, group_rank: int) -> int:
    """Translate a rank within the group into a global rank."""
    ranks = _global_ranks(group)
    if not 0 <= group_rank < len(ranks):
        raise ValueError(f"group rank {group_rank} is out of range: the group has ranks 0 to {len(ranks) - 1}")
    return ranks[group_rank]


def new_subgroups(group_size: int, group: Group = None, *args: Any, **options: Any) -> tuple[Any, list[Any]]:
    """Cut a group into subgroups of `group_size`, and return this rank's and all of them."""
    ranks = _global_ranks(group)
    if group_size < 1 or len(ranks) % group_size:
        raise ValueError(f"{len(ranks)} ranks do not split into groups of {group_size}")
    lists = [ranks[start : start + group_size] for start in range(0, len(ranks), group_size)]
    return new_subgroups_by_enumeration(lists, *args, **options)


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]], *args: Any, **options: Any
) -> tuple[Any, list[Any]]:
    """Call `new_group` with each list and the other arguments. Return this rank's group, or None, and all."""
    listed = [rank for ranks in ranks_per_subgroup_list for rank in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"expected lists of ranks that do not overlap, not {ranks_per_subgroup_list}")
    groups = [new_group(ranks, *args, **options) for ranks in ranks_per_subgroup_list]
    return next((group for group in groups if group != NON_GROUP_MEMBER), None), groups


def member_of(group: Group, call: str) -> ArrayMethods | None:
    """Return the group for a call, or warn and return None if this rank is not in it."""
    if group != NON_GROUP_MEMBER:
        return _resolve(group)
    depth = next((i for i, f in enumerate(walk(sys._getframe())) if not module_of(f).startswith(__package__)), 0)
    warnings.warn(f"{call} does nothing on rank {get_rank()}, which is not in the group", stacklevel=depth + 1)
    return None


def choose_rank(
    group: ArrayMethods, name: str, global_rank: int | None, group_rank: int | None, default: int | None = None
) -> int:
    """Return the group rank meant by `src` or `group_src`, say. `default` is a global rank, where there are any."""
    if global_rank is not None and group_rank is not None:
        raise ValueError(f"give {name} (a global rank) or group_{name}, not both")
    if group_rank is not None:
        return group._member(group_rank, f"group_{name}")
    if global_rank is None and default is None:
        raise ValueError(f"give {name} (a global rank) or group_{name}")
    if isinstance(group, WorldGroup):
        return get_group_rank(group, (default or 0) if global_rank is None else global_rank)
    if global_rank is not None:
        raise ValueError(f"a standalone group has no global ranks, so give group_{name} instead of {name}")
    return default or 0


def as_global(group: ArrayMethods, group_rank: int) -> int:
    """Return a global rank or, in a standalone group, the group rank."""
    return get_global_rank(group, group_rank) if isinstance(group, WorldGroup) else group_rank


def _resolve(group: Group) -> ArrayMethods:
    if group is None:
        return default_group()
    if group == NON_GROUP_MEMBER:
        raise ValueError("this rank is not in the group")
    if not isinstance(group, ArrayMethods):
        raise TypeError(f"expected a group of rankcheck.distributed, not {group!r}")
    return group


def _global_ranks(group: Group) -> Sequence[int]:
    found = _resolve(group)
    if not isinstance(found, WorldGroup):
        raise ValueError("a standalone group has no global ranks")
    return found.global_ranks
