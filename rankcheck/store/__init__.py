"""Key-value stores through which ranks meet."""

from rankcheck.store.base import Store

__all__ = ["Store"]
