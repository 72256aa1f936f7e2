"""A barrier through a store."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from datetime import timedelta

from rankcheck._ranks import name_ranks
from rankcheck.errors import DistNetworkError, DistStoreError
from rankcheck.store.base import Store
from rankcheck.store.client import DEFAULT_TIMEOUT, seconds_of

_RANKS_PER_KEY = 62  # each rank adds its own bit to a counter, so the absent are found in a few requests
_logger = logging.getLogger("rankcheck.store")


def store_barrier(
    store: Store,
    rank: int,
    ranks: int | Sequence[int],
    name: str = "barrier",
    timeout: timedelta = DEFAULT_TIMEOUT,
    logging_interval: timedelta = timedelta(seconds=10),
) -> None:
    """Return when all of `ranks`, a count or a list, have called this as often with this `name`.

    The last to arrive releases the others, so each makes four requests however long it waits, and one more
    for each 62 ranks whenever it logs who is missing. Raise DistStoreError when the timeout is up.
    """
    members = range(ranks) if isinstance(ranks, int) else ranks
    if rank not in members:
        raise ValueError(f"rank {rank} is not among the {len(members)} ranks of this barrier")
    seconds, interval = seconds_of(timeout), seconds_of(logging_interval)
    if not interval:
        raise ValueError(f"logging_interval must be positive, not {logging_interval}")
    started = time.monotonic()
    key = f"{name}/{store.add(f'{name}/visits/{rank}', 1)}"
    word, bit = divmod(members.index(rank), _RANKS_PER_KEY)
    store.add(f"{key}/present/{word}", 1 << bit)
    if store.add(f"{key}/arrived", 1) == len(members):
        store.set(f"{key}/released", "1")
        return
    while not _is_set_within(store, f"{key}/released", min(interval, started + seconds - time.monotonic())):
        waited = time.monotonic() - started
        absent = _absent(store, key, members)
        who = name_ranks(absent) if absent else "the last rank to release it"
        if waited >= seconds:
            raise DistStoreError(f"timeout in {name}: rank {rank} waited {seconds:g} s for {who}")
        _logger.warning("rankcheck: rank %d has waited %.0f s in %s for %s", rank, waited, name, who)


def _is_set_within(store: Store, key: str, seconds: float) -> bool:
    try:
        store.wait([key], timedelta(seconds=max(seconds, 0.001)))
    except DistNetworkError:
        raise
    except RuntimeError:
        return False
    return True


def _absent(store: Store, key: str, members: Sequence[int]) -> list[int]:
    words = [store.add(f"{key}/present/{word}", 0) for word in range(-(-len(members) // _RANKS_PER_KEY))]
    return [rank for i, rank in enumerate(members) if not words[i // _RANKS_PER_KEY] >> i % _RANKS_PER_KEY & 1]
