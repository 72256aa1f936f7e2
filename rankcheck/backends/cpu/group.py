"""A group of ranks, with a backend for each device type."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from rankcheck.backends.cpu.array_calls import ArrayCall, ArrayMethods, Work, device_of
from rankcheck.backends.cpu.registry import Backend, BackendOptions, backends_by_device, make_backend
from rankcheck.backends.cpu.wrapper import Finished, backend_method, finish
from rankcheck.errors import DistBackendError, DistError, DistNetworkError, DistStoreError
from rankcheck.store import PrefixStore, Store, seconds_of, store_barrier

DEFAULT_TIMEOUT = timedelta(minutes=30)


class ProcessGroup(ArrayMethods):
    """Ranks 0 to `size` - 1, which meet through `store`. It needs no default group, and has no global ranks.

    The constructor returns when every rank has called it.
    """

    _global_ranks: Sequence[int] = ()
    _purpose = "ProcessGroup"
    group_name = ""

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta = DEFAULT_TIMEOUT,
        backend: str = Backend.EMBEDDED,
        pg_options: object = None,
    ) -> None:
        self._rank, self._size = check_rank(rank, size)
        check_timeout(timeout)
        self.timeout = timeout
        self._names = backends_by_device(backend)
        self._config = backend.lower()
        self._backends: dict[str, Any] = {}
        self._is_shut_down = False
        try:
            self._connect(store, pg_options)
        except BaseException:
            self.shutdown()
            raise

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        """Return the name of the backend, as it was given but in lower case."""
        return self._config

    def abort(self) -> None:
        """End the calls in flight with an error, and refuse further ones. Any thread may call this."""
        for backend in list(self._backends.values()):
            if hasattr(backend, "abort"):
                backend.abort()

    def shutdown(self) -> None:
        """Leave the group, and close its connections."""
        self._is_shut_down = True
        while self._backends:
            if hasattr(backend := self._backends.popitem()[1], "shutdown"):
                backend.shutdown()

    def __repr__(self) -> str:
        return f"<ProcessGroup {self._config}, rank {self._rank} of {self._size}>"

    def _connect(self, store: Store, pg_options: object) -> None:
        ranks = self._global_ranks or range(self._size)
        with store_errors():
            # A store can outlive a group, so the keys hold how often this rank has come.
            store = PrefixStore(f"group/{self._size}/{store.add(f'group/{self._size}/visits/{self._rank}', 1)}", store)
            store_barrier(store, ranks[self._rank], ranks, self._purpose, self.timeout)
        for name in dict.fromkeys(self._names.values()):
            place = (self._rank, self._size, self.timeout, self.group_name, list(self._global_ranks))
            with store_errors() if name in (Backend.EMBEDDED, Backend.GLOO) else contextlib.nullcontext():
                self._backends[name] = make_backend(name, BackendOptions(PrefixStore(name, store), *place), pg_options)

    def _submit(self, call: ArrayCall, async_op: bool) -> Work:
        backend = self._backends[self._route(call)]
        return finish(backend_method(backend, call)(*call.arguments) or Finished(), call, async_op)

    def _route(self, call: ArrayCall) -> str:
        """Return the name of the backend for a call."""
        if self._is_shut_down:
            raise DistBackendError("the group has been destroyed")
        if not call.own:
            return self._names.get("cpu") or next(iter(self._names.values()))
        device = device_of(call.own[0])
        if device not in self._names:
            has = ",".join(map(":".join, self._names.items()))
            raise DistBackendError(f"{call.form} was given an array on {device}, for which {has} has no backend")
        return self._names[device]


def check_rank(rank: int, size: int) -> tuple[int, int]:
    rank, size = operator.index(rank), operator.index(size)
    if size < 1:
        raise ValueError(f"the number of ranks must be at least 1, not {size}")
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} is out of range: {size} ranks are numbered 0 to {size - 1}")
    return rank, size


def check_timeout(timeout: timedelta) -> None:
    if not seconds_of(timeout):
        raise ValueError(f"a timeout must be positive, not {timeout}")


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    """Give the failures of a store that is not ours, or of a socket, our own classes."""
    try:
        yield
    except DistError:
        raise
    except OSError as error:
        raise DistNetworkError(f"the ranks could not connect: {error}") from error
    except RuntimeError as error:
        raise DistStoreError(f"the store failed: {error}") from error
