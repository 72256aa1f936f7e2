"""Look at what this rank puts into each sum, before it is mixed with the other ranks' values."""

from __future__ import annotations

from time import perf_counter, thread_time
from typing import Any

import torch

from rankcheck.backends.torch.ops import flat
from rankcheck.backends.torch.values import internals
from rankcheck.backends.torch.values.checksums import device_seconds, readable, sample
from rankcheck.checks.values import Allowance, Reduction
from rankcheck.fingerprint import from_bytes
from rankcheck.model import Call

# Where each op has its input. The first argument is the dispatcher's own.
_INPUT = {"all_reduce": 1, "all_reduce_coalesced": 1, "reduce": 1, "reduce_scatter": 2, "reduce_scatter_tensor": 2}
_SUMS = ("sum", "avg", "premul_sum")  # an infinity is the usual way to abstain from a min or a max
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SHARE, _FIRST_SECONDS = 0.0005, 0.02  # of the running time, and before that counts
_SAMPLE = 1 << 14  # elements. A NaN from a batch fills most of a gradient, so a sample finds it.
_HOST_BYTES_PER_SECOND = 1e10
_MAX_TENSORS = 4  # of one call
_MAX_KEPT = 1024  # a program may stop taking steps, and go on reducing
_MAX_KNOWN = 1024


class Screen:
    """The reductions since the last step.

    The first one, and the first of each backward pass, are always sampled. The others are read while the allowance
    lasts, and in full while it is ample.
    """

    def __init__(self) -> None:
        self._allowance = Allowance(_SHARE, _FIRST_SECONDS, perf_counter())
        self._inputs: dict[bytes, int] = {}  # by fingerprint; 0 for a call that is no sum
        self._sums: list[tuple[Reduction, Any]] = []
        self._position = 0
        self._backward: int | None = -1
        self._complete = True

    def look_at(self, call: Call, arguments: tuple[Any, ...], backward: int | None) -> None:
        body = call.request.body
        if not (self._inputs[body] if body in self._inputs else self._learn(call)):
            return
        self._position += 1
        is_first = backward != self._backward and (backward is not None or self._backward == -1)
        if len(self._sums) >= _MAX_KEPT or not (is_first or self._allowance.seconds > 0):
            self._complete = False
            return
        began = thread_time()  # not the clock's: on a busy host, one lost time slice would use up the allowance
        tensors = flat(arguments[self._inputs.get(body, 1)])
        self._complete &= len(tensors) <= _MAX_TENSORS
        with internals.Unobserved():
            for tensor in map(readable, tensors[:_MAX_TENSORS]):
                # A single number outside backward is a metric, and feeds no parameter.
                if tensor is not None and tensor.dtype in _FLOATS and (backward is not None or tensor.numel() > 1):
                    self._sums.append((Reduction(call, self._position, backward), self._sum(tensor)))
                    self._backward = backward if is_first else self._backward
        self._allowance.seconds -= thread_time() - began

    def take(self) -> tuple[list[tuple[Reduction, Any]], bool]:
        """Return the sums, and whether they cover everything, and begin the next step."""
        taken = self._sums, self._complete
        self._sums, self._position, self._backward, self._complete = [], 0, -1, True
        self._allowance.accrue(perf_counter())
        return taken

    def _sum(self, tensor: Any) -> Any:
        seconds = device_seconds(tensor) or tensor.nbytes / _HOST_BYTES_PER_SECOND
        # The host would copy half precision to sum it in single, and float16 would overflow if it did not.
        copies = tensor.is_cpu and tensor.dtype is torch.float16 and tensor.numel() > 32 * _SAMPLE
        if tensor.numel() > _SAMPLE and (copies or self._allowance.seconds - seconds < _FIRST_SECONDS / 2):
            tensor, self._complete = sample(tensor, _SAMPLE), False
        self._allowance.seconds -= device_seconds(tensor)
        return tensor.sum(dtype=torch.float32) if tensor.dtype is torch.float16 else tensor.sum()

    def _learn(self, call: Call) -> int:
        if len(self._inputs) >= _MAX_KNOWN:
            self._inputs.clear()
        request = call.request
        is_sum = request.op in _INPUT and from_bytes(request.body).reduce_op in _SUMS
        position = self._inputs[request.body] = _INPUT[request.op] if is_sum else 0
        return position
