"""Python frames as records, and which of them are the user's."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from types import FrameType

from rankcheck.diagnosis.frameworks import BACKWARD
from rankcheck.report.parts import Frame
from rankcheck.wrapper.secrets import scrub

_MOST_FRAMES = 64
_LONGEST_SOURCE = 100
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
# Libraries even when they run from a checkout.
_FRAMEWORKS = frozenset({
    "torch", "rankcheck", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning",
    "torchmetrics", "accelerate", "transformers", "deepspeed", "ray", "pytest", "_pytest", "pluggy",
})  # fmt: skip
# The program begins inside one of these. What lies beyond is a launcher, a debugger or a test runner.
_LAUNCHERS = {"_run_code": "runpy", "spawn_main": "multiprocessing.spawn", "become_rank": "rankcheck.testing.rank"}


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = None if _is_launcher(frame) else frame.f_back


def threads_in_backward() -> list[tuple[int, FrameType]]:
    """Return the threads that wait in backward(), each with its innermost frame."""
    return [pair for pair in sys._current_frames().items() if pair[1].f_code.co_name == BACKWARD]


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""


def is_users(frame: FrameType) -> bool:
    return _standing(frame.f_code.co_filename, module_of(frame)) == "user"


def describe(frames: Iterable[tuple[FrameType, int | None]]) -> tuple[Frame, ...]:
    """Record (frame, line) pairs, innermost first, without their source."""
    program = takewhile(lambda pair: not _is_launcher(pair[0]), frames)
    named = [(frame.f_code, line or 0, module_of(frame)) for frame, line in program]
    standings = [_standing(code.co_filename, module) for code, _, module in named]
    users = "user" if "user" in standings else "installed"  # the user's own code may be an installed package
    return tuple(
        Frame(code.co_filename, line, code.co_name, module, standing == users)
        for (code, line, module), standing in zip(named, standings)
        if not module.startswith(("rankcheck.wrapper", "rankcheck.helper", "rankcheck.backends"))
    )


def for_reading(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Keep the frames that a report can use, and add the user's source lines."""
    last_user = max((index for index, frame in enumerate(frames) if frame.user), default=len(frames))
    first_user = next((index for index, frame in enumerate(frames) if frame.user), len(frames))
    inside = frames[:first_user]
    if len(inside) > _MOST_FRAMES:
        inside = inside[: _MOST_FRAMES // 2] + inside[-_MOST_FRAMES // 2 :]
    outside = [_with_source(frame) for frame in frames[first_user : last_user + 1] if frame.user]
    return (*inside, *outside[:_MOST_FRAMES])


def _is_launcher(frame: FrameType) -> bool:
    return frame.f_code.co_name in _LAUNCHERS and _LAUNCHERS[frame.f_code.co_name] == module_of(frame)


def _with_source(frame: Frame) -> Frame:
    source = scrub(linecache.getline(frame.file, frame.line).strip())
    if len(source) > _LONGEST_SOURCE:
        source = source[: _LONGEST_SOURCE - 3] + "..."
    return replace(frame, source=source, short_file=_short(frame.file))


@lru_cache(maxsize=1024)
def _standing(file: str, module: str) -> str:
    generated = file.startswith(("<frozen", "<eval_with_key>")) or "torchinductor" in file
    if generated or module.partition(".")[0] in _FRAMEWORKS:
        return "library"
    # A console script only calls into an installed package, so it must not outrank that package.
    if "site-packages" in file or "dist-packages" in file or file.startswith(_SCRIPTS):
        return "installed"
    return "library" if file.startswith(_STDLIB) else "user"


@lru_cache(maxsize=256)
def _short(file: str) -> str:
    roots = [sys.path[0] if sys.path else ""]
    try:
        roots.insert(0, os.getcwd())
    except OSError:
        return file
    return next((file[len(root) + 1 :] for root in roots if len(root) > 1 and file.startswith(root + os.sep)), file)
