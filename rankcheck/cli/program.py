"""Turn the end of `rankcheck run`'s command line into a command, or say what is wrong with it."""

from __future__ import annotations

import os
import shutil
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

from rankcheck._launch import LaunchError

DEFAULT_RANKS = 2


def resolve(words: list[str], is_module: bool, ranks: int | None) -> tuple[list[str], int | None]:
    """Return the command, and how many of it to start: None for a launcher, which starts its own ranks."""
    after_dashes = words[:1] == ["--"]
    words = words[after_dashes:]
    if not words:
        raise LaunchError("nothing to run. Give a script, -m MODULE, or -- and a launcher's command.")
    name = words[0]
    if is_module:
        if not _module_exists(name):
            raise LaunchError(f"no module named {name}")
        return [sys.executable, "-m", *words], ranks or DEFAULT_RANKS
    if after_dashes and not name.endswith(".py"):
        return [_find_command(name), *words[1:]], ranks
    if not os.path.exists(name):
        hint = f". To run a command, put -- before it: rankcheck run -- {name} ..." if _which(name) else ""
        raise LaunchError(f"no such script: {name}{hint}")
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "__main__.py")):
        raise LaunchError(f"{name} is a folder with no __main__.py, not a script")
    if not os.access(name, os.R_OK):
        raise LaunchError(f"cannot read the script {name}")
    return [sys.executable, *words], ranks or DEFAULT_RANKS


def _which(name: str) -> str | None:
    """Look beside this interpreter too, since its virtual environment need not be active."""
    return shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))


def _find_command(name: str) -> str:
    if path := _which(name):
        return path
    raise LaunchError(
        f"{name} is not executable" if os.sep in name and os.path.exists(name) else f"no such command: {name}"
    )


def _module_exists(name: str) -> bool:
    """Look as `python -m` will, but import nothing: a package's __init__.py is the user's code."""
    top, *rest = parts = name.split(".")
    if not all(parts):
        return False
    spec = PathFinder.find_spec(top, [os.getcwd()])
    if spec is None or spec.origin is None:  # a bare folder gives way to an installed package
        spec = find_spec(top) or spec
    if spec is None:
        return False
    folders = list(spec.submodule_search_locations or ())
    for part in rest:
        if not (spec := PathFinder.find_spec(part, folders)):
            return False
        folders = list(spec.submodule_search_locations or ())
    return True
