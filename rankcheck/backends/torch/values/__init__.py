"""Read tensors for the value checks. `hooks` sees the program, and `rankcheck.checks.values` compares."""

from rankcheck.backends.torch.values.hooks import check_values

__all__ = ["check_values"]
