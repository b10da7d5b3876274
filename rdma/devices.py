"""A host's RDMA ports and where they sit, as sysfs shows them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

SYSFS = Path("/sys")
_MAX_GID_INDEX = 255  # a route holds the index in one byte


@dataclass(frozen=True)
class Gid:
    index: int
    address: IPv4Address | IPv6Address
    kind: str
    """`RoCE v2`, or `IB/RoCE v1`."""
    interface: str

    @property
    def is_routable(self) -> bool:
        return self.kind == "RoCE v2" and not self.address.is_link_local


@dataclass(frozen=True)
class PKey:
    """An entry of a port's table of partitions."""

    index: int = 0
    value: int = 0xFFFF

    @property
    def partition(self) -> int:
        return self.value & 0x7FFF

    @property
    def is_full_member(self) -> bool:
        """Two limited members of a partition cannot talk to each other."""
        return self.value != self.partition


class PciDistance(IntEnum):
    """What traffic between two PCI devices has to cross."""

    SWITCH = 1
    """Only PCIe switches."""
    CPU = 2
    """The processor of one NUMA node."""
    NODES = 3
    """The link between NUMA nodes."""


@dataclass(frozen=True)
class PciLocation:
    """Where a PCI device sits. A virtual device has neither a path nor a node."""

    pci_path: tuple[str, ...] = ()
    """The host bridge, the bridges below it, and the device's own address."""
    numa_node: int | None = None

    def shared_bridges(self, other: PciLocation) -> int:
        """Counts the host bridge too, so two devices under one switch share more than one."""
        count = 0
        for mine, theirs in zip(self.pci_path, other.pci_path, strict=False):
            if mine != theirs:
                break
            count += 1
        return count

    def farthest(self, others: Sequence[PciLocation]) -> PciDistance | None:
        """The distance to the farthest of `others`. None without any, or if one is virtual."""
        if not others or not all(each.pci_path for each in (self, *others)):
            return None
        if any(other.numa_node != self.numa_node for other in others):
            return PciDistance.NODES
        below_one_port = all(self.shared_bridges(other) > 1 for other in others)
        return PciDistance.SWITCH if below_one_port else PciDistance.CPU


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    node_type: str
    """`CA` for InfiniBand and RoCE adapters, `RNIC` for iWARP."""
    link_layer: str
    """`InfiniBand` or `Ethernet`."""
    state: str
    gigabits: float
    lid: int
    gids: tuple[Gid, ...]
    location: PciLocation

    def __str__(self) -> str:
        return f"{self.device} port {self.number}"


@dataclass(frozen=True)
class NumaNode:
    cpus: frozenset[int]
    distances: dict[int, int]


def read_text(path: Path) -> str:
    """An attribute, or "" for one that is absent or, like an unused GID's type, unreadable."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_ports(sysfs: Path = SYSFS) -> list[Port]:
    """Every port, in the order of the PCI tree, which is the same on like hosts."""
    ports = [_read_port(folder) for folder in sysfs.glob("class/infiniband/*/ports/[0-9]*")]
    return sorted(ports, key=lambda port: (port.location.pci_path, port.device, port.number))


def read_pkeys(port: Port, sysfs: Path = SYSFS) -> Iterator[PKey]:
    """The entries in use, one at a time, since reading one can take a call to the firmware."""
    folder = sysfs / f"class/infiniband/{port.device}/ports/{port.number}/pkeys"
    for index in itertools.count():
        if not (text := read_text(folder / str(index))):
            return
        if (pkey := PKey(index, int(text, 16))).partition:
            yield pkey


def read_pci_location(address: str, sysfs: Path = SYSFS) -> PciLocation:
    """The location of a device like `0000:3b:00.0`, also as CUDA or NVML spell it."""
    domain, _, rest = address.lower().partition(":")
    return _read_location(sysfs / "bus/pci/devices" / f"{domain.lstrip('0').zfill(4)}:{rest}")


def read_numa_nodes(sysfs: Path = SYSFS) -> dict[int, NumaNode]:
    folders = {int(path.name[4:]): path for path in sysfs.glob("devices/system/node/node[0-9]*")}
    nodes = {}
    for number, folder in sorted(folders.items()):
        distances = map(int, read_text(folder / "distance").split())
        nodes[number] = NumaNode(
            _parse_cpu_list(read_text(folder / "cpulist")),
            dict(zip(sorted(folders), distances, strict=False)),
        )
    return nodes


def _parse_cpu_list(text: str) -> frozenset[int]:
    spans = [span.split("-") for span in text.split(",") if span]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _read_location(link: Path) -> PciLocation:
    if not link.exists():
        return PciLocation()
    below_root = link.resolve().parts[::-1]
    depth = next((i for i, part in enumerate(below_root) if part.startswith("pci")), -1)
    node = read_text(link / "numa_node")
    return PciLocation(below_root[: depth + 1][::-1], int(node) if node.isdigit() else None)


def _read_port(folder: Path) -> Port:
    device = folder.parent.parent
    return Port(
        device=device.name,
        number=int(folder.name),
        node_type=read_text(device / "node_type").rpartition(": ")[2],
        link_layer=read_text(folder / "link_layer"),
        state=read_text(folder / "state").rpartition(": ")[2],
        gigabits=float(read_text(folder / "rate").partition(" ")[0] or 0),
        lid=int(read_text(folder / "lid") or "0", 16),
        gids=_read_gids(folder),
        location=_read_location(device / "device"),
    )


def _read_gids(port: Path) -> tuple[Gid, ...]:
    gids = []
    for index in range(_MAX_GID_INDEX + 1):
        text = read_text(port / f"gids/{index}")
        if not text:
            break
        if text.endswith("0000:0000:0000:0000") and text.startswith(("0000:", "fe80:")):
            continue
        address = IPv6Address(text)
        kind = read_text(port / f"gid_attrs/types/{index}") or "IB/RoCE v1"
        interface = read_text(port / f"gid_attrs/ndevs/{index}")
        gids.append(Gid(index, address.ipv4_mapped or address, kind, interface))
    return tuple(gids)
