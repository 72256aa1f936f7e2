"""Compile shim.cpp, once for each version of it."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

TORCH = "2.13"  # the shim overrides C++ methods that torch renames between releases
_SOURCE = Path(__file__).with_name("shim.cpp")


def why_not():
    """Say why the model cannot be built here, or return "" if it can."""
    if not importlib.metadata.version("torch").startswith(TORCH + "."):
        return f"the model of NCCL is written for torch {TORCH}"
    if not (shutil.which("g++") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        return "the model of NCCL needs g++ and Python's headers"
    return ""


def shim_path():
    """Return the compiled shim. Of several processes, the first compiles it and the rest wait."""
    release = importlib.metadata.version("torch") + sysconfig.get_config_var("SOABI")
    version = hashlib.sha256(_SOURCE.read_bytes() + release.encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankcheck-tests", version)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "shim.so").exists():
            _compile(folder / "unfinished.so")
            (folder / "unfinished.so").rename(folder / "shim.so")
    return folder / "shim.so"


def _compile(target):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    includes = (torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include"))
    options = ("-std=c++20", "-shared", "-fPIC", "-w", *(f"-I{folder}" for folder in includes))
    libraries = (f"-L{torch}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python")
    subprocess.run(["g++", *options, _SOURCE, *libraries, "-o", target], check=True)
