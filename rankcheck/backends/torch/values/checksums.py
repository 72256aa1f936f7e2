"""Reduce tensors to single numbers where they live, and fetch those without making the host wait."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rankcheck.backends.torch.values.internals import local_part

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROW = 1021  # a sum along rows runs at the speed of memory. The length is odd, so a flipped sign always shows.
_MAX_TERMS = 1 << 15  # that are weighted one by one: the elements of a small tensor, or the rows of a larger one
_CHUNK_BYTES = 16 << 20  # the most that is ever copied, which happens only to a tensor that is not contiguous
_RUN = 64  # a sample is made of runs of neighbours, since memory is read by the line
_MIXER = 0x5851F42D4C957F2D
_DEVICE_BYTES_PER_SECOND = 2e11  # a slow GPU's. Timing the device would mean waiting for it.


def readable(tensor: Any) -> Any:
    """Return the plain tensor that holds this rank's data, or None if it is not one that can safely be read."""
    tensor = local_part(tensor)
    if not isinstance(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout is not torch.strided:
        return None
    if tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    try:
        if not (tensor.numel() and tensor.untyped_storage().nbytes()):  # sharding frees storage, and leaves the shape
            return None
    except RuntimeError:  # it has no storage, as under torch.func
        return None
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def device_seconds(tensor: Any) -> float:
    """Estimate how long a GPU takes to read a tensor."""
    return tensor.nbytes / _DEVICE_BYTES_PER_SECOND if tensor.is_cuda else 0.0


class Checksummer:
    """Sums of a tensor's bits, weighted by position. Integers wrap, so the order of adding does not matter."""

    def __init__(self) -> None:
        self.device_seconds = 0.0
        self._weights: dict[Any, Any] = {}

    def of(self, tensor: Any) -> Any:
        self.device_seconds += device_seconds(tensor)
        total = None
        for chunk in _chunks(tensor.view(_WORDS[tensor.itemsize])):
            terms = chunk.reshape(-1)
            if len(terms) > _MAX_TERMS:
                whole = len(terms) // _ROW * _ROW
                terms = torch.cat([terms[:whole].view(-1, _ROW).sum(1, dtype=terms.dtype), terms[whole:]])
            part = (terms * self._weights_on(terms.device)[: len(terms)]).sum()
            total = part if total is None else total * _MIXER + part
        return total

    def _weights_on(self, device: Any) -> Any:
        if device not in self._weights:
            numbers = torch.arange(1, _MAX_TERMS + 1, device=device) * _MIXER
            self._weights[device] = (numbers ^ (numbers >> 29)) * _MIXER | 1
        return self._weights[device]


def sample(tensor: Any, most: int) -> Any:
    """Return a view of about `most` elements from all over a tensor."""
    count = tensor.numel()
    if count <= most:
        return tensor
    if not tensor.is_contiguous():
        return tensor[:: -(-count // most)]
    runs = most // _RUN
    return tensor.as_strided((runs, _RUN), ((count - _RUN) // (runs - 1), 1))


def rough_checksum(tensor: Any, most: int) -> Any:
    """Sum the bits of a sample. That is enough for evidence, at a small part of the cost."""
    word = _WORDS[tensor.itemsize]
    return sample(tensor, most).view(word).sum(dtype=word)


def is_of_zeros(rough: int) -> bool:
    """Only the sign bits of negative zeros are left in such a sum."""
    return rough in (0, -(1 << 7), -(1 << 15), -(1 << 31), -(1 << 63))


def extremes(tensor: Any) -> Iterator[Any]:
    for chunk in _chunks(tensor):
        yield from torch.aminmax(chunk)


def _chunks(tensor: Any) -> Iterator[Any]:
    if tensor.nbytes <= _CHUNK_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in tensor.split(max(1, len(tensor) * _CHUNK_BYTES // tensor.nbytes)):
            yield from _chunks(part)


class Reading:
    """Single numbers on their way to the host. Any of them may be None."""

    def __init__(self, scalars: Sequence[Any]) -> None:
        self._numbers: list[Any] = [None] * len(scalars)
        self._copies: list[tuple[list[int], Any, Any]] = []
        by_device: dict[Any, list[int]] = {}
        for position, scalar in enumerate(scalars):
            if scalar is not None and scalar.is_cpu:
                self._numbers[position] = scalar.item()
            elif scalar is not None:
                by_device.setdefault(scalar.device, []).append(position)
        for device, positions in by_device.items():
            copy = torch.stack([scalars[position] for position in positions]).to("cpu", non_blocking=True)  # pinned
            self._copies.append((positions, copy, torch.cuda.current_stream(device).record_event()))

    def poll(self) -> None:
        """Take what has arrived. Asking a device would spoil a graph capture, so only the training thread does."""
        while self._copies and self._copies[-1][2].query():
            positions, copy, _ = self._copies[-1]
            for position, number in zip(positions, copy.tolist()):
                self._numbers[position] = number
            self._copies.pop()

    @property
    def numbers(self) -> list[Any] | None:
        return None if self._copies else self._numbers
