"""Call sites: chains of frames, cached so that a known one costs only a walk up the stack."""

from __future__ import annotations

import re
from itertools import islice
from types import CodeType, FrameType

from rankcheck.capture.frames import describe_frames, module_of, threads_in_backward, walk
from rankcheck.model import Site

_MAX_SITES = 1024
_FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\b\.?")


class Sites:
    def __init__(self, start: FrameType | None) -> None:
        # Ranks may be launched in different ways, so frames that have not moved since the start are left out.
        self._launch = [(frame.f_code, frame.f_lineno) for frame in walk(start)][::-1]
        self._by_stack: dict[tuple[int, ...], tuple[Site, list[CodeType]]] = {}
        self._by_key: dict[tuple[int, bool], Site] = {}

    def at(self, start: FrameType | None) -> Site:
        stack: list[int] = []
        frame = start
        while frame is not None:
            stack += (id(frame.f_code), frame.f_lasti)
            frame = frame.f_back
        known = self._by_stack.get(tuple(stack))
        return known[0] if known else self._learn(tuple(stack), list(walk(start)), True)

    def borrowed(self, start: FrameType | None, comparable: bool) -> tuple[Site, int] | None:
        """Continue a stack that has no user's frame with that of the thread in backward(), if one is."""
        for thread, top in threads_in_backward():
            frames = [*walk(start), *walk(top)]
            stack = (comparable, *(n for frame in frames for n in (id(frame.f_code), frame.f_lasti)))
            known = self._by_stack.get(stack)
            return known[0] if known else self._learn(stack, frames, comparable), thread
        return None

    def _learn(self, stack: tuple[int, ...], frames: list[FrameType], comparable: bool) -> Site:
        if len(self._by_stack) >= _MAX_SITES:
            self._by_stack.clear()
            self._by_key.clear()
        unmoved = 0
        for frame, launch in zip(reversed(frames), self._launch):
            if (frame.f_code, frame.f_lineno) != launch:
                break
            unmoved += 1
        described = describe_frames((frame, frame.f_lineno) for frame in frames[: len(frames) - unmoved])
        if not any(frame.user for frame in described):  # a framework both started the job and makes this call
            described = describe_frames((frame, frame.f_lineno) for frame in frames)
        site = Site(described, comparable)
        site = self._by_key.setdefault((site.key, comparable), site)
        site.fsdp_depth = next((i for i, frame in enumerate(frames) if _is_fsdp_step(frame)), None)
        self._by_stack[stack] = site, [frame.f_code for frame in frames]  # kept alive, so that their ids hold
        return site


def _is_fsdp_step(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("unshard", "post_backward") and module_of(frame) == _FSDP_GROUP


def fsdp_module(start: FrameType | None, depth: int) -> str | None:
    """Name the module whose parameters FSDP2 is moving."""
    frame = next(islice(walk(start), depth, None), None)
    name = getattr(frame.f_locals.get("self"), "_module_fqn", None) if frame else None
    if not isinstance(name, str):
        return None
    return (_WRAPPER_NAMES.sub("", name).strip(".") if "_" in name else name) or "(root)"
