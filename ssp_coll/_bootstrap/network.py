"""This host's identity and addresses, and where a rank listens."""

from __future__ import annotations

import contextlib
import ctypes
import resource
import socket
from pathlib import Path
from typing import NamedTuple

from ssp_coll._bootstrap.handshake import MAX_STRANGERS
from ssp_coll._errors import UsageError

_IFF_UP, _IFF_LOOPBACK, _IFF_RUNNING = 0x1, 0x8, 0x40
_HOST_ONLY_BRIDGES = ("docker", "virbr", "br-", "cni", "podman")
_ADDRESS_BYTES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}  # In a sockaddr.


class Address(NamedTuple):
    interface: str
    ip: str
    loopback: bool


class _IfAddrs(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def host_identity() -> str:
    """Equal for processes that share a kernel boot and a network namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/net').stat().st_ino}"
    except OSError:
        return socket.gethostname()


def local_addresses() -> list[Address]:
    """The addresses of running interfaces, without link-local IPv6 ones."""
    libc = ctypes.CDLL(None, use_errno=True)
    head = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(head)):
        raise OSError(ctypes.get_errno(), "getifaddrs failed")
    found = []
    pointer = head.value
    while pointer:
        entry = _IfAddrs.from_address(pointer)
        pointer = entry.next
        if not entry.address or ~entry.flags & (_IFF_UP | _IFF_RUNNING):
            continue
        family = ctypes.c_ushort.from_address(entry.address).value
        for known, where in _ADDRESS_BYTES.items():
            if family == known:
                ip = socket.inet_ntop(family, ctypes.string_at(entry.address, where.stop)[where])
                if not ip.startswith("fe80:"):
                    found.append(
                        Address(entry.name.decode(), ip, bool(entry.flags & _IFF_LOOPBACK))
                    )
    libc.freeifaddrs(head)
    return found


def choose_addresses(addresses: list[Address], ifname: str | None) -> list[str]:
    """What to offer other hosts, best first. `ifname` is the value of SSP_SOCKET_IFNAME."""
    usable = sorted(
        (address for address in addresses if not address.loopback),
        key=lambda address: (address.interface.startswith(_HOST_ONLY_BRIDGES), ":" in address.ip),
    )
    if ifname is None:
        chosen = usable
    elif ifname.startswith("^"):
        excluded = tuple(ifname[1:].split(","))
        chosen = [address for address in usable if not address.interface.startswith(excluded)]
    else:
        chosen = []
        for name in ifname.split(","):
            exact = [address for address in usable if address.interface == name]
            chosen += exact or [address for address in usable if address.interface.startswith(name)]
    if not chosen:
        names = ", ".join(dict.fromkeys(address.interface for address in usable)) or "none"
        matching = f" that matches SSP_SOCKET_IFNAME={ifname!r}" if ifname else ""
        raise UsageError(
            f"The job spans hosts, but {socket.gethostname()} has no running interface with an "
            f"address{matching} (it has: {names})",
            code="E107",
            fix="Set SSP_SOCKET_IFNAME to an interface that the other hosts can reach.",
        )
    return [address.ip for address in (chosen[:1] if ifname else chosen)]


def listen(host: str | None, port: int = 0) -> socket.socket:
    """Listens on one address, or with None on all of them."""
    both = host is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in (host or "") else socket.AF_INET
    listener = socket.create_server(
        (host or "", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )
    listener.setblocking(False)
    return listener


def open_listener(*, one_host: bool, ifname: str | None) -> tuple[socket.socket, list[str]]:
    """A listener on a free port, and the addresses that lead to it."""
    if one_host:
        try:
            return listen("127.0.0.1"), ["127.0.0.1"]
        except OSError:
            return listen("::1"), ["::1"]
    addresses = choose_addresses(local_addresses(), ifname)
    return listen(addresses[0] if ifname else None), addresses


def allow_descriptors(ranks: int) -> None:
    """Raises the soft limit on open files, which is often 1,024, to what the job needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 4 * ranks + MAX_STRANGERS + 256
    if soft < needed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))
