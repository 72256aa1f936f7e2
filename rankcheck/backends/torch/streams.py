"""Mark points on a device's streams, and keep out of the way of graph capture."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from rankcheck.backends.torch import internals
from rankcheck.model import Launch, Mark, Progress

_capturing: set[int] = set()  # the graphs that are being captured, by id
_capture_lock = threading.Lock()  # held around each query, so that no capture begins in the middle of one
_guarded: set[type] = set()


class Streams:
    """The streams of the device that one group works on."""

    def __init__(self, device: Any) -> None:
        self.device = device
        module = torch.get_device_module(device.type)
        self._is_capturing: Callable[[], bool] = getattr(module, "is_current_stream_capturing", bool)
        for graph in (getattr(module, "CUDAGraph", None), getattr(torch.accelerator, "Graph", None)):
            if isinstance(graph, type) and graph not in _guarded:
                _guarded.add(graph)
                _guard(graph)

    def is_capturing(self) -> bool:
        """Say whether what this thread launches now is only recorded."""
        return self._is_capturing()

    def mark(self) -> Mark:
        stream = torch.accelerator.current_stream(self.device.index)
        if self._is_capturing():  # a graph waits for an earlier call; an event here would be part of the graph
            return Mark(stream.stream_id, bool)
        event = torch.Event(self.device)
        event.record(stream)
        return Mark(stream.stream_id, event.query)


def ask_device(launch: Launch) -> Progress:
    """A query from any thread spoils a capture, so during one nothing is known."""
    with _capture_lock:
        return Progress() if _capturing else launch.ask()


def _guard(graph: Any) -> None:
    end = graph.capture_end

    def begin(self: Any, *args: Any, **kwargs: Any) -> None:
        with _capture_lock:
            _capturing.add(id(self))

    @functools.wraps(end)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(self, *args, **kwargs)
        finally:
            _capturing.discard(id(self))

    internals.patch_method(graph, "capture_begin", begin)
    graph.capture_end = capture_end
