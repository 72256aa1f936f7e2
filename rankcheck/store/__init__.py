"""Key-value stores through which ranks meet."""

from rankcheck.store.barrier import store_barrier
from rankcheck.store.base import Store
from rankcheck.store.memory import HashStore
from rankcheck.store.prefix import PrefixStore
from rankcheck.store.tcp import TCPStore

__all__ = ["HashStore", "PrefixStore", "Store", "TCPStore", "store_barrier"]
