"""Let a marked test call a program's `main()`, which makes a default group of its own."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any


def give_way_to_init(dist: Any) -> None:
    """Have `init_process_group` first destroy the plugin's default group, if that is still the one in use."""
    plain, ours = dist.init_process_group, [dist.group.WORLD]

    @functools.wraps(plain)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        if ours and ours.pop() is dist.group.WORLD:
            dist.destroy_process_group()
        return plain(*args, **kwargs)

    # The program was imported when the tests were collected, and may have bound the function to a name of its own.
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("init_process_group") is plain:
            vars(module)["init_process_group"] = init_process_group
