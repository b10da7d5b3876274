"""This host's identity and addresses, and where a rank listens."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import socket
from pathlib import Path
from typing import NamedTuple

from ssp_coll._bootstrap.handshake import MAX_STRANGERS
from ssp_coll._common.log import log
from ssp_coll._errors import UsageError

_IFF_UP, _IFF_LOOPBACK, _IFF_RUNNING = 0x1, 0x8, 0x40
_HOST_ONLY_BRIDGES = ("docker", "virbr", "br-", "cni", "podman")
_BACKLOG = 65535  # The kernel lowers it to its limit. socket.SOMAXCONN is 128 in some builds.
_ADDRESS_BYTES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}  # In a sockaddr.


class Address(NamedTuple):
    interface: str
    ip: str
    loopback: bool
    megabits: int = 0
    """The interface's speed, or 0 if it reports none."""

    def __str__(self) -> str:
        speed = f", {self.megabits / 1000:g} Gb/s" if self.megabits else ""
        return f"{self.ip} ({self.interface}{speed})"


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


def local_addresses(sysfs: Path = Path("/sys")) -> list[Address]:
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
                    name, loopback = os.fsdecode(entry.name), bool(entry.flags & _IFF_LOOPBACK)
                    found.append(Address(name, ip, loopback, _megabits(name, sysfs)))
    libc.freeifaddrs(head)
    return found


def _megabits(interface: str, sysfs: Path) -> int:
    device = interface.partition(":")[0]  # An alias, such as eth0:1, has no folder.
    try:
        return max(int((sysfs / "class/net" / device / "speed").read_text()), 0)
    except (OSError, ValueError):
        return 0


def choose_addresses(
    addresses: list[Address], ifname: str | None, known_to_work: str = ""
) -> list[Address]:
    """What to offer other hosts, fastest first. `ifname` is the value of SSP_SOCKET_IFNAME."""

    def order(address: Address) -> tuple[bool, int, bool, bool]:
        untried = address.ip != known_to_work
        host_only = untried and address.interface.startswith(_HOST_ONLY_BRIDGES)
        return host_only, -address.megabits, untried, ":" in address.ip

    usable = sorted((address for address in addresses if not address.loopback), key=order)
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
    return chosen[:1] if ifname else chosen


def listen(host: str | None, port: int = 0) -> socket.socket:
    """Listens on one address, or with None on all of them."""
    both = host is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in (host or "") else socket.AF_INET
    listener = socket.create_server(
        (host or "", port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
    )
    listener.setblocking(False)
    return listener


def open_listener(
    *, one_host: bool, ifname: str | None, known_to_work: str = ""
) -> tuple[socket.socket, list[str]]:
    """A listener on a free port, and the addresses that lead to it."""
    if one_host:
        log.info("listening on loopback, since all ranks are on this host")
        try:
            return listen("127.0.0.1"), ["127.0.0.1"]
        except OSError:
            return listen("::1"), ["::1"]
    chosen = choose_addresses(local_addresses(), ifname, known_to_work)
    why = f"as SSP_SOCKET_IFNAME is {ifname}" if ifname else "fastest first"
    log.info("offering other hosts %s, %s", ", ".join(map(str, chosen)), why)
    addresses = [address.ip for address in chosen]
    return listen(addresses[0] if ifname else None), addresses


def ip_of(socket_address: tuple[str, ...]) -> str:
    """An IPv4 address in its own form, also if an IPv6 socket reported it."""
    return socket_address[0].removeprefix("::ffff:")


def has_better_address(ip: str, ifname: str | None) -> bool:
    """Whether this host would rather be called at another of its addresses than `ip`."""
    addresses = local_addresses()
    used = next((each for each in addresses if each.ip == ip and not each.loopback), None)
    try:
        return used is not None and choose_addresses(addresses, ifname, ip)[0] != used
    except UsageError:
        return False


def allow_descriptors(ranks: int) -> None:
    """Raises the soft limit on open files, which is often 1,024, to what the job needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 4 * ranks + MAX_STRANGERS + 256
    if soft < needed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))
