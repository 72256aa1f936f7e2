"""Words for torch's own kinds of value, for a report's variables. None of the user's code is run."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import data

from rankcheck.backends.torch import internals


def describe(value: Any) -> str | None:
    kind = type(value)
    if kind is torch.Size:
        return str(list(value))
    if kind is torch.dtype:
        return str(value)
    if kind is data.DataLoader and _has_plain_length(value):
        return f"DataLoader of {len(value)}"
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        try:
            shape = internals.shape_without_hooks(value)
        except RuntimeError:  # a nested tensor has no one shape
            return None
        # A scalar that wants a gradient and comes from nothing is what a loss looks like when it is cut off.
        is_leaf = kind is torch.Tensor and not shape and internals.is_leaf_without_hooks(value)
        return f"{'leaf ' * is_leaf}tensor {shape}"
    return None


def _has_plain_length(loader: Any) -> bool:
    if type(loader.batch_sampler) is not data.BatchSampler:
        return False
    sampler = loader.batch_sampler.sampler
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return type(sampler.data_source) in (list, range, torch.Tensor, data.TensorDataset)
    return type(sampler) is data.DistributedSampler
