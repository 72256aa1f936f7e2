"""Test whether parameters are finite. That reads them all, so it is done only after a suspicious reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rankcheck.backends.torch.values.checksums import Reading, device_seconds, extremes, readable


class FinitenessTest:
    def __init__(self, parameters: Sequence[Any]) -> None:
        tensors = {id(parameter): readable(parameter) for parameter in parameters}
        floats = {key: t for key, t in tensors.items() if t is not None and t.is_floating_point() and t.itemsize > 1}
        found = [(key, extreme) for key, tensor in floats.items() for extreme in extremes(tensor)]
        self.reading = Reading([extreme for _, extreme in found])
        self.device_seconds = sum(map(device_seconds, floats.values()))
        self._ids = [key for key, _ in found]

    def failed(self, numbers: Sequence[float]) -> set[int]:
        """Return the ids of the parameters that are not finite, given the numbers of `reading`."""
        return {key for key, number in zip(self._ids, numbers) if not math.isfinite(number)}
