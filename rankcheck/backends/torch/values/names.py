"""Name parameters as `named_parameters()` does. An optimizer does not know their modules, so those are looked for."""

from __future__ import annotations

import gc
import re
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import chain, compress, tee
from typing import Any

from torch import nn

_MAX_SEARCHES = 8  # each takes tens of milliseconds
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


class Names:
    """The program's outermost modules, as far as they have been needed."""

    def __init__(self) -> None:
        self._roots: list[weakref.ref[Any]] = []
        self._searches = 0

    def of(self, parameters: Sequence[Any]) -> dict[int, str]:
        """Return the names, by id, of those parameters that belong to a module."""
        wanted = set(map(id, parameters))
        found = self._look_up(wanted)
        if len(found) < len(wanted) and self._searches < _MAX_SEARCHES:
            self._searches += 1
            self._roots = list(map(weakref.ref, _outermost_modules()))
            found = self._look_up(wanted)
        return found

    def _look_up(self, wanted: set[int]) -> dict[int, str]:
        roots = [root for reference in self._roots if (root := reference()) is not None]
        by_root = [
            {id(parameter): plain_name(name) for name, parameter in _named_parameters(root) if id(parameter) in wanted}
            for root in roots
        ]
        # Where modules share a parameter, the one with most of them names it, and every rank must choose alike.
        by_root.sort(key=lambda names: (len(names), list(names.values())))
        return {key: name for names in by_root for key, name in names.items()}


def _named_parameters(root: Any) -> list[tuple[str, Any]]:
    try:
        return list(nn.Module.named_parameters(root))
    except Exception:  # any module in the process comes here, even one that is half built, or a proxy
        return []


def _outermost_modules() -> list[Any]:
    # No bytecode runs while the list of all objects is alive. Otherwise another thread could run, and fail to
    # resize a tuple that it is building because the list refers to it.
    objects, again = tee(chain.from_iterable(map(gc.get_objects, [None])))
    modules = list(compress(objects, map(partial(type.__subclasscheck__, nn.Module), map(type, again))))
    children = {id(child) for module in modules for child in _children(module)}
    return [module for module in modules if id(module) not in children]


def _children(module: Any) -> list[Any]:
    try:
        return list(nn.Module.children(module))
    except Exception:
        return []
