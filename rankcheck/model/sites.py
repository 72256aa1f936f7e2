"""Where in the program a call is made."""

from __future__ import annotations

import os

from rankcheck.model.frames import Frame
from rankcheck.model.ids import stable_hash


class Site:
    """A chain of frames. `key` is the same on every host, wherever it keeps the source."""

    calls = 0  # how many this rank has made from here
    expired_holds = 0
    fsdp_depth: int | None = None  # of the frame whose `self` knows the FSDP module's name

    def __init__(self, frames: tuple[Frame, ...], comparable: bool = True) -> None:
        self.frames = frames
        self.key = stable_hash([(os.path.basename(f.file) if f.user else f.module, f.line) for f in frames])
        self.is_orphan = not any(frame.user for frame in frames)
        # Which thread runs a callback is a race, so its site says nothing about the program.
        self.compared_key = self.key if comparable and not self.is_orphan else 0

    def users_chain(self) -> str | None:
        places = [f"{os.path.basename(frame.file)}:{frame.line}" for frame in self.frames if frame.user]
        return " from ".join(places) if self.compared_key else None
