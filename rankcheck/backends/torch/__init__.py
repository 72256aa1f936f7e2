"""The adapter for torch: Gloo, NCCL and whatever else is behind a ProcessGroup."""

from rankcheck.backends.torch.lifecycle import switch_on, unwrap, wrap

__all__ = ["switch_on", "unwrap", "wrap"]
