"""From `init_process_group`'s arguments to a store, a rank and a world size."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from urllib.parse import parse_qsl, urlsplit

from rankcheck.backends.cpu import check_rank, store_errors
from rankcheck.store import PrefixStore, Store, TCPStore

_LINGER = timedelta(seconds=5)
_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

# It outlives its world, since the other ranks may be starting the next one already.
_served: dict[tuple[int, str, int], TCPStore] = {}


@dataclass(frozen=True)
class Membership:
    store: Store  # this world's own keys
    rank: int
    size: int
    client: TCPStore | None = None  # if the store is ours, and so ends with rank 0

    def leave(self, patiently: bool) -> None:
        """Keep the store up for a moment, for ranks that are still making a group that rank 0 is not in."""
        if self.client is None:
            return
        with contextlib.suppress(RuntimeError):
            self.client.set_timeout(_LINGER)
            if self.store.add("left", 1) == self.size:
                self.store.set("all left", "1")
            elif self.rank == 0 and patiently:
                self.store.wait(["all left"], _LINGER)
        if self.rank != 0:
            self.client.close()


def rendezvous(init_method: str | None, store: Store | None, rank: int, size: int, timeout: timedelta) -> Membership:
    client = None
    if store is None:
        host, port, rank, size = _read_url(init_method or "env://", rank, size)
        rank, size = check_rank(rank, size)
        if os.environ.get(_AGENT_STORE) == "True" and os.environ.get("MASTER_PORT") == str(port):
            with store_errors():  # torchrun holds the port, with a store that only torch's client can talk to
                import_module("torch")  # first, since it may switch rankcheck on, which needs the whole adapter
                from rankcheck.backends.torch import connect_to_store

                store = connect_to_store(host, port, timeout)
        else:
            store = client = _serve(host, port, timeout) if rank == 0 else TCPStore(host, port, timeout=timeout)
    elif init_method is not None:
        raise ValueError("give init_method or store, not both")
    elif -1 in (rank, size):
        raise ValueError("with a store, rank and world_size must be given too")
    rank, size = check_rank(rank, size)
    prefix = f"world/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{size}"
    assert store is not None
    with store_errors():
        visit = store.add(f"{prefix}/visits/{rank}", 1)
    return Membership(PrefixStore(f"{prefix}/{visit}", store), rank, size, client)


def _serve(host: str, port: int, timeout: timedelta) -> TCPStore:
    key = (os.getpid(), host, port)
    if key not in _served:
        while _served:
            _served.popitem()[1].close()
        _served[key] = TCPStore(host, port, is_master=True, timeout=timeout)
    _served[key].set_timeout(timeout)
    return _served[key]


def _read_url(init_method: str, rank: int, size: int) -> tuple[str, int, int, int]:
    url = urlsplit(init_method)
    query = dict(parse_qsl(url.query))
    if url.scheme not in ("env", "tcp"):
        raise ValueError(f"init_method must be env:// or tcp://HOST:PORT, not {init_method!r}")

    def number(given: int, name: str) -> int:
        if given != -1:
            return given
        if name in query:
            return _integer(name, query[name])
        if url.scheme == "tcp":
            raise ValueError(f"init_process_group needs {name} with {init_method}")
        return _integer(name.upper(), _variable(name.upper()))

    rank, size = number(rank, "rank"), number(size, "world_size")
    if url.scheme == "env":
        host, port = _variable("MASTER_ADDR"), _integer("MASTER_PORT", _variable("MASTER_PORT"))
    else:
        host, _, digits = url.netloc.rpartition(":")
        if not host or not digits.isdigit():
            raise ValueError(f"{init_method!r} should be of the form tcp://HOST:PORT")
        port = int(digits)
    if port == 0 and size != 1:
        raise ValueError("the store needs a port that the other ranks know, so it cannot be 0")
    return host, port, rank, size


def _variable(name: str) -> str:
    if value := os.environ.get(name):
        return value
    raise ValueError(f"init_process_group needs the environment variable {name}. `rankcheck run -n N` sets it")


def _integer(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} must be an integer, not {text!r}") from None
