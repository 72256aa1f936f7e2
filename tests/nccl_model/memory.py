"""A device's memory, which its rank and the fabric both map."""

import mmap
from typing import NamedTuple

import torch

CAPACITY = 1 << 35  # only pages that are written cost anything
MAX_STREAMS = 1 << 15
COUNTERS_SIZE = MAX_STREAMS * 3 * 8
QUEUED, FINISHED, IS_CAPTURING = range(3)  # `Counters` in shim.cpp


class View(NamedTuple):
    """Where a tensor is."""

    offset: int
    nbytes: int
    shape: tuple
    strides: tuple
    dtype: torch.dtype


class Memory:
    """A mark is a point on a stream: the stream's id, then 32 bits of how many steps come before it."""

    def __init__(self, descriptor):
        self.bytes = mmap.mmap(descriptor, CAPACITY)
        self.counters = memoryview(self.bytes)[:COUNTERS_SIZE].cast("q", (MAX_STREAMS, 3))
        self.address = torch.frombuffer(self.bytes, dtype=torch.uint8, count=1).data_ptr()

    def end_of(self, stream):
        return stream << 32 | self.counters[stream, QUEUED]

    def has_passed(self, mark):
        return self.counters[mark >> 32, FINISHED] >= mark & 0xFFFFFFFF

    def holds(self, tensor):
        return not tensor.is_cpu or 0 <= tensor.data_ptr() - self.address < CAPACITY

    def view(self, tensor):
        offset = tensor.data_ptr() - self.address if tensor.numel() else 0
        return View(offset, tensor.nbytes, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def tensor(self, view):
        """Return a CPU tensor on the same bytes."""
        if not view.nbytes:
            return torch.empty(view.shape, dtype=view.dtype)
        count = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides))
        flat = torch.frombuffer(self.bytes, dtype=view.dtype, count=count, offset=view.offset)
        return flat.as_strided(view.shape, view.strides)


def convert(value, kind, function):
    """Apply `function` to each `kind` in an op's arguments or results."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: convert(item, kind, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(convert(item, kind, function) for item in value)
    return value


def tensors_in(value):
    found = []
    convert(value, torch.Tensor, found.append)
    return found


def run_on_cpu(op, arguments, keywords):
    """Each `out=` is filled through a fresh tensor, since some kernels use theirs as scratch space of another size."""
    names = [argument.name for argument in op._schema.arguments if argument.is_out]
    fresh = {name: keywords[name].new_empty(0) for name in names if isinstance(keywords[name], torch.Tensor)}
    results = op(*arguments, **keywords | fresh)
    filled = {id(tensor): keywords[name].resize_(tensor.shape).copy_(tensor) for name, tensor in fresh.items()}
    return convert(results, torch.Tensor, lambda result: filled.get(id(result), result))
