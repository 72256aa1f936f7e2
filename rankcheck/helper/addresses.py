"""Choose where the helper listens."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rankcheck.errors import DistNetworkError

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


class Choice(NamedTuple):
    bind: str
    advertised: str
    reason: str
    named: bool = False  # by the user, so it stands even if the job turns out to be on one host


def choose_address(interface: str, master: str, environment: Mapping[str, str] = os.environ) -> Choice:
    """Take `interface`, else GLOO_SOCKET_IFNAME, else the route to `master`, the store's host."""
    gloo = environment.get("GLOO_SOCKET_IFNAME", "")
    for variable, names in (("RANKCHECK_SOCKET_IFNAME", interface), ("GLOO_SOCKET_IFNAME", gloo)):
        if name := names.split(",")[0].strip():
            address = _interface_address(name, variable, prefer_ipv6=":" in master)
            return Choice(address, address, f"{variable}={name}", named=True)
    local, world = environment.get("LOCAL_WORLD_SIZE"), environment.get("WORLD_SIZE")
    if local and local == world and ":" not in master:
        return Choice(LOOPBACK, LOOPBACK, "the job is on one host")
    try:
        address = _route_to(master or socket.gethostname())
    except OSError as error:
        if not master:
            return Choice(LOOPBACK, LOOPBACK, "this host's name does not resolve")
        raise DistNetworkError(f"there is no route to the master, {master}: {error}") from None
    if master and is_loopback(address) and not is_loopback(master):
        # The master's name is loopback in its own /etc/hosts, but other hosts reach it by that name.
        return Choice("::" if ":" in address else "0.0.0.0", master, f"this host is {master}")
    return Choice(address, address, f"the route to {master or 'this host'}")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def network_identity() -> str:
    """Return a name that two processes share only if they share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{socket.gethostname()}"
    except OSError:
        return socket.gethostname()


def listen(addresses: list[str], ports: range | None) -> list[socket.socket]:
    """Listen on one port of all the addresses."""
    failure: OSError | None = None
    for port in ports or [0] * 4:
        with contextlib.ExitStack() as opened:
            listeners: list[socket.socket] = []
            try:
                for address in addresses:
                    family, _, _, _, where = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
                    listeners.append(opened.enter_context(socket.create_server(where, family=family, backlog=1024)))
                    port = listeners[0].getsockname()[1]
            except OSError as error:
                failure = error
                continue
            opened.pop_all()
            return listeners
    among = f" at any port of RANKCHECK_PORTS={ports[0]}-{ports[-1]}" if ports else ""
    raise DistNetworkError(f"cannot listen on {addresses[0]}{among}: {failure and failure.strerror}")


def _route_to(host: str) -> str:
    found = socket.getaddrinfo(host.strip("[]"), 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(where)  # sends nothing: it only makes the kernel pick a route
        return str(probe.getsockname()[0])


def _interface_address(name: str, variable: str, prefer_ipv6: bool) -> str:
    names = [known for _, known in socket.if_nameindex()]
    if name not in names:
        raise DistNetworkError(f"{variable}={name} names no interface; this host has {', '.join(names)}")
    found = [_ipv4_of(name), _ipv6_of(name)]
    for address in reversed(found) if prefer_ipv6 else found:
        if address:
            return address
    if name.startswith("lo"):  # outside Linux neither look-up works
        return LOOPBACK
    raise DistNetworkError(f"{variable}={name} names an interface that has no address")


def _ipv4_of(name: str) -> str | None:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24])
    except OSError:
        return None


def _ipv6_of(name: str) -> str | None:
    with contextlib.suppress(OSError):
        for row in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            address = ipaddress.IPv6Address(int(row[0], 16))
            if row[-1] == name and not address.is_link_local:
                return str(address)
    return None
