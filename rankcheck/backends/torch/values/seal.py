"""Tell whether parameters have been written since the last optimizer step.

After training, one rank may well load the best checkpoint, or copy averaged weights in. The last comparison must not
take that for drift, and it cannot be made in time, since nothing says which step is the last.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch

from rankcheck.backends.torch.values import internals
from rankcheck.backends.torch.values.checksums import readable, rough_checksum

_SAMPLE = 128


class Seal:
    """Torch's count of writes, and samples of a few parameters for the writes through `.data` that it misses."""

    def __init__(self, parameters: Sequence[Any], most: int) -> None:
        self._writes = internals.writes_to_each(parameters)
        self._ids = list(map(id, parameters))
        self._stride = -(-len(parameters) // most)
        self._places = [(parameter.dtype, parameter.device) for parameter in parameters[:: self._stride]]
        self.samples = self.sample(parameters)
        self._stream = torch.cuda.current_stream(parameters[0].device) if parameters[0].is_cuda else None
        self._thread = threading.get_ident()

    def sample(self, parameters: Sequence[Any]) -> list[Any]:
        tensors = map(readable, parameters[:: self._stride])
        return [None if tensor is None else rough_checksum(tensor, _SAMPLE) for tensor in tensors]

    def writes(self) -> dict[int, int]:
        """Return torch's count for each parameter's id, as the step left it."""
        return dict(zip(self._ids, self._writes))

    def may_be_intact(self, parameters: Sequence[Any]) -> bool:
        """Say what can be told without the samples."""
        if self._stream and self._thread != threading.get_ident():
            return False  # the garbage collector has brought us here, and the training thread may be capturing a graph
        places = [(parameter.dtype, parameter.device) for parameter in parameters[:: self._stride]]
        now = list(map(id, parameters)), internals.writes_to_each(parameters), places
        return now == (self._ids, self._writes, self._places)

    def after_the_step(self) -> contextlib.AbstractContextManager[Any]:
        """Put operations on the stream that took the step."""
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
