"""Trace a call in an autograd function's backward to the line that applied the function.

A call in `forward` leaves its site on `ctx`, where a call in `backward` finds it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType

from rankcheck.capture.frames import describe_frames, for_reading, module_of
from rankcheck.model import Site

# Their functions span whole modules, so the line that applied them says nothing about one call.
_WRAP_MODULES = ("torch.utils.checkpoint", "torch.distributed.fsdp", "torch.nn.parallel", "torch._functorch")
_APPLIED_AT = "_rankcheck_applied_at"

Tracer = Callable[[FrameType], Site]  # is given the function's frame, and returns the call's site


def find_tracer(site: Site, frames: Sequence[FrameType]) -> tuple[Tracer, int] | None:
    """If a stack passes through an autograd function, return what to do at each call, and that frame's depth."""
    depths = [depth for depth, frame in enumerate(frames) if _is_autograd_function(frame)]
    if not depths:
        return None
    for depth in depths:  # a backward may apply further functions
        if frames[depth].f_code.co_name == "backward":
            return _in_backward(site), depth
    depth = depths[-1]  # only the outermost is in the graph
    callers = describe_frames((frame, frame.f_lineno) for frame in frames[depth + 1 :])
    applied_at = Site(tuple(frame for frame in for_reading(callers) if frame.user))

    def in_forward(frame: FrameType) -> Site:
        _context(frame)[_APPLIED_AT] = applied_at
        return site

    return in_forward, depth


def _in_backward(site: Site) -> Tracer:
    by_origin: dict[int, Site] = {}

    def in_backward(frame: FrameType) -> Site:
        applied_at = _context(frame).get(_APPLIED_AT)
        if not isinstance(applied_at, Site):  # its forward made no call
            return site
        if applied_at.key not in by_origin:
            by_origin[applied_at.key] = site.following(applied_at)
        return by_origin[applied_at.key]

    return in_backward


def _first_argument(frame: FrameType) -> object:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _context(frame: FrameType) -> dict[str, object]:
    return getattr(_first_argument(frame), "__dict__", {})


def _is_autograd_function(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name not in ("forward", "backward") or code.co_varnames[:1] == ("self",):
        return False
    kinds = type(_first_argument(frame)).__mro__
    return not module_of(frame).startswith(_WRAP_MODULES) and any(kind.__name__ == "FunctionCtx" for kind in kinds)
