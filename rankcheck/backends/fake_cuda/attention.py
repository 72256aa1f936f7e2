"""Attention on DTensors. Torch knows how to shard only CUDA's attention kernels."""

from __future__ import annotations

import sys
from typing import Any

import torch


def attend(plain: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Run `scaled_dot_product_attention`. As on CUDA, shards of the batch or the heads need no collective."""
    dtensors = sys.modules.get("torch.distributed.tensor")
    if dtensors is None or not all(isinstance(each, dtensors.DTensor) for each in (query, key, value)):
        return plain(query, key, value, attn_mask, *args, **kwargs)
    mesh, whole, sequence = query.device_mesh, dtensors.Replicate(), query.dim() - 2
    split = [how if _splits_before(how, sequence) else whole for how in query.placements]
    if attn_mask is not None and not isinstance(attn_mask, dtensors.DTensor):
        attn_mask = dtensors.DTensor.from_local(attn_mask, mesh, [whole] * mesh.ndim)
    parts = [None if each is None else _part(each, query, split) for each in (query, key, value, attn_mask)]
    shape = torch.Size((*query.shape[:-1], value.shape[-1]))
    stride = torch.empty(shape, device="meta").stride()
    local = plain(*parts, *args, **kwargs).contiguous()
    result = dtensors.DTensor.from_local(local, mesh, split, shape=shape, stride=stride)
    # Context parallelism expects each rank's own part of the sequence back.
    wanted = [how if how.is_shard(sequence) else now for how, now in zip(query.placements, split)]
    return result if wanted == split else result.redistribute(mesh, wanted)


def _splits_before(placement: Any, dimension: int) -> bool:
    return bool(placement.is_shard() and placement.dim < dimension)


def _part(tensor: Any, query: Any, split: list[Any]) -> Any:
    """Return what goes with this rank's part of the query. A dimension that is broadcast stays whole."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    placements, of_gradient = [], []
    for how in split:
        dimension = how.dim + tensor.dim() - query.dim() if how.is_shard() else -1
        is_split = dimension >= 0 and (tensor.shape[dimension] > 1 or query.shape[how.dim] == 1)
        placements.append(Shard(dimension) if is_split else Replicate())
        of_gradient.append(Partial() if how.is_shard() and not is_split else placements[-1])
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(query.device_mesh, placements)
    return tensor.to_local(grad_placements=of_gradient)
